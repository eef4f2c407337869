"""The int8 form of transformers' stacked experts, which keep one (experts, out, in) weight a projection.

transformers marks such a class with `use_experts_implementation`, and so promises what it computes from
`has_gate`, `has_bias`, `is_transposed` and `_apply_gate`. The int8 form replaces the class's `forward`. It
is no entry of `ALL_EXPERTS_FUNCTIONS`, because the choice among those is made in a config that all layers
share, and would outlast `convert_to_float`.
"""

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from precision_kit import kernels
from precision_kit._tensors import is_dtensor
from precision_kit._torch_private import is_exporting
from precision_kit.int8 import onnx
from precision_kit.int8.grouped import float_grouped_linear, int8_grouped_linear, quantize_stack
from precision_kit.int8.layers.base import Int8Layer, _runs_in
from precision_kit.int8.layers.registry import register
from precision_kit.int8.state_dict import INPUT_SCALE, Quantized
from precision_kit.int8.weight_view import WeightView
from precision_kit.kernels.arithmetic import MAX_INT32_TERMS
from precision_kit.kernels.ops import RegisteredOps

_FLAGS = ("has_gate", "has_bias", "is_transposed")


class _ParametrizableView(WeightView):
    def set_(self, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        """`register_parametrization` sets the tensor to itself, which is no write."""
        return self if len(arguments) == 1 and arguments[0] is self else super().set_(*arguments, **options)


@register
class Int8Experts(Int8Layer):
    """Mixed into a class of stacked experts. Each projection of all the experts is one grouped product."""

    _option = "experts"
    _parametrizable = True

    @classmethod
    def _recognises(cls, module: nn.Module) -> bool:
        return all(flag in vars(module) for flag in _FLAGS) and hasattr(type(module), "_apply_gate")

    @classmethod
    def _why_unsupported(cls, module: Any) -> str | None:
        # The decorator's `forward` takes the names of the one that it wraps, but keeps its own globals.
        home = getattr(type(module).forward, "__globals__", {}).get("__name__")
        if home != "transformers.integrations.moe":
            return f"{type(module).__name__} has its own forward"
        for name in cls._matrix_names(module):
            weight = getattr(module, name, None)
            if not isinstance(weight, Tensor) or weight.dim() != 3 or not weight.numel():
                return f"its {name} is not a stack of matrices"
            if max(weight.shape[1:]) > MAX_INT32_TERMS:
                return f"its experts are wider than {MAX_INT32_TERMS}"
        return None

    @staticmethod
    def _matrix_names(module: Any) -> tuple[str, ...]:
        return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"

    @classmethod
    def _count_weights(cls, module: Any) -> int:
        weights = (getattr(module, name, None) for name in cls._matrix_names(module))
        return sum(weight.numel() for weight in weights if isinstance(weight, Tensor))

    @staticmethod
    def _to_matrix(module: Any, weight: Tensor) -> Tensor:
        return (weight.mT if module.is_transposed else weight).flatten(0, 1)

    def _from_matrix(self, matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
        stack = matrix.unflatten(0, (shape[0], -1))
        return (stack.mT if self.is_transposed else stack).contiguous()

    def _float_stack(self, name: str) -> Tensor:
        """A float weight as (experts, out, in)."""
        weight = self._float_weight(name)
        if is_dtensor(weight):
            raise TypeError(
                f"{name} is a DTensor while the experts run, and int8 experts take this rank's own experts "
                "as a plain tensor: pass its to_local(), or use convert_to_int8(model, experts=False)."
            )
        return weight.mT if self.is_transposed else weight

    def _is_calibrated(self, name: str) -> bool:
        return name != "down_proj"  # Its channels are each expert's own, so one scale cannot suit them all.

    def _quantized(self, input_scales: Mapping[str, Tensor] | None = None) -> dict[str, Quantized]:
        if self._inference_weights:
            return super()._quantized()
        config, ops, matrices = self.int8_config, RegisteredOps(None), {}
        with torch.inference_mode(False):  # By the forward pass's own kernels, with no transposed copy.
            for name in self._matrix_names(self):
                stack, input_scale = self._float_stack(name).detach(), (input_scales or {}).get(name)
                codes = quantize_stack(ops, stack if input_scale is None else stack / input_scale, config)
                matrices[name] = Quantized(*codes, config.rotate, input_scale)
        return matrices

    def _linear(self, x: Tensor, name: str, bias: Tensor | None, ends: Tensor) -> Tensor:  # type: ignore[override]
        """Each expert's rows of `x`, which end at `ends`, times its matrix in `name`, plus its bias."""
        if self._inference_weights:
            weight, scale = self._codes(name)
            in_features = self._inference_weights[name].in_features
            input_scale = self._buffers.get(name + INPUT_SCALE)
        else:
            weight, scale, input_scale = self._float_stack(name), None, None
            in_features = weight.shape[2]
        if x.shape[1] != in_features:
            raise ValueError(f"The input of {name} has {x.shape[1]} features: it must have {in_features}.")
        if x.device != weight.device:
            raise ValueError(
                f"The input is on {x.device} and the experts on {weight.device}: move one of them."
            )
        out = int8_grouped_linear(x, weight, scale, bias, ends, self.int8_config, input_scale)
        if scale is None or not is_parametrized(self, name):
            return out
        # An adapter's update stays in float. The weight lies exactly on its codes, so rounding their sum
        # would drop every change of less than half a step.
        update = self._float_weight(name) - self._dequantize(name)
        return out + float_grouped_linear(x, update.mT if self.is_transposed else update, ends)

    def _float_linear(self, x: Tensor, name: str, bias: Tensor | None, ends: Tensor) -> Tensor:  # type: ignore[override]
        weight = self._float_weight(name) if is_parametrized(self, name) else self._weight(name)
        weight = weight.to(torch.float32, copy=True)
        out = kernels.grouped_float_matmul(
            x.float(), weight if self.is_transposed else weight.mT, ends, weight.dtype
        )
        if bias is None:
            return out
        rows = torch.arange(len(x), dtype=ends.dtype, device=ends.device)
        return out + nn.functional.pad(bias, (0, 0, 0, 1))[torch.searchsorted(ends, rows, right=True)]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Return, for each token, the weighted sum of its experts' outputs.

        Args:
            hidden_states: (tokens, features).
            top_k_index: (tokens, k), each token's experts. A number that is no expert's adds nothing, which
                is how expert parallelism marks the experts of other ranks.
            top_k_weights: (tokens, k), their weights.
        """
        _check_routing(hidden_states, top_k_index, top_k_weights)
        layer: Any = self
        (tokens, k), (up, down) = top_k_index.shape, self._matrix_names(self)
        stored = self._inference_weights[down] if self._inference_weights else self._float_weight(down)
        count = stored.shape[0]

        # One row for each token and chosen expert, sorted by expert. Rows with no expert come last.
        experts = torch.where(top_k_index < 0, count, top_k_index).flatten()
        if is_exporting() and onnx.is_exporting_to_onnx():
            experts, order, ends = onnx.sort_by_expert(experts, count)
        else:
            experts, order = experts.sort(stable=True)
            numbers = torch.arange(count, dtype=experts.dtype, device=experts.device)
            ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        # `index_select`, but with a gradient that sums each token's rows in a fixed order.
        rows = nn.functional.embedding(order // k, hidden_states)

        rows = self._linear(rows, up, getattr(self, up + "_bias") if self.has_bias else None, ends)
        rows = layer._apply_gate(rows) if self.has_gate else layer.act_fn(rows)
        rows = self._linear(rows, down, getattr(self, down + "_bias") if self.has_bias else None, ends)
        if vars(self).get("has_post_expert_norm"):
            rows = layer._apply_post_expert_norm(rows, experts.clamp(max=count - 1))
            rows = rows.masked_fill((experts >= count)[:, None], 0)

        rows = rows.new_empty(rows.shape).index_copy_(0, order, rows).view(tokens, k, rows.shape[1])
        return (rows * top_k_weights[..., None].to(rows.dtype)).sum(1).to(hidden_states.dtype)

    # The rest lets peft's `target_parameters` train on an inference layer. peft finds a weight among the
    # parameters, and in each call parametrizes it as weight + adapter. torch parametrizes only a parameter or
    # a buffer, so each weight's name is a buffer that holds None: no state dict or move ever sees it.

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """The parameters. peft also gets the read-only weights, as it takes its device from the first."""
        names = self._inference_weights if _runs_in(sys._getframe(1), "peft.") else ()
        return itertools.chain(map(self._weight, names), super().parameters(recurse))

    def _set_quantized(self, matrices: Mapping[str, Quantized]) -> None:
        super()._set_quantized(matrices)
        self._buffers.update(dict.fromkeys(matrices))

    def _restore_float_weights(self) -> None:
        for name in self._inference_weights:
            del self._buffers[name]
        super()._restore_float_weights()

    def __getattr__(self, name: str) -> Any:
        if name in self._inference_weights and name not in self._buffers:  # It is being parametrized.
            raise AttributeError(name)
        value = super().__getattr__(name)
        if type(value) is WeightView:
            value.__class__ = _ParametrizableView
        return value

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name in self._inference_weights and isinstance(tensor, _ParametrizableView):
            self._buffers[name] = None  # Its parametrization has been removed.
        else:
            super().register_buffer(name, tensor, persistent)


def _check_routing(x: Tensor, index: Tensor, weights: Tensor) -> None:
    if x.dtype not in kernels.FLOAT_DTYPES:
        raise TypeError(f"The input is {x.dtype}: int8 experts take float32, float16 or bfloat16.")
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"top_k_index is {index.dtype}: pass the experts' numbers as int64 or int32.")
    if x.dim() != 2 or index.dim() != 2 or index.shape[0] != x.shape[0] or weights.shape != index.shape:
        raise ValueError(
            f"The input, top_k_index and top_k_weights have the shapes {tuple(x.shape)}, "
            f"{tuple(index.shape)} and {tuple(weights.shape)}: they must be (tokens, features), (tokens, k) "
            "and (tokens, k)."
        )
