"""One loss's scale, in apex's terms."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from precision_kit._checks import check_number
from precision_kit.optim.scaler import LossScaler, check_scale

_NEVER = 2**31 - 1


def _static_loss_scaler(scale: float) -> LossScaler:
    return LossScaler(scale, min_scale=scale, max_scale=scale, growth_interval=_NEVER)


def dynamic_loss_scaler(
    start: float, min_scale: float | None, max_scale: float, **settings: Any
) -> LossScaler:
    """A `LossScaler` with apex's defaults that starts as near to `start` as the limits allow."""
    high = check_scale("max_loss_scale", max_scale)
    low = min(LossScaler().min_scale, high) if min_scale is None else check_scale("min_loss_scale", min_scale)
    if low > high:
        raise ValueError(f"min_loss_scale={min_scale!r} is above max_loss_scale={max_scale!r}: swap them.")
    return LossScaler(min(max(start, low), high), min_scale=low, max_scale=high, **settings)


def _setting(name: str) -> property:
    return property(
        lambda self: getattr(self.native, name), lambda self, value: self._change_setting(name, value)
    )


class Scaler:
    """apex's interface on the `LossScaler` in `native`. Scripts assign to its private attributes."""

    # Assigning to any other attribute of apex's would silently do nothing.
    __slots__ = ("_current", "dynamic", "native")

    def __init__(self, scale: LossScaler | float) -> None:
        self.dynamic = isinstance(scale, LossScaler)
        self._use(scale if isinstance(scale, LossScaler) else _static_loss_scaler(scale))

    def _use(self, native: LossScaler) -> None:
        self.native = native
        self._current: Tensor | None = None

    @property
    def is_one(self) -> bool:
        """Whether this is a static scale of 1, which scales nothing."""
        return not self.dynamic and self.native.max_scale == 1

    def current(self, device: torch.device) -> Tensor | None:
        """The scale, or None for 1. It is the same object for as long as the scale cannot have changed."""
        if not self.is_one and (self._current is None or self._current.device != device):
            self._current = self.native.scale_on(device)
        return self._current

    def update(self, overflowed: Tensor) -> None:
        self.native.update(overflowed)
        self._current = None

    def loss_scale(self) -> float:
        return self.native.get_scale()

    @property
    def _loss_scale(self) -> float:
        return self.loss_scale()

    @_loss_scale.setter
    def _loss_scale(self, value: float) -> None:
        self.load_state_dict({**self.state_dict(), "loss_scale": value})

    @property
    def _unskipped(self) -> int:
        return self.state_dict()["unskipped"]

    @_unskipped.setter
    def _unskipped(self, value: int) -> None:
        self.load_state_dict({**self.state_dict(), "unskipped": value})

    def _change_setting(self, name: str, value: float) -> None:
        """A static scale has no use for these settings."""
        if self.dynamic:
            self.native.load_state_dict({**self.native.state_dict(), name: value})
            self._current = None

    _scale_seq_len = _setting("growth_interval")
    _min_loss_scale = _setting("min_scale")
    _max_loss_scale = _setting("max_scale")

    def state_dict(self) -> dict[str, Any]:
        state = self.native.state_dict()
        return {"loss_scale": state["scale"], "unskipped": state["_growth_tracker"]}

    def check_state(self, state: Any) -> None:
        if not isinstance(state, Mapping) or not {"loss_scale", "unskipped"} <= state.keys():
            raise ValueError(
                f"A loss scaler's state has the keys 'loss_scale' and 'unskipped', got {state!r}: "
                "pass what amp.state_dict() returned."
            )
        check_number(
            "unskipped", state["unskipped"], lambda x: 0 <= x < _NEVER and x == int(x), "a count of steps"
        )
        if self.dynamic:  # apex's scale could collapse to 0. The floor lifts it.
            check_number("loss_scale", state["loss_scale"], lambda x: x >= 0, "a number that is not negative")
        else:
            check_scale("loss_scale", state["loss_scale"])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.check_state(state)
        self._use(self.native if self.dynamic else _static_loss_scaler(state["loss_scale"]))
        self.native.load_state_dict({"scale": state["loss_scale"], "_growth_tracker": state["unskipped"]})


def from_native(state: Mapping[str, Any]) -> dict[str, Any]:
    """Any state that `LossScaler` loads, under apex's keys, and whether its scale was dynamic."""
    native = LossScaler()
    native.load_state_dict(state)
    return {**Scaler(native).state_dict(), "dynamic": native.dynamic}
