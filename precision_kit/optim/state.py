"""The "amp" entry that `AmpOptimizer` adds to its optimizer's state dict."""

import copy
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from precision_kit._masters import masters_among, optimizer_params
from precision_kit._tensors import local_shards
from precision_kit._torch_private import versions_of
from precision_kit.optim.compact.state import is_compact
from precision_kit.optim.masters.copies import check_saved_masters, masters_state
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


def refuse_half_filled(
    members: Sequence[Optimizer], params: Sequence[Tensor], saved: SavedState, handed_out: list[int]
) -> None:
    """Raise if the state dict of an optimizer that has never stepped was filled in place.

    That is how `torch.distributed.checkpoint` loads. Such a dict has a place for the masters, but none for
    the moments. `handed_out` has the masters' versions from when it was made.
    """
    plain_sgd = all(type(each) is SGD and not each.defaults["momentum"] for each in members)
    if plain_sgd or saved.optimizer.get("state") or any(each.state for each in members):
        return
    with torch.no_grad():
        pairs = [local_shards([params[index], value]) for index, value in saved.masters.items()]
    in_place = any(live.numel() and live.data_ptr() == given.data_ptr() for live, given in pairs)
    if in_place and handed_out != versions_of(masters_among(params)):
        raise ValueError(
            "This state dict was filled in place, but its optimizer had never stepped. It had no place for "
            "the saved moments, and training would go on from zeros. Use load_checkpoint, or first take one "
            "step at lr=0 on zero gradients."
        )


def _beside_compact(
    optimizer: Optimizer, state: Mapping[str, Any], masters: Mapping[int, Tensor]
) -> dict[Any, Any]:
    """The saved entries. Those for a `CompactAdamW` get the saved masters, for their low bits."""
    entries, places = dict(state["state"]), itertools.count()
    for live, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        if is_compact(saved) and not is_compact(live):
            raise ValueError(
                "The state is CompactAdamW's, and this optimizer cannot read its codes. Load what that "
                "optimizer's adamw_state_dict() returns, or use load_checkpoint."
            )
        for key, at in zip(saved["params"], places, strict=False):
            if is_compact(live) and at in masters and entries.get(key):
                entries[key] = {**entries[key], "master": masters[at]}
    return entries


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
    if any(map(is_compact, (*state.get("param_groups", ()), *optimizer.param_groups))):
        own["state"] = _beside_compact(optimizer, state, masters)
    return SavedState(own, masters, _scaler_state(scaler, amp["scaler"]), trained)
