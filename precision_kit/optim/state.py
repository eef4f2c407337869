"""The "amp" entry that `AmpOptimizer` adds to its optimizer's state dict."""

import copy
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from precision_kit.optim.masters import check_saved_masters, masters_state, optimizer_params
from precision_kit.optim.scaler import LossScaler

STATE_VERSION = 1

logger = logging.getLogger(__name__)


def pack_state(optimizer: Optimizer, scaler: LossScaler | None) -> dict[str, Any]:
    amp = {
        "version": STATE_VERSION,
        "scaler": None if scaler is None else scaler.state_dict(),
        "master_weights": masters_state(optimizer_params(optimizer)),
    }
    return {**optimizer.state_dict(), "amp": amp}


def _scaler_state(scaler: LossScaler | None, saved: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The saved state if it is to be loaded: only a dynamic scale is state, a static one is a setting."""
    if scaler is None or not scaler.dynamic:
        return None
    if saved is not None:
        trial = copy.deepcopy(scaler)
        trial.load_state_dict(saved)
        if trial.dynamic:
            return saved
    logger.warning(
        "The state has no dynamic loss scale, so the scale starts from %g unless it is loaded separately.",
        scaler.get_scale(),
    )
    return None


class SavedState(NamedTuple):
    """The parts of a state dict, checked against a live optimizer."""

    optimizer: dict[str, Any]
    masters: Mapping[int, Tensor]
    scaler: Mapping[str, Any] | None
    trained: set[int]  # The places of the parameters that have a master or an entry in the state.


def unpack_state(optimizer: Optimizer, scaler: LossScaler | None, state: Mapping[str, Any]) -> SavedState:
    """Check and split `pack_state`'s result, or a plain optimizer's state. Nothing is changed."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state_dict must be a dict from optimizer.state_dict(), got {type(state).__name__}.")
    if "param_groups" not in state and "param_groups" in optimizer.state_dict():
        raise ValueError(
            f"This is not an optimizer's state: its keys begin {list(state)[:5]}, with no 'param_groups'. "
            "Pass what optimizer.state_dict() returned."
        )
    amp = state.get("amp", {"version": STATE_VERSION, "scaler": None, "master_weights": {}})
    if amp.get("version") != STATE_VERSION:
        raise ValueError(
            f"The state's 'amp' entry has version {amp.get('version')!r}, and this release reads version "
            f"{STATE_VERSION}: upgrade precision_kit."
        )
    masters = amp["master_weights"]
    check_saved_masters(optimizer_params(optimizer), masters)
    keys = [key for group in state.get("param_groups", ()) for key in group["params"]]
    trained = {*masters, *(index for index, key in enumerate(keys) if key in state.get("state", ()))}
    own = {key: value for key, value in state.items() if key != "amp"}
    return SavedState(own, masters, _scaler_state(scaler, amp["scaler"]), trained)
