"""The kernel for gradient norms on GPUs with almost no fp64, against float64."""

import math

import pytest
import torch
from torch import nn

import precision_kit as pk
from precision_kit.kernels import gpu_norms
from tests.kernels.backends import every_dtype


@every_dtype
def test_the_norms_have_the_range_of_fp64(triton_device, dtype):
    limits = torch.finfo(dtype)
    scales = [limits.max / 8, 1, limits.tiny, limits.tiny * limits.eps * 4]
    scales += [] if dtype == torch.float16 else [2.0**power for power in (-75, -63, -40, -35, 54, 60, 64)]
    tensors = [(torch.randn(1500).clamp(-4, 4) * scale).to(triton_device, dtype) for scale in scales]
    tensors += [torch.randn(size).to(triton_device, dtype)[1:] for size in (2, 65_537, 140_000)]
    tensors += [torch.tensor([0, x], device=triton_device, dtype=dtype) for x in (0, -math.inf, math.nan)]
    expected = torch.stack([tensor.cpu().double().norm() for tensor in tensors])
    actual = gpu_norms.l2_norms(tensors).cpu()
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.fixture
def clip(triton_device, monkeypatch):
    """The norm that clipping finds for a gradient of (3, 4), where the kernel is wanted."""
    monkeypatch.setattr(gpu_norms, "_is_wanted_on", lambda device: True)
    monkeypatch.setattr(gpu_norms, "_failures", {})
    monkeypatch.setattr(gpu_norms, "_retries", gpu_norms.Retries())
    monkeypatch.setattr(gpu_norms, "ops_are_intercepted", lambda: False)
    monkeypatch.setattr("precision_kit.clipping.norms.native", gpu_norms)  # The interpreter's are on a CPU.
    param = nn.Parameter(torch.zeros(2, device=triton_device))
    param.grad = torch.tensor([3.0, 4.0], device=triton_device)
    return lambda: pk.clip_grad_norm_(param, 100).item()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_clipping_takes_it_once_it_has_passed_its_check(clip, monkeypatch):
    assert clip() == 5
    real = gpu_norms.l2_norms
    monkeypatch.setattr(gpu_norms, "l2_norms", lambda tensors: 2 * real(tensors))
    assert clip() == 10


def test_a_wrong_kernel_is_not_used(clip, monkeypatch):
    from precision_kit.kernels.triton import norms

    monkeypatch.setattr(norms, "l2_norms", lambda launcher, tensors: torch.ones(len(tensors)).double())
    with pytest.warns(RuntimeWarning, match="torch's slower sum"):
        assert clip() == 5
