"""Uses of private torch names, for jobs that torch has no public way to do.

Each has a test in tests/test_torch_private.py that fails if torch drops the name or changes its meaning.
"""

import functools
from collections.abc import Callable

import torch
from torch.autograd import forward_ad


def inside_func_transform() -> bool:
    """Whether `vmap`, `grad` or another transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: run `callback` when this backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which in torch 2.9 to 2.11 is true under any `torch.compile` too."""
    return torch.compiler.is_exporting() and torch.compiler._is_exporting_flag


def inside_forward_ad() -> bool:
    """Whether a `forward_ad.dual_level` is open. Outside one, no tensor has a tangent."""
    return forward_ad._current_level >= 0


_included_keys = torch._C._dispatch_tls_local_include_set
_INTERCEPTING_KEYS = ~(
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    | torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
).raw_repr()  # type: ignore[attr-defined]


def ops_are_intercepted() -> bool:
    """Whether a dispatch mode, a tracer or a transform of `torch.func` must see each op of this thread."""
    return bool(_included_keys().raw_repr() & _INTERCEPTING_KEYS)  # type: ignore[attr-defined]


def saved_tensors_are_hooked() -> bool:
    """Whether `saved_tensors_hooks` are in force, as under activation checkpointing or offloading."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def viewed_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that `tensor` is a view of, or else `tensor` itself."""
    return tensor if tensor._base is None else tensor._base


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    """Whether FSDP shards this module's parameters, through the module itself or one above it."""
    return "_is_fsdp_managed_module" in module.__dict__


@functools.cache
def has_widening_mm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `torch.mm(a, b, out_dtype=torch.float32)` takes 16-bit matrices of `dtype` on `device`."""
    if device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] < 8:
        return False
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm.dtype", key)


def cpu_has_vnni() -> bool:
    """Whether the CPU has AVX512-VNNI. Without it, `torch._int_mm` is a plain loop."""
    return torch.cpu._is_vnni_supported()
