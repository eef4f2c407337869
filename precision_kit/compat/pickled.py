"""apex's `FP16_Optimizer.state_dict()` held its scaler as an object. These classes let such a file open."""

from typing import Any


class LossScaler:
    """Holds the attributes that were pickled, for `FP16_Optimizer.load_state_dict` to read."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            f"precision_kit provides apex's {type(self).__name__} only to open old checkpoints. To scale "
            "a loss, use FP16_Optimizer(dynamic_loss_scale=True) or amp.initialize."
        )

    def state(self) -> dict[str, Any]:
        """As in `amp.state_dict()`. The oldest releases had other attributes, and no count."""
        saved = vars(self)
        scale = saved.get("_loss_scale", saved.get("cur_scale"))
        return {"loss_scale": scale, "unskipped": saved.get("_unskipped", 0)}


class DynamicLossScaler(LossScaler):
    pass
