"""`nn.MultiheadAttention` with its input projections in int8. It calls `out_proj` as a module."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from precision_kit.int8.layers.registry import register
from precision_kit.int8.layers.standard import StandardLayer


@register
class Int8MultiheadAttention(StandardLayer, nn.MultiheadAttention):
    """Made by `convert_to_int8`. The attention itself, between the projections, stays in float."""

    float_class = nn.MultiheadAttention

    @staticmethod
    def _standard_classes() -> tuple[type, ...]:
        return (nn.MultiheadAttention,)

    @classmethod
    def count_matrix_weights(cls, module: Any) -> int:
        return module.embed_dim * (module.embed_dim + module.kdim + module.vdim)

    @staticmethod
    def find_matrices(module: Any) -> tuple[str, ...]:
        if module.kdim == module.vdim == module.embed_dim:
            return ("in_proj_weight",)
        return ("q_proj_weight", "k_proj_weight", "v_proj_weight")

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested and query.layout == torch.strided and query is key is value and not need_weights:
            # An `nn.TransformerEncoder` that was not part of the conversion has taken the padding away.
            outputs = [self.forward(x, x, x, key_padding_mask, False, attn_mask)[0] for x in query.unbind()]
            return torch.nested.as_nested_tensor(outputs), None
        self._check_inputs(query, key, value)
        if is_causal and attn_mask is None:
            raise ValueError("is_causal is only a hint about attn_mask: pass the causal mask as well.")
        batched = query.dim() == 3
        q, k, v = self._project(query, key, value)
        if not batched:
            q, k, v = q[None], k[None], v[None]
        elif not self.batch_first:
            q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)

        keys = k.shape[1]
        k, v = self._with_extra_keys(k, self.bias_k), self._with_extra_keys(v, self.bias_v)
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = self._merge_masks(None if is_causal else attn_mask, key_padding_mask, q, keys, batched)
        if mask is not None and k.shape[1] > keys:
            mask = F.pad(mask, (0, k.shape[1] - keys))

        q, k, v = (x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2) for x in (q, k, v))
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.transpose(2, 3)
            weights = F.dropout((scores if mask is None else scores + mask).softmax(3), dropout)
            out = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            out = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)

        out = out.transpose(1, 2) if self.batch_first else out.permute(2, 0, 1, 3)
        out = self.out_proj(out.flatten(2))
        if batched:
            return out, weights
        return out.squeeze(0 if self.batch_first else 1), None if weights is None else weights[0]

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        if query.is_nested:
            raise TypeError("int8 attention takes no nested tensor: pad it, and pass a key_padding_mask.")
        batch = 0 if self.batch_first else 1
        if (
            query.dim() not in (2, 3)
            or key.dim() != query.dim()
            or key.shape[:-1] != value.shape[:-1]
            or (query.dim() == 3 and query.shape[batch] != key.shape[batch])
        ):
            raise ValueError(
                f"query, key and value have shapes {tuple(query.shape)}, {tuple(key.shape)} and "
                f"{tuple(value.shape)}: all must be 2-D, or 3-D with one batch size "
                f"(batch_first is {self.batch_first}), and key and value must be equally long."
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        inputs, names, bias = (query, key, value), self._weight_names, self.in_proj_bias
        if len(names) == 3:
            biases = (None,) * 3 if bias is None else bias.chunk(3)
            return [self.multiply(x, name, b) for x, name, b in zip(inputs, names, biases, strict=True)]
        # Neighbours that are one tensor share a product.
        edges = [0, *(i for i in (1, 2) if inputs[i] is not inputs[i - 1]), 3]
        outputs: list[Tensor] = []
        for first, last in itertools.pairwise(edges):
            rows = slice(first * self.embed_dim, last * self.embed_dim)
            if last - first == 3:
                out = self.multiply(query, names[0], bias)
            else:
                out = self.multiply(inputs[first], names[0], None if bias is None else bias[rows], rows)
            outputs += out.chunk(last - first, -1)
        return outputs

    def _with_extra_keys(self, x: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            x = torch.cat([x, learned.to(x.dtype).expand(x.shape[0], 1, -1)], 1)
        return F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _merge_masks(
        self, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, keys: int, batched: bool
    ) -> Tensor | None:
        """One mask to add to scores of shape (batch, heads, queries, keys)."""
        batch, queries, heads, mask = q.shape[0], q.shape[1], self.num_heads, None
        if attn_mask is not None:
            shape = (queries, keys) if attn_mask.dim() == 2 else (batch * heads, queries, keys)
            mask = _additive(attn_mask, "attn_mask", shape, q.dtype)
            mask = mask if mask.dim() == 2 else mask.unflatten(0, (batch, heads))
        if padding is not None:
            padding = _additive(padding, "key_padding_mask", (batch, keys) if batched else (keys,), q.dtype)
            padding = padding.reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        return mask


def _additive(mask: Tensor, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if mask.shape != shape:
        raise ValueError(f"{name} has shape {tuple(mask.shape)}: for these inputs it must be {shape}.")
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, float("-inf"))
    if not mask.is_floating_point():
        raise TypeError(f"{name} is {mask.dtype}: pass a bool mask, or a float one to add to the scores.")
    return mask.to(dtype)
