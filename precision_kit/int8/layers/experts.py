"""The int8 form of transformers' stacked experts, which keep one (experts, out, in) weight a projection.

transformers marks such a class with `use_experts_implementation`, and so promises what it computes from
`has_gate`, `has_bias`, `is_transposed` and `_apply_gate`. The int8 form replaces the class's `forward`. It
is no entry of `ALL_EXPERTS_FUNCTIONS`, because the choice among those is made in a config that all layers
share, and would outlast `convert_to_float`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from precision_kit import kernels
from precision_kit._tensors import is_dtensor
from precision_kit._torch_private import is_exporting
from precision_kit.int8.interop.peft import ParametrizableForPeft
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.codes import INPUT_SCALE, Quantized
from precision_kit.int8.layers.operand import plain
from precision_kit.int8.layers.registry import register
from precision_kit.int8.ops import onnx
from precision_kit.int8.ops.grouped import float_grouped_linear, gathered, int8_grouped_linear, quantize_stack
from precision_kit.kernels.arithmetic import MAX_INT32_TERMS
from precision_kit.kernels.ops import RegisteredOps

_FLAGS = ("has_gate", "has_bias", "is_transposed")


class _Rows(NamedTuple):
    """Which rows each expert multiplies."""

    ends: Tensor  # Where its rows end, when all are sorted by expert.
    sources: Tensor | None = None  # Each of those in the input, unless that is sorted already.


@register
class Int8Experts(ParametrizableForPeft, Int8Layer):
    """Mixed into a class of stacked experts. Each projection of all the experts is one grouped product."""

    convert_option = "experts"
    takes_convrot = False

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        return all(flag in vars(module) for flag in _FLAGS) and hasattr(type(module), "_apply_gate")

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        # The decorator's `forward` takes the names of the one that it wraps, but keeps its own globals.
        home = getattr(type(module).forward, "__globals__", {}).get("__name__")
        if home != "transformers.integrations.moe":
            return f"{type(module).__name__} has its own forward, which can call int8_grouped_mm"
        for name in cls.find_matrices(module):
            weight = getattr(module, name, None)
            if not isinstance(weight, Tensor) or weight.dim() != 3 or not weight.numel():
                return f"its {name} is not a stack of matrices"
            if max(weight.shape[1:]) > MAX_INT32_TERMS:
                return f"its experts are wider than {MAX_INT32_TERMS}"
        return None

    @staticmethod
    def find_matrices(module: Any) -> tuple[str, ...]:
        return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"

    @staticmethod
    def to_matrix(module: Any, weight: Tensor) -> Tensor:
        return (weight.mT if module.is_transposed else weight).flatten(0, 1)

    def from_matrix(self, matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
        stack = matrix.unflatten(0, (shape[0], -1))
        return (stack.mT if self.is_transposed else stack).contiguous()

    def _by_expert(self, weight: Tensor) -> Tensor:
        """A float weight as (experts, out, in)."""
        if is_dtensor(weight):
            raise TypeError(
                "A weight is a DTensor while the experts run, and int8 experts take this rank's own experts "
                "as a plain tensor: pass its to_local(), or use convert_to_int8(model, experts=False)."
            )
        return weight.mT if self.is_transposed else weight

    def takes_input_scale(self, name: str) -> bool:
        return name != "down_proj"  # Its channels are each expert's own, so one scale cannot suit them all.

    def _quantize(self, weight: Tensor, input_scale: Tensor | None) -> Quantized:
        with torch.inference_mode(False):  # Adapters may train through these codes later.
            stack = self._by_expert(weight.detach())
            stack = stack if input_scale is None else stack / input_scale
            codes = quantize_stack(RegisteredOps(None), stack, self.int8_config)
        return Quantized(*codes, bool(self.int8_config.rotate), input_scale)

    def multiply(
        self, x: Tensor, name: str, bias: Tensor | None, rows: Any = None, values: Any = None
    ) -> Tensor:
        """Each expert's `_Rows` of `x`, times its matrix in `name`, plus its bias."""
        input_scale = self._buffers.get(name + INPUT_SCALE)
        if self._inference_weights:
            (weight, scale), in_features = self._codes(name), self._inference_weights[name].in_features
        else:
            weight, scale = self._by_expert(plain(self.read_weight(name))), None
            in_features = weight.shape[2]
        if x.shape[1] != in_features:
            raise ValueError(f"The input of {name} has {x.shape[1]} features: it must have {in_features}.")
        if x.device != weight.device:
            raise ValueError(
                f"The input is on {x.device} and the experts on {weight.device}: move one of them."
            )
        out = int8_grouped_linear(
            x, weight, scale, bias, rows.ends, self.int8_config, input_scale, rows.sources
        )
        if scale is None or not is_parametrized(self, name):
            return out
        # An adapter's update stays in float. The weight lies exactly on its codes, so rounding their sum
        # would drop every change of less than half a step.
        update = self._by_expert(getattr(self, name) - self._dequantize(name))
        return out + float_grouped_linear(gathered(x, rows.sources), update, rows.ends)

    def multiply_in_fp32(
        self, x: Tensor, name: str, bias: Tensor | None, rows: Any = None, values: Any = None
    ) -> Tensor:
        weight = self._by_expert(plain(getattr(self, name)).to(torch.float32, copy=True))
        ends = rows.ends
        out = kernels.grouped_float_matmul(gathered(x, rows.sources), weight.mT, ends, weight.dtype)
        if bias is None:
            return out
        numbers = torch.arange(len(out), dtype=ends.dtype, device=ends.device)
        return out + nn.functional.pad(bias, (0, 0, 0, 1))[torch.searchsorted(ends, numbers, right=True)]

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
        (tokens, k), (up, down) = top_k_index.shape, self._weight_names
        stored = self._inference_weights[down] if self._inference_weights else self.read_weight(down)
        count = stored.shape[0]

        # One row for each token and chosen expert, sorted by expert. Rows with no expert come last.
        experts = torch.where(top_k_index < 0, count, top_k_index).flatten()
        if is_exporting() and onnx.is_exporting_to_onnx():
            experts, order, ends = onnx.sort_by_expert(experts, count)
        else:
            experts, order = experts.sort(stable=True)
            numbers = torch.arange(count, dtype=experts.dtype, device=experts.device)
            ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)

        up_bias, down_bias = (getattr(self, f"{name}_bias") if self.has_bias else None for name in (up, down))
        rows = self.multiply(hidden_states, up, up_bias, _Rows(ends, order // k))
        rows = layer._apply_gate(rows) if self.has_gate else layer.act_fn(rows)
        rows = self.multiply(rows, down, down_bias, _Rows(ends))
        if vars(self).get("has_post_expert_norm"):
            rows = layer._apply_post_expert_norm(rows, experts.clamp(max=count - 1))
            rows = rows.masked_fill((experts >= count)[:, None], 0)

        rows = rows.new_empty(rows.shape).index_copy_(0, order, rows).view(tokens, k, rows.shape[1])
        return (rows * top_k_weights[..., None].to(rows.dtype)).sum(1).to(hidden_states.dtype)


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
