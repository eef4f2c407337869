"""Runs the methods that only some optimizers have, such as `eval`, or SAM's `first_step` and `second_step`.

Nothing says which of them is a step, so each call is watched. One that reads a gradient gets the true ones,
and if it moves the weights too, it is a step: it is counted, and undone if the gradients were not finite.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from precision_kit._torch_private import versions_of
from precision_kit.optim.snapshot import State, Values
from precision_kit.optim.table import Table

_READ_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]


class Policy(Protocol):
    """What `AmpOptimizer` and `amp` each do round such a call."""

    def prepare(self) -> bool:
        """Put true, clipped gradients on the parameters, and return whether they are finite."""

    def put_back(self) -> None:
        """The method was no step, so leave the gradients for one that is."""

    def finish(self, skipped: bool) -> None:
        """End a step."""


class _OnFirstRead(TorchFunctionMode):
    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callbacks = [callback]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._callbacks and func == _READ_GRAD:
            self._callbacks.pop()()
        return func(*args, **(kwargs or {}))


class OtherMethods:
    """Remembers enough of the last call to keep the two parts of a step together.

    Args:
        optimizers: All whose state a call may change.
        may_step: False for several optimizers, which must not step one by one.
    """

    def __init__(self, optimizers: Sequence[Optimizer], may_step: bool) -> None:
        self._optimizers, self._may_step = optimizers, may_step
        self._origin: Values | None = None  # The weights before the last step, which may be a first part.
        self._skipped_part: str | None = None  # The name of a first part that was just skipped.

    @property
    def may_be_midway(self) -> bool:
        """Whether the next step may be the second part of one that has begun."""
        return self._origin is not None or self._skipped_part is not None

    def forget(self) -> None:
        """A whole step has been taken by other means."""
        self._origin = self._skipped_part = None

    def call(self, name: str, method: Callable[[], Any], table: Table, policy: Policy) -> Any:
        """Call `method`, which takes the weights that it moves from the table's `params`."""
        values, versions = Values(table.params), versions_of(table.params)
        orphan = self._skipped_part not in (None, name)
        finite: list[bool] = []
        saved: list[State] = []

        def prepare() -> None:
            finite.append(policy.prepare())
            if orphan or not finite[0] or not self._may_step:
                saved.append(State(self._optimizers))

        result, failed = None, False
        try:
            with _OnFirstRead(prepare):
                result = method()
        except Exception:
            if not saved or (finite[0] and not orphan):
                values.restore()
                if finite:
                    policy.put_back()
                raise
            failed = True  # It has met inf, or lacks what the first part would have stored.
        if not finite:
            return result
        if not (failed or name == "step" or versions_of(table.params) != versions or values.distance()):
            if not finite[0]:
                saved[0].restore()
            policy.put_back()
            return result
        origin, self._origin, self._skipped_part = self._origin, None, None
        if not saved:
            self._origin = None if name == "step" else values
            policy.finish(skipped=False)
            return result
        values.restore()
        saved[0].restore()
        if not self._may_step:
            policy.put_back()
            raise RuntimeError(
                f"{name}() moves the weights of one of several optimizers, which an AmpOptimizer unscales, "
                "clips and steps together. Call step(), or give that optimizer an AmpOptimizer of its own."
            )
        if not orphan:
            self._find_part(name, method, values, saved[0], origin)
        for param in (*table.params, *table.halves) if failed else ():  # It may have meant to clear them.
            param.grad = None
        policy.finish(skipped=True)
        return result

    def _find_part(
        self, name: str, method: Callable[[], Any], values: Values, state: State, origin: Values | None
    ) -> None:
        """After a skip, see that no step in two parts is left half done.

        The method runs once more, on stand-in gradients and at a learning rate of 0. A whole step then moves
        nothing. A second part takes back what the first did, and a first part moves the weights anew.
        """
        params, away = values.params, 0.0 if origin is None else origin.distance()
        grads = [param.grad for param in params]
        for param in params:
            param.grad = torch.ones_like(param) if param.requires_grad else None
        for group in (group for optimizer in self._optimizers for group in optimizer.param_groups):
            group["lr"] = group["lr"] * 0 if group.get("lr") is not None else None
        try:
            if not any(grad.is_sparse for grad in grads if grad is not None):
                method()
            if origin is not None and origin.distance() < away / 4:
                values = origin
            elif values.distance() and name != "step":
                self._skipped_part = name
        finally:
            values.restore()
            state.restore()
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
