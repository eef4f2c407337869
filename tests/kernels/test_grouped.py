"""The ops on groups of rows, on every backend, against float64."""

import itertools

import pytest
import torch

from precision_kit import Int8Config, kernels
from precision_kit.int8.ops.grouped import int8_grouped_linear
from precision_kit.kernels import cublas, grouped_ops, tiles
from tests.kernels import oracle
from tests.kernels.backends import every_dtype, launcher_on

# The rows of each group, and then those that are in none.
SPLITS = {
    "uneven": ([0, 131, 0, 1, 64], 5),
    "one takes all": ([0, 0, 70], 0),
    "one row each": ([1, 1, 1], 1),
    "no group has any": ([0, 0], 3),
}
every_split = pytest.mark.parametrize(("counts", "rest"), SPLITS.values(), ids=SPLITS)


def groups_of(counts, device):
    bounds = [0, *itertools.accumulate(counts)]
    slices = list(itertools.starmap(slice, itertools.pairwise(bounds)))
    return torch.tensor(bounds[1:], dtype=torch.int32, device=device), slices


def exact_products(a, a_scale, b, b_scale, bias, slices, dtype):
    n = len(b) // len(slices)
    out = torch.zeros(len(a), n, dtype=dtype)
    for group, rows in enumerate(slices):
        own = slice(group * n, (group + 1) * n)
        own_bias = None if bias is None else bias[own]
        out[rows] = oracle.product(a[rows], a_scale[rows], b[own], b_scale[own], own_bias, dtype)
    return out


@every_split
@pytest.mark.parametrize(("bias", "dtype"), [(None, torch.float32), (torch.float16, torch.bfloat16)])
def test_the_product_is_exact(backend_device, counts, rest, bias, dtype):
    ends, slices = groups_of(counts, backend_device)
    operands = oracle.operands(sum(counts) + rest, len(counts) * 70, 320, backend_device, bias)
    out = kernels.grouped_matmul(*operands, ends, dtype)
    assert torch.equal(out.cpu(), exact_products(*operands, slices, dtype))


@every_split
def test_gathered_rows_give_the_product_of_their_copies(backend_device, counts, rest):
    ends, slices = groups_of(counts, backend_device)
    a, a_scale, *others = oracle.operands(9, len(counts) * 70, 320, backend_device)
    index = torch.randint(9, (sum(counts) + rest,), device=backend_device)
    expected = exact_products(a[index], a_scale[index], *others, slices, torch.float16)
    index = index.masked_fill(index == 0, -(2**40)).masked_fill(index == 8, 2**40)  # These are clamped.
    assert torch.equal(
        grouped_ops.gathered_matmul(a, a_scale, index, *others, ends, torch.float16).cpu(), expected
    )


def test_every_tile(triton_device):
    from precision_kit.kernels.triton import grouped

    launcher, (ends, slices) = launcher_on(triton_device, 1), groups_of([0, 150, 3], triton_device)
    operands = oracle.operands(160, 3 * 272, 320, triton_device)
    archs = [launcher.target.arch] if triton_device.type == "cuda" else tiles.SHARED_MEMORY
    for tile in {tile for arch in archs for tile in tiles.grouped_tiles(arch, torch.float16).rows}:
        out = grouped.matmul(launcher, *operands, ends, torch.float16, tile)
        assert torch.equal(out.cpu(), exact_products(*operands, slices, torch.float16)), tile


@pytest.mark.parametrize("groups", [511, 512])
def test_many_experts_and_few_tokens(backend_device, groups):
    ends, slices = groups_of([1, *[0] * (groups - 2), 2], backend_device)
    operands = oracle.operands(4, groups * 2, 64, backend_device)
    out = kernels.grouped_matmul(*operands, ends, torch.float32)
    assert torch.equal(out.cpu(), exact_products(*operands, slices, torch.float32))


def test_ends_outside_the_matrix_are_clamped(triton_device):
    operands = oracle.operands(20, 3 * 16, 64, triton_device)
    wild = torch.tensor([-7, 5, 2**31 - 1], dtype=torch.int32, device=triton_device)
    expected = exact_products(*operands, groups_of([0, 5, 15], triton_device)[1], torch.float32)
    assert torch.equal(kernels.grouped_matmul(*operands, wild, torch.float32).cpu(), expected)


@every_dtype
@pytest.mark.parametrize(("rotate", "per_tensor"), [(True, False), (False, True)])
def test_each_matrix_is_quantized_by_its_own_columns(backend_device, dtype, rotate, per_tensor):
    stack = torch.randn(3, 100, 70) * torch.tensor([1e-2, 1, 50])[:, None, None]
    stack = stack.to(backend_device, dtype)
    codes = kernels.quantize_columns(stack.flatten(0, 1), None, 3, 70, rotate, per_tensor, dtype)
    oracle.assert_quantized(*codes, stack.mT.flatten(0, 1), rotate, per_tensor)


@every_dtype
def test_columns_of_codes_are_those_of_their_values(backend_device, dtype):
    codes = kernels.quantize(torch.randn(3 * 100, 70, device=backend_device), True)
    values = kernels.dequantize(*codes, 70, True, dtype).view(3, 100, 70)
    columns = kernels.quantize_columns(*codes, 3, 70, True, False, dtype)
    oracle.assert_quantized(*columns, values.mT.flatten(0, 1), True)


@every_split
@pytest.mark.parametrize(("dtype", "transposed"), [(torch.float32, False), (torch.bfloat16, True)])
def test_the_float_products(backend_device, counts, rest, dtype, transposed):
    ends, slices = groups_of(counts, backend_device)
    a, c = (torch.randn(sum(counts) + rest, width).to(backend_device, dtype) for width in (70, 130))
    b = torch.randn(len(counts), 70, 130).to(backend_device, dtype)
    b = b.mT.contiguous().mT if transposed else b
    expected = torch.zeros(len(a), 130, dtype=torch.float64, device=backend_device)
    for matrix, rows in zip(b, slices, strict=True):
        expected[rows] = a[rows].double() @ matrix.double()
    out = kernels.grouped_float_matmul(a, b, ends, torch.float32)
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-4)
    expected = torch.stack([a[rows].double().T @ c[rows].double() for rows in slices])
    out = kernels.grouped_outer(a, c, ends, False, False, torch.float32)
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-4)


@every_split
def test_the_int8_outer_product_scales_each_group_by_itself(backend_device, counts, rest):
    ends, slices = groups_of(counts, backend_device)
    a, b = (torch.randn(sum(counts) + rest, width, device=backend_device) for width in (130, 70))
    for group, rows in enumerate(slices):
        a[rows] *= 1e-3**group
    out = kernels.grouped_outer(a, b.half(), ends, True, True, torch.float32)
    for matrix, rows in zip(out, slices, strict=True):
        expected = a[rows].double().T @ b[rows].double()
        assert (matrix - expected).norm() <= 0.015 * expected.norm()


@pytest.mark.parametrize("int8", [False, True])
def test_an_overflow_reaches_its_own_group_and_no_other(backend_device, int8):
    ends, _ = groups_of([3, 2, 0], backend_device)
    a, b = torch.randn(2, 6, 16, device=backend_device)
    a[3, 0] = a[5, 0] = float("inf")
    out = kernels.grouped_outer(a, b, ends, int8, True, torch.float32)
    assert out.isfinite().flatten(1).all(1).tolist() == [True, False, True]


def test_a_group_whose_sum_passes_int32(backend_device, monkeypatch):
    rows = 133_200
    if backend_device.type == "cpu" and kernels.int8_backend_for("cpu") == "triton":
        from precision_kit.kernels.triton import grouped

        rows = 600  # The interpreter would take minutes, so it gets shorter pieces.
        monkeypatch.setattr(grouped, "_MAX_INT32_TERMS", grouped.tl.constexpr(256))
    ones = torch.ones(rows, 2, device=backend_device)
    out = kernels.grouped_outer(ones, ones, groups_of([rows], backend_device)[0], True, False, torch.float32)
    torch.testing.assert_close(out, torch.full_like(out, rows), rtol=1e-6, atol=0)


def test_without_triton_a_capture_is_refused(monkeypatch):
    monkeypatch.setattr("precision_kit.kernels.reference.is_capturing", lambda device: True)
    with kernels.int8_backend("reference"), pytest.raises(RuntimeError, match="CUDA graph cannot capture"):
        kernels.grouped_matmul(*oracle.operands(2, 4, 64, "cpu"), groups_of([1, 1], "cpu")[0], torch.float32)


@pytest.mark.cuda
def test_without_triton_a_gpu_warns_of_the_loop():
    cublas._warn_of_the_loop.cache_clear()
    with kernels.int8_backend("cublas"), pytest.warns(RuntimeWarning, match="one expert at a time"):
        kernels.grouped_matmul(
            *oracle.operands(2, 4, 64, "cuda"), groups_of([1, 1], "cuda")[0], torch.float32
        )


def test_no_rows():
    ends, x = torch.zeros(2, dtype=torch.int32), torch.empty(0, 64)
    assert kernels.grouped_matmul(*oracle.operands(0, 6, 64, "cpu"), ends, torch.float32).shape == (0, 3)
    assert kernels.grouped_float_matmul(x, torch.ones(2, 64, 3), ends, torch.float32).shape == (0, 3)
    assert torch.equal(kernels.grouped_outer(x, x, ends, True, True, torch.float32), torch.zeros(2, 64, 64))


def test_bad_arguments():
    ends, x, dtype = torch.tensor([1, 4], dtype=torch.int32), torch.ones(4, 64), torch.float32
    with pytest.raises(TypeError, match="int32 vector"):
        kernels.grouped_matmul(*oracle.operands(4, 6, 64, "cpu"), ends.long(), dtype)
    with pytest.raises(ValueError, match="7 rows are not 2 matrices"):
        kernels.grouped_matmul(*oracle.operands(4, 7, 64, "cpu"), ends, dtype)
    with pytest.raises(ValueError, match="130048 terms, not 130112"):
        kernels.grouped_matmul(*oracle.operands(4, 2, 130112, "cpu"), ends, dtype)
    with pytest.raises(ValueError, match="ends is on meta"):
        kernels.grouped_outer(x, x, ends.to("meta"), False, False, dtype)
    with pytest.raises(ValueError, match="equally many rows"):
        kernels.grouped_outer(x, x[1:], ends, False, False, dtype)
    with pytest.raises(TypeError, match="must agree"):
        kernels.grouped_outer(x, x.half(), ends, False, False, dtype)
    with pytest.raises(ValueError, match=r"\(groups, k, n\)"):
        kernels.grouped_float_matmul(x, torch.ones(3, 64, 2), ends, dtype)
    with pytest.raises(ValueError, match="length is 63"):
        kernels.quantize_columns(x, None, 2, 63, True, False, dtype)


def test_the_ops_are_registered_correctly():
    ends, x, dtype = torch.tensor([1, 4], dtype=torch.int32), torch.randn(4, 70), torch.float16
    calls = {
        kernels.quantize_columns: (x, None, 2, 70, True, False, dtype),
        kernels.grouped_matmul: (*oracle.operands(4, 6, 64, "cpu"), ends, dtype),
        kernels.grouped_float_matmul: (x, torch.randn(2, 70, 3), ends, dtype),
        kernels.grouped_outer: (x, x, ends, True, True, dtype),
    }
    for op, arguments in calls.items():
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(
    "recipe", [{}, {"grad_weight": True}, {"save_int8_input": True}, {"grad_input": False}], ids=str
)
def test_an_index_gives_the_output_and_the_gradients_of_the_copied_rows(backend_device, recipe):
    x, weight, bias = (
        torch.randn(s, device=backend_device, requires_grad=True) for s in ((5, 70), (3, 20, 70), (3, 20))
    )
    index, ends = (
        torch.tensor([4, 0, 4, 1, 0, 4, 3], device=backend_device),
        groups_of([2, 0, 4], backend_device)[0],
    )
    rest, grad = (weight, None, bias, ends, Int8Config(**recipe)), torch.randn(7, 20, device=backend_device)
    outs = int8_grouped_linear(x, *rest, index=index), int8_grouped_linear(x[index], *rest)
    assert torch.equal(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out, (x, weight, bias), grad) for out in outs))
