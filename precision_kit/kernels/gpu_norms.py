"""Gradient norms on a GPU that has almost no fp64 units: whether our kernel can take them, and its call."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from precision_kit._tensors import PLAIN_TYPES, has_memory, is_capturing
from precision_kit._torch_private import ops_are_intercepted
from precision_kit._warnings import FallbackWarning, warn_caller
from precision_kit.kernels.arithmetic import FLOAT_DTYPES
from precision_kit.kernels.checks import MismatchError
from precision_kit.kernels.selection import why_unavailable
from precision_kit.kernels.tuning import Retries, verdict_of

_FAST_FP64 = ((8, 0), (9, 0), (10, 0))  # On these, torch's sum in fp64 keeps up with the memory.

_failures: dict[tuple[torch.device, torch.dtype], str | None] = {}
_retries = Retries()


@functools.cache
def _is_wanted_on(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) not in _FAST_FP64
        and why_unavailable("triton", device) is None
    )


def check(device: torch.device, dtype: torch.dtype) -> None:
    """Raise a MismatchError unless the kernel has fp64's norms, at each scale and at an odd address."""
    from precision_kit.kernels.triton import norms
    from precision_kit.kernels.triton.launcher import CheckingLauncher

    generator, limits = torch.Generator().manual_seed(0), torch.finfo(dtype)
    values = torch.rand(norms.CHUNK + 1100, generator=generator, dtype=torch.float32, device="cpu")
    tensors = [(values * scale).to(device, dtype) for scale in (1, limits.max, limits.tiny)]
    tensors.append(tensors[0][1:1500])
    expected = torch.stack([tensor.cpu().double().norm() for tensor in tensors])
    actual = norms.l2_norms(CheckingLauncher(device), tensors).cpu()
    if not torch.allclose(actual, expected, rtol=1e-5, atol=0):
        raise MismatchError(f"it gives {actual.tolist()} for {expected.tolist()}")


def fit(tensors: Sequence[Tensor]) -> bool:
    """Whether `l2_norms` should take these tensors, which share a device and a dtype and are not empty."""
    key = device, dtype = tensors[0].device, tensors[0].dtype
    if torch.compiler.is_compiling() or ops_are_intercepted() or dtype not in FLOAT_DTYPES:
        return False
    if not _is_wanted_on(device) or not set(map(type, tensors)).issubset(PLAIN_TYPES):
        return False
    # A CUDA graph would outlive the table of addresses that it copies.
    if is_capturing(device) or not all(map(has_memory, tensors)):
        return False

    def decide() -> None:
        _failures[key] = failure = verdict_of(lambda: check(device, dtype))
        if failure:
            message = f"Gradient norms on {device} will use torch's slower sum, not our kernel: {failure}."
            warn_caller(message, FallbackWarning)

    if key not in _failures:
        _retries.attempt(key, "The check of the gradient norm's kernel", decide)
    return key in _failures and _failures[key] is None


def l2_norms(tensors: Sequence[Tensor]) -> Tensor:
    """An fp64 vector with the norm of each contiguous tensor."""
    from precision_kit.kernels.triton import norms
    from precision_kit.kernels.triton.launcher import Launcher

    return norms.l2_norms(Launcher(tensors[0].device), tensors)
