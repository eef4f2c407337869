"""The product that quantizes its own input has the bits of the quantizer and the GEMM."""

import pytest
import torch

from precision_kit.kernels import ops, tiles
from tests.kernels import oracle
from tests.kernels.backends import launcher_on

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def arguments_for(device, rows, length, dtype, rotate, scaled, n=70):
    x = torch.randn(rows, length + 16) * torch.logspace(-2, 2, rows)[:, None]
    x[:, length - 1] *= 30  # The largest value is in the last step.
    input_scale = torch.rand(length, device=device) + 0.5 if scaled else None
    weight = oracle.operands(1, n, -(-length // 64) * 64, device, dtype if scaled else None)[2:]
    return x.to(device, dtype)[:, :length], rotate, input_scale, *weight, dtype


def apart(x, rotate, input_scale, *rest):
    """The backend's own quantizer, which `test_ops.py` holds to float64, and then the exact product."""
    return oracle.product(*ops.RegisteredOps(None).quantize(x, rotate, False, input_scale), *rest)


@pytest.mark.parametrize(
    "case",
    [(1, 4096, BF16, 1, False), (3, 4096 + 259, FP16, 1, True), (16, 59, FP32, 0, False),
     (2, 4096 + 512, BF16, 256, False), (5, 128, FP32, 16, True), (2, 4096 + 128, FP32, 16, True),
     (17, 64, BF16, 1, False)],
    ids=str,
)  # fmt: skip
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_op_has_the_bits_of_the_two_ops(backend_device, case):
    arguments = arguments_for(backend_device, *case)
    assert torch.equal(ops.quantize_matmul(*arguments).cpu(), apart(*arguments))


@pytest.mark.parametrize("number", [0, 1])
def test_each_tile_with_several_to_a_program(triton_device, number):
    from precision_kit.kernels.triton import few_rows

    launcher, arguments = (
        launcher_on(triton_device, 1),
        arguments_for(triton_device, 3, 4300, BF16, 1, False, 133),
    )
    out = few_rows.quantize_matmul(launcher, *arguments, tiles.few_rows_tiles(launcher.target.arch)[number])
    assert torch.equal(out.cpu(), apart(*arguments))


def test_a_row_that_is_not_finite_or_zero_touches_no_other(backend_device):
    x, *rest = arguments_for(backend_device, 4, 200, FP16, 1, False)
    x[0, 7], x[1, -1], x[2] = torch.inf, torch.nan, 0
    out = ops.quantize_matmul(x, *rest).cpu()
    assert not out[:2].isfinite().any() and not out[2].any()
    assert torch.equal(out[3:], apart(x[3:], *rest))


def test_the_op_checks_its_arguments_and_takes_no_rows():
    x, rotate, input_scale, b, *rest = arguments_for("cpu", 2, 100, FP32, 1, True)
    assert ops.quantize_matmul(x[:0], rotate, input_scale, b, *rest).shape == (0, 70)
    with pytest.raises(ValueError, match="widths differ"):
        ops.quantize_matmul(x, rotate, input_scale, b[:, :64], *rest)
    with pytest.raises(ValueError, match="ConvRot"):
        ops.quantize_matmul(x, 256, input_scale, b, *rest)
    torch.library.opcheck(
        ops.quantize_matmul, (x, rotate, input_scale, b, *rest), test_utils="test_faketensor"
    )
