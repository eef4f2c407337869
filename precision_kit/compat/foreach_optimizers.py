"""apex's `FusedLAMB`, `FusedNovoGrad` and `FusedAdagrad`, on torch's foreach operations.

A foreach operation takes one factor for each tensor only as Python numbers. So LAMB and NovoGrad read their
norms from the device once for each group, which saves a launch for each parameter.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from precision_kit._checks import check_number
from precision_kit._masters import optimizer_params
from precision_kit._tensors import copy_, to_device
from precision_kit._warnings import warn_caller
from precision_kit.amp.larc import params_with_gradients
from precision_kit.clipping import clip_grad_norm_
from precision_kit.clipping.clip import check_max_norm
from precision_kit.clipping.norms import tensor_norms
from precision_kit.compat.optimizer_steps import (
    ApexZeroGrad,
    Fp32State,
    complete_groups,
    evaluate,
    params_to_clip,
)
from precision_kit.optim.masters.temporary import updating_in_fp32

Group = dict[str, Any]


def _gradients(params: list[Tensor]) -> list[Tensor]:
    return [cast(Tensor, param.grad) for param in params]


def _bias_corrections(group: Group) -> list[float]:
    return [1 - beta ** group["step"] if group["bias_correction"] else 1.0 for beta in group["betas"]]


def _update_first_moments(group: Group, moments: list[Tensor], grads: list[Tensor]) -> None:
    beta = group["betas"][0]
    torch._foreach_mul_(moments, beta)
    torch._foreach_add_(moments, grads, alpha=1 - beta if group["grad_averaging"] else 1)


class _ForeachOptimizer(ApexZeroGrad, Fp32State):
    """Runs `_update` on the parameters that have gradients, in fp32 or wider, and never edits a gradient."""

    # The settings that apex kept on the optimizer and not in its groups. A copy or a pickle needs them.
    _attributes: ClassVar[tuple[str, ...]]

    def __init__(self, params: ParamsT, defaults: Group, amsgrad: bool = False) -> None:
        if amsgrad:
            raise RuntimeError(f"{type(self).__name__} has no AMSGrad variant: leave amsgrad=True out.")
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: getattr(self, name) for name in ("set_grad_none", *self._attributes)}
        return {**super().__getstate__(), **attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        complete_groups(vars(self).get("defaults", {}), state)
        super().__setstate__(state)

    def _check_settings(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay"):
            value = group[name].item() if isinstance(group[name], Tensor) else group[name]
            check_number(name, value, lambda x: 0 <= x < math.inf, "a number that is not negative")
        for beta in group.get("betas", ()):
            check_number("Each of betas", beta, lambda x: 0 <= x < 1, "at least 0 and below 1")

    def add_param_group(self, param_group: Group) -> None:
        self._check_settings({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def _moments(self, params: list[Tensor], name: str) -> list[Tensor]:
        """Return each parameter's state of this name, which starts as zeros."""
        for param in params:
            if name not in self.state[param]:
                self.state[param][name] = torch.zeros_like(param)
        return [self.state[param][name] for param in params]

    def _update(self, groups: list[tuple[Group, list[Tensor]]]) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = evaluate(closure)
        for group in self.param_groups:  # This raises before any group has changed.
            params_with_gradients(group, self)
        with updating_in_fp32(self):
            groups = []
            for group in self.param_groups:
                if "step" in group:
                    group["step"] += 1
                if params := [param for param in group["params"] if param.grad is not None]:
                    groups.append((group, params))
            self._update(groups)
        return loss


class FusedLAMB(_ForeachOptimizer):
    """LAMB: Adam's update, rescaled for each parameter so that its norm is `lr` times the parameter's.

    Args:
        adam_w_mode: True adds the weight decay to the update, and False to the gradient.
        grad_averaging: False adds the whole gradient to the first moment, and not `1 - beta1` of it.
        max_grad_norm: First clip the gradients of all groups together to this norm. 0 or None does not clip.
            The norm includes the experts of all ranks, so that each rank clips by the same factor.
        use_nvlamb: Rescale the updates of groups without weight decay too.
    """

    _attributes = ("adam_w_mode", "use_nvlamb")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        check_max_norm("max_grad_norm", max_grad_norm)
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
            "step": 0,
        }
        super().__init__(params, defaults, amsgrad)
        self.adam_w_mode, self.set_grad_none, self.use_nvlamb = adam_w_mode, set_grad_none, use_nvlamb

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        if group["max_grad_norm"] != self.defaults["max_grad_norm"]:
            warn_caller(
                f"A group's max_grad_norm={group['max_grad_norm']} has no effect, because FusedLAMB clips "
                "all groups together. Pass the limit to FusedLAMB itself."
            )

    def _clip_factor(self) -> float:
        if (limit := check_max_norm("max_grad_norm", self.defaults["max_grad_norm"])) is None:
            return 1.0
        norm = clip_grad_norm_(params_to_clip(optimizer_params(self)), None).item()
        return limit / norm if norm > limit else 1.0

    def _adam_updates(self, group: Group, params: list[Tensor], clip_factor: float) -> list[Tensor]:
        """Advance the moments, and return Adam's updates before the learning rate is applied."""
        first, second = self._moments(params, "exp_avg"), self._moments(params, "exp_avg_sq")
        beta, decay, corrections = group["betas"][1], group["weight_decay"], _bias_corrections(group)
        grads = list(torch._foreach_mul(_gradients(params), clip_factor))
        if decay and not self.adam_w_mode:
            torch._foreach_add_(grads, params, alpha=decay)
        _update_first_moments(group, first, grads)
        torch._foreach_mul_(second, beta)
        torch._foreach_addcmul_(second, grads, grads, 1 - beta)
        del grads  # The step holds one temporary copy of the group at a time.
        updates = list(torch._foreach_div(second, corrections[1]))
        torch._foreach_sqrt_(updates)
        torch._foreach_add_(updates, group["eps"])
        torch._foreach_reciprocal_(updates)
        torch._foreach_mul_(updates, first)
        torch._foreach_div_(updates, corrections[0])
        if decay and self.adam_w_mode:
            torch._foreach_add_(updates, params, alpha=decay)
        return updates

    def _update(self, groups: list[tuple[Group, list[Tensor]]]) -> None:
        clip_factor = self._clip_factor()
        for group, params in groups:
            updates = self._adam_updates(group, params, clip_factor)
            if group["weight_decay"] or self.use_nvlamb:
                norms = tensor_norms([*params, *updates], 2.0, params[0].device).view(2, -1).T.tolist()
                torch._foreach_mul_(updates, [own / step if own and step else 1.0 for own, step in norms])
            torch._foreach_add_(params, updates, alpha=-float(group["lr"]))
            del updates


class FusedNovoGrad(_ForeachOptimizer):
    """NovoGrad: momentum, divided for each parameter by a running average of its gradient's norm.

    Each parameter keeps that average as `exp_avg_norm`, so it may go without a gradient in some steps. apex
    listed the averages under each group's `exp_avg_sq`. `state_dict` has both forms, and either loads.

    Args:
        reg_inside_moment: Divide the gradient and add the weight decay before the momentum, not after it.
        grad_averaging: False adds the whole gradient to the momentum, and not `1 - beta1` of it.
        norm_type: 2 for the L2 norm, or 0 for the largest magnitude.
        init_zero: Start the average from 0, and not from the first gradient's norm.
    """

    _attributes = ("reg_inside_moment",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "norm_type": norm_type,
            "init_zero": init_zero,
            "step": 0,
        }
        super().__init__(params, defaults, amsgrad)
        self.reg_inside_moment, self.set_grad_none = reg_inside_moment, set_grad_none

    def _check_settings(self, group: Group) -> None:
        super()._check_settings(group)
        wanted = "2 for the L2 norm, or 0 for the largest magnitude"
        check_number("norm_type", group["norm_type"], lambda x: x in (0, 2), wanted)

    def _average_norms(self, group: Group, params: list[Tensor]) -> Tensor:
        """Advance each parameter's average of its gradient's norm, and return them as a vector."""
        order, power = (2.0, 2) if group["norm_type"] == 2 else (math.inf, 1)
        norms, beta = tensor_norms(_gradients(params), order, params[0].device), group["betas"][1]
        for index, param in enumerate(params):
            if "exp_avg_norm" not in self.state[param]:
                start = param.new_zeros(()) if group["init_zero"] else norms[index].to(param, copy=True)
                self.state[param]["exp_avg_norm"] = start
        stored = [self.state[param]["exp_avg_norm"] for param in params]
        earlier = torch.stack([to_device(norm, norms.device) for norm in stored]).double()
        averages = (beta * earlier**power + (1 - beta) * norms**power) ** (1 / power)
        copy_(stored, averages.to(stored[0].dtype).unbind())
        return averages

    def _update(self, groups: list[tuple[Group, list[Tensor]]]) -> None:
        for group, params in groups:
            lr, decay, corrections = float(group["lr"]), group["weight_decay"], _bias_corrections(group)
            moments, grads = self._moments(params, "exp_avg"), _gradients(params)
            divisors = (
                self._average_norms(group, params) / math.sqrt(corrections[1]) + group["eps"]
            ).tolist()
            if self.reg_inside_moment:
                grads = list(torch._foreach_div(grads, divisors))
                if decay:
                    torch._foreach_add_(grads, params, alpha=decay)
                _update_first_moments(group, moments, grads)
                torch._foreach_add_(params, moments, alpha=-lr / corrections[0])
            else:
                _update_first_moments(group, moments, grads)
                if decay:
                    torch._foreach_mul_(params, 1 - lr * decay)
                torch._foreach_add_(params, torch._foreach_div(moments, divisors), alpha=-lr / corrections[0])

    def _keys_by_dtype(self, state_dict: dict[str, Any]) -> list[tuple[list[Any], list[Any]]]:
        """For each group, return the keys of its fp16 parameters that have a state, and those of the rest."""
        lists: list[tuple[list[Any], list[Any]]] = []
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=False):
            lists.append(([], []))
            for key, param in zip(saved["params"], group["params"], strict=False):
                if state_dict["state"].get(key):
                    lists[-1][param.dtype != torch.float16].append(key)
        return lists

    def state_dict(self) -> dict[str, Any]:
        result = super().state_dict()
        for group, lists in zip(result["param_groups"], self._keys_by_dtype(result), strict=True):
            if any(lists):
                norms = [[result["state"][key]["exp_avg_norm"].item() for key in keys] for keys in lists]
                group["exp_avg_sq"] = [torch.tensor(values, dtype=torch.float32) for values in norms]
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = {key: dict(value) for key, value in state_dict["state"].items()}
        groups = [dict(group) for group in state_dict["param_groups"]]
        for group, lists in zip(groups, self._keys_by_dtype(state_dict), strict=False):
            vectors, keys = group.pop("exp_avg_sq", ([], [])), [*lists[0], *lists[1]]
            if all("exp_avg_norm" in state[key] for key in keys):
                continue
            counts = [len(vector) for vector in vectors]
            if 0 in counts and sum(counts) == len(keys):  # All had one dtype, which need not be today's.
                keys = [key for key in group["params"] if state.get(key)]
            elif counts != [len(each) for each in lists]:
                raise ValueError(
                    f"This state has gradient norms for {counts[0]} fp16 and {counts[1]} other parameters of "
                    f"a group that has {len(lists[0])} and {len(lists[1])}. Load FusedNovoGrad's state into "
                    "an optimizer with the same parameters and dtypes."
                )
            for key, norm in zip(keys, (norm for vector in vectors for norm in vector), strict=True):
                state[key]["exp_avg_norm"] = norm.clone()
        super().load_state_dict({**state_dict, "state": state, "param_groups": groups})


class FusedAdagrad(_ForeachOptimizer):
    """Adagrad: the gradient, divided by the root of the sum of its squares so far.

    Args:
        adagrad_w_mode: True adds the weight decay to the update, and False to the gradient.
    """

    _attributes = ("adagrad_w_mode",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})
        self.adagrad_w_mode, self.set_grad_none = adagrad_w_mode, set_grad_none

    def _update(self, groups: list[tuple[Group, list[Tensor]]]) -> None:
        for group, params in groups:
            lr, decay, grads = float(group["lr"]), group["weight_decay"], _gradients(params)
            if decay and self.adagrad_w_mode:
                torch._foreach_mul_(params, 1 - lr * decay)
            elif decay:
                grads = list(torch._foreach_add(grads, params, alpha=decay))
            sums = self._moments(params, "sum")
            torch._foreach_addcmul_(sums, grads, grads)
            roots = torch._foreach_sqrt(sums)
            torch._foreach_add_(roots, group["eps"])
            torch._foreach_addcdiv_(params, grads, roots, -lr)
