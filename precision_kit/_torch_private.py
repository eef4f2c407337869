"""Uses of private torch names, for jobs that torch has no public way to do.

Each has a test in tests/test_torch_private.py that fails if torch drops the name or changes its meaning.
That file also lists and tests the few names that other modules use directly: methods that a subclass must
override, and what a wrapper would slow down. A name that is only bound here costs no Python call.
"""

import contextlib
import copy
import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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


def sm_carveout() -> int | None:
    """How many multiprocessors torch has been told to keep its matrix products off, if it has been."""
    return torch._C._get_sm_carveout_experimental()


def may_write(target: object) -> bool:
    """Whether a traced graph's node with this target could change a tensor in place."""
    if isinstance(target, torch._ops.OpOverload):
        return target._schema.is_mutable
    return isinstance(target, torch._ops.HigherOrderOperator)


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


def make_next_iterator_within(loader: Any, context: contextlib.AbstractContextManager[Any]) -> None:
    """Have a `DataLoader` make its next iterator inside `context`."""

    def once() -> Any:
        del loader._get_iterator
        with context:
            return loader._get_iterator()

    loader._get_iterator = once


def batches_into_epoch(loader: Any) -> int | None:
    """How many batches a `StatefulDataLoader`'s iterator has given. None if it has no epoch under way."""
    iterator = loader._iterator
    return None if iterator is None or iterator._finished else iterator._num_yielded


def has_unused_iterator(loader: Any) -> bool:
    """Whether a `StatefulDataLoader` has begun an epoch only to answer `state_dict`."""
    return loader._initial_iter_for_state_dict and batches_into_epoch(loader) == 0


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


saved_tensors_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
"""The pack and the unpack function that are in force, or None."""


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


def openmp_function(name: str) -> int | None:
    """The address of a function of the OpenMP runtime that torch's own ops use, if they use one."""
    # A library's handle also finds the symbols of those that it depends on.
    function = getattr(ctypes.CDLL(torch._C.__file__), name, None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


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


def versions_of(tensors: Iterable[Any]) -> list[int]:
    """`version_of` each tensor, or 0 for one without. Foreach ops and FSDP2 count on a DTensor's shard."""
    tensors = list(tensors)
    if not any(hasattr(cls, "_local_tensor") for cls in set(map(type, tensors))):
        with contextlib.suppress(RuntimeError):  # An inference tensor has none.
            return [tensor._version for tensor in tensors]
    return [
        0
        if tensor.is_inference()
        else tensor._version
        + (shard._version if (shard := getattr(tensor, "_local_tensor", None)) is not None else 0)
        for tensor in tensors
    ]


def inside_backward() -> bool:
    """Whether autograd has called this code, as a hook or as part of a custom Function."""
    return torch._C._current_graph_task_id() != -1


def will_accumulate(leaf: Tensor) -> bool:
    """From a leaf's hook: whether the pass adds to its `.grad`, as `torch.autograd.grad` does not."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:
        return False


def after_outermost_backward(callback: Callable[[], None]) -> None:
    """From a hook: run `callback` after DDP's and FSDP's own, when the pass and any round it have ended.

    A pass is nested if a node of another has started it, as a reentrant checkpoint does. The nodes behind
    that one run in the outer pass, so a hook on them can wait for its end.
    """
    handles: list[Any] = []

    def in_outer_pass(_: object) -> None:
        if handles:
            while handles:
                handles.pop().remove()
            after_outermost_backward(callback)

    def at_end() -> None:
        outer = torch._C._current_autograd_node()  # type: ignore[attr-defined]
        behind = [] if outer is None else [node for node, _ in outer.next_functions if node is not None]
        handles.extend(node.register_prehook(in_outer_pass) for node in behind)
        if not behind:
            callback()

    after_backward(lambda: after_backward(at_end))


def checkpointed_function(node: object) -> object:
    """What the autograd node of a reentrant checkpoint runs again, or None for any other node."""
    return getattr(node, "run_function", None)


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


def own_step_hooks(optimizer: Optimizer) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """The hooks of this optimizer alone that run before its step, and those that run after it."""
    before, after = (list(vars(optimizer).get(name, {}).values()) for name in STEP_HOOK_TABLES)
    return before, after


def run_post_hook_first(optimizer: Optimizer, handle: Any) -> None:
    """Move the hook for which `register_step_post_hook` gave this handle ahead of the others."""
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]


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


def has_flat_shards(params: Iterable[Tensor]) -> bool:
    """Whether FSDP1 has flattened any of these. Its shards are plain tensors that look whole."""
    return any([vars(p).get("_is_flat_param") or vars(p).get("_fsdp_flattened") for p in params])  # noqa: C419


class FsdpGroup(NamedTuple):
    """Parameters that FSDP2 gathers and reduces together."""

    state: Any
    group: Any

    @property
    def modules(self) -> Sequence[nn.Module]:
        return self.group.modules

    def leaves(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each sharded parameter, with the whole one that autograd sees, from the first forward pass on."""
        return [(p.sharded_param, getattr(p, "_unsharded_param", None)) for p in self.group.fsdp_params]

    def unreduced(self) -> list[Tensor]:
        """The sharded parameters for which FSDP2 holds a gradient back, since its sync is off."""
        return [
            param.sharded_param
            for param, (_, whole) in zip(self.group.fsdp_params, self.leaves(), strict=True)
            if param.unsharded_accumulated_grad is not None or (whole is not None and whole.grad is not None)
        ]

    def widen_unreduced_sums(self) -> None:
        """While the sync is off, FSDP2 sums passes in its `reduce_dtype`. If that is half, make it fp32."""
        group = self.group
        if not (group.reduce_grads and group.all_reduce_grads):
            for param in group.fsdp_params:
                dtype = getattr(param, "reduce_dtype", None) or getattr(param, "param_dtype", None)
                if (dtype or param.sharded_param.dtype) in (torch.float16, torch.bfloat16):
                    param.reduce_dtype = group._reduce_dtype = torch.float32

    def wait_for_reduction(self) -> None:
        """After a pass: FSDP2 has waited already, unless `set_is_last_backward(False)` told it not to."""
        if not self.state._state_ctx.is_last_backward and self.group.reduce_grads:
            self.group.finalize_backward()


def fsdp_groups() -> Iterator[FsdpGroup]:
    """The groups of every live module that went through `fully_shard`."""
    if "torch.distributed.fsdp" not in sys.modules:
        return
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    states: list[Any] = [reference() for reference in list(_module_state_mapping.values())]
    for state in (state for state in states if isinstance(state, FSDPState)):
        # Older releases of torch have at most one group for a module.
        groups = (
            state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        )
        yield from (FsdpGroup(state, group) for group in filter(None, groups))


jit_tracing_state = torch._C._get_tracing_state
"""None, unless `torch.jit` is tracing. Unlike `torch.jit.is_tracing`, it costs no Python call."""


# Tensors

make_wrapper_subclass = Tensor._make_wrapper_subclass
"""Makes an instance of a tensor subclass that has a shape, a dtype and a device, but no values."""

without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
"""A context in which torch's functions do not call a tensor subclass's `__torch_function__`."""

update_scale_ = torch._amp_update_scale_
"""`GradScaler`'s rule as one op: `(scale, clean_steps, found_inf, growth, backoff, interval)`."""


is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor
"""Whether these are zeros without memory, which cannot be written to. The derivative of `sgn` is such."""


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


def hidden_from_ddp(module: nn.Module) -> set[str]:
    """The names of the parameters and buffers that DDP has been told to leave alone."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def hide_from_ddp(module: nn.Module, names: Sequence[str]) -> None:
    """Have DDP neither broadcast nor reduce these parameters and buffers, nor those hidden before."""
    hidden = {*names, *hidden_from_ddp(module)}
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
