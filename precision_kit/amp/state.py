"""What the last `initialize` chose, for the whole process, and the loss scalers' state dict."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from precision_kit._warnings import warn_caller
from precision_kit.amp.options import Options, UsageError
from precision_kit.amp.scalers import Scaler


class AmpState:
    """Scripts reach this as `amp._amp_state`, so its attributes have apex's names."""

    def __init__(self) -> None:
        self.opt_properties: Options | None = None
        self.loss_scalers: list[Scaler] = []
        self.scalers_are_used = False  # Whether the call that made them had an optimizer.
        self.verbosity = 1
        self.hard_override = False
        self.allow_incoming_model_not_fp32 = False

    def options_for(self, caller: str) -> Options:
        if self.opt_properties is None:
            raise RuntimeError(
                f"amp.{caller} was called before amp.initialize. First write "
                "model, optimizer = amp.initialize(model, optimizer, opt_level='O1'), with enabled=False "
                "if mixed precision is to be off."
            )
        return self.opt_properties


_amp_state = AmpState()


class Call(NamedTuple):
    """What the optimizers of one call of `initialize` keep of it."""

    loss_scalers: list[Scaler]

    @property
    def verbosity(self) -> int:
        return _amp_state.verbosity


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """Collect the state of the loss scales, to save beside those of the model and the optimizer.

    Args:
        destination: A dict to add the entries to. By default a new one is made.

    Returns:
        Under "loss_scaler0" and so on, each scale and its count of backward passes without an overflow.
            There are no entries if `initialize` was called with `enabled=False`.

    Raises:
        RuntimeError: If `initialize` has not been called.

    Example:
        >>> model = nn.Linear(4, 1)
        >>> model, optimizer = pk.amp.initialize(model, torch.optim.SGD(model.parameters()))
        >>> pk.amp.state_dict()["loss_scaler0"]
        {'loss_scale': 65536.0, 'unskipped': 0}
    """
    state = OrderedDict() if destination is None else destination
    if _amp_state.options_for("state_dict").enabled:
        for index, scaler in enumerate(_amp_state.loss_scalers):
            state[f"loss_scaler{index}"] = scaler.state_dict()
    return state


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore the loss scales. The whole state is checked before any scale changes.

    Args:
        state_dict: What `state_dict` returned, here or in apex. Its entries are loaded in order. If there
            are more or fewer than `num_losses`, a warning says so.

    Raises:
        RuntimeError: If `initialize` has not been called, or the state has a key that is no loss scaler's.
    """
    if not _amp_state.options_for("load_state_dict").enabled:
        return
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be what amp.state_dict() returned, got {state_dict!r}.")
    if unexpected := [key for key in state_dict if "loss_scaler" not in str(key)]:
        raise UsageError(
            f"Unexpected keys {unexpected} in amp's state: pass what amp.state_dict() returned, "
            "which is usually checkpoint['amp']."
        )
    scalers = _amp_state.loss_scalers
    pairs = list(zip(scalers, state_dict.values(), strict=False))
    for scaler, state in pairs:
        scaler.check_state(state)
    if len(state_dict) != len(scalers):
        warn_caller(
            f"The state has {len(state_dict)} loss scaler(s) and amp.initialize had num_losses="
            f"{len(scalers)}, so only the first {len(pairs)} load."
        )
    for scaler, state in pairs:
        scaler.load_state_dict(state)
