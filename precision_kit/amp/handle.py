"""`amp.init`, the interface that apex had before `initialize`."""

import contextlib
import functools
from typing import Any

from torch import Tensor

from precision_kit.amp.functions import disable_casts
from precision_kit.amp.loss import scale_loss
from precision_kit.amp.options import UsageError, parse_flag, parse_scale
from precision_kit.amp.state import _amp_state


class Handle:
    """What `amp.init` returns. An active one uses the loss scale of `initialize`, and another uses none."""

    has_cache = verbose = False

    def __init__(self, active: bool) -> None:
        self._active = active

    def is_active(self) -> bool:
        return self._active

    def scale_loss(self, loss: Tensor, optimizer: Any) -> contextlib.AbstractContextManager[Tensor]:
        """Return `amp.scale_loss`'s block, or if the handle is inactive, one that yields the loss itself."""
        return scale_loss(loss, optimizer) if self._active else contextlib.nullcontext(loss)

    def wrap_optimizer(self, optimizer: Any, num_loss: int = 1) -> Any:
        """Give the optimizer a method `scale_loss(loss)`, and return it. All its losses share one scale."""
        optimizer.scale_loss = functools.partial(self.scale_loss, optimizer=optimizer)
        return optimizer

    def _disable_casts(self) -> contextlib.AbstractContextManager[None]:
        return disable_casts() if self._active else contextlib.nullcontext()

    def _clear_cache(self) -> None:
        """Scripts call this after each backward pass. Casts are never cached here, so none is to clear."""


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> Handle:
    """Get a handle, for scripts that use the interface that apex had before `initialize`.

    apex's `init` turned O1's casts on by patching torch. Here the casts belong to a model, so `initialize`
    must have turned O1 on first, unless `enabled` is False.

    Args:
        enabled: If False, the handle leaves losses and precision as they are.
        loss_scale: "dynamic", or a number for a static scale. It must be what `initialize` was given.
        enable_caching: This concerned apex's patches, and is ignored.
        verbose: This is ignored too.
        allow_banned: This is ignored too.

    Returns:
        A handle with apex's methods `scale_loss`, `wrap_optimizer` and `is_active`.

    Raises:
        RuntimeError: If `enabled` is True, and O1 is not on with this `loss_scale`.
    """
    if not enabled or not parse_flag("enabled", enabled):
        return Handle(active=False)
    options, scale = _amp_state.opt_properties, parse_scale("loss_scale", loss_scale)
    if options is None or options.autocast_dtype is None or options.loss_scale != scale:
        raise UsageError(
            "amp.init(enabled=True) patched torch for the whole process, which precision_kit does not do. "
            "Once the model is built, write model, optimizer = amp.initialize(model, optimizer, "
            f"opt_level='O1', loss_scale={scale!r}), or model = amp.initialize(model) for inference. Then "
            "remove amp.init, or move it below that line to keep using its handle."
        )
    return Handle(active=True)
