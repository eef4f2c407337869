"""What the training frameworks share: the `AmpOptimizer`s of one run, and clipping for them."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_kit import AmpOptimizer, LossScaler, clip_grad_norm_
from precision_kit._masters import masters_among, optimizer_params
from precision_kit._messages import format_names
from precision_kit._warnings import warn_caller
from precision_kit.clipping.ddp import experts_that_ddp_overwrites
from precision_kit.optim.amp_optimizer import compute_dtype, count_steps

_OPTIONS = [p.name for p in inspect.signature(AmpOptimizer).parameters.values() if p.kind is p.KEYWORD_ONLY]
_LAYOUT_OPTIONS = ("experts", "expert_group", "stage_group")


def refuse_engine(name: str, setting: str) -> ValueError:
    """The error for a parallel engine that runs the optimizer by itself."""
    return ValueError(
        f"{name} manages the optimizer itself, so it cannot be used with AmpOptimizer's loss scale and fp32 "
        f"masters. Remove {setting} to train with DDP, or use the framework's own mixed precision."
    )


def refuse_masters(optimizer: Optimizer, name: str) -> None:
    """For FSDP2, whose state the frameworks save by torch's `get_optimizer_state_dict`."""
    if isinstance(optimizer, AmpOptimizer) and masters_among(optimizer_params(optimizer)):
        raise ValueError(
            f"{name} saves the optimizer in a way that leaves out fp32 masters. Load the model in fp32: its "
            "shards then serve as the masters, and FSDP2's mixed precision policy can cast them."
        )


def refuse_experts(model: nn.Module, name: str) -> None:
    """For a model that the framework is about to treat as the same on all ranks."""
    if experts := experts_that_ddp_overwrites(model):
        raise ValueError(
            f"The model has experts that differ from rank to rank ({format_names(experts, 4)}), but {name} "
            "would overwrite them with rank 0's, and save only those. Train it in a loop of your own, with "
            "ExpertDataParallel, AmpOptimizer and save_checkpoint."
        )


class ScalerView:
    """Takes the place of a framework's `GradScaler`, for the framework to save and load, and users to read.

    The optimizer's state has the scale too, but not under FSDP2, nor in a `GradScaler` run's checkpoint.
    """

    def __init__(self, scaler: LossScaler) -> None:
        self._scaler = scaler

    def get_scale(self) -> float:
        return self._scaler.get_scale()

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A static scale, now or in `state`, is a setting, and so is not loaded."""
        if self._scaler.dynamic and state.get("min_scale", 0) != state.get("max_scale"):
            self._scaler.load_state_dict(state)


class AmpOptimizers:
    """Wraps a run's optimizers, with one loss scale for all: a framework's `backward` names none of them.

    Args:
        options: `AmpOptimizer`'s keyword arguments.
        default_dtype: The `dtype`, if `options` has none. None follows the weights.

    Attributes:
        members: The wrappers that are in use.
        dtype: What the forward pass computes in, as far as is known.
        used_dtypes: Those that a model has been set up to compute in.
    """

    def __init__(self, options: Mapping[str, Any] | None, default_dtype: torch.dtype | None = None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(
                f"amp must be a dict of AmpOptimizer's keyword arguments, got {options!r}: "
                "write amp={'dtype': torch.bfloat16}, for example."
            )
        self.options = dict(options or {})
        if unknown := [name for name in self.options if name not in _OPTIONS]:
            raise TypeError(f"AmpOptimizer has no option {unknown[0]!r}: use {', '.join(_OPTIONS)}.")
        chosen = self.options.pop("dtype", None)
        self._follows = chosen is None and default_dtype is None
        self.dtype = (default_dtype or torch.float16) if chosen is None else chosen
        if self.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            error = ValueError if isinstance(self.dtype, torch.dtype) else TypeError
            raise error(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, got {self.dtype!r}.")
        self.members: list[AmpOptimizer] = []
        self.used_dtypes: set[torch.dtype] = set()
        self._reported: dict[int, int] = {}  # By the id of a member: its count of steps when a run ended.

    def __setstate__(self, state: dict[str, Any]) -> None:
        follows = state.pop("_fp16_by_default", False)  # The first pickles lack the other three.
        vars(self).update({"_follows": follows, "used_dtypes": set(), "_reported": {}} | state)

    def follow(self, *parts: object) -> None:
        """Unless the user has chosen `dtype`, choose it for these models and optimizers too."""
        for part in parts if self._follows else ():
            if isinstance(part, AmpOptimizer) and not self.members and not self.used_dtypes:
                self.dtype, self._follows = part.dtype, False
                return
            if isinstance(part, nn.Module | Optimizer) and not isinstance(part, AmpOptimizer):
                weights = part.parameters() if isinstance(part, nn.Module) else optimizer_params(part)
                self.dtype = compute_dtype(weights) if self.dtype == torch.float16 else self.dtype

    def report_idle_run(self) -> None:
        """At the end of a run, say so if an optimizer has skipped every step of it."""
        before, self._reported = self._reported, {}
        for member in self.members:
            steps, skipped = count_steps(member)
            tried, self._reported[id(member)] = steps - before.get(id(member), 0), steps
            if 0 < tried <= skipped:
                warn_caller(
                    f"All {tried} steps of this run were skipped, so no weight has changed. "
                    f"{member.overflow_report()}"
                )

    @property
    def scaler(self) -> LossScaler | None:
        """The members' scaler, or None."""
        return self.members[0].scaler if self.members else None

    @property
    def scaler_view(self) -> ScalerView | None:
        return None if self.scaler is None else ScalerView(self.scaler)

    def check(self, optimizer: Optimizer) -> None:
        """Raise if this optimizer cannot join the members."""
        if self.find(optimizer) is not None:
            return
        if isinstance(optimizer, AmpOptimizer):
            self._check_wrapped(optimizer)
            self._check_separate(optimizer.model_parameters())
        else:
            self._check_separate(optimizer_params(optimizer))

    def wrap(self, optimizer: Optimizer, model: nn.Module | None) -> AmpOptimizer:
        """Add a plain optimizer, or one that the user has wrapped, and return its wrapper."""
        if (known := self.find(optimizer)) is not None:
            return known
        self.check(optimizer)
        if not isinstance(optimizer, AmpOptimizer):
            shared = {"loss_scale": self.scaler or 1} if self.members else {}
            automatic = not shared and self.options.get("loss_scale", "auto") == "auto"
            if automatic and torch.float16 in self.used_dtypes:  # A bf16 model may have joined an fp16 one.
                shared = {"loss_scale": LossScaler()}
            optimizer = AmpOptimizer(optimizer, model, dtype=self.dtype, **{**self.options, **shared})
        self.members.append(optimizer)
        self._reported[id(optimizer)] = count_steps(optimizer)[0]
        return optimizer

    def find(self, optimizer: object) -> AmpOptimizer | None:
        """The member that is, or wraps, this optimizer."""
        return next((each for each in self.members if optimizer in (each, *each.optimizers)), None)

    def _check_wrapped(self, optimizer: AmpOptimizer) -> None:
        if optimizer.dtype != self.dtype:
            raise ValueError(
                f"This AmpOptimizer has dtype={optimizer.dtype}, but the forward pass is set to "
                f"{self.dtype}. Give both the same dtype, or pass the plain optimizer."
            )
        if self.options:
            raise ValueError(
                f"{next(iter(self.options))} cannot be set for an optimizer that is already an AmpOptimizer. "
                "Pass the option to that AmpOptimizer only, or pass the plain optimizer."
            )
        if self.members and optimizer.scaler is not self.scaler:
            raise ValueError(
                "These AmpOptimizers have different loss scales, but one backward pass serves them all. Give "
                "them one LossScaler as loss_scale=, or pass the plain optimizers."
            )

    def _check_separate(self, weights: Iterable[Tensor]) -> None:
        if {weight for member in self.members for weight in member.model_parameters()}.intersection(weights):
            raise ValueError(
                "Two optimizers list the same parameter, so its gradient would be unscaled twice. Give the "
                "shared parameters a third optimizer, and step that one with each of the others."
            )

    def scale(self, loss: Tensor) -> Tensor:
        """The scaled loss, whose backward pass may reach the parameters of any member."""
        members = self.members
        if len(members) > 1:  # One that is frozen for now keeps its sums and its scale.
            members = [m for m in members if any(w.requires_grad for w in m.model_parameters())] or members
        return members[0].scale(loss, together_with=members[1:]) if members else loss

    def _unscale(self, params: Iterable[Tensor]) -> tuple[list[AmpOptimizer], list[Tensor]]:
        """Unscale the members that update any of `params`, which are weights or masters.

        Returns:
            Those members, and the tensors whose `.grad` the step will use: masters, where there are any.
        """
        places: dict[Tensor, tuple[AmpOptimizer, Tensor]] = {}
        for member in self.members:
            for weight, param in zip(member.model_parameters(), optimizer_params(member), strict=True):
                places[weight] = places[param] = member, param
        params = list(params)
        others = [param for param in params if param not in places and param.grad is not None]
        if others and self.scaler is not None:
            raise ValueError(
                "Some of the parameters to clip belong to no optimizer of this run, so their gradients keep "
                "the loss scale. Freeze them with requires_grad_(False), or prepare their optimizer too."
            )
        found = [places[param] for param in params if param in places]
        used = list(dict.fromkeys(member for member, _ in found))
        _show(used)
        return used, list(dict.fromkeys([*(param for _, param in found), *others]))

    def clip_by_norm(self, params: Iterable[Tensor], max_norm: float | None, norm_type: float = 2) -> Tensor:
        """Clip at once, so that the model shows the clipped gradients. Returns the true norm."""
        used, holders = self._unscale(params)
        if len(used) == 1 and norm_type == 2 and set(holders) == set(optimizer_params(used[0])):
            return used[0].clip_grad_norm_(max_norm)
        layout = {name: self.options[name] for name in _LAYOUT_OPTIONS if name in self.options}
        norm = clip_grad_norm_(holders, max_norm, norm_type=norm_type, **layout)
        _show(used)
        return norm

    def clip_by_value(self, params: Iterable[Tensor], limit: float) -> None:
        """Clamp the true gradients. A step that had overflowed is still skipped."""
        used, holders = self._unscale(params)
        if any(holder.grad is not None for holder in holders):
            nn.utils.clip_grad_value_(holders, limit)
        _show(used)


def _show(members: Sequence[AmpOptimizer]) -> None:
    """Put the true gradients, as they are now, on the masters and on the model."""
    for member in members:
        member.unscale_(weights=True)
