"""The four optimization levels and their overrides."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch

from precision_kit._tensors import HALF_DTYPES
from precision_kit._warnings import warn_caller
from precision_kit.optim.scaler import check_scale


class UsageError(RuntimeError, ValueError):
    """A bad argument. apex raised RuntimeError for these, and scripts may catch that."""


@dataclasses.dataclass(frozen=True)
class Options:
    """What `initialize` settled on, under apex's names."""

    opt_level: str | None = None
    cast_model_type: torch.dtype | None = None
    patch_torch_functions: bool = False
    keep_batchnorm_fp32: bool | None = None
    master_weights: bool | None = None
    loss_scale: float | str = 1.0
    enabled: bool = True

    @property
    def options(self) -> Mapping[str, Any]:
        """apex's other way to read these."""
        return MappingProxyType(vars(self))

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        if not self.patch_torch_functions:
            return None
        return torch.bfloat16 if self.cast_model_type == torch.bfloat16 else torch.float16

    @property
    def weight_dtype(self) -> torch.dtype | None:
        """What the model is cast to. At O1, bfloat16 only chooses autocast's dtype."""
        if self.opt_level == "O1" and self.cast_model_type == torch.bfloat16:
            return None
        return self.cast_model_type


_LEVELS = {
    "O0": Options("O0", torch.float32, False, None, False, 1.0),
    "O1": Options("O1", None, True, None, None, "dynamic"),
    "O2": Options("O2", torch.float16, False, True, True, "dynamic"),
    "O3": Options("O3", torch.float16, False, False, False, 1.0),
}


def parse_flag(name: str, value: Any) -> bool:
    """Strings count, because scripts pass their command-line arguments straight in."""
    if value not in (True, False, "True", "False"):
        raise UsageError(f"{name} must be True, False, 'True' or 'False', got {value!r}.")
    return value in (True, "True")


def parse_dtype(name: str, value: object) -> torch.dtype | None:
    if value is None or value is False:
        return None
    if not isinstance(value, torch.dtype) or value not in (*HALF_DTYPES, torch.float32, torch.float64):
        raise UsageError(f"{name} must be a float dtype such as torch.float16, got {value!r}.")
    return value


def parse_scale(name: str, value: Any) -> float | str:
    if value == "dynamic":
        return "dynamic"
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be 'dynamic' or a number such as 128.0, got {value!r}.") from None
    return check_scale(name, number)


def _conflict(options: Options) -> str | None:
    if options.opt_level != "O1":
        if options.patch_torch_functions:
            return f"patch_torch_functions=True does not go with {options.opt_level}: use opt_level='O1'."
        return None
    for name in ("keep_batchnorm_fp32", "master_weights"):
        if (value := getattr(options, name)) is not None:
            return f"O1 keeps the weights in fp32, so {name}={value} has no meaning: leave it out, or use O2."
    if options.cast_model_type not in (None, torch.float32, torch.bfloat16):
        return (
            f"O1 keeps the weights in fp32, so cast_model_type={options.cast_model_type} does not go with "
            "it: leave it out, or use O2."
        )
    return None


def choose_options(opt_level: object, overrides: Mapping[str, object], hard_override: bool) -> Options:
    """A level's options, with each override that is not None."""
    if not isinstance(opt_level, str) or opt_level not in _LEVELS:
        meant = f"O{str(opt_level)[-1:]}"
        fix = f"Write {meant!r}, with" if meant in _LEVELS else "Each begins with"
        raise UsageError(
            f"opt_level must be 'O0', 'O1', 'O2' or 'O3', got {opt_level!r}. {fix} the capital letter O, "
            "not the digit zero."
        )
    parsers: dict[str, Any] = {"cast_model_type": parse_dtype, "loss_scale": parse_scale}
    given = {
        name: parsers.get(name, parse_flag)(name, value)
        for name, value in overrides.items()
        if value is not None
    }
    options = dataclasses.replace(_LEVELS[opt_level], **given)
    if conflict := _conflict(options):
        if not hard_override:
            raise UsageError(conflict)
        warn_caller(conflict)
    return options
