"""Chooses each inference layer's input scales from one batch.

A few channels of a trained model's activations are far larger than the rest, and they set the size of a
whole token's rounding steps. Scaling a channel down and its column of the weight up keeps the product. The
error is least when each channel of the input is as large, next to the others, as its column is.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit._warnings import warn_caller
from precision_kit.int8.conversion.observing import observing
from precision_kit.int8.layers.base import Int8Layer

_WEIGHT_FLOOR = 0.001  # As a fraction of the median column.


class _InputNorms:
    """Stands in for a layer's `multiply`, and keeps the norm of each input channel of each matrix."""

    def __init__(self, layer: Int8Layer) -> None:
        self.layer, self.linear = layer, layer.multiply
        self.norms: dict[str, Tensor] = {}

    def __call__(self, x: Tensor, name: str, *args: Any) -> Tensor:
        out = self.linear(x, name, *args)
        if x.numel() and self.layer.takes_input_scale(name):
            norms = _column_norms(x.reshape(-1, x.shape[-1]))
            self.norms[name] = self.norms[name].hypot(norms) if name in self.norms else norms
        return out


def _column_norms(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix.detach(), dim=0, dtype=torch.float32)


def _floored(norms: Tensor, fraction: float) -> Tensor:
    """The norms over the median of those that are not zero, and at least `fraction`. All zeros give ones."""
    return (norms / norms.where(norms > 0, torch.nan).nanmedian()).nan_to_num(1.0).clamp_min(fraction)


def _input_scale(input_norms: Tensor, matrix: Tensor) -> Tensor:
    with torch.inference_mode(False):  # Adapters may train through it later.
        # A channel that is quiet in one batch may not be in the next, so the mean is added to each.
        # The median would not do: after a GELU, most channels of one image are quiet.
        inputs = (input_norms / input_norms.mean()).nan_to_num(1.0).square().add(1).sqrt()
        ratios = (inputs / _floored(_column_norms(matrix), _WEIGHT_FLOOR)).sqrt()
        return ratios.median() / ratios


def calibrated_input_scales(
    model: nn.Module, layers: Mapping[str, Int8Layer], calibrate: Callable[[Any], object]
) -> dict[str, dict[str, Tensor]]:
    """Call `calibrate(model)`, and return the input scales of each training layer that ran, by matrix.

    Raises:
        ValueError: If there is nothing to calibrate, or the batch gives a layer an inf or a NaN.
    """
    if not callable(calibrate) or isinstance(calibrate, nn.Module):
        raise TypeError(
            f"calibrate is a {type(calibrate).__name__}: pass a function that runs the model, such as "
            "lambda model: model(batch)."
        )
    observers = {name: _InputNorms(layer) for name, layer in layers.items() if not layer.is_inference}
    if not observers:
        raise ValueError(
            "calibrate needs float weights, and the model has no int8 training layer: load the float model, "
            "and call convert_to_int8 on it first."
        )
    with observing(model, {layers[name]: observer for name, observer in observers.items()}, "Calibrating"):
        calibrate(model)

    scales: dict[str, dict[str, Tensor]] = {}
    for name, observer in observers.items():
        for matrix, norms in observer.norms.items():
            if norms.is_meta or not norms.isfinite().all():
                problem = "is on the meta device" if norms.is_meta else "holds an inf or a NaN"
                raise ValueError(
                    f"The input of {name!r} {problem}: calibrate on a batch that the model can run."
                )
            scales.setdefault(name, {})[matrix] = _input_scale(norms, layers[name].float_matrix(matrix))
    if not scales:
        warn_caller(
            "calibrate reached no int8 layer, so nothing is calibrated: it must run the model it is given."
        )
    return scales
