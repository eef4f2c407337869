"""int8 layers, the conversion of models to them, and their files."""

from precision_kit.int8 import old_names  # noqa: F401
from precision_kit.int8.config import Int8Config
from precision_kit.int8.conversion.convert import (
    convert_int8_model_to_inference_mode,
    convert_to_float,
    convert_to_int8,
)
from precision_kit.int8.conversion.error_report import Int8ErrorReport, int8_error_report
from precision_kit.int8.conversion.replace import replace_linear
from precision_kit.int8.conversion.report import ConversionReport
from precision_kit.int8.files.save_load import load_int8, save_int8
from precision_kit.int8.interop import patches  # noqa: F401
from precision_kit.int8.layers.linear import Int8Linear
from precision_kit.int8.ops.grouped_mm import int8_grouped_mm
from precision_kit.int8.ops.onnx import int8_onnx_target
from precision_kit.kernels import int8_backend

__all__ = [
    "ConversionReport",
    "Int8Config",
    "Int8ErrorReport",
    "Int8Linear",
    "convert_int8_model_to_inference_mode",
    "convert_to_float",
    "convert_to_int8",
    "int8_backend",
    "int8_error_report",
    "int8_grouped_mm",
    "int8_onnx_target",
    "load_int8",
    "replace_linear",
    "save_int8",
]
