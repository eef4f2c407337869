"""int8 quantization and matrix products. Only the names in `__all__` are public.

`protocol.py` says what the ops do, and `ops.py` and `grouped_ops.py` register them with PyTorch.
`selection.py` picks the backend: `reference.py`, `native/`, `onednn.py`, `cublas.py` or `triton/`.
`plans.py` makes warm calls cheap.
"""

from precision_kit.kernels.arithmetic import BLOCK as BLOCK
from precision_kit.kernels.arithmetic import CONVROT_GROUPS as CONVROT_GROUPS
from precision_kit.kernels.arithmetic import FLOAT_DTYPES as FLOAT_DTYPES
from precision_kit.kernels.arithmetic import ROTATION_SIGNS as ROTATION_SIGNS
from precision_kit.kernels.arithmetic import padded as padded
from precision_kit.kernels.grouped_ops import grouped_float_matmul as grouped_float_matmul
from precision_kit.kernels.grouped_ops import grouped_matmul as grouped_matmul
from precision_kit.kernels.grouped_ops import grouped_outer as grouped_outer
from precision_kit.kernels.grouped_ops import quantize_columns as quantize_columns
from precision_kit.kernels.ops import RegisteredOps as RegisteredOps
from precision_kit.kernels.ops import dequantize as dequantize
from precision_kit.kernels.ops import matmul as matmul
from precision_kit.kernels.ops import mm_fp32 as mm_fp32
from precision_kit.kernels.ops import quantize as quantize
from precision_kit.kernels.ops import quantize_both as quantize_both
from precision_kit.kernels.ops import transpose_codes as transpose_codes
from precision_kit.kernels.plans import run as run
from precision_kit.kernels.protocol import Ops as Ops
from precision_kit.kernels.selection import chosen_backend as chosen_backend
from precision_kit.kernels.selection import int8_backend, int8_backend_for

__all__ = ["int8_backend", "int8_backend_for"]
