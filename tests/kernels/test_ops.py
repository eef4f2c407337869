"""Every backend's ops against float64."""

import functools
import random

import pytest
import torch

from precision_kit import kernels
from precision_kit.kernels import cublas, onednn, reference
from tests.helpers import count_host_reads, relative_error
from tests.kernels import oracle
from tests.kernels.backends import DTYPES, INTERPRETED, every_dtype

both_recipes = pytest.mark.parametrize("rotate", [True, False], ids=["rotated", "plain"])

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "sliced": lambda x: torch.nn.functional.pad(x, (3, 2), value=1e4)[:, 3:-2],
    "stepped": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "expanded": lambda x: x[:1].expand_as(x),
}


def values(rows, length, dtype, device):
    return (torch.randn(rows, length) * torch.rand(rows, 1).mul(8).sub(4).exp()).to(device, dtype)


def test_the_rotation_is_the_file_formats():
    assert kernels.ROTATION_SIGNS == 0x1D85901E1B3FD57A
    matrix = reference.rotation_matrix(torch.device("cpu"))
    assert torch.equal(matrix.double(), oracle.rotation())
    assert torch.equal(matrix @ matrix.T, torch.eye(64))


@every_dtype
def test_each_backend_applies_that_rotation(backend_device, dtype):
    codes, scale = kernels.quantize(torch.eye(64, dtype=dtype, device=backend_device) * 8 * 127, True)
    assert torch.equal(codes.cpu().double(), oracle.rotation() * 8 * 127)
    assert torch.equal(scale.cpu(), torch.ones(64))


@every_dtype
@both_recipes
@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantize(backend_device, dtype, rotate, layout):
    x = LAYOUTS[layout](values(67, 131, dtype, backend_device))
    before = x.clone()
    oracle.assert_quantized(*kernels.quantize(x, rotate), x, rotate)
    assert torch.equal(x, before)


@every_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantize_with_an_input_scale(backend_device, dtype, layout):
    x = LAYOUTS[layout](values(67, 131, dtype, backend_device))
    scale = torch.rand(2 * x.shape[1], device=x.device)[::2] * 1e5  # Past the range of fp16.
    scaled = (x.float() * scale).to(torch.float32 if dtype == torch.float32 else torch.bfloat16)
    oracle.assert_quantized(*kernels.quantize(x, True, input_scale=scale), scaled, True)
    with pytest.raises(ValueError, match=r"input scale is torch\.float32 of shape"):
        kernels.quantize(x, True, input_scale=scale[1:])


@pytest.mark.parametrize("seed", range(12))
def test_quantize_any_shape(backend_device, seed):
    draw = random.Random(seed)
    rows, length = draw.choice([1, 2, 17, 64, 65, 130]), draw.choice([1, 3, 7, 63, 64, 65, 256, 330])
    x = draw.choice(list(LAYOUTS.values()))(values(rows, length, draw.choice(DTYPES), backend_device))
    rotate, per_tensor = draw.random() < 0.5, seed % 2 == 0
    oracle.assert_quantized(*kernels.quantize(x, rotate, per_tensor), x, rotate, per_tensor)


@every_dtype
@pytest.mark.parametrize("length", [4097] if INTERPRETED else [2560, 4097, 14336, 28672, 50257])
def test_quantize_long_rows(backend_device, dtype, length):
    x = values(9, length, dtype, backend_device)
    oracle.assert_quantized(*kernels.quantize(x, True), x, True)


@every_dtype
@pytest.mark.parametrize(
    ("shape", "layout", "rotate"),
    [((270, 70), "contiguous", True), ((17, 129), "transposed", False), ((1, 3), "sliced", True)],
)
def test_quantize_both(backend_device, dtype, shape, layout, rotate):
    x = LAYOUTS[layout](values(*shape, dtype, backend_device))
    codes, scale, column_codes, column_scale, sums = kernels.quantize_both(x, rotate)
    oracle.assert_quantized(codes, scale, x, rotate)
    oracle.assert_quantized(column_codes, column_scale, x.t(), rotate)
    assert sums.dtype == torch.float32
    assert ((sums - x.double().sum(0)).abs() <= 1e-6 * x.double().abs().sum(0)).all()


def test_quantize_both_without_sums(backend_device):
    x = values(70, 130, torch.float32, backend_device)
    *codes, sums = kernels.quantize_both(x, True, sums=False)
    assert not sums.numel() and all(map(torch.equal, codes, kernels.quantize_both(x, True)))


@every_dtype
@pytest.mark.parametrize(
    ("shape", "rotate", "per_tensor"),
    [((67, 131), True, False), ((1, 3), True, True), ((300, 64), False, False)],
)
def test_transpose_codes(backend_device, dtype, shape, rotate, per_tensor):
    codes = kernels.quantize(values(*shape, dtype, backend_device), rotate, per_tensor, "reference")
    matrix = kernels.dequantize(*codes, shape[1], rotate, dtype, "reference")
    transposed = kernels.transpose_codes(*codes, shape[1], rotate, per_tensor, dtype)
    oracle.assert_quantized(*transposed, matrix.t(), rotate, per_tensor)


def assert_convrot_holds(x, group):
    """Every op with ConvRot on the rows of `x`, and so with our own rotation on its columns."""
    ops, length = kernels.RegisteredOps(None), x.shape[1]
    oracle.assert_quantized(*ops.quantize(x, group, True), x, group, True)
    factors = torch.rand(length, device=x.device) + 0.5
    scaled = (x * factors).to(torch.float32 if x.dtype == torch.float32 else torch.bfloat16)
    oracle.assert_quantized(*ops.quantize(x, group, False, factors), scaled, group)
    oracle.assert_quantized(*ops.quantize(x, group, False), x, group)
    codes, scale, *by_column, _ = ops.quantize_both(x, group, False)
    oracle.assert_quantized(codes, scale, x, group)
    oracle.assert_quantized(*by_column, x.t(), True)
    expected = (oracle.rotated(codes, group)[:, :length].float() * scale.cpu()[:, None]).to(x.dtype)
    assert torch.equal(ops.dequantize(codes, scale, length, group, x.dtype).cpu(), expected)
    transposed = ops.transpose_codes(codes, scale, length, group, False, x.dtype)
    oracle.assert_quantized(*transposed, expected.t().to(x.device), True)


@pytest.mark.parametrize(
    ("group", "length", "dtype", "layout"),
    [(16, 80, torch.float16, "contiguous"), (16, 80, torch.float32, "transposed"),
     (64, 131, torch.bfloat16, "contiguous"), (64, 64, torch.float16, "transposed"),
     (256, 512, torch.float32, "contiguous"), (256, 250, torch.float16, "contiguous"),
     (256, 256, torch.bfloat16, "transposed")],
)  # fmt: skip
def test_convrot(backend_device, dtype, layout, group, length):
    x = LAYOUTS[layout](values(67, length, dtype, backend_device))
    assert_convrot_holds(x, group)
    x[1, -1] = float("inf")
    assert kernels.quantize(x, True, group=group)[1].isfinite().tolist() == [row != 1 for row in range(67)]


@pytest.mark.parametrize(("rotate", "group"), [(True, 256), (True, 32), (False, 64)])
def test_a_group_that_does_not_fit_is_refused(rotate, group):
    with pytest.raises(ValueError, match=f"Rows of 320 values cannot take ConvRot in groups of {group}"):
        kernels.quantize(torch.ones(2, 320), rotate, group=group)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_product_of_halves_is_never_rounded_to_half(device, dtype):
    a, b = values(9, 70, dtype, device) * 100, values(70, 5, dtype, device) * 100
    with torch.autocast(device.type):
        out = kernels.mm_fp32(a, b)
    assert out.dtype == torch.float32 and relative_error(out, a.double() @ b.double()) < 1e-6


def test_cublaslt_holds_only_a_chunk_of_its_sums(device, monkeypatch):
    sizes, int_mm = [], torch._int_mm
    arguments = (*oracle.operands(600, 9, 64, device), torch.float16)
    exact_here = device.type == "cuda" or onednn.is_exact()
    monkeypatch.setattr(cublas, "_CHUNK", 256 * 9)
    if device.type == "cuda":  # There the chunk grows with the card's memory.
        monkeypatch.setattr(cublas, "_sums_at_once", lambda device: cublas._CHUNK)
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: sizes.append(len(a)) or int_mm(a, b))
    assert torch.equal(kernels.matmul(*arguments, "cublas").cpu(), oracle.product(*arguments))
    assert sizes == ([256, 256, 88] if exact_here else [])


@every_dtype
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_ties_round_to_even(backend_device, dtype, layout):
    x = torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -1.5, 126.5, -127]] * 2, dtype=dtype, device=backend_device)
    assert kernels.quantize(LAYOUTS[layout](x), False)[0][1, :9].tolist() == [
        127,
        0,
        2,
        2,
        0,
        -2,
        126,
        -127,
        0,
    ]


@every_dtype
@both_recipes
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_scales_carry_inf_and_nan(backend_device, dtype, rotate, layout):
    x = values(6, 130, dtype, backend_device)
    x[0, 0], x[1, 129], x[2, 70], x[3] = float("inf"), float("nan"), float("-inf"), 0
    x = LAYOUTS[layout](x)
    codes, scale = kernels.quantize(x, rotate)
    assert not scale[:3].isfinite().any()
    oracle.assert_quantized(codes[3:], scale[3:], x[3:], rotate)
    zeros = kernels.quantize(torch.zeros_like(x), rotate)
    for out in (
        kernels.matmul(codes, scale, *zeros, None, dtype),
        kernels.matmul(*zeros, codes, scale, None, dtype).T,
    ):
        assert not out[:3].isfinite().any() and not out[3:].any()
    assert not kernels.dequantize(codes, scale, 130, rotate, dtype)[:3].isfinite().any()
    assert not kernels.quantize(x[1:2].expand(2, -1), rotate, True)[1].isfinite().any()
    _, scale, _, column_scale, sums = kernels.quantize_both(x, rotate)
    assert scale.isfinite().tolist() == [False] * 3 + [True] * 3
    for by_column in (column_scale, sums):
        assert (~by_column.isfinite()).nonzero().flatten().tolist() == [0, 70, 129]


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, 1e-30), (torch.float32, 1e37), (torch.bfloat16, 1e-34), (torch.bfloat16, 1e37),
     (torch.float16, 1e-6), (torch.float16, 65504)],
)  # fmt: skip
def test_tiny_and_huge_values(backend_device, layout, dtype, size):
    x = (torch.rand(3, 100, device=backend_device) * size).to(dtype)
    x[0, :64] = oracle.rotation()[:, 0].sign() * size  # The rotation makes this 8 times larger.
    x = LAYOUTS[layout](x)
    oracle.assert_quantized(*kernels.quantize(x, True), x, True)


def test_the_ends_of_fp32(backend_device):
    largest = torch.finfo(torch.float32).max
    x = torch.tensor([[largest, -largest / 4], [3e-37, -1e-37], [1e-44, 0]], device=backend_device)
    codes, scale = kernels.quantize(x, False)
    assert codes[:, :2].tolist() == [[127, -32], [26, -9], [0, 0]]
    assert scale[0].item() == pytest.approx(largest / 127) and scale[1].item() == 2.0**-126


def test_huge_times_tiny(backend_device):
    huge, tiny = (
        kernels.quantize(torch.full((2, 64), size, device=backend_device), False) for size in (1e37, 1e-30)
    )
    for out in (
        kernels.matmul(*huge, *tiny, None, torch.float32),
        kernels.matmul(*tiny, *huge, None, torch.float32),
    ):
        torch.testing.assert_close(out.cpu(), torch.full((2, 2), 6.4e8))


@every_dtype
@both_recipes
@pytest.mark.parametrize("shape", [(1, 3), (67, 131)])
def test_dequantize(backend_device, dtype, rotate, shape):
    width = kernels.padded(shape[1])
    codes, scale, *_ = oracle.operands(shape[0], 1, width, backend_device)
    exact = codes.cpu().double().reshape(-1, 64) @ (oracle.rotation().T if rotate else torch.eye(64).double())
    expected = (exact.reshape(-1, width)[:, : shape[1]].float() * scale.cpu()[:, None]).to(dtype)
    for layout in ("contiguous", "transposed"):
        out = kernels.dequantize(LAYOUTS[layout](codes), scale, shape[1], rotate, dtype)
        assert out.is_contiguous() and out.dtype == dtype and torch.equal(out.cpu(), expected)


@pytest.mark.parametrize("seed", range(18))
def test_matmul_is_exact(backend_device, seed):
    draw = random.Random(seed)
    m, n = draw.choice([1, 2, 16, 17, 65, 130]), draw.choice([1, 3, 8, 33, 70])
    k, dtype = draw.choice([64, 192, 1024, 1088]), DTYPES[seed % 3]
    arguments = (*oracle.operands(m, n, k, backend_device, bias=draw.choice([None, *DTYPES])), dtype)
    out = kernels.matmul(*arguments)
    assert out.is_contiguous() and out.dtype == dtype and torch.equal(out.cpu(), oracle.product(*arguments))


@pytest.mark.parametrize("layout", ["transposed", "sliced", "stepped", "expanded", "unaligned"])
def test_matmul_takes_any_strides(backend_device, layout):
    def lay_out(tensor):
        if tensor.dim() == 1:
            return tensor.repeat_interleave(2)[::2]
        if layout == "unaligned":
            return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)
        return (
            LAYOUTS[layout](tensor.float()).to(torch.int8) if layout == "sliced" else LAYOUTS[layout](tensor)
        )

    arguments = (*map(lay_out, oracle.operands(24, 16, 128, backend_device)), torch.float32)
    assert torch.equal(kernels.matmul(*arguments).cpu(), oracle.product(*arguments))


def with_any_stride_where_the_size_is_one(tensor, stride):
    strides = [stride if size == 1 else own for size, own in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(tensor.shape, strides)


@pytest.mark.parametrize("stride", [0, 1, 5])
@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 40), (40, 1), (3, 1)])
def test_a_size_of_one_may_have_any_stride(backend_device, m, n, stride):
    lay_out = functools.partial(with_any_stride_where_the_size_is_one, stride=stride)
    arguments = (*map(lay_out, oracle.operands(m, n, 128, backend_device)), torch.float32)
    assert torch.equal(kernels.matmul(*arguments).cpu(), oracle.product(*arguments))
    restored = kernels.dequantize(*arguments[:2], 100, True, torch.float32)
    assert torch.equal(restored, kernels.dequantize(*arguments[:2], 100, True, torch.float32, "reference"))

    x = lay_out(values(m, n, torch.float32, backend_device))
    oracle.assert_quantized(*kernels.quantize(x, True), x, True)
    both = kernels.quantize_both(x, True)
    oracle.assert_quantized(*both[:2], x, True)
    oracle.assert_quantized(*both[2:4], x.t(), True)


@pytest.mark.parametrize("k", [2048, 133_184])
def test_sums_past_fp32_and_int32(backend_device, k):
    a, a_scale, b, b_scale, bias = oracle.operands(3, 3, k, backend_device)
    a[0], b[0], a[1], b[1] = 127, 127, -128, -128
    a[2], b[2, : k // 2], b[2, k // 2 :], b[2, 0] = 127, 127, -127, 126  # Climbs, and comes back to -127.
    arguments = a, a_scale, b, b_scale, bias, torch.float32
    assert torch.equal(kernels.matmul(*arguments).cpu(), oracle.product(*arguments))


@pytest.mark.parametrize(("m", "n", "length"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_tensors(backend_device, m, n, length):
    x, w, bias = (torch.ones(shape, device=backend_device) for shape in ((m, length), (n, length), (n,)))
    codes = kernels.quantize(x, True)
    out = kernels.matmul(*codes, *kernels.quantize(w, True, True), bias, torch.float32)
    assert torch.equal(out, x @ w.T + bias)
    assert kernels.dequantize(*codes, length, True, torch.float32).shape == x.shape
    assert kernels.quantize_both(x, True)[4].shape == (length,)


def test_global_settings_change_nothing(backend_device):
    def run():
        codes = kernels.quantize(x, True)
        return *codes, kernels.matmul(*codes, *codes, None, torch.float32)

    x = values(20, 128, torch.float32, backend_device).requires_grad_()
    expected = run()
    assert not any(tensor.requires_grad for tensor in expected)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(backend_device.type), torch.device("meta"):
            assert all(map(torch.equal, run(), expected))
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_reference_reads_nothing_back(device):
    x = values(5, 70, torch.float16, device)
    with count_host_reads() as reads:
        codes = reference.quantize(x, True, True)
        reference.matmul(*codes, *codes, None, torch.float16)
        reference.dequantize(*codes, 70, True, torch.float16)
    assert reads.count == 0


def test_opcheck(device):
    x = values(5, 70, torch.float16, device)
    codes = kernels.quantize(x, True)
    torch.library.opcheck(kernels.quantize, (x.t(), True, True))
    torch.library.opcheck(kernels.quantize_both, (x, True))
    torch.library.opcheck(kernels.dequantize, (*codes, 70, True, torch.bfloat16))
    torch.library.opcheck(kernels.transpose_codes, (*codes, 70, True, False, torch.float16))
    torch.library.opcheck(kernels.mm_fp32, (x, x.t()))
    torch.library.opcheck(kernels.matmul, (*codes, *codes, x[:, 0], torch.float32))


def test_meta_tensors():
    codes, scale = kernels.quantize(torch.empty(5, 70, device="meta"), True)
    assert (codes.shape, codes.dtype, scale.shape, scale.dtype) == ((5, 128), torch.int8, (5,), torch.float32)
    assert kernels.matmul(codes, scale, codes, scale, None, torch.float16).is_meta


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_bad_arguments(where):
    x = torch.zeros(4, 70, device=where)
    (codes, scale), f32 = kernels.quantize(x, True), torch.float32
    for error, message, op, *arguments in [
        (TypeError, "float64", kernels.quantize, x.double(), True),
        (TypeError, "int64", kernels.quantize_both, x.long(), True),
        (ValueError, r"\(70,\)", kernels.quantize, x[0], True),
        (ValueError, "200 values have 256 codes, not 128", kernels.dequantize, codes, scale, 200, True, f32),
        (TypeError, "float16", kernels.dequantize, codes, scale.half(), 70, True, f32),
        (TypeError, "int32", kernels.matmul, codes, scale, codes, scale, None, torch.int32),
        (ValueError, "multiple of 64", kernels.matmul, codes[:, :70], scale, codes[:, :70], scale, None, f32),
        (ValueError, "widths differ", kernels.matmul, codes, scale, codes[:, :64], scale, None, f32),
        (ValueError, r"\(3,\)", kernels.matmul, codes, scale[:3], codes, scale, None, f32),
        (ValueError, r"bias has shape \(3,\)", kernels.matmul, codes, scale, codes, scale, scale[:3], f32),
        (TypeError, "bias is torch.float64", kernels.matmul, codes, scale, codes, scale, scale.double(), f32),
    ]:
        with pytest.raises(error, match=message):
            op(*arguments)


def test_operands_on_two_devices():
    here, there = (kernels.quantize(torch.zeros(4, 64, device=where), True) for where in ("cpu", "meta"))
    for arguments in ((*here, *there, None), (here[0], there[1], *here, None), (*here, *here, there[1])):
        with pytest.raises(ValueError, match="meta"):
            kernels.matmul(*arguments, torch.float32)
