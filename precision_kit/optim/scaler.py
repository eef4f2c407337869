"""The dynamic loss scale."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from precision_kit._checks import check_number
from precision_kit._torch_private import update_scale_

_FP32 = torch.finfo(torch.float32)


def check_scale(name: str, value: object) -> float:
    return check_number(
        name, value, lambda x: _FP32.tiny <= x <= _FP32.max, "a positive number in fp32's range"
    )


def _check_count(name: str, value: Any, least: int) -> int:
    wanted = f"a whole number of at least {least}"
    return int(check_number(name, value, lambda x: least <= x < 2**31 and x == int(x), wanted))


class LossScaler:
    """A dynamic loss scale that follows the rule of `torch.amp.GradScaler`, between two limits.

    Pass one as `AmpOptimizer(loss_scale=...)` to change the default settings. An *overflow* is a step in
    which some gradient is inf or NaN. The scale is kept on the training device, so that updating it never
    makes the host wait.

    Several `AmpOptimizer`s can share one scaler. Their steps then count as one, until one of them steps a
    second time.

    Args:
        init_scale: The first scale.
        growth_interval: After this many steps in a row without an overflow, the scale grows.
        growth_factor: What the scale is multiplied by when it grows. It must be above 1.
        backoff_factor: What the scale is multiplied by after an overflow. It must be between 0 and 1.
        min_scale: The lowest that the scale may become.
        max_scale: The highest that the scale may become.

    Raises:
        ValueError: If a setting is out of range, or `init_scale` does not lie between the limits.

    Example:
        >>> scaler = pk.LossScaler(1024.0, growth_interval=2)
        >>> for overflowed in (True, False, False):
        ...     scaler.update(overflowed)
        ...     print(scaler.get_scale())
        512.0
        512.0
        1024.0
    """

    # Who has stepped in this round, and the scale, the count and the overflow flag that it began with.
    _round: tuple[set[int], Tensor, Tensor, Tensor] | None = None
    _users = _updates = 0

    def __init__(
        self,
        init_scale: float = 2.0**16,
        *,
        growth_interval: int = 2000,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        min_scale: float = 2.0**-14,
        max_scale: float = 2.0**24,
    ) -> None:
        self.growth_interval = _check_count("growth_interval", growth_interval, 1)
        self.growth_factor = check_number("growth_factor", growth_factor, lambda x: 1 < x < 1e38, "above 1")
        self.backoff_factor = check_number(
            "backoff_factor", backoff_factor, lambda x: 0 < x < 1, "between 0 and 1"
        )
        self.min_scale = check_scale("min_scale", min_scale)
        self.max_scale = check_scale("max_scale", max_scale)
        if not self.min_scale <= check_scale("init_scale", init_scale) <= self.max_scale:
            raise ValueError(
                f"init_scale={init_scale!r} must lie between min_scale={min_scale!r} and "
                f"max_scale={max_scale!r}: change it, or move that limit."
            )
        self._scale = torch.full((), float(init_scale), dtype=torch.float32, device="cpu")
        self._clean_steps = torch.zeros((), dtype=torch.int32, device="cpu")

    @property
    def dynamic(self) -> bool:
        """Whether the scale can change. It cannot if `min_scale` equals `max_scale`."""
        return self.min_scale < self.max_scale

    def get_scale(self) -> float:
        """Read the scale. This waits for the device.

        Returns:
            The current scale.
        """
        return self._scale.item()

    def scale_on(self, device: torch.device) -> Tensor:
        """Get the scale as a tensor, without reading it on the host.

        Args:
            device: The training device. The scaler keeps its own state there from now on.

        Returns:
            A copy of the current scale, as a 0-d fp32 tensor on `device`.
        """
        self._move_to(device)
        return self._scale.clone()

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value for key, value in vars(self).items() if key not in ("_round", "_users", "_updates")
        }

    def _add_user(self) -> None:
        self._users += 1

    def _update_for(self, user: int, overflowed: Tensor) -> None:
        """Count the step of one of the optimizers that share this scaler.

        A *round* lasts until one of them steps a second time, and updates the scale once. So each later step
        of a round redoes that update, counting an overflow if any step of the round had one.
        """
        if self._users > 1:
            self._move_to(overflowed.device)
            if self._round is None or user in self._round[0]:
                self._round = {user}, self._scale.clone(), self._clean_steps.clone(), overflowed.clone()
            else:
                users, scale, clean_steps, earlier = self._round
                users.add(user)
                self._scale.copy_(scale)
                self._clean_steps.copy_(clean_steps)
                overflowed = earlier.logical_or_(overflowed.to(earlier.device))
        self.update(overflowed)

    def update(self, overflowed: Tensor | bool) -> None:
        """Count one step, and lower or raise the scale if that is due. `AmpOptimizer.step` calls this.

        Args:
            overflowed: Whether a gradient of the step was inf or NaN, as a bool or a 0-d tensor.
        """
        self._updates += 1
        if isinstance(overflowed, Tensor):
            self._move_to(overflowed.device)
            found_inf = overflowed.bool().float()
        else:
            found_inf = torch.full_like(self._scale, bool(overflowed))
        update_scale_(
            self._scale,
            self._clean_steps,
            found_inf,
            self.growth_factor,
            self.backoff_factor,
            self.growth_interval,
        )
        self._scale.clamp_(self.min_scale, self.max_scale)

    def _move_to(self, device: torch.device) -> None:
        if self._scale.device != device:
            self._scale, self._clean_steps = self._scale.to(device), self._clean_steps.to(device)

    def _settings(self) -> dict[str, Any]:
        names = ("growth_interval", "growth_factor", "backoff_factor", "min_scale", "max_scale")
        return {name: getattr(self, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        """Collect the scale, the count of steps without an overflow, and the settings.

        Returns:
            A dict of plain numbers. It has `GradScaler`'s keys, so a `GradScaler` can load it too.
        """
        return {"scale": self.get_scale(), "_growth_tracker": int(self._clean_steps), **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a saved state.

        Settings that the state lacks keep their values. A scale beyond a limit is moved to that limit.

        Args:
            state: What `state_dict` returned, or the state dict of an enabled `GradScaler`.

        Raises:
            ValueError: If the state has no scale, or holds a value that is out of range.
        """
        if not isinstance(state, Mapping) or "scale" not in state:
            raise ValueError(
                f"A loss scaler's state is a dict with the key 'scale', got {state!r}: "
                "pass what LossScaler.state_dict() or an enabled GradScaler's returned."
            )
        settings = {name: state.get(name, value) for name, value in self._settings().items()}
        # A GradScaler that has collapsed stores 0.
        scale = check_number("scale", state["scale"], lambda x: x >= 0, "a number that is not negative")
        clean_steps = _check_count("_growth_tracker", state.get("_growth_tracker", 0), 0)
        checked = LossScaler(settings["min_scale"], **settings)
        vars(self).update(checked._settings(), _round=None, _updates=self._updates + 1)
        # In place, because a CUDA graph may hold these tensors.
        self._scale.fill_(min(max(scale, self.min_scale), self.max_scale))
        self._clean_steps.fill_(min(clean_steps, self.growth_interval - 1))

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self._settings().items())
        return f"LossScaler({self.get_scale()}, {settings})"


def make_scaler(loss_scale: object, dtype: torch.dtype) -> LossScaler | None:
    """The scaler that `AmpOptimizer(loss_scale=)` asks for, or None for no scaling."""
    if isinstance(loss_scale, LossScaler):
        return loss_scale
    if loss_scale == "auto":
        return LossScaler() if dtype == torch.float16 else None
    if not isinstance(loss_scale, numbers.Real):
        error = ValueError if isinstance(loss_scale, str) else TypeError
        raise error(
            f"loss_scale must be 'auto', a number or a LossScaler, got {loss_scale!r}: "
            "pass LossScaler() for a dynamic scale, or 1 for none."
        )
    scale = check_scale("loss_scale", loss_scale)
    return None if scale == 1 else LossScaler(scale, min_scale=scale, max_scale=scale)
