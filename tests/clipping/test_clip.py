import math
import random

import pytest
import torch
from torch import nn

import precision_kit as pk
from tests.helpers import count_host_reads


def with_grad(grad, device=None, dtype=None):
    grad = torch.as_tensor(grad, device=device, dtype=dtype)
    param = nn.Parameter(torch.empty(grad.shape, device=grad.device, dtype=grad.dtype))
    param.grad = grad
    return param


def test_fp16_gradients_whose_norm_overflows_fp16(device):
    param = with_grad([1e4] * 100, device, torch.float16)
    assert pk.clip_grad_norm_([param], 1.0).item() == 1e5
    assert param.grad.tolist() == [torch.tensor(0.1).half().item()] * 100


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_factor_too_small_for_fp16_still_applies(device, shape):
    small, large = with_grad(torch.full(shape, 6e4), device, torch.float16), with_grad([1e9], device)
    pk.clip_grad_norm_([small, large], 1.0)
    torch.testing.assert_close(small.grad, torch.full_like(small, 6e-5), rtol=1e-3, atol=0)


def test_a_large_tensors_norm_is_accurate(device):
    param = with_grad(torch.full((20_000_000,), 0.1, device=device))
    assert pk.clip_grad_norm_(param, None).item() == pytest.approx(0.1 * 2e7**0.5, rel=1e-5)


@pytest.mark.parametrize("value", [1e-30, 1e30])
def test_gradients_whose_squares_leave_fp32(device, value):
    assert pk.clip_grad_norm_(with_grad([value] * 4, device), 1.0).item() == pytest.approx(
        2 * value, abs=0, rel=1e-6
    )


def test_a_repeated_parameter_counts_once(device):
    param = with_grad([3.0], device)
    assert pk.clip_grad_norm_([param, param], 1.0).item() == 3
    assert param.grad.item() == pytest.approx(1)


@pytest.mark.parametrize("norm_type", [1, 2, "inf"])
@pytest.mark.parametrize("size", [2, 100_000])
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_non_finite_norm_leaves_the_gradients(device, bad, size, norm_type):
    params = [with_grad([bad] + [1.0] * (size - 1), device), with_grad([5.0], device)]
    before = [param.grad.clone() for param in params]
    norm = pk.clip_grad_norm_(params, 1.0, norm_type=norm_type)
    assert norm.item() == pytest.approx(abs(bad), nan_ok=True)
    with pytest.raises(RuntimeError, match="non-finite"):
        pk.clip_grad_norm_(params, 1.0, norm_type=norm_type, error_if_nonfinite=True)
    torch.testing.assert_close([param.grad for param in params], before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("max_norm", [0, None, math.inf, 5.5])
def test_limits_that_change_nothing(device, max_norm):
    param = with_grad([3.0, 4.0], device)
    assert pk.clip_grad_norm_(param, max_norm).item() == 5
    assert param.grad.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_norm": -1}, ValueError, "got -1"),
        ({"max_norm": math.nan}, ValueError, "got nan"),
        ({"max_norm": "1"}, TypeError, "got '1'"),
        ({"norm_type": 0}, ValueError, "got 0"),
        ({"experts": True}, ValueError, "got True"),
        ({"aggregate_norm_fn": 2.0}, TypeError, "norm_type="),
        ({"aggregate_norm_fn": lambda norm: None}, TypeError, "returned None"),
        ({"params": [{"params": []}]}, TypeError, "got dict"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    param = with_grad([3.0])
    with pytest.raises(error, match=message):
        pk.clip_grad_norm_(**{"params": param, "max_norm": 1.0, **options})
    assert param.grad.item() == 3


def test_every_way_to_pass_parameters(device):
    model = nn.ParameterList([with_grad([3.0, 4.0], device), nn.Parameter(torch.ones(1, device=device))])
    for params in (model, model.parameters(), list(model), model[0]):
        norm = pk.clip_grad_norm_(params, None)
        assert (norm.item(), norm.shape, norm.dtype, norm.device) == (5, (), torch.float32, device)
    for params in ([], model[1], with_grad(torch.ones(0, 3), device)):
        assert pk.clip_grad_norm_(params, 1.0, norm_type="inf").item() == 0


def test_aggregate_norm_fn_maps_the_total(device):
    param = with_grad([3.0], device)
    assert pk.clip_grad_norm_(param, 1.0, lambda norm: (norm**2 + 16).sqrt()).item() == 5
    assert param.grad.item() == pytest.approx(0.6)


def test_clipping_reads_nothing_on_the_host(device):
    params = [
        with_grad(torch.randn(size), device, dtype) for size in (5, 70_000) for dtype in (None, torch.half)
    ]
    with count_host_reads() as reads:
        pk.clip_grad_norm_(params, 1.0)
    assert reads.count == 0


def random_gradient(rng, device):
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
    shape = rng.choice([(), (1,), (7, 3), (2, 3, 4, 5), (300, 301)])
    grad = (torch.randn(shape, dtype=dtype) * 10 ** rng.randint(-1, 2)).to(device)
    form = rng.choice(["dense", "transposed", "sliced", "sparse"]) if len(shape) == 2 else "dense"
    if form == "sparse":  # Row 0 appears twice.
        rows = torch.tensor([[0, 0, 2]], device=device)
        return torch.sparse_coo_tensor(rows, grad[:3].clone(), shape, check_invariants=True)
    return {"dense": lambda: grad, "transposed": lambda: grad.T, "sliced": lambda: grad[:, 1:]}[form]()


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, math.inf])
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_gradients_against_float64(device, seed, norm_type):
    rng = random.Random(seed)
    params = [with_grad(random_gradient(rng, device)) for _ in range(8)]
    exact = [param.grad.to(torch.complex128, copy=True).to_dense() for param in params]
    expected = torch.cat([grad.flatten() for grad in exact]).norm(norm_type).item()
    norm = pk.clip_grad_norm_(params, expected / 3, norm_type=norm_type)
    assert norm.item() == pytest.approx(expected, rel=1e-6)
    for param, grad in zip(params, exact, strict=True):
        error = (param.grad.to(torch.complex128).to_dense() - grad / 3).norm()
        assert error <= max(torch.finfo(param.dtype).eps, 2e-6) * (grad / 3).norm()


def test_conjugate_and_negated_views_are_clipped(device):
    values = torch.tensor([3 + 4j, 12j], device=device)
    params = [with_grad(values[:1].clone().conj()), with_grad(values[1:].clone().conj().imag)]
    assert params[0].grad.is_conj() and params[1].grad.is_neg()
    assert pk.clip_grad_norm_(params, 6.5).item() == 13
    assert [param.grad.item() for param in params] == pytest.approx([1.5 - 2j, -6])


@pytest.mark.cuda
def test_gradients_on_two_devices():
    params = [with_grad([3.0], "cuda"), with_grad([4.0], "cpu")]
    for ordered in (params, params[::-1]):
        assert pk.clip_grad_norm_(ordered, None).item() == 5
    pk.clip_grad_norm_(params, 1.0)
    assert [param.grad.item() for param in params] == pytest.approx([0.6, 0.8])


def test_a_used_up_iterator_warns():
    params = nn.Linear(4, 4).parameters()
    list(params)
    with pytest.warns(pk.PrecisionKitWarning, match="empty iterator"):
        pk.clip_grad_norm_(params, 1.0)


def test_half_gradients_of_any_layout_are_each_multiplied_in_fp32(device):
    shapes = [(), (0,), (5,), (2, 3, 4, 5), (6, 8), (1 << 22,)]
    params = [nn.Parameter(torch.empty(shape, device=device, dtype=torch.float16)) for shape in shapes]
    for param in params:
        param.grad = torch.randn(param.shape).mul(1e4).to(param)
    params[3].grad = params[3].grad.to(memory_format=torch.channels_last)
    params[4].grad = params[4].grad.repeat(1, 2)[:, ::2]
    before = [param.grad.float() for param in params]
    factor = 0.5 / (pk.clip_grad_norm_(params, 0.5) + 1e-6)  # About 2e-8, which fp16 cannot hold.
    assert all(
        torch.equal(param.grad, (old * factor).half()) for param, old in zip(params, before, strict=True)
    )
