"""All that other packages of ours may use of int8, beside its public names."""

from precision_kit.int8.config import checked_config
from precision_kit.int8.conversion.convert import adapt_parents, check_options, int8_layers
from precision_kit.int8.conversion.selection import as_names
from precision_kit.int8.files.description import QUANT_METHOD, READER_NOTE, Description, stored_kind
from precision_kit.int8.interop.from_pretrained import wrap_from_pretrained
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.registry import kind_of, to_float, to_int8
from precision_kit.int8.layers.state_dict import dequantizing_loads

__all__ = [
    "QUANT_METHOD", "READER_NOTE", "Description", "Int8Layer", "adapt_parents", "as_names", "check_options",
    "checked_config", "dequantizing_loads", "int8_layers", "kind_of", "stored_kind", "to_float", "to_int8",
    "wrap_from_pretrained",
]  # fmt: skip
