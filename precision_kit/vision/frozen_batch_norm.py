"""The frozen BatchNorm layer. Pickled models name this module and its classes, so they must stay put."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cudnn
from torch.nn import functional as F

from precision_kit._tensors import HALF_DTYPES, at_least_fp32
from precision_kit._torch_private import inside_func_transform

try:
    from torchvision.ops import FrozenBatchNorm2d as TorchvisionFrozenBatchNorm2d
except ImportError as error:
    raise ImportError(
        "Frozen BatchNorm needs torchvision, from the vision extra: pip install 'precision_kit[vision]'."
    ) from error

STATISTICS = ("weight", "bias", "running_mean", "running_var")


class FrozenBatchNorm2d(TorchvisionFrozenBatchNorm2d):
    """BatchNorm whose statistics, weight and bias are fixed. In any mode, it gives eval mode's output.

    The input may have two or more dimensions, and the output has its dtype and memory format. The buffers
    stay in fp32 through `.half()` and `.bfloat16()`. No activation is saved for the backward pass. The class
    extends torchvision's, so it needs torchvision.

    Args:
        num_features: The number of channels, which are the input's second dimension.
        eps: What is added to the variance before its root is taken.
    """

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__(num_features, eps)
        self.num_features = num_features
        self.register_buffer("num_batches_tracked", None)
        # What unfreezing restores: the class, and the tensors as they were, outside the module's state.
        self._live_class: type[nn.Module] = nn.BatchNorm2d
        self._live_tensors: dict[str, Tensor] = {}

    def forward(self, x: Tensor) -> Tensor:
        return self._normalize(x)

    def _normalize(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips a branch only for this bare test)
            if _runs_eagerly(x):
                return _eager(x, self._buffers, self.eps)
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, False, 0.0, self.eps
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FrozenBatchNorm2d":
        before = {name: getattr(self, name) for name in STATISTICS}
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = getattr(self, name)
            if new is not None and new.dtype in HALF_DTYPES:
                setattr(self, name, old.to(new.device, torch.float32))
        with torch.no_grad():
            for name, live in self._live_tensors.items():
                moved = fn(live)
                if moved is live:
                    continue
                if isinstance(live, nn.Parameter) and moved.is_meta == live.is_meta:
                    live.data, live.grad = moved, None  # An optimizer from before the freeze holds this one.
                else:
                    self._live_tensors[name] = moved.requires_grad_(live.requires_grad)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # BatchNorm saves the batch count and torchvision's frozen layer does not. Both must load.
        key = prefix + "num_batches_tracked"
        if self.num_batches_tracked is None:
            state_dict.pop(key, None)
        elif key not in state_dict:
            count = self.num_batches_tracked
            state_dict[key] = torch.tensor(0) if count.is_meta else count
        for name in STATISTICS:  # With assign=True, the saved dtype would become the buffer's.
            if isinstance(state_dict.get(prefix + name), Tensor):
                state_dict[prefix + name] = at_least_fp32(state_dict[prefix + name].detach())
        nn.Module._load_from_state_dict(self, state_dict, prefix, *args)

    __repr__ = nn.Module.__repr__

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"


class FrozenBatchNormAct2d(FrozenBatchNorm2d):
    """What timm's fused layers become: the norm, then their own `drop` and `act` modules."""

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.drop(self._normalize(x)))


def _runs_eagerly(x: Tensor) -> bool:
    """Tracers and compilers get the plain operator, which they can store and fuse."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or isinstance(x, torch.fx.Proxy))


def _eager(x: Tensor, buffers: dict[str, Any], eps: float) -> Tensor:
    values = weight, bias, _, var = [buffers[name] for name in STATISTICS]
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    if var.dtype != wide:
        values = [value if value is None else value.to(wide) for value in values]
    if (
        x.requires_grad
        and torch.is_grad_enabled()
        and not (weight is not None and weight.requires_grad)
        and not (bias is not None and bias.requires_grad)
        # torch.func needs the form of Function with setup_context, which costs more than a small layer.
        and not inside_func_transform()
    ):
        return _Normalize.apply(x, values, eps)
    return _batch_norm(x, values, eps)


def _batch_norm(x: Tensor, values: list[Any], eps: float) -> Tensor:
    """One pass over `x`, computed at the width of `values` and stored at its own."""
    weight, bias, mean, var = values
    return torch.batch_norm(x, weight, bias, mean, var, False, 0.0, eps, x.is_cuda and cudnn.enabled)


def _rescale(x: Tensor, scale: Tensor) -> Tensor:
    if x.dtype == scale.dtype:
        return x * scale.view(-1, *[1] * (x.ndim - 2))
    zeros = torch.zeros_like(scale)
    return _batch_norm(x, [scale, zeros, zeros, zeros], 1.0)


class _Normalize(torch.autograd.Function):
    """Eval-mode batch norm. torch's own saves its input, which only the weight's gradient needs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: list[Any], eps: float) -> Tensor:
        weight, _, _, var = values
        ctx.scale = var.add(eps).rsqrt_() if weight is None else var.add(eps).rsqrt_().mul_(weight)
        return _batch_norm(x, values, eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _rescale(grads[0], ctx.scale), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _rescale(tangents[0], ctx.scale)
