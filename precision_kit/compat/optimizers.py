"""apex's `FusedAdam` and `FusedSGD`, on torch's optimizers."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from precision_kit._torch_private import step_without_hooks
from precision_kit.clipping import clip_grad_norm_
from precision_kit.clipping.clip import check_max_norm
from precision_kit.compat.optimizer_steps import (
    ApexZeroGrad,
    Fp32State,
    complete_groups,
    evaluate,
    params_to_clip,
)
from precision_kit.optim.masters.temporary import updating_in_fp32

# What apex had when it was built without its extensions. Scripts import it, and seldom call it.
multi_tensor_applier = SimpleNamespace(available=False)

# Both bias corrections are exactly 1 after this many steps.
_LONG_AGO = 2.0**30


class FusedAdam(ApexZeroGrad, Fp32State, torch.optim.Adam):
    """torch's fused Adam with apex's arguments: AdamW by default, and no weight decay unless asked.

    Args:
        max_grad_norm: Clip each parameter group by its own norm, as apex did in 2019. 0 does not clip.
    """

    set_grad_none = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        max_grad_norm: float | None = 0.0,
        eps_inside_sqrt: bool = False,
    ) -> None:
        limit = check_max_norm("max_grad_norm", max_grad_norm)
        if eps_inside_sqrt:
            raise ValueError(
                "precision_kit does not provide FusedAdam(eps_inside_sqrt=True). Leave it out: the nearest "
                f"update has eps={math.sqrt(eps):g}, the root of yours."
            )
        if master_weights:
            raise ValueError(
                "precision_kit does not provide FusedAdam(master_weights=True). For fp32 masters, use "
                "amp.initialize(opt_level='O2') or precision_kit.AmpOptimizer."
            )
        super().__init__(
            params,
            lr,
            (float(betas[0]), float(betas[1])),
            eps,
            weight_decay,
            amsgrad,
            capturable=capturable,
            fused=True,
            decoupled_weight_decay=bool(adam_w_mode),
        )
        self.set_grad_none, self.defaults["bias_correction"] = set_grad_none, bias_correction
        if limit is not None:  # Otherwise the groups have just the keys of apex's later releases.
            self.defaults["max_grad_norm"] = limit
        complete_groups(self.defaults, vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        complete_groups(vars(self).get("defaults", {}), state)
        for group in state["param_groups"]:
            for moments in filter(None, map(state["state"].get, group["params"])):
                if not group["bias_correction"]:
                    moments["step"] = _LONG_AGO
                elif "step" not in moments:  # apex counted steps by group.
                    moments["step"] = float(group["step"])
        super().__setstate__(state)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = evaluate(closure)
        with updating_in_fp32(self):
            self._clip_each_group()
            self._start_without_bias_correction()
            step_without_hooks(torch.optim.Adam)(self)
        return loss

    def _clip_each_group(self) -> None:
        scale = getattr(self, "grad_scale", None)  # GradScaler leaves the unscaling to a fused optimizer.
        unscale = None if scale is None else lambda norm: norm / scale.to(norm.device)
        for group in self.param_groups:
            if limit := group.get("max_grad_norm"):
                clip_grad_norm_(params_to_clip(group["params"]), limit, unscale)

    def _start_without_bias_correction(self) -> None:
        for group in self.param_groups:
            for param in () if group["bias_correction"] else group["params"]:
                if param.grad is not None and not self.state[param]:
                    names = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
                    step = torch.full((), _LONG_AGO, dtype=torch.float32, device=param.device)
                    self.state[param].update({name: torch.zeros_like(param) for name in names}, step=step)


class FusedSGD(ApexZeroGrad, torch.optim.SGD):
    """torch's SGD with apex's arguments. `materialize_master_grads` only saved memory, and is ignored."""

    set_grad_none = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        # Not fused=True, which fails if a parameter gets its first gradient later than the others.
        super().__init__(params, math.nan if lr is None else lr, momentum, dampening, weight_decay, nesterov)
        self.set_grad_none, self.defaults["wd_after_momentum"] = set_grad_none, wd_after_momentum
        complete_groups(self.defaults, vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        complete_groups(vars(self).get("defaults", {}), state)
        super().__setstate__(state)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "lr" not in param_group and math.isnan(self.defaults["lr"]):
            raise ValueError("FusedSGD has no default learning rate: pass lr=, or give each group its own.")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = evaluate(closure)
        decoupled = [(g, g["weight_decay"]) for g in self.param_groups if g["wd_after_momentum"]]
        try:
            for group, decay in decoupled:
                group["weight_decay"] = 0
                if params := [param for param in group["params"] if param.grad is not None]:
                    torch._foreach_mul_(params, 1 - group["lr"] * decay)
            step_without_hooks(torch.optim.SGD)(self)
        finally:
            for group, decay in decoupled:
                group["weight_decay"] = decay
        return loss
