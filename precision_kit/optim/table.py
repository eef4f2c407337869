"""An optimizer's parameters beside the model's weights. Each call builds this once, and hands it on."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_kit._masters import optimizer_params, weights_of


class Table(NamedTuple):
    """Two pairs of parallel lists.

    Attributes:
        params: What the optimizer updates, in the order of its state dict.
        weights: For each of those, the model's tensor, on which autograd leaves the gradient.
        masters: The parameters that are fp32 masters.
        halves: The weight of each master.
    """

    params: list[Tensor]
    weights: list[Tensor]
    masters: list[Tensor]
    halves: list[Tensor]

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Table":
        params = optimizer_params(optimizer)
        weights = weights_of(params)
        masters = [param for param, weight in zip(params, weights, strict=True) if param is not weight]
        return cls(params, weights, masters, weights_of(masters))

    @property
    def device(self) -> torch.device:
        """Where the norm, the overflow flag and the loss scale are kept."""
        return self.params[0].device
