"""Mixed-precision and int8 training helpers for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from precision_kit._warnings import PrecisionKitWarning
from precision_kit.checkpoint import (
    CheckpointError,
    CheckpointManager,
    LoadResult,
    convert_scaler_state,
    load_checkpoint,
    save_checkpoint,
)
from precision_kit.clipping import ExpertDataParallel, clip_grad_norm_, is_expert, mark_experts
from precision_kit.distributed import all_gather, get_rank, get_world_size, init_distributed, is_main_process
from precision_kit.int8 import (
    ConversionReport,
    Int8Config,
    Int8ErrorReport,
    Int8Linear,
    convert_int8_model_to_inference_mode,
    convert_to_float,
    convert_to_int8,
    int8_backend,
    int8_error_report,
    int8_grouped_mm,
    int8_onnx_target,
    load_int8,
    replace_linear,
    save_int8,
)
from precision_kit.kernels import int8_backend_for
from precision_kit.meters import MetricLogger, SmoothedValue, count_parameters
from precision_kit.optim import (
    AmpOptimizer,
    CompactAdamW,
    LossScaler,
    NonFiniteGradientsError,
    OverflowReport,
    trace_nonfinite,
)
from precision_kit.rng import get_rng_state, seed_everything, set_rng_state, temporary_seed
from precision_kit.samples import apply_to_sample, move_to_cpu, move_to_cuda, move_to_device
from precision_kit.vision import (
    capture_features,
    feature_take_indices,
    freeze_batch_norm_2d,
    out_indices_as_tuple,
    unfreeze_batch_norm_2d,
)

if TYPE_CHECKING:
    from precision_kit import amp as amp
    from precision_kit import compat as compat
    from precision_kit.vision.frozen_batch_norm import FrozenBatchNorm2d as FrozenBatchNorm2d

__version__ = "0.2.0"

# FrozenBatchNorm2d is public too. It is left out so that a star import works without torchvision.
__all__ = [
    "AmpOptimizer",
    "CheckpointError",
    "CheckpointManager",
    "CompactAdamW",
    "ConversionReport",
    "ExpertDataParallel",
    "Int8Config",
    "Int8ErrorReport",
    "Int8Linear",
    "LoadResult",
    "LossScaler",
    "MetricLogger",
    "NonFiniteGradientsError",
    "OverflowReport",
    "PrecisionKitWarning",
    "SmoothedValue",
    "all_gather",
    "apply_to_sample",
    "capture_features",
    "clip_grad_norm_",
    "convert_int8_model_to_inference_mode",
    "convert_scaler_state",
    "convert_to_float",
    "convert_to_int8",
    "count_parameters",
    "feature_take_indices",
    "freeze_batch_norm_2d",
    "get_rank",
    "get_rng_state",
    "get_world_size",
    "init_distributed",
    "int8_backend",
    "int8_backend_for",
    "int8_error_report",
    "int8_grouped_mm",
    "int8_onnx_target",
    "is_expert",
    "is_main_process",
    "load_checkpoint",
    "load_int8",
    "mark_experts",
    "move_to_cpu",
    "move_to_cuda",
    "move_to_device",
    "out_indices_as_tuple",
    "replace_linear",
    "save_checkpoint",
    "save_int8",
    "seed_everything",
    "set_rng_state",
    "temporary_seed",
    "trace_nonfinite",
    "unfreeze_batch_norm_2d",
]


def __getattr__(name: str) -> object:
    if name == "FrozenBatchNorm2d":
        return getattr(importlib.import_module(f"{__name__}.vision"), name)
    if name in ("amp", "compat"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
