"""The private names that stored pickles hold, and what has become of each."""

import collections
import sys
import types
from typing import Any

from precision_kit.int8.conversion import error_report, report
from precision_kit.int8.files import description
from precision_kit.int8.layers import attention, conv1d, linear, registry

_MODULES: dict[str, dict[str, Any]] = {
    "attention": {"Int8MultiheadAttention": attention.Int8MultiheadAttention},
    "error_report": {"Int8ErrorReport": error_report.Int8ErrorReport, "LayerError": error_report.LayerError},
    "kinds": {"_blank_layer": registry.new_layer},
    "layer": {"_Frozen": collections.namedtuple("_Frozen", ["in_features", "requires_grad"])},
    "linear": {"Int8Linear": linear.Int8Linear, "Int8Conv1D": conv1d.Int8Conv1D},
    "pretrained_format": {"Description": description.Description, "StoredLayer": description.StoredLayer},
    "report": {"ConversionReport": report.ConversionReport},
}  # And `layers.base.InferenceWeight`, which that module imports anyway.

for _name, _members in _MODULES.items():
    _module = sys.modules[f"{__package__}.{_name}"] = types.ModuleType(f"{__package__}.{_name}")
    vars(_module).update(_members)
