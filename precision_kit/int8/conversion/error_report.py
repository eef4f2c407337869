"""Measures each int8 layer's error on a real input, and finds the layers that never run."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit.int8.conversion.convert import int8_layers
from precision_kit.int8.conversion.observing import observing
from precision_kit.int8.conversion.report import format_table
from precision_kit.int8.layers.base import Int8Layer


@dataclasses.dataclass(frozen=True)
class LayerError:
    """One layer's row of an `Int8ErrorReport`.

    Attributes:
        name: The layer's name in the model.
        error: The norm of (int8 output - fp32 output) over that of the fp32 output. None if it never ran.
        calls: How many int8 products it computed.
        inference: Whether it is an inference layer. Its float weights are gone, so its error leaves
            out their rounding.
    """

    name: str
    error: float | None
    calls: int
    inference: bool

    @property
    def ran(self) -> bool:
        """Whether the layer computed any int8 product."""
        return self.calls > 0


@dataclasses.dataclass(frozen=True, repr=False)
class Int8ErrorReport:
    """The result of `int8_error_report`. Print it for a table, or iterate over it for its `layers`.

    Attributes:
        layers: An entry for each int8 layer, with the largest error first and those that never ran last.
            An entry has the layer's `name`, its relative `error` (None if it never ran), its number of
            `calls`, and whether it is an `inference` layer.
    """

    layers: list[LayerError]

    @property
    def never_called(self) -> list[str]:
        """The names of the layers that computed no int8 product on this input."""
        return [layer.name for layer in self.layers if not layer.ran]

    def __iter__(self) -> Iterator[LayerError]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        rows = [("Layer", "Calls", "Error")]
        for layer in self.layers:
            error = "never called" if layer.error is None else f"{layer.error:.2%}"
            rows.append((layer.name or "(the model)", str(layer.calls), error))
        lines = [format_table(rows, right=(1, 2))]
        if self.never_called:
            lines.append("A layer that was never called is unused on this input, or its parent bypasses it.")
        if any(layer.inference for layer in self.layers):
            lines.append("Inference layers have no float weights: their errors are from the inputs alone.")
        return "\n".join(lines)


class _Observer:
    """Stands in for a layer's `multiply`, so it sees the int8 products however they were reached."""

    def __init__(self, layer: Int8Layer) -> None:
        self.layer, self.linear = layer, layer.multiply
        self.norms: list[Tensor] = []

    def __call__(self, x: Tensor, name: str, bias: Tensor | None, *args: Any) -> Tensor:
        out = self.linear(x, name, bias, *args)
        if out.is_meta:
            raise ValueError("The model is on the meta device, so it has no errors to measure: load it.")
        with torch.autocast(x.device.type, enabled=False):
            exact = self.layer.multiply_in_fp32(
                x.float(), name, None if bias is None else bias.float(), *args
            )
            norms = [torch.linalg.vector_norm(t, dtype=torch.float64) for t in (out - exact, exact)]
            self.norms.append(torch.stack(norms))
        return out

    def error(self) -> float | None:
        if not self.norms:
            return None
        difference, exact = torch.linalg.vector_norm(torch.stack(self.norms), dim=0)
        return (difference / exact).item() if difference else 0.0


def int8_error_report(model: nn.Module, /, *example_args: Any, **example_kwargs: Any) -> Int8ErrorReport:
    """Run the model once, and measure how far each int8 layer's output is from the fp32 result.

    A layer's error is the norm of the difference over the norm of the fp32 result, both for the input that
    the layer received. An inference layer has no float weights, so its error leaves out their rounding. The
    model runs in eval mode and without gradients, and is left as it was.

    Args:
        model: A model with int8 layers.
        *example_args: The positional arguments to call it with.
        **example_kwargs: The keyword arguments to call it with.

    Returns:
        Each layer's error, with the largest first, and the layers that never ran.

    Raises:
        ValueError: If the model has no int8 layer, or is on the meta device.

    Example:
        >>> model = nn.Sequential(pk.Int8Linear(64, 64))
        >>> (layer,) = pk.int8_error_report(model, torch.randn(32, 64))
        >>> layer.name, layer.calls, 0 < layer.error < 0.02
        ('0', 1, True)
    """
    observers = {name: _Observer(layer) for name, layer in int8_layers(model).items()}
    if not observers:
        raise ValueError("The model has no int8 layer to measure: call convert_to_int8(model) first.")
    with observing(model, {observer.layer: observer for observer in observers.values()}, "Measuring errors"):
        model(*example_args, **example_kwargs)
    rows = [LayerError(n, o.error(), len(o.norms), o.layer.is_inference) for n, o in observers.items()]
    return Int8ErrorReport(sorted(rows, key=_badness, reverse=True))


def _badness(layer: LayerError) -> float:
    return -1.0 if layer.error is None else math.inf if math.isnan(layer.error) else layer.error
