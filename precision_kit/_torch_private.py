"""Uses of private torch names, for jobs that torch has no public way to do.

Each has a test in tests/test_torch_private.py that fails if torch drops the name or changes its meaning.
"""

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any, BinaryIO, TypeVar
from typing import Any, BinaryIO

import torch
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])


def inside_func_transform() -> bool:
    """Whether `vmap`, `grad` or another transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: run `callback` when this backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def archive_offsets(file: BinaryIO) -> dict[str, int]:
    """Where torch's reader finds each record of a `torch.save` archive. Raises RuntimeError if damaged."""
    file.seek(0)
    reader = torch._C.PyTorchFileReader(file)
    return {name: reader.get_record_offset(name) for name in reader.get_all_records()}  # type: ignore[attr-defined]


def default_store() -> "torch.distributed.Store":
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def process_group_timeout() -> float:
    """The seconds for which a collective of the default process group may wait."""
    group: Any = torch.distributed.group.WORLD
    options = getattr(group._get_backend(group._device_types[0]), "options", None)  # MPI has none.
    return (options._timeout if options else default_store().timeout).total_seconds()  # type: ignore[attr-defined]


def make_next_iterator_without_draws(loader: Any) -> None:
    """Have a `DataLoader` leave torch's global generator as it was when it next makes an iterator."""

    def once() -> Any:
        del loader._get_iterator
        with torch.random.fork_rng(devices=[]):
            return loader._get_iterator()

    loader._get_iterator = once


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


def archive_offsets(file: BinaryIO) -> dict[str, int]:
    """Where torch's reader finds each record of a `torch.save` archive. Raises RuntimeError if damaged."""
    file.seek(0)
    reader = torch._C.PyTorchFileReader(file)
    return {name: reader.get_record_offset(name) for name in reader.get_all_records()}  # type: ignore[attr-defined]


def is_forward_pass(frame: FrameType | None) -> bool:
    """Whether `frame` runs as part of a module's forward pass, or of its recomputation by a checkpoint.

    A module's hooks do not, and nor do torch's own utilities, such as `parametrize`.
    """
    callee = None
    while frame is not None:
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
        if name == "forward" or module == "torch.utils.checkpoint":
            return True
        if callee is None and module.startswith("torch."):
            return False
        if module == "torch.nn.modules.module" and name in (
            "_call_impl",
            "inner",
        ):  # `inner` also runs hooks.
            return name == "_call_impl" or callee is getattr(frame.f_locals["forward_call"], "__code__", None)
        callee, frame = frame.f_code, frame.f_back
    return False


def run_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its import of the compiler, which takes a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def map_tensors(cls: type[torch.Tensor], function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree`, a nest of tuples, lists and dicts, with `function` applied to each instance of `cls` in it."""
    return torch.utils._pytree.tree_map_only(cls, function, tree)
