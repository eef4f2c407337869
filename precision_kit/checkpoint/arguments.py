"""The objects that a save or a load is given, and their checks."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from precision_kit._files import FileError
from precision_kit._modules import check_module
from precision_kit.checkpoint.loaders import record_sampler


class SaveRequest(NamedTuple):
    """The arguments of a save."""

    model: nn.Module
    optimizer: Any
    scheduler: Any
    stateful: Mapping[str, Any] | None
    step: Any
    epoch: Any
    extra: Mapping[Any, Any] | None


@dataclass
class LoadRequest:
    """The arguments of a load. With `finite_only`, a checkpoint that holds NaN or infinity is refused."""

    model: nn.Module
    optimizer: Optimizer | None
    scheduler: Any
    stateful: Mapping[str, Any] | None
    mode: str
    strict: bool
    trusted: bool
    finite_only: bool = False

    def check(self) -> None:
        check_module(self.model)
        check_stateful(self.optimizer, self.scheduler, self.stateful)
        if self.mode not in ("resume", "eval", "pretrain"):
            raise ValueError(f"mode must be 'resume', 'eval' or 'pretrain', got {self.mode!r}.")
        for name in ("strict", "trusted"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, got {value!r}.")
        for value in (self.stateful or {}).values():
            if isinstance(value, DataLoader):  # Even if there is nothing to load: the epoch begins next.
                record_sampler(value)


def is_optimizer(value: object) -> bool:
    return hasattr(value, "param_groups") and hasattr(value, "state") and not isinstance(value, nn.Module)


def check_stateful(optimizer: object, scheduler: object, stateful: object) -> None:
    """Raise unless each argument is None or can save and load its state."""
    for name, value, needed in (
        ("optimizer", optimizer, "param_groups"),
        ("scheduler", scheduler, "state_dict"),
    ):
        if value is not None and not (hasattr(value, needed) and hasattr(value, "load_state_dict")):
            raise TypeError(
                f"{name} must be one {name} or None, got {type(value).__name__}. Pass the object itself, "
                "and any further one as stateful={'name': it}."
            )
    if stateful is not None and not isinstance(stateful, Mapping):
        raise TypeError(
            f"stateful must be a dict or None, got {type(stateful).__name__}: pass {{'name': it}}."
        )
    for name, value in (stateful or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"The keys of stateful must be strings, got {name!r}.")
        if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            raise TypeError(
                f"stateful[{name!r}] is a {type(value).__name__}, which has no state_dict and "
                "load_state_dict. Put plain data in extra, and use torchdata's StatefulDataLoader in place "
                "of a DataLoader."
            )
    for value in (optimizer, *(stateful or {}).values()):
        inner = inner_optimizers(value) if isinstance(value, Optimizer) else ()
        if any(hasattr(one, "consolidate_state_dict") for one in inner):
            raise FileError(
                "ZeroRedundancyOptimizer gives its state to one rank at most. Shard with fully_shard, or "
                "leave out the optimizer and put its consolidated state_dict() in extra."
            )


def checked_counter(name: str, value: Any, kind: type = numbers.Integral) -> Any:
    """A plain number, from Python's, NumPy's or a 0-d tensor."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    wanted = "a whole number" if kind is numbers.Integral else "a number"
    if isinstance(number, bool) or not isinstance(number, kind):
        raise TypeError(f"{name} must be {wanted}, got {value!r} ({type(value).__name__}).")
    return number


def inner_optimizers(optimizer: Any) -> Sequence[Any]:
    """The optimizers that a wrapper holds, or else the optimizer itself."""
    return getattr(optimizer, "optimizers", None) or [getattr(optimizer, "optimizer", optimizer)]


def class_name(value: Any) -> str | None:
    """The name of torch's own optimizer or scheduler class behind `value`, if it has one."""
    if isinstance(value, Optimizer) and len(inner := inner_optimizers(value)) == 1:
        value = inner[0]
    return type(value).__name__ if type(value).__module__.startswith("torch.optim") else None
