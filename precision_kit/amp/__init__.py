"""The interface of NVIDIA's `apex.amp`, on torch's autocast. New code should use `AmpOptimizer`."""

from precision_kit.amp import _initialize as _initialize
from precision_kit.amp import old_names  # noqa: F401
from precision_kit.amp.functions import (
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from precision_kit.amp.handle import init
from precision_kit.amp.initialization import initialize
from precision_kit.amp.loss import scale_loss
from precision_kit.amp.optimizer import master_params
from precision_kit.amp.state import _amp_state as _amp_state
from precision_kit.amp.state import load_state_dict, state_dict

__all__ = [
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]


def __getattr__(name: str) -> object:
    raise AttributeError(
        f"precision_kit does not provide amp.{name}. Start with amp.initialize; amp has {', '.join(__all__)}."
    )
