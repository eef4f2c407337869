"""CompactAdamW's codes against exact arithmetic, and its kernels against the reference."""

import functools
import itertools
import random

import pytest
import torch

import precision_kit as pk
from precision_kit.kernels import compact, compact_codes, compact_rows
from tests.kernels.backends import DTYPES, INTERPRETED, every_dtype
from tests.kernels.test_native import isa  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")

halves = pytest.mark.parametrize("dtype", DTYPES[1:], ids=["fp16", "bf16"])
SPECIAL = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, 65504.0, 6e-8, -6.1e-5, 1e-39, 3e38, 1e-20, 1e12]


def every_finite(dtype):
    values = torch.arange(-32768, 32768).short().view(dtype)
    return values[values.isfinite()]


@halves
@pytest.mark.parametrize("code", [-128, -127, -1, 0, 1, 127])
def test_any_residual_stays_within_its_weights_last_place(dtype, code):
    weight = every_finite(dtype)
    residual = torch.full_like(weight, code, dtype=torch.int8)
    master = compact_codes.join_weight(weight, residual, break_ties=True)
    assert torch.equal(master.to(dtype), weight)
    neighbour = (weight.abs().view(torch.int16) + (1 if code > 0 else -1)).clamp_min(0).view(dtype).double()
    exact = weight.double().abs().lerp(neighbour, abs(code) / 256).copysign(weight)
    known = neighbour.isfinite()
    plain = compact_codes.join_weight(weight, residual)
    assert torch.equal(plain[known].double(), exact[known])
    for noise in (0, 0xFFFFFF):  # A value that has a code keeps it, whatever the dither.
        again = compact_codes.split_weight(plain, dtype, torch.tensor(noise, dtype=torch.int32))
        assert torch.equal(again[0], weight) and torch.equal(again[1][weight != 0], residual[weight != 0])
    assert torch.equal(compact_codes.residual_of(master, dtype)[weight != 0], residual[weight != 0])


@pytest.mark.parametrize("octaves", [1, 10, 100])
def test_the_moments_are_rounded_without_bias(octaves):
    second = torch.linspace(-octaves, 0, 256).exp2()[None]
    first = torch.randn(1, 256) * second.sqrt()
    blocks = compact_codes.new_blocks((1, 256), "cpu").view(torch.int16)
    steps = torch.arange(500.0)[:, None, None]
    many = (moment.expand(500, 1, 256) for moment in (first, second))
    stored = compact_codes.encode_moments(*many, blocks.expand(500, 1, 5), steps, 7 << 23)
    means, squares = compact_codes.decode_moments(*stored)
    assert (squares / second - 1).abs().max() <= octaves / 120
    assert (squares.double().mean(0) / second - 1).abs().max() <= octaves / 120 / 100
    assert ((means - first) / second.sqrt()).abs().max() < 0.04
    assert ((means.double().mean(0) - first) / second.sqrt()).abs().max() < 0.002


def run(shapes, dtype, grad_dtype, device, backend):
    """Three steps on values of very different sizes, at odd addresses. Returns all that they wrote."""
    generator = torch.Generator().manual_seed(0)

    def drawn(shape, dtype, offset):
        size = torch.Size(shape).numel() + offset
        values = torch.randn(size, generator=generator) * torch.randn(size, generator=generator).mul(3).exp()
        if len(shape) > 1 and size > 1:
            values[torch.randint(size, (len(SPECIAL),), generator=generator)] = torch.tensor(SPECIAL)
        return (values * 1e-2).to(device, dtype)[offset:].view(shape)

    params = [drawn(shape, dtype, at % 2).requires_grad_() for at, shape in enumerate(shapes)]
    groups = [
        {"params": params[:1], "betas": (0.0, 0.9)},
        {"params": params[1:], "maximize": True, "eps": 1e-3},
    ]
    optimizer = pk.CompactAdamW(groups, lr=1e-3, weight_decay=0.1)
    for _ in range(3):
        for at, param in enumerate(params):
            param.grad = torch.zeros_like(param)
            param.grad.data = drawn(param.shape, grad_dtype, at % 3)
        with pk.int8_backend(backend):
            optimizer.step()
    return [{"weight": param.detach(), **optimizer.state[param]} for param in params]


def assert_same(ours, theirs):
    for actual, wanted in zip(ours, theirs, strict=True):
        tolerance = {"rtol": 0, "atol": 0} if "blocks" in wanted else {}  # fp32 moments use fused products.
        torch.testing.assert_close(actual, wanted, equal_nan=True, **tolerance)


def test_the_c_kernel_has_the_references_bits(isa):  # noqa: F811
    draw = random.Random(0)
    for dtype, grad_dtype in itertools.product(DTYPES, DTYPES):
        widths = draw.sample([64, 65, 127, 255, 256, 257, 320, 512, 1031], 3)
        shapes = [*((4096 // width + draw.randrange(1, 4), width) for width in widths), (2, 9, 300), (37,)]
        assert_same(*(run(shapes, dtype, grad_dtype, "cpu", backend) for backend in ("native", "reference")))


@every_dtype
def test_the_triton_kernel_agrees_with_the_reference(triton_device, dtype):
    shapes = [(17, 328), (2, 4, 513), (8_300,), (), (0, 3)]
    ours, theirs = (run(shapes, dtype, dtype, triton_device, backend) for backend in ("triton", "reference"))
    if INTERPRETED:
        return assert_same(ours, theirs)
    for actual, wanted in zip(ours, theirs, strict=True):  # A GPU divides to within two last places.
        for name, value in wanted.items():
            close = torch.isclose(actual[name].float(), value.float(), 1e-4, 1e-7, equal_nan=True)
            assert (~close).sum() <= 0.02 * close.numel(), name


@pytest.mark.skipif(not INTERPRETED, reason="it counts the interpreter's loads and stores")
def test_the_bytes_that_the_kernel_moves_in_the_interpreter(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    weight, moved = torch.ones(16, 512, dtype=torch.bfloat16, requires_grad=True), []
    weight.grad, optimizer = torch.ones_like(weight), pk.CompactAdamW([weight])
    optimizer.step()

    def count(name, mask_at):
        def counted(builder, pointers, *rest, own=getattr(InterpreterBuilder, name)):  # noqa: B008
            moved.append(rest[mask_at].data.sum() * pointers.get_element_ty().primitive_bitwidth / 8)
            return own(builder, pointers, *rest)

        monkeypatch.setattr(InterpreterBuilder, name, counted)

    count("create_masked_load", 0)
    count("create_masked_store", 1)
    optimizer.step()
    assert 12 < sum(moved) / weight.numel() < 12.1


def test_a_rate_on_the_device_and_gradients_in_fp32(triton_device):
    ours, theirs = (compact.sample_batches(torch.bfloat16, torch.float32, triton_device) for _ in range(2))
    ours = [
        (settings._replace(lr=torch.tensor(0.125, device=triton_device)), rows) for settings, rows in ours
    ]
    theirs = [(settings._replace(lr=0.125), rows) for settings, rows in theirs]
    compact.update(compact.choose_kernel(triton_device, ours), ours, None, None)
    compact.update(compact_rows.reference, theirs, None, None)
    for (_, rows), (_, wanted) in zip(ours, theirs, strict=True):
        masters = ([compact_rows.master_value(*row[1:3]) for row in each] for each in (rows, wanted))
        torch.testing.assert_close(*masters, rtol=1e-4, atol=1e-6)


def test_a_wrong_kernel_is_caught_before_it_is_used(triton_device, monkeypatch):
    from precision_kit.kernels.triton import compact as kernel

    columns = kernel._settings
    monkeypatch.setattr(
        kernel, "_settings", lambda settings: columns(settings._replace(lr=settings.lr * 1.01))
    )
    monkeypatch.setattr(compact, "is_usable", functools.cache(compact.is_usable.__wrapped__))
    arguments = [(16, 256)] * 2, torch.bfloat16, torch.bfloat16, triton_device
    with pytest.warns(RuntimeWarning, match="plain PyTorch.*weight differs") as caught:
        assert_same(run(*arguments, "triton"), run(*arguments, "reference"))
    assert sum("plain PyTorch" in str(warning.message) for warning in caught) == 1
