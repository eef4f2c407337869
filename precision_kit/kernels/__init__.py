"""int8 quantization and matrix products. Only the names in `__all__` are public."""

from precision_kit.kernels.arithmetic import BLOCK as BLOCK
from precision_kit.kernels.arithmetic import FLOAT_DTYPES as FLOAT_DTYPES
from precision_kit.kernels.arithmetic import ROTATION_SIGNS as ROTATION_SIGNS
from precision_kit.kernels.arithmetic import padded as padded
from precision_kit.kernels.backend import chosen_backend as chosen_backend
from precision_kit.kernels.backend import int8_backend, int8_backend_for
from precision_kit.kernels.backend import is_exporting as is_exporting
from precision_kit.kernels.ops import dequantize as dequantize
from precision_kit.kernels.ops import matmul as matmul
from precision_kit.kernels.ops import quantize as quantize
from precision_kit.kernels.ops import quantize_both as quantize_both

__all__ = ["int8_backend", "int8_backend_for"]
