"""The CPU backend gives the reference's bits, and no backend passes on a saturated product."""

import pytest
import torch

from precision_kit import kernels
from precision_kit._torch_private import cpu_has_vnni
from precision_kit.kernels import onednn
from precision_kit.kernels.native import library
from tests.helpers import run_python
from tests.kernels import oracle
from tests.kernels.backends import every_dtype

needs_exact_sums = pytest.mark.skipif(not onednn.is_exact(), reason="oneDNN saturates on this CPU")


@needs_exact_sums
@every_dtype
@pytest.mark.parametrize("m", [1, 16, 17, 50])
def test_few_rows_and_chunks_of_rows_are_exact(monkeypatch, dtype, m):
    monkeypatch.setattr(onednn, "_CHUNK_PER_THREAD", 1)
    arguments = (*oracle.operands(m, 33, 128, "cpu"), dtype)
    out = kernels.matmul(*arguments, "onednn")
    assert out.is_contiguous() and torch.equal(out, oracle.product(*arguments))


@needs_exact_sums
def test_an_output_in_its_products_place_can_be_changed_in_place(monkeypatch):
    from precision_kit import Int8Linear

    monkeypatch.setattr(onednn, "_CHUNK_PER_THREAD", 1)
    layer, x, gradients = Int8Linear(20, 9), torch.randn(50, 20, requires_grad=True), []
    for name in ("reference", "onednn", "onednn"):
        with kernels.int8_backend(name):
            gradients.append(torch.autograd.grad(layer(x).relu_().sum(), x)[0])
    assert all(torch.equal(gradients[0], gradient) for gradient in gradients)


def test_auto_takes_it_only_where_it_is_fast(monkeypatch):
    monkeypatch.setattr(library, "_load", lambda: "its C kernels were not compiled")
    assert (kernels.int8_backend_for("cpu") == "onednn") == (cpu_has_vnni() and onednn.is_exact())
    with torch.backends.mkldnn.flags(enabled=False):
        assert kernels.int8_backend_for("cpu") == "reference"


SATURATION = """
import torch
from precision_kit import kernels

codes, scale = torch.full((32, 128), 127, dtype=torch.int8), torch.ones(32)
saturates = torch._int_mm(codes, codes.t())[0, 0] != 127 * 127 * 128
for name in ("auto", "cublas", "onednn"):
    try:
        out = kernels.matmul(codes, scale, codes, scale, None, torch.float32, name)
    except RuntimeError as error:
        assert name == "onednn" and saturates and "ONEDNN_MAX_CPU_ISA" in str(error)
    else:
        assert (out == 127 * 127 * 128).all(), name
"""


@pytest.mark.slow
def test_no_backend_returns_saturated_sums():
    run_python("-c", SATURATION, env={"ONEDNN_MAX_CPU_ISA": "AVX2"})


def test_the_self_check_sees_saturation_on_any_cpu(monkeypatch):
    def in_pairs_of_16_bits(a, b):
        pairs = ((a.int() + 128)[:, None] * b.t().int()).unflatten(2, (-1, 2)).sum(3)
        return (pairs.clamp(-(2**15), 2**15 - 1).sum(2) - 128 * b.int().sum(0)).int()

    check = onednn._passes_self_check.__wrapped__
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: a.int() @ b.int())
    assert check(True)
    monkeypatch.setattr(torch, "_int_mm", in_pairs_of_16_bits)
    assert not check(True)
