"""Lets peft's `target_parameters` find the weights of an inference layer, and train on them.

peft looks for its targets among the parameters, and takes a layer's device from the first. It has no
interface for other libraries' layers here, and any other caller must not be given read-only views. So this
is the only code that asks who is calling.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn


def _weights_for_caller(layer: Any) -> list[tuple[str, Any]]:
    if not layer.is_inference or torch.compiler.is_compiling():
        return []
    in_peft = sys._getframe(2).f_globals.get("__name__", "").startswith("peft.")
    return [(name, layer.read_weight(name)) for name in layer.matrix_names] if in_peft else []


class ParametersForPeft(nn.Module):
    """A base of `Int8Layer`."""

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        weights = _weights_for_caller(self) if kwargs == {"recurse": False} else []
        return iter([*weights, *super().named_parameters(*args, **kwargs)])

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        found = [parameter for _, parameter in super().named_parameters(recurse=recurse)]
        return iter(found or [weight for _, weight in _weights_for_caller(self)])


class ParametrizableForPeft(nn.Module):
    """A base of the kinds on whose codes peft can train: it parametrizes a weight as weight + adapter.

    torch parametrizes only a parameter or a buffer. So each inference weight's name is a buffer that holds
    None, which no state dict or move ever sees.
    """

    _inference_weights: Mapping[str, Any]

    def set_codes(self, matrices: Mapping[str, Any]) -> None:
        super().set_codes(matrices)  # type: ignore[misc]
        self._buffers.update(dict.fromkeys(matrices))

    def __getattr__(self, name: str) -> Any:
        if name in self._inference_weights and name not in self._buffers:  # It is being parametrized.
            raise AttributeError(name)
        return super().__getattr__(name)

    def register_buffer(self, name: str, tensor: torch.Tensor | None, persistent: bool = True) -> None:
        if name in self._inference_weights:  # Its parametrization has been removed.
            self._buffers[name] = None
        else:
            super().register_buffer(name, tensor, persistent)
