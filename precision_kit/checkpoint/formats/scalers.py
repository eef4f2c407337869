"""The loss-scaler states of other tools, in and out."""

import numbers
import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from precision_kit.optim.scaler import LossScaler

_TORCH_KEYS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")


def read_scalers(state: Any) -> list[dict[str, Any]]:
    """What a state says of each scaler, under `LossScaler`'s keys. Empty if it is not one that we know."""
    if not isinstance(state, Mapping) or not state:
        return []
    if all(re.fullmatch(r"loss_scaler\d+", str(key)) for key in state):  # apex has one for each loss.
        found = [scaler for entry in state.values() for scaler in read_scalers(entry)]
        return found if len(found) == len(state) else []
    if "scale" in state and "growth_tracker" in state:  # Megatron.
        return [{"scale": float(state["scale"]), "_growth_tracker": int(state["growth_tracker"])}]
    if "scale" in state and "_growth_tracker" in state:  # GradScaler, or our own.
        return [{**state, "scale": float(state["scale"])}]
    if isinstance(state.get("loss_scale"), (numbers.Real, Tensor)):  # One of apex's, or fairseq's optimizer.
        return [{"scale": float(state["loss_scale"]), "_growth_tracker": int(state.get("unskipped", 0))}]
    return read_scalers(state.get("grad_scaler"))  # Megatron's optimizer.


def apex_form(scaler: Mapping[str, Any]) -> dict[str, Any]:
    return {"loss_scale": scaler["scale"], "unskipped": scaler["_growth_tracker"]}


def convert_scaler_state(state: LossScaler | Mapping[str, Any], to: str = "precision_kit") -> dict[str, Any]:
    """Translate the state of a loss scaler from one tool's form to another's.

    Args:
        state: A `LossScaler`, or the state dict of one, of a `GradScaler`, of apex.amp, or of an fp16
            optimizer of fairseq or Megatron-LM.
        to: The tool that is to load the result: "precision_kit", "torch" or "apex".

    Returns:
        A dict for `LossScaler.load_state_dict`, `GradScaler.load_state_dict` or `amp.load_state_dict`.

    Raises:
        ValueError: If `state` holds no loss scale, or holds several and `to` is not "apex".

    Example:
        >>> pk.convert_scaler_state(pk.LossScaler(1024.0), to="apex")["loss_scaler0"]
        {'loss_scale': 1024.0, 'unskipped': 0}
    """
    if to not in ("precision_kit", "torch", "apex"):
        raise ValueError(f"to must be 'precision_kit', 'torch' or 'apex', got {to!r}.")
    found = [state.state_dict()] if isinstance(state, LossScaler) else read_scalers(state)
    if not found:
        seen = f"the keys {list(state)[:5]}" if isinstance(state, Mapping) else repr(state)
        raise ValueError(
            f"There is no loss scale in {seen}: pass a LossScaler, or the state of an enabled GradScaler, of "
            "apex.amp, or of a fairseq or Megatron-LM fp16 optimizer."
        )
    if to == "apex":
        return OrderedDict((f"loss_scaler{index}", apex_form(scaler)) for index, scaler in enumerate(found))
    if len(found) > 1:
        raise ValueError(
            f"The state has {len(found)} loss scalers, and {to}'s form holds one: pass one of them, such "
            "as state['loss_scaler0']."
        )
    if to == "torch":
        complete = {**LossScaler().state_dict(), **found[0]}
        return {key: complete[key] for key in _TORCH_KEYS}
    return found[0]
