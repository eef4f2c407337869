"""`AmpOptimizer` in Hugging Face accelerate."""

from precision_kit._masters import optimizer_params
from precision_kit.integrations._extras import require_extra

require_extra("accelerate")

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import (
    SCALER_NAME,
    AutocastKwargs,
    DistributedType,
    convert_outputs_to_fp32,
    get_mixed_precision_context_manager,
    parse_flag_from_env,
)
from accelerate.utils.operations import ConvertOutputsToFp32
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_kit import AmpOptimizer
from precision_kit.integrations._optimizers import (
    AmpOptimizers,
    refuse_engine,
    refuse_experts,
    refuse_masters,
)

__all__ = ["AmpAccelerator"]

_DTYPE = "_precision_kit_autocast"
_LAUNCHER = "(or that option of accelerate launch)"


def _check_engines(deepspeed: bool, megatron_lm: bool, fsdp_version: int | None) -> None:
    if deepspeed:
        raise refuse_engine("DeepSpeed", f"deepspeed_plugin {_LAUNCHER}")
    if megatron_lm:
        raise refuse_engine("Megatron-LM", f"megatron_lm_plugin {_LAUNCHER}")
    if fsdp_version == 1:
        raise ValueError(
            "FSDP1 hides which parameters are shards, so ranks would clip and skip steps differently. Use "
            f"FSDP2: set fsdp_version=2 in the FSDP settings {_LAUNCHER}."
        )


def _optimizers_for(amp: Mapping[str, Any] | None, mixed_precision: str, setting: str) -> AmpOptimizers:
    """Reconcile `amp` with accelerate's `mixed_precision`, which the user turned on with `setting`."""
    if mixed_precision not in ("no", "bf16"):
        own = "GradScaler, and the loss would be scaled twice" if mixed_precision == "fp16" else "autocast"
        raise ValueError(
            f"{setting} turns on the framework's own {own}. Remove it: the precision is set by "
            "amp={'dtype': ...}, and follows the weights by default."
        )
    optimizers = AmpOptimizers(amp, torch.bfloat16 if mixed_precision == "bf16" else None)
    if mixed_precision == "bf16" and optimizers.dtype != torch.bfloat16:
        raise ValueError(
            f"{setting} conflicts with amp={{'dtype': {optimizers.dtype}}}: turn one of them off."
        )
    return optimizers


@dataclasses.dataclass
class _Autocast(AutocastKwargs):
    """accelerate passes these fields to `torch.autocast`, round each prepared model's `forward`."""

    dtype: torch.dtype | None = None


def _remove_autocast(model: nn.Module, dtype: torch.dtype) -> None:
    """Take off the autocast of an earlier `prepare`. It would lie inside the new one, and so overrule it."""
    attributes = vars(model)
    outermost = getattr(attributes.get("forward"), "__func__", attributes.get("forward"))
    if "_original_forward" in attributes:
        if isinstance(getattr(outermost, "__wrapped__", None), ConvertOutputsToFp32):
            attributes["forward"] = attributes.pop("_original_forward")
        elif attributes.get(_DTYPE, dtype) != dtype:
            raise ValueError(
                f"This model was prepared to compute in {attributes[_DTYPE]}, and its forward has been "
                f"wrapped since, so it cannot be changed to {dtype}. Keep the dtype, or build it again."
            )


class _PreparedOptimizer(AcceleratedOptimizer):
    """What `prepare` returns for an optimizer. Its `optimizer` is the `AmpOptimizer`.

    Attributes:
        keep_gradients: Whether the model's gradients outlast the step, which zeroes those beside a master.
    """

    keep_gradients = False

    @property
    def step_was_skipped(self) -> bool:
        return self.optimizer.step_was_skipped

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        weights = self.optimizer.model_parameters() if self.keep_gradients else ()
        kept = [(weight, weight.grad.clone()) for weight in weights if weight.grad is not None]
        super().step(closure)  # This frame tells AmpOptimizer that it is not bare.
        for weight, grad in kept:
            weight.grad = grad


class AmpAccelerator(Accelerator):
    """An `Accelerator` whose `prepare` wraps each optimizer in an `AmpOptimizer`. They share a loss scale.

    Args:
        *args: `Accelerator`'s positional arguments.
        **kwargs: Its keyword arguments.
        amp: `AmpOptimizer`'s keyword arguments. `dtype` is bfloat16 under `mixed_precision="bf16"`, and
            otherwise follows the weights.

    Raises:
        ValueError: For `mixed_precision="fp16"` or "fp8", DeepSpeed, FSDP1 and Megatron-LM.

    Example:
        >>> from precision_kit.integrations.accelerate import AmpAccelerator
        >>> accelerator = AmpAccelerator(amp={"max_grad_norm": 1.0})
        >>> model = torch.nn.Linear(4, 1).half()
        >>> model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        >>> accelerator.backward(model(torch.ones(4, device=accelerator.device)).square().mean())
        >>> optimizer.step()
    """

    def __init__(self, *args: Any, amp: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        # The checks come first, because accelerate keeps its settings for the life of the process.
        given = inspect.signature(Accelerator).bind(*args, **kwargs).arguments
        fsdp = given.get("fsdp_plugin")
        _check_engines(
            any(map(given.get, ("deepspeed_plugin", "deepspeed_plugins")))
            or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"),
            given.get("megatron_lm_plugin") is not None,
            getattr(fsdp, "fsdp_version", None),
        )
        precision = str(given.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION", "no"))
        _optimizers_for(amp, precision, f"mixed_precision={precision!r}")
        super().__init__(*args, **kwargs)
        self._use(_optimizers_for(amp, self.mixed_precision, f"mixed_precision={self.mixed_precision!r}"))

    def _use(self, optimizers: AmpOptimizers) -> None:
        """All that this class adds to a built `Accelerator`."""
        _check_engines(
            self.distributed_type == DistributedType.DEEPSPEED,
            self.distributed_type == DistributedType.MEGATRON_LM,
            1 if self.distributed_type == DistributedType.FSDP and not self.is_fsdp2 else None,
        )
        if self.scaler_handler is not None:
            raise ValueError(
                "GradScalerKwargs sets up a GradScaler, which is not used here. Pass its settings as "
                "amp={'loss_scale': pk.LossScaler(...)}."
            )
        self._amp = optimizers
        self._known_models: list[nn.Module] = []
        self._unwrapped: list[_PreparedOptimizer] | None = None  # A list while `prepare` runs.
        self._follow()

    def _follow(self, *parts: object) -> None:
        """Set up autocast for the dtype that these models and optimizers call for."""
        self._amp.follow(*parts)
        self.native_amp = self._amp.dtype != torch.float32
        self.autocast_handler: AutocastKwargs = self._with_dtype(self.autocast_handler)

    def _with_dtype(self, handler: AutocastKwargs | None) -> _Autocast:
        handler = handler or AutocastKwargs()
        dtype = None if self.mixed_precision == "bf16" else self._amp.dtype  # accelerate passes bf16 itself.
        return _Autocast(handler.enabled, bool(handler.cache_enabled), dtype)

    @contextlib.contextmanager
    def autocast(self, autocast_handler: AutocastKwargs | None = None) -> Iterator[None]:
        """A context for work outside the prepared models, such as a loss, in `amp`'s dtype."""
        with super().autocast(self._with_dtype(autocast_handler or self.autocast_handler)):
            yield

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """As `Accelerator.prepare`. The `optimizer` of each returned optimizer is its `AmpOptimizer`."""
        models = [arg for arg in args if isinstance(arg, nn.Module)]
        self._follow(*args)
        for model in models if self.is_fsdp2 else ():
            self._admit(model, replicated=True)
        # Optimizers are wrapped last, because accelerate may yet move, cast or shard their parameters.
        waiting: list[_PreparedOptimizer] = []
        self._unwrapped = waiting
        try:
            result = super().prepare(*args, **kwargs)
        finally:
            self._unwrapped = None
        for prepared in waiting:
            self._wrap(prepared)
        if self.is_fsdp2 and self.native_amp and self.mixed_precision == "no":
            # Under FSDP2 accelerate adds no autocast. For its own `mixed_precision` it has FSDP2 cast.
            for model in models:
                self._add_autocast(model)
        return result

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        self._follow(model)
        bare = self._admit(model, replicated=not evaluation_mode)
        prepared = super().prepare_model(model, device_placement, evaluation_mode)
        if self.native_amp and "_original_forward" not in vars(model) and not self.is_fsdp2:
            self._add_autocast(bare)  # accelerate leaves a model alone that any accelerator has prepared.
        return prepared

    def _admit(self, model: nn.Module, replicated: bool) -> nn.Module:
        """Get a model ready for accelerate to prepare, and return it without its wrappers."""
        if replicated and self.num_processes > 1:
            refuse_experts(model, "accelerate")
        bare = self.unwrap_model(model, keep_torch_compile=False)
        for each in {model, bare}:
            _remove_autocast(each, self._amp.dtype)
            vars(each)[_DTYPE] = self._amp.dtype
        self._amp.used_dtypes.add(self._amp.dtype)
        if model not in self._known_models:
            self._known_models.append(model)
        return bare

    def _add_autocast(self, model: nn.Module) -> None:
        if "_original_forward" not in vars(model):
            autocast = get_mixed_precision_context_manager(True, self.autocast_handler)
            forward = model.forward
            function = convert_outputs_to_fp32(autocast(getattr(forward, "__func__", forward)))
            bound = MethodType(function, forward.__self__) if inspect.ismethod(forward) else function
            vars(model).update(_original_forward=forward, forward=bound)

    def _model_of(self, optimizer: Optimizer) -> nn.Module | None:
        """What the optimizer trains, for the names in messages and for the BatchNorm guard."""
        own = set(optimizer_params(optimizer))
        models = [model for model in self._known_models if not own.isdisjoint(model.parameters())]
        return nn.ModuleList(models) if len(models) > 1 else next(iter(models), None)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        if isinstance(optimizer, _PreparedOptimizer):  # Again, after `free_memory`.
            if isinstance(optimizer.optimizer, AmpOptimizer) and self._amp.find(optimizer.optimizer) is None:
                self._amp.members.append(optimizer.optimizer)
                self.scaler = self._amp.scaler_view
            return super().prepare_optimizer(optimizer, device_placement)
        if isinstance(optimizer, AcceleratedOptimizer):
            raise ValueError("This optimizer was prepared by another Accelerator: pass the plain one.")
        if hasattr(optimizer, "fused_backward"):
            raise ValueError(
                f"{type(optimizer).__name__} updates the weights during the backward pass, before their "
                "gradients can be unscaled or checked. Use an optimizer that updates in step()."
            )
        self._follow(optimizer)
        self._amp.check(optimizer)
        self._check_sharding(optimizer)
        self.scaler = None  # accelerate would have the new optimizer drive it, as a GradScaler.
        prepared = super().prepare_optimizer(optimizer, device_placement)
        self.scaler, prepared.__class__ = self._amp.scaler_view, _PreparedOptimizer
        if self._unwrapped is None:
            self._wrap(prepared)
        else:
            self._unwrapped.append(prepared)
        return prepared

    def _wrap(self, prepared: _PreparedOptimizer) -> None:
        prepared.optimizer = self._amp.wrap(prepared.optimizer, self._model_of(prepared))
        self.scaler = self._amp.scaler_view
        self._check_sharding(prepared.optimizer)

    def _check_sharding(self, optimizer: Optimizer) -> None:
        if self.is_fsdp2:
            refuse_masters(optimizer, "With FSDP2, accelerate")

    def prepare_scheduler(self, scheduler: Any) -> AcceleratedScheduler:
        """As `Accelerator.prepare_scheduler`. It waits when its own optimizer has skipped a step."""
        prepared = super().prepare_scheduler(scheduler)
        own = getattr(prepared.scheduler, "optimizer", None)
        prepared.optimizers = [
            each
            for each in prepared.optimizers
            if own in (each, each.optimizer, *getattr(each.optimizer, "optimizers", ()))
        ] or prepared.optimizers
        return prepared

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """As `Accelerator.load_state`. A state that was saved without a loss scale loads too."""
        folders: list[str] = []
        self.scaler = None  # accelerate would insist on the scale's file.
        try:
            with self.register_load_state_pre_hook(lambda _, folder: folders.append(folder)):
                super().load_state(*args, **kwargs)
        finally:
            self.scaler = self._amp.scaler_view
        if self.scaler is not None and os.path.exists(path := os.path.join(folders[0], SCALER_NAME)):
            self.scaler.load_state_dict(torch.load(path, weights_only=True))

    def end_training(self) -> None:
        """As `Accelerator.end_training`. It warns if every step was skipped."""
        self._amp.report_idle_run()
        super().end_training()

    def free_memory(self, *objects: Any) -> Any:
        self._amp.members, self._known_models = [], []
        return super().free_memory(*objects)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """As `Accelerator.backward`, with the loss scale. Micro-batches sum in fp32."""
        with torch.autocast(loss.device.type, enabled=False):
            self._amp.scale(loss / self.gradient_accumulation_steps).backward(**kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Put the true gradients on the model, to read or edit, for one optimizer, a list or all."""
        chosen = self._amp.members if optimizer is None else optimizer
        for each in chosen if isinstance(chosen, list | tuple) else [chosen]:
            member = self._amp.find(each.optimizer if isinstance(each, AcceleratedOptimizer) else each)
            if member is None:
                raise ValueError(f"This {type(each).__name__} has not been prepared: pass it to prepare().")
            member.unscale_(weights=True)

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """Unscale, clip, and return the true norm. `amp={"max_grad_norm": ...}` clips at less cost."""
        return self._amp.clip_by_norm(_listed(parameters), max_norm, norm_type)

    def clip_grad_value_(self, parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
        """Unscale and clamp. A step that had overflowed is still skipped."""
        self._amp.clip_by_value(_listed(parameters), clip_value)


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)
