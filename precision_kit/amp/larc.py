"""apex's `LARC`. It lives in `amp` because `initialize` must recognize it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_kit._checks import check_number
from precision_kit._tensors import is_dtensor
from precision_kit.amp.optimizer import master_params
from precision_kit.clipping.norms import tensor_norms
from precision_kit.optim import AmpOptimizer


def params_with_gradients(group: dict[str, Any], owner: object) -> list[Tensor]:
    """Return the group's parameters that have a gradient. Each must be real, dense and not sharded."""
    params = [param for param in group["params"] if param.grad is not None]
    for param in params:
        if param.grad.layout != torch.strided:
            problem = "a sparse gradient: build its embedding with sparse=False"
        elif is_dtensor(param) or param.is_complex():
            problem = f"{'complex' if param.is_complex() else 'sharded'} values: use one of torch.optim's"
        else:
            continue
        raise RuntimeError(
            f"{type(owner).__name__} cannot update a parameter of shape {tuple(param.shape)} with {problem}."
        )
    return params


class LARC:
    """Wraps an optimizer, and gives each parameter a learning rate in proportion to its norm.

    That local rate is `trust_coefficient * |p| / (|grad| + weight_decay * |p| + eps)`. It is applied by
    rescaling the gradient, to which the weight decay is added first. As in apex, the wrapper is no
    `Optimizer`, and a parameter whose norm or gradient is 0 is neither rescaled nor decayed.

    Args:
        clip: True uses the smaller of the local rate and the group's `lr`. False uses their product.

    Attributes:
        optim: The wrapped optimizer, which also serves all other attributes. Build schedulers on it.
    """

    # A fused optimizer's True would make GradScaler leave the unscaling and the skip to this wrapper.
    _step_supports_amp_scaling = False

    def __init__(
        self, optimizer: Optimizer, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        if isinstance(optimizer, AmpOptimizer):
            raise TypeError(
                "LARC cannot wrap an AmpOptimizer, whose gradients stay scaled until its step. Write "
                "amp.initialize(model, LARC(optimizer)) with a plain optimizer."
            )
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"LARC wraps a torch.optim.Optimizer, got {type(optimizer).__name__}. For half weights, "
                "write FP16_Optimizer(LARC(optimizer))."
            )
        self.optim, self.clip = optimizer, clip
        self.trust_coefficient = check_number(
            "trust_coefficient", trust_coefficient, lambda x: x > 0, "a positive number"
        )
        self.eps = check_number("eps", eps, lambda x: x >= 0, "a number that is not negative")

    def __getattr__(self, name: str) -> Any:
        if name == "optim" or name.startswith("__"):  # `copy` and `pickle` ask before there is an optimizer.
            raise AttributeError(name)
        return getattr(self.optim, name)

    def __repr__(self) -> str:
        return f"LARC({self.optim!r}, trust_coefficient={self.trust_coefficient}, clip={self.clip})"

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optim.param_groups = groups

    @torch.no_grad()
    def _rescale_gradients(self, group: dict[str, Any], params: list[Any]) -> None:
        lr, decay = float(group["lr"]), group.get("weight_decay", 0)
        norms = tensor_norms([*params, *(param.grad for param in params)], 2.0, params[0].device)
        rescaled, factors = [], []
        for param, norm, grad_norm in zip(params, *norms.view(2, -1).tolist(), strict=True):
            if norm != 0 and grad_norm != 0:
                rate = self.trust_coefficient * norm / (grad_norm + decay * norm + self.eps)
                rescaled.append(param)
                factors.append((rate / lr if rate < lr else 1.0) if self.clip else rate)
        if grads := [param.grad for param in rescaled]:
            if decay:
                torch._foreach_add_(grads, rescaled, alpha=decay)
            torch._foreach_mul_(grads, factors)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Rescale the gradients in place, and step the wrapped optimizer. Returns the closure's result."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        master_params(self.optim)  # This brings the masters up to date with weights that were edited.
        groups = [(group, params_with_gradients(group, self)) for group in self.param_groups]
        decays = [(group, group["weight_decay"]) for group in self.param_groups if "weight_decay" in group]
        for group, params in groups:
            if params:
                self._rescale_gradients(group, params)
        try:
            for group, _ in decays:
                group["weight_decay"] = 0
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay
        return loss


def without_larc(optimizer: Any) -> Any:
    """Return the optimizer inside a `LARC`, or anything else as it is."""
    return optimizer.optim if isinstance(optimizer, LARC) else optimizer
