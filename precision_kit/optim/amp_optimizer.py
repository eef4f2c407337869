"""The optimizer wrapper that runs a mixed-precision step."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim import Optimizer

from precision_kit._masters import optimizer_params, weights_of
from precision_kit._modules import check_module
from precision_kit._tensors import HALF_DTYPES, is_dtensor
from precision_kit._torch_private import JOIN_CONFIG, STATE_DICT_HOOK_TABLES, STEP_HOOK_TABLES, not_compiled
from precision_kit.clipping.clip import check_max_norm
from precision_kit.clipping.layout import check_layout_options
from precision_kit.distributed import get_world_size
from precision_kit.optim import scaled_loss
from precision_kit.optim.engine import StepEngine
from precision_kit.optim.guards.frameworks import warn_if_bare
from precision_kit.optim.guards.interception import extra_methods
from precision_kit.optim.guards.other_optimizers import add_managed
from precision_kit.optim.guards.refusals import CREATE_GRAPH
from precision_kit.optim.join import CatchUp, check_join, wrappers_of
from precision_kit.optim.optimizer_list import OptimizerList
from precision_kit.optim.overflow import OverflowReport
from precision_kit.optim.scaler import LossScaler, make_scaler
from precision_kit.optim.stepper import LayoutOptions, Stepper


def _shared(name: str) -> Any:
    """An attribute of the wrapped optimizer, looked up each time because loading a state replaces it."""
    return property(
        lambda self: getattr(self._engine.optimizer, name),
        lambda self, value: setattr(self._engine.optimizer, name, value),
        doc=f"The wrapped optimizer's `{name}`.",
    )


def _as_one(optimizer: object) -> Optimizer:
    listed = list(optimizer) if isinstance(optimizer, list | tuple) and optimizer else [optimizer]
    members = []
    for each in listed:
        if not isinstance(each, Optimizer) or isinstance(each, AmpOptimizer):
            raise TypeError(
                "optimizer must be a plain torch.optim.Optimizer or a list of them, got "
                f"{type(each).__name__}: write AmpOptimizer(torch.optim.AdamW(model.parameters()), model)."
            )
        members.append(each)
    return members[0] if len(members) == 1 else OptimizerList(members)


def compute_dtype(weights: Iterable[Tensor]) -> torch.dtype:
    """The default: a model in bf16 may need its range, and any other gains fp16's precision."""
    return torch.bfloat16 if torch.bfloat16 in {weight.dtype for weight in weights} else torch.float16


def _check_loss(loss: object) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, got {type(loss).__name__}: pass it without .item().")


class AmpOptimizer(Optimizer, Joinable):
    """Adds autocast, loss scaling, fp32 masters, clipping and overflow handling to any torch optimizer.

    `backward` multiplies the loss by the *loss scale*, so that small gradients do not round to zero in
    fp16. `step` divides the gradients by it again, which gives the *true gradients*. If any of them is inf
    or NaN, the step is skipped. A *master* is an fp32 copy of an fp16 or bf16 weight. The optimizer updates
    the master, which is then rounded into the weight.

    The wrapper is an `Optimizer` itself, so a scheduler can be built on it. Public methods that only a
    wrapped optimizer has, such as `eval`, are passed on to that optimizer.

    Args:
        optimizer: The optimizer to wrap, or a list of optimizers that have different parameters. Those
            share one loss scale, one gradient norm and one state dict, and skip a step together.
            `param_groups` has all their groups.
        model: The model that is trained. With it, messages name parameters as the model does, and each
            step repairs any running statistic of BatchNorm that has become inf or NaN.
        dtype: What `autocast()` computes in: float16, bfloat16, or float32 for no autocast. None is
            bfloat16 if any weight of the model or the optimizer is, and float16 otherwise.
        loss_scale: "auto" gives a dynamic scale for float16, and none for other dtypes. A number is a
            static scale, and 1 means none. A `LossScaler` gives a dynamic scale with your own settings.
        max_grad_norm: Clip the true gradients to this L2 norm in every step. None or 0 does not clip.
        master_weights: Unless this is False, each trainable fp16 or bf16 parameter gets a master, but for
            those of a `CompactAdamW`.
        experts: Whether to "include" or "exclude" experts in the norm, as in `clip_grad_norm_`.
        expert_group: The ranks across which the experts are spread. It is needed only for experts that
            another library, such as DeepSpeed, has marked without recording those ranks.
        stage_group: The ranks that hold the other stages of a pipeline. All of them get the same norm, and
            skip a step together.

    Raises:
        ValueError: If a setting is out of range, the optimizer has no parameters or lists one twice, or
            its weights cannot be given masters or belong to FSDP1.

    Example:
        >>> model = nn.Linear(4, 1).bfloat16()
        >>> adamw = torch.optim.AdamW(model.parameters())
        >>> optimizer = pk.AmpOptimizer(adamw, model, max_grad_norm=1.0)
        >>> with optimizer.autocast():
        ...     loss = model(torch.ones(2, 4)).float().square().mean()
        >>> optimizer.backward(loss)
        >>> optimizer.step()
        >>> optimizer.zero_grad()
        >>> optimizer.step_was_skipped, optimizer.master(model.weight).dtype
        (False, torch.float32)
    """

    param_groups = _shared("param_groups")
    state = _shared("state")
    defaults = _shared("defaults")
    _has_stepped = _follows_weights = False

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        model: nn.Module | None = None,
        *,
        dtype: torch.dtype | None = None,
        loss_scale: str | float | LossScaler = "auto",
        max_grad_norm: float | None = None,
        master_weights: bool | None = None,
        experts: str = "include",
        expert_group: "dist.ProcessGroup | None" = None,
        stage_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        wrapped = _as_one(optimizer)
        if model is not None:
            check_module(model)
        self._follows_weights = dtype is None
        if dtype is None:
            own = weights_of(optimizer_params(wrapped))
            dtype = compute_dtype(own if model is None else itertools.chain(own, model.parameters()))
        if dtype not in (*HALF_DTYPES, torch.float32):
            error = ValueError if isinstance(dtype, torch.dtype) else TypeError
            raise error(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, got {dtype!r}.")
        if master_weights is not None and not isinstance(master_weights, bool):
            raise TypeError(f"master_weights must be True, False or None, got {master_weights!r}.")
        check_layout_options(experts, expert_group, stage_group)
        scaler, limit = make_scaler(loss_scale, dtype), check_max_norm("max_grad_norm", max_grad_norm)
        engine = StepEngine(wrapped, model, master_weights is not False)
        self._set_up(engine, dtype, scaler, limit, LayoutOptions(experts, expert_group, stage_group), {})

    def _set_up(
        self,
        engine: StepEngine,
        dtype: torch.dtype,
        scaler: LossScaler | None,
        max_grad_norm: float | None,
        layout_options: LayoutOptions,
        attributes: dict[str, Any],
    ) -> None:
        self._engine, self.dtype = engine, dtype
        self._stepper = Stepper(engine, scaler, max_grad_norm, layout_options)
        self._wrappers: list[Any] = []  # Weak references to the DDP models that hold the weights.
        self._find_weights()
        add_managed(self, engine)
        Joinable.__init__(self)
        # This sets up the base class without new groups. State-dict hooks run in the wrapped optimizer.
        hooks = {key: value for key, value in vars(engine.optimizer).items() if key in STATE_DICT_HOOK_TABLES}
        super().__setstate__({**attributes, **hooks})

    def __getstate__(self) -> dict[str, Any]:
        """The keys are those of release 0.1.0's pickles. Gradients, and so their record, are not kept."""
        engine, stepper = self._engine, self._stepper
        rebuilt = ("step", "_engine", "_stepper", "_weights", "_wrappers", "_has_stepped", JOIN_CONFIG)
        left_out = (*rebuilt, *STEP_HOOK_TABLES, *STATE_DICT_HOOK_TABLES)
        return {
            **{key: value for key, value in vars(self).items() if key not in left_out},
            **dict(zip(("_experts", "_expert_group", "_stage_group"), stepper.layout_options, strict=True)),
            "optimizer": engine.optimizer,
            "scaler": self.scaler,
            "_max_grad_norm": self.max_grad_norm,
            "_model": engine.model,
            "_use_masters": engine.use_masters,
            "_skips": engine.skips,
            "_guard": engine.guard,
            "_grad_norm": stepper.grad_norm,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {key: value for key, value in state.items() if key not in ("_gradients", "_warned_of_join")}
        engine = StepEngine(*map(state.pop, ("optimizer", "_model", "_use_masters", "_guard")))
        engine.skips, grad_norm = state.pop("_skips"), state.pop("_grad_norm")
        layout = LayoutOptions(
            state.pop("_experts"), state.pop("_expert_group"), state.pop("_stage_group", None)
        )
        self._set_up(
            engine, state.pop("dtype"), state.pop("scaler"), state.pop("_max_grad_norm"), layout, state
        )
        self._stepper.grad_norm = grad_norm

    def __repr__(self) -> str:
        return (
            f"AmpOptimizer(dtype={self.dtype}, loss_scale={self.loss_scale:g}, "
            f"max_grad_norm={self.max_grad_norm}, optimizer={self._engine.optimizer!r})"
        )

    def __getattr__(self, name: str) -> Any:
        members = () if name.startswith("_") else self.optimizers
        if name == "optimizer":
            raise AttributeError(f"This AmpOptimizer wraps {len(members)} optimizers: use .optimizers.")
        if not any(name in extra_methods(member) for member in members):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return functools.partial(self._pass_on, name)

    def _pass_on(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method on each optimizer that has it. The results of several come back as a list."""
        results = [getattr(each, name)(*args, **kwargs) for each in self.optimizers if hasattr(each, name)]
        return results[0] if len(results) == 1 else results

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A `GradScaler` reads this before its step, which with masters fails before it reaches ours."""
        warn_if_bare()
        return False

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """The wrapped optimizers, in the order in which they were given."""
        return self._engine.members

    @property
    def optimizer(self) -> Optimizer:
        """The wrapped optimizer. With several, this raises an AttributeError."""
        return self.optimizers[0] if len(self.optimizers) == 1 else self.__getattr__("optimizer")

    @property
    def scaler(self) -> LossScaler | None:
        """The `LossScaler`, or None without loss scaling."""
        return self._stepper.accumulation.scaler

    @scaler.setter
    def scaler(self, scaler: LossScaler | None) -> None:
        self._stepper.accumulation.use_scaler(scaler)

    @property
    def max_grad_norm(self) -> float | None:
        """The norm to which every step clips the gradients, or None. It may be set between steps."""
        return self._stepper.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        self._stepper.max_grad_norm = check_max_norm("max_grad_norm", value)

    @property
    def loss_scale(self) -> float:
        """The current loss scale, or 1.0 without loss scaling. Reading it waits for the device."""
        return 1.0 if self.scaler is None else self.scaler.get_scale()

    @property
    def grad_norm(self) -> Tensor:
        """The norm of the last step's true gradients before clipping, as a 0-d tensor."""
        return self._stepper.grad_norm.clone()

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last step found a gradient that was inf or NaN. Reading it waits for the device.

        Raises:
            NonFiniteGradientsError: If a step that a CUDA graph replays has been skipped 50 times in a row.
        """
        skips = self._engine.skips
        in_a_row = int(skips.in_a_row)
        if skips.captured:  # A replayed graph runs no Python, so this is the only place to raise.
            skips.raise_if_stuck(in_a_row, self.overflow_report)
        return in_a_row > 0

    def overflow_report(self) -> OverflowReport:
        """Explain the last skipped step. This waits for the device.

        Returns:
            Which gradients were not finite, and whether the loss was. Print it for a diagnosis.
        """
        return self._engine.report()

    @not_compiled
    def master(self, param: Tensor) -> Tensor:
        """Look up a weight's value in full precision, as a moving average of the weights needs it.

        Args:
            param: One of the model's parameters.

        Returns:
            Its fp32 master, which is not a copy, or the parameter itself if it has no master. For a half
            weight of a `CompactAdamW` it is a new tensor.
        """
        if not isinstance(param, Tensor):
            raise TypeError(f"master takes one parameter, got {type(param).__name__}: pass module.weight.")
        return self._engine.master_of(param)

    def model_parameters(self) -> list[Tensor]:
        """List the model's own parameters, for which `param_groups` may hold masters.

        Returns:
            The parameters, in the order of `param_groups`.
        """
        return weights_of(optimizer_params(self))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the wrapped optimizer. Its trainable fp16 and bf16 parameters get masters.

        Args:
            param_group: The parameters under "params", and their settings, as for any torch optimizer.

        Raises:
            ValueError: If a parameter is in a group already, or several optimizers are wrapped. With
                several, call `optimizers[i].add_param_group`.
        """
        if len(self.optimizers) > 1:
            raise ValueError(
                f"This AmpOptimizer wraps {len(self.optimizers)} optimizers, so the group's is not known: "
                "call optimizer.optimizers[i].add_param_group(group)."
            )
        self._engine.add_param_group(param_group)

    def _find_weights(self) -> None:
        """Each weight, with its mesh's device type. A compiled `autocast` cannot walk the optimizer."""
        weights = self.model_parameters()
        self._weights: list[tuple[Any, str | None]] = [
            (w, w.device_mesh.device_type if type(w) is not nn.Parameter and is_dtensor(w) else None)  # type: ignore[attr-defined]
            for w in weights
        ]
        if self._follows_weights and self.dtype == torch.float16:  # The model may have been cast since.
            self.dtype = compute_dtype(weights)

    def autocast(self, *, cache_enabled: bool = False) -> torch.autocast:
        """Make the context in which to run the forward pass and compute the loss.

        Args:
            cache_enabled: Let torch keep each weight's cast for the rest of the block. That helps a model
                that uses a weight many times. It is off by default, because a cast that is cached under
                `no_grad` cuts the weight off from its gradient, and CUDA graphs cannot use the cache.

        Returns:
            A `torch.autocast` for this optimizer's `dtype`, on the device of its parameters.
        """
        if not torch.compiler.is_compiling():
            self._find_weights()
            if torch.is_grad_enabled() and not self._stepper.accumulation.has_run:
                self._engine.guard.snapshot()
        device_type = "cpu"
        for weight, mesh_device_type in self._weights:  # Not the CPU just because some are offloaded to it.
            device_type = mesh_device_type or weight.device.type
            if device_type != "cpu":
                break
        if self.dtype == torch.float32:
            return torch.autocast(device_type, enabled=False)
        return torch.autocast(device_type, self.dtype, cache_enabled=cache_enabled)

    @not_compiled
    def scale(self, loss: Tensor, *, together_with: Sequence["AmpOptimizer"] = ()) -> Tensor:
        """Scale a loss for code that calls `backward` itself, such as a pipeline schedule.

        Args:
            loss: The loss, not yet scaled.
            together_with: Other `AmpOptimizer`s that take gradients from this loss and step on their own.

        Returns:
            The loss times the loss scale.

        Raises:
            ValueError: If one of `together_with` was not built with the same `LossScaler` as this one.
        """
        _check_loss(loss)
        if not all(
            isinstance(other, AmpOptimizer) and other.scaler is self.scaler for other in together_with
        ):
            raise ValueError(
                "together_with must list AmpOptimizers with this one's loss scale: build them all with "
                "the same LossScaler as loss_scale=."
            )
        return scaled_loss.scale(loss, [each._stepper.accumulation for each in (self, *together_with)])

    @not_compiled
    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Run the backward pass of the scaled loss. Call this in place of `loss.backward()`.

        The gradients of repeated calls add up, in fp32 for the weights that are in half precision.

        Args:
            loss: The loss, not yet scaled.
            **kwargs: The arguments of `Tensor.backward`.

        Raises:
            ValueError: If the loss has more than one element or needs no gradient, or if `create_graph` is
                asked for under loss scaling.
            RuntimeError: If the gradients that it would add to are known to be wrong, as `step` describes.
        """
        _check_loss(loss)
        if loss.numel() != 1 and kwargs.get("gradient") is None:
            raise ValueError(f"loss must have one element, got shape {tuple(loss.shape)}: pass loss.mean().")
        if not loss.requires_grad:
            raise ValueError(
                "loss does not require a gradient: compute it outside no_grad, without detach()."
            )
        if self.scaler is not None and kwargs.get("create_graph"):
            raise ValueError(CREATE_GRAPH)
        scaled_loss.backward(self._stepper.accumulation, loss, **kwargs)

    @not_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and cancel a pending clip or unscale. `model.zero_grad()` does so too.

        Args:
            set_to_none: Free the gradients. If False, they are filled with zeros.
        """
        self._stepper.zero_grad(set_to_none)

    @not_compiled
    def unscale_(self, *, weights: bool = False) -> None:
        """Put the true gradients on the tensors in `param_groups`, so that you can read or edit them.

        It is safe to call this more than once in a step, and to run another backward pass afterwards.

        Args:
            weights: Act as `GradScaler.unscale_` does, for code that knows nothing of masters. The model's
                fp16 and bf16 weights get the true gradients too, rounded, and the step uses any edit of
                those. A clip then takes effect at once, and an overflow skips the step even if an edit
                hides it. Every rank must make this call.
        """
        self._stepper.unscale(weights)

    @not_compiled
    def accept_gradient_edits(self) -> None:
        """Declare that your edits of the scaled gradients are right at any scale, so that `step` uses them.

        That holds for a mask, a constant factor and an average over ranks. It does not hold for a clip or
        an added term, which need `unscale_` first.
        """
        self._stepper.accumulation.accept_edits(self._stepper.accumulation.table())

    @not_compiled
    def clip_grad_norm_(self, max_norm: float | None) -> Tensor:
        """Measure the true gradients now, and have the next `step` clip them.

        Args:
            max_norm: The L2 norm to clip to. None or 0 only measures.

        Returns:
            The norm of the true gradients before clipping, as a 0-d tensor.
        """
        return self._stepper.request_clip(check_max_norm("max_norm", max_norm))

    @not_compiled
    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Unscale and clip the gradients, update the weights, and update the loss scale.

        If any gradient is inf or NaN, the step is skipped: the weights and the optimizer's state stay as
        they are, and a dynamic loss scale is lowered.

        Args:
            closure: A function that computes the loss and its gradients again, as LBFGS needs. It can be
                used only without loss scaling. Any other value is passed on as the first argument.
            *args: Further arguments of the wrapped optimizer's `step`.
            **kwargs: Its keyword arguments.

        Returns:
            What the wrapped optimizer's step returns. With a closure, that is the loss.

        Raises:
            NonFiniteGradientsError: After 50 to 100 skipped steps in a row.
            RuntimeError: If the gradients are known to be wrong: they were edited while scaled, came from a
                plain `loss.backward()` under loss scaling, or were left by a pass or a step that failed.
        """
        if not self._has_stepped:
            self._has_stepped = True
            warn_if_bare()
            self._wrappers = wrappers_of(self.model_parameters()) if get_world_size() > 1 else []
        check_join(self, [self._engine.model, *(reference() for reference in self._wrappers)])
        return self._stepper.step(closure, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """Collect the state that resuming needs.

        Returns:
            The wrapped optimizer's state dict, with the loss scaler's state and the masters under "amp".
        """
        return self._engine.state_dict(self.scaler)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a saved state. The model's weights may be loaded before or after this.

        Args:
            state_dict: What `state_dict` returned, or the state dict of a plain optimizer.

        Raises:
            ValueError: If the state was saved for other parameters, or by a newer release.
        """
        self._engine.load_state_dict(state_dict, self.scaler)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """Take part in torch's `Join([ddp_model, optimizer])`, which calls this. It is for uneven inputs.

        Args:
            **kwargs: The keyword arguments of the `Join`. None of them is used.

        Returns:
            A hook that brings the ranks that ran out of batches up to date when the `Join` ends.
        """
        layout = self._stepper.layout(self._engine.table())
        return CatchUp(self._engine, layout, self._scalers(), self.join_process_group)

    def _scalers(self) -> list[LossScaler]:
        return [] if self.scaler is None else [self.scaler]

    @property
    def join_device(self) -> torch.device:
        return self._engine.device

    @property
    def join_process_group(self) -> Any:
        return getattr(self._engine.model, "join_process_group", dist.group.WORLD)


def count_steps(optimizer: AmpOptimizer) -> tuple[int, int]:
    """How many steps it has tried, and how many in a row it has skipped. This waits for the device."""
    return optimizer._engine.skips.steps, int(optimizer._engine.skips.in_a_row)


def expert_group_of(optimizer: object) -> "dist.ProcessGroup | None":
    """The `expert_group` that an `AmpOptimizer` was given. Any other optimizer has none."""
    return optimizer._stepper.layout_options.expert_group if isinstance(optimizer, AmpOptimizer) else None
