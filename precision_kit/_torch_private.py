"""Uses of private torch names, for jobs that torch has no public way to do.

Each has a test in tests/test_torch_private.py that fails if torch drops the name or changes its meaning.
That file also lists and tests the few names that other modules use directly: methods that a subclass must
override, and what a wrapper would slow down. A name that is only bound here costs no Python call.
"""

import contextlib
import copy
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.distributed.algorithms.join import Joinable
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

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
    backend = group._get_backend(group._device_types[0])
    if backend.name() in ("gloo", "nccl") or hasattr(backend, "options"):  # MPI has none.
        return backend.options._timeout.total_seconds()
    return default_store().timeout.total_seconds()  # type: ignore[attr-defined]


def make_next_iterator_without_draws(loader: Any, own_state: Tensor | None = None) -> None:
    """Have a `DataLoader`'s next iterator leave torch's generator as it was, and its own at `own_state`."""

    def once() -> Any:
        del loader._get_iterator
        with torch.random.fork_rng(devices=[]):
            iterator = loader._get_iterator()
        if own_state is not None and loader.generator is not None:
            loader.generator.set_state(own_state)
        return iterator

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


def viewed_tensor(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else `tensor` itself."""
    return tensor if tensor._base is None else tensor._base


def is_managed_by_fsdp(module: nn.Module) -> bool:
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


def map_tensors(cls: type[Tensor], function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree`, a nest of tuples, lists and dicts, with `function` applied to each instance of `cls` in it."""
    return torch.utils._pytree.tree_map_only(cls, function, tree)


def not_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable` as a decorator that does not import the compiler until the first call."""
    return cast(_Function, torch._disable_dynamo(function))


def version_of(tensor: Tensor) -> int:
    """A count that in-place ops raise, except through `.data` and in some of CUDA's foreach kernels."""
    return tensor._version


def after_all_backward_callbacks(callback: Callable[[], None]) -> None:
    """From a hook: run `callback` after the callbacks with which DDP and FSDP end this backward pass."""
    after_backward(lambda: after_backward(callback))


def inside_reentrant_backward() -> bool:
    """From a tensor's hook: whether a custom Function, such as a reentrant checkpoint, started this pass."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_globals.get("__name__") == "torch.autograd.function" for frame in frames)


SCHEDULER_MARK = "_wrapped_by_lr_sched"
"""The attribute by which a scheduler knows the wrapper that it has put round `optimizer.step`."""


def note_step_attempt(optimizer: Optimizer) -> None:
    """Keep a scheduler on this optimizer from warning of the wrong order after a skipped step."""
    vars(optimizer)["_opt_called"] = True


def step_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    """Every hook that runs before or after this optimizer's step, the global ones included."""
    module = sys.modules[Optimizer.__module__]
    tables = (
        module._global_optimizer_pre_hooks,
        module._global_optimizer_post_hooks,
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
    )
    return [hook for table in tables for hook in table.values()]


def state_dict_hooks(optimizer: Optimizer, event: str) -> list[Callable[..., Any]]:
    """The hooks of `register_<event>_hook`, where `event` is "state_dict_pre", for example."""
    return list(getattr(optimizer, f"_optimizer_{event}_hooks").values())


JOIN_CONFIG = "_join_config"
"""The attribute in which `Join` leaves its settings on each object that it is given."""


def join_config(joinable: object) -> Any:
    """What the last `Join` over `joinable` set: `enable`, `throw_on_early_termination` and so on, or None."""
    # Any other object, such as an optimizer under `amp`, has no config until a `Join` gives it one.
    known = Joinable in type(joinable).__mro__ or hasattr(joinable, JOIN_CONFIG)
    config = getattr(joinable, JOIN_CONFIG) if known else None
    return config if config is not None and config.enable else None


class FsdpGroup(NamedTuple):
    """Parameters that FSDP2 reduces together, and how it treats the coming backward pass."""

    params: list[Tensor]
    reduces: bool  # False while its gradient sync is off.
    finishes: bool  # Whether the pass waits for the reduction before it ends.
    reduce_dtype: torch.dtype | None


def fsdp_groups() -> Iterator[FsdpGroup]:
    """The groups of every live module that went through `fully_shard`."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    states: list[Any] = [reference() for reference in _module_state_mapping.values()]
    for state in (state for state in states if isinstance(state, FSDPState)):
        # Older releases of torch have at most one group for a module.
        groups = (
            state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        )
        for group in filter(None, groups):
            yield FsdpGroup(
                [param.sharded_param for param in group.fsdp_params],
                group.reduce_grads and group.all_reduce_grads,
                state._state_ctx.is_last_backward,
                group.mp_policy.reduce_dtype,
            )


jit_tracing_state = torch._C._get_tracing_state
"""None, unless `torch.jit` is tracing. Unlike `torch.jit.is_tracing`, it costs no Python call."""


# Tensors

make_wrapper_subclass = Tensor._make_wrapper_subclass
"""Makes an instance of a tensor subclass that has a shape, a dtype and a device, but no values."""

without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
"""A context in which torch's functions do not call a tensor subclass's `__torch_function__`."""

update_scale_ = torch._amp_update_scale_
"""`GradScaler`'s rule as one op: `(scale, clean_steps, found_inf, growth, backoff, interval)`."""


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values of a sparse tensor. Unlike `values()`, this takes an uncoalesced one too."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def local_chunks(dtensor: Any) -> list[Any]:
    """The `offsets` and `sizes` of each block that this rank holds of a DTensor."""
    return dtensor.__create_chunk_list__()


def compiler_is_imported() -> bool:
    """Whether anything can have been compiled yet. Asking the compiler would import it, which is slow."""
    return "torch._dynamo" in sys.modules


@contextlib.contextmanager
def keeping_queued_seeds() -> Iterator[None]:
    """Undo the block's seeding of CUDA. Until CUDA starts, its state is a queue of the seeds to come."""
    queue = torch.cuda._lazy_seed_tracker
    before = dict(vars(queue))
    try:
        yield
    finally:
        vars(queue).update(before)
        if torch.cuda.is_initialized():
            torch.cuda.seed_all()
            for seed_devices, _ in filter(None, queue.get_calls()):
                seed_devices()


# Modules

COMPILED_CHILD, CHECKPOINTED_CHILD = "_orig_mod", "_checkpoint_wrapped_module"
"""The names under which `torch.compile` and `checkpoint_wrapper` keep the module that they wrap."""

EXTRA_STATE_KEY = "_extra_state"
"""The last part of the state-dict key for the result of a module's `get_extra_state`."""

ASSIGN_FLAG = "assign_to_params_buffers"
"""The key that `load_state_dict(assign=True)` adds to each module's metadata."""

REPLICATE_METHOD = "_replicate_for_data_parallel"
"""The method with which `nn.DataParallel` copies a module for another device."""

_CALL_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
)


def is_batch_norm(module: nn.Module) -> bool:
    """Whether this is a BatchNorm of any dimension, `SyncBatchNorm` and the lazy ones included."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def has_own_convolution(module: Any, plain_classes: Sequence[Any]) -> bool:
    """Whether a convolution overrides the method to which `forward` passes its input and its weight."""
    return not any(type(module)._conv_forward is plain._conv_forward for plain in plain_classes)


def child_modules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """A module's children by name. Unlike `named_children`, this lists a shared one under each name."""
    return module._modules


def convert_tensors(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter, gradient and buffer by `function` of it, in the way that `half()` does."""
    module._apply(function)


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """The module's own table of forward pre-hooks. Deleting an entry removes that hook."""
    return module._forward_pre_hooks


def move_hooks(old: nn.Module, new: nn.Module) -> None:
    """Give `new` the forward and backward hooks of `old`. Their handles still remove them."""
    for name in _CALL_HOOK_TABLES:
        getattr(old, name).update(getattr(new, name))
        setattr(new, name, getattr(old, name))
    if old._is_full_backward_hook is not None:
        new._is_full_backward_hook = old._is_full_backward_hook


def copy_as_class(module: nn.Module, cls: type[nn.Module]) -> Any:
    """An instance of `cls` with the attributes, children, hooks and mode of `module`, which is unchanged."""
    new = object.__new__(cls)
    vars(new).update(nn.Module.__getstate__(module))
    for table in ("_parameters", "_buffers", "_modules"):
        vars(new)[table] = dict(vars(module)[table])
    return new


def copy_for_loading(module: nn.Module, replace: Callable[[Tensor], Tensor]) -> nn.Module:
    """A copy of a model with `replace(t)` for each tensor `t`. Loading into it leaves the model alone."""
    twin = object.__new__(type(module))
    vars(twin).update(
        {k: copy.copy(v) if type(v) in (dict, list, set) else v for k, v in vars(module).items()}
    )
    vars(twin).update(
        _parameters={name: None if t is None else replace(t) for name, t in module._parameters.items()},
        _buffers={name: None if t is None else replace(t) for name, t in module._buffers.items()},
        _modules={n: None if m is None else copy_for_loading(m, replace) for n, m in module._modules.items()},
        _load_state_dict_pre_hooks={
            key: functools.partial(hook.hook, twin) if _is_given_its_module(hook) else hook
            for key, hook in cast(Any, module._load_state_dict_pre_hooks).items()
        },
    )
    return twin


def _is_given_its_module(hook: object) -> bool:
    return isinstance(hook, nn.modules.module._WrappedHook) and hook.with_module


def state_metadata(state: object) -> dict[str, Any] | None:
    """Each module's version and the like, by name, if `state` came from `Module.state_dict`."""
    return state._metadata if hasattr(state, "_metadata") else None


def set_state_metadata(state: Any, metadata: Mapping[str, Any]) -> None:
    """Attach to an `OrderedDict` the metadata that `load_state_dict` passes to each module."""
    state._metadata = metadata


# DistributedDataParallel


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward pass is running, if any."""
    return DistributedDataParallel._get_active_ddp_module()


def forward_without_reducer(ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    """Run the wrapped module so that `running_ddp` sees the wrapper, but DDP reduces no gradient."""
    return ddp._run_ddp_forward(*args, **kwargs)


def hide_from_ddp(module: nn.Module, names: Sequence[str]) -> None:
    """Have DDP neither broadcast nor reduce these parameters and buffers, nor those hidden before."""
    hidden = {*names}
    if hasattr(module, "_ddp_params_and_buffers_to_ignore"):
        hidden.update(cast(Any, module._ddp_params_and_buffers_to_ignore))
    # DDP spells a parameter of the root module ".name" in one place and "name" in another.
    hidden |= {f".{name}" for name in hidden if "." not in name}
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, sorted(hidden))


# Optimizers and schedulers

INNER_STATES_KEY = "_schedulers"
"""The key under which `SequentialLR` and `ChainedScheduler` save the states of their parts."""

NOT_BY_GROUP_KEYS = ("_milestones", "_schedule_phases")
"""The lists in the states of torch's schedulers that do not have one item for each parameter group."""


def inner_schedulers(scheduler: object) -> Sequence[Any]:
    """The parts of a `SequentialLR` or a `ChainedScheduler`. Other schedulers have none."""
    has_parts = isinstance(scheduler, lr_scheduler.SequentialLR | lr_scheduler.ChainedScheduler)
    return cast(Any, scheduler)._schedulers if has_parts else ()


def step_without_hooks(cls: type[Optimizer]) -> Callable[..., Any]:
    """A class's own `step`. Once the class has an instance, torch wraps that to run the step hooks."""
    step: Any = cls.step
    return step.__wrapped__ if hasattr(step, "hooked") else step


STATE_DICT_HOOK_TABLES = tuple(
    f"_optimizer_{event}_{when}_hooks"
    for event in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
)
STEP_HOOK_TABLES = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
"""With the tuple above, the attributes in which an optimizer keeps its hooks."""
