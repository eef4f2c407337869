"""Mixed-precision training round any torch optimizer."""

from precision_kit.optim import old_names  # noqa: F401
from precision_kit.optim.amp_optimizer import AmpOptimizer
from precision_kit.optim.compact.optimizer import CompactAdamW
from precision_kit.optim.overflow import NonFiniteGradientsError, OverflowReport
from precision_kit.optim.scaler import LossScaler
from precision_kit.optim.trace import trace_nonfinite

__all__ = [
    "AmpOptimizer",
    "CompactAdamW",
    "LossScaler",
    "NonFiniteGradientsError",
    "OverflowReport",
    "trace_nonfinite",
]
