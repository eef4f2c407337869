"""`apex.optimizers.FP16_Optimizer`, which the BERT scripts of 2019 put around `FusedAdam`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precision_kit._masters import weight_of
from precision_kit.compat import fp16_optimizer


def _split(flat: Tensor, params: list[Tensor]) -> list[Tensor]:
    pieces = flat.detach().split([param.numel() for param in params])
    return [piece.view(param.shape).clone() for piece, param in zip(pieces, params, strict=True)]


class FP16_Optimizer(fp16_optimizer.FP16_Optimizer):
    """Like the class in `apex.fp16_utils`, but the gradients stay scaled on the model until `step`.

    So a dynamic scale changes once for each step. It doubles after 1000 clean steps, and its floor is 1.
    """

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        rule = {"scale_window": 1000, "min_loss_scale": 1.0, **(dynamic_loss_args or {})}
        super().__init__(init_optimizer, static_loss_scale, dynamic_loss_scale, rule, verbose)

    cur_scale = fp16_optimizer.FP16_Optimizer.loss_scale

    def zero_grad(self, set_grads_to_None: bool = True, *, set_to_none: bool | None = None) -> None:
        super().zero_grad(set_grads_to_None if set_to_none is None else set_to_none)

    def backward(self, loss: Tensor, update_master_grads: bool = False, retain_graph: bool = False) -> None:
        """Scale the loss and add its gradients to the model's."""
        super().backward(loss, update_master_grads, retain_graph)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Unscale the gradients and update the scale. If they are finite, update the weights."""
        if closure is not None:
            raise ValueError("This FP16_Optimizer takes no closure: call backward(loss), and then step().")
        self.update_master_grads()
        return super().step()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load our state, or apex's, which has one flat tensor for each group."""
        is_flat = "fp32_groups_flat" in state_dict
        super().load_state_dict(self._unflattened(state_dict) if is_flat else state_dict)

    def _unflattened(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Return apex's state in our layout, with masters and moments for each parameter."""
        flat_masters, inner = saved["fp32_groups_flat"], saved["optimizer_state_dict"]
        theirs = [flat.numel() for flat in flat_masters]
        ours = [sum(param.numel() for param in group["params"]) for group in self.param_groups]
        if theirs != ours:
            raise ValueError(
                f"The saved groups have {theirs} elements, and this optimizer's have {ours}. Build it from "
                "the same parameters, in the same order, as the saved one."
            )
        state: dict[int, dict[str, Any]] = {}
        groups, masters, start = [], [], 0
        for live, group, flat in zip(self.param_groups, inner["param_groups"], flat_masters, strict=True):
            params = live["params"]
            keys = list(range(start, start + len(params)))
            start += len(params)
            groups.append({**group, "params": keys})
            pairs = zip(params, _split(flat, params), strict=True)
            masters.append([value for param, value in pairs if weight_of(param) is not param])
            for name, value in inner["state"].get(group["params"][0], {}).items():
                values = [float(value)] * len(params) if name == "step" else _split(value, params)
                for key, each in zip(keys, values, strict=True):
                    state.setdefault(key, {})[name] = each
        clean_steps = saved["cur_iter"] - saved.get("last_overflow_iter", -1) - 1
        return {
            "loss_scaler": {
                "loss_scale": saved["cur_scale"],
                "unskipped": clean_steps % saved.get("scale_window", 1),
            },
            "dynamic_loss_scale": saved["dynamic_loss_scale"],
            "optimizer_state_dict": {"state": state, "param_groups": groups},
            "fp32_from_fp16": masters,
        }
