"""The private names that pickles of release 0.1 hold, and what has become of each."""

import sys
import types
from typing import Any, NamedTuple

from precision_kit.int8.layers import attention, base, conv1d, linear, registry


class _Frozen(NamedTuple):
    in_features: int
    requires_grad: bool


_MODULES: dict[str, dict[str, Any]] = {
    "attention": {"Int8MultiheadAttention": attention.Int8MultiheadAttention},
    "kinds": {"_blank_layer": registry.new_layer},
    "layer": {"_Frozen": _Frozen, "Int8Layer": base.Int8Layer},
    "linear": {"Int8Linear": linear.Int8Linear, "Int8Conv1D": conv1d.Int8Conv1D},
}

for _name, _members in _MODULES.items():
    _module = sys.modules[f"{__package__}.{_name}"] = types.ModuleType(f"{__package__}.{_name}")
    vars(_module).update(_members)


def upgrade_state(layer: base.Int8Layer) -> None:
    """Rename the attributes of a layer that has just been unpickled."""
    state = vars(layer)
    state["int8_config"] = state.pop("config")
    state["_weight_names"] = layer._matrix_names(layer)
    for name, old in state.pop("_frozen", {}).items():
        shape = len(layer._codes(name)[0]), old.in_features
        shape = shape[::-1] if isinstance(layer, conv1d.Int8Conv1D) else shape
        state.setdefault("_inference_weights", {})[name] = base.InferenceWeight(shape, *old)
