"""Tensors of more than 2^31 elements, and more programs than a grid's second axis may have."""

import pytest
import torch

from precision_kit import kernels
from precision_kit.kernels import tiles
from tests.kernels import oracle
from tests.kernels.backends import INTERPRETED, launcher_on

ROWS, WIDTH = 2**24 + 3, 128


@pytest.fixture
def device(triton_device, monkeypatch):
    """The interpreter runs only the program that takes a tensor's end, so the rest is never touched."""
    if not INTERPRETED:
        if torch.cuda.mem_get_info(triton_device)[0] < 30 * 2**30:
            pytest.skip("needs 30 GiB of free GPU memory")
        return triton_device
    from triton.runtime import interpreter

    call, builder = interpreter.GridExecutor.__call__, interpreter.interpreter_builder
    set_dim, set_index = builder.set_grid_dim, builder.set_grid_idx

    def last_program(executor, *args, **kwargs):
        (programs,) = executor.grid  # One axis, whose limit is 2^31 - 1.
        name = executor.fn.__name__
        if name == "zero_kernel":
            return args[0].zero_()
        executor.grid, last = (1,), 0 if name == "codes_kernel" else programs - 1  # That one runs in reverse.
        monkeypatch.setattr(builder, "set_grid_dim", lambda *_: set_dim(programs, 1, 1))
        monkeypatch.setattr(builder, "set_grid_idx", lambda *_: set_index(last, 0, 0))
        return call(executor, *args, **kwargs)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", last_program)
    return triton_device


def tall(last_rows):
    """A tensor that ends with `last_rows`. On a CPU, its other pages are never given memory."""
    shape = ROWS, *last_rows.shape[1:]
    whole = last_rows.new_zeros(shape) if last_rows.is_cuda else last_rows.new_empty(shape)
    whole[-len(last_rows) :] = last_rows
    return whole


def test_the_row_quantizer_and_its_inverse(device):
    from precision_kit.kernels.triton import one_pass

    x = torch.randn(3, WIDTH, dtype=torch.float16, device=device)
    launcher = launcher_on(device, 2**20)
    codes, scale = one_pass.quantize(launcher, tall(x), True, tiles.row_tiles(90, x.dtype)[0])
    oracle.assert_quantized(codes[-3:], scale[-3:], x, True)
    expected = kernels.dequantize(codes[-3:], scale[-3:], WIDTH, True, x.dtype, "reference")
    assert torch.equal(one_pass.dequantize(launcher, codes, scale, WIDTH, True, x.dtype)[-3:], expected)


def test_the_two_pass_quantizer(device):
    from precision_kit.kernels.triton import two_pass

    x = torch.randn(3, 64, dtype=torch.float16, device=device)
    wide = tall(torch.cat([torch.zeros_like(x), x], 1))  # The last program takes these 64 columns.
    codes, scale = two_pass.quantize(launcher_on(device, 1), wide, True, False)
    oracle.assert_quantized(codes[-3:, 64:].contiguous(), scale[-3:], x, True)
    del codes
    codes, _, column_codes, _, _ = two_pass.quantize_both(launcher_on(device, 1), wide, False, True)
    assert torch.equal(codes[-3:, 64:], kernels.quantize(x, False, False, "reference")[0])
    assert torch.equal(column_codes[64:, -64:], kernels.quantize(x.t(), False, False, "reference")[0])


@pytest.mark.parametrize("schedule", ["plain", "split", "tma"])
def test_the_products(device, schedule):
    from precision_kit.kernels.triton import gemm

    tile = tiles.GemmTile(64, 128, 128, 4, 3, schedule)
    a, a_scale, *rest = oracle.operands(3, WIDTH, WIDTH, device)
    out = gemm.matmul(launcher_on(device, 2**20), tall(a), tall(a_scale), *rest, torch.float16, tile)
    assert torch.equal(out[-3:].cpu(), oracle.product(a, a_scale, *rest, torch.float16))


def test_a_second_operand_of_that_size(device):
    from precision_kit.kernels.triton import gemm

    tile = tiles.GemmTile(16, 64, 128, 4, 3)
    a, a_scale, b, b_scale, _ = oracle.operands(2, 3, WIDTH, device)
    out = gemm.matmul(launcher_on(device, 1), a, a_scale, tall(b), tall(b_scale), None, torch.float16, tile)
    assert torch.equal(out[:, -3:].cpu(), oracle.product(a, a_scale, b, b_scale, None, torch.float16))
