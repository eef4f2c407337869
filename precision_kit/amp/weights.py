"""Keeps masters and weights in agreement when a script edits either."""

import itertools

import torch
from torch import Tensor

from precision_kit._masters import weights_of
from precision_kit._tensors import copy_, local_shards, outside_autocast, take_changes_
from precision_kit._torch_private import versions_of
from precision_kit.optim.masters.copies import sync_masters_from_weights


class MasterEditTracker:
    """Notices when a script has edited a master, so that the edit reaches the weight.

    In `AmpOptimizer`, a master that differs from its weight takes the weight's value. But apex taught
    scripts to edit the masters, and that rule would undo their edits. `master.data.clamp_()` leaves no sign
    but its values, so those are compared with a rounded copy. If the weight was written too, as by a load,
    the weight's value is kept.
    """

    def __init__(self) -> None:
        self.masters: list[Tensor] = []
        self._rounded: list[Tensor] = []
        self._weight_versions: list[int] = []

    def _round(self, targets: list[Tensor]) -> list[Tensor]:
        copy_(targets, self.masters)
        return targets

    def _blanks(self) -> list[Tensor]:
        return [torch.empty_like(weight) for weight in weights_of(self.masters)]

    def track(self, masters: list[Tensor]) -> None:
        """Watch these masters. If they are new, or were moved or cast, their values count as unedited."""
        kinds = ([(t.device, t.dtype) for t in each] for each in (weights_of(masters), self._rounded))
        if list(map(id, masters)) != list(map(id, self.masters)) or next(kinds) != next(kinds):
            self.masters = masters
            self._rounded = self._blanks()
            self.accept_values()

    def accept_values(self) -> None:
        """Take the masters and the weights as they are now for unedited."""
        self._round(self._rounded)
        self._weight_versions = versions_of(weights_of(self.masters))

    @torch.no_grad()
    @outside_autocast()
    def write_edited_masters(self) -> None:
        """Round each edited element of a master into its weight, unless the weight was written too."""
        weights = weights_of(self.masters)
        values = [weight.data for weight in local_shards(weights)]  # A live graph may have saved the weights.
        columns = values, self._round(self._blanks()), self._rounded
        same = [new == old for new, old in zip(versions_of(weights), self._weight_versions, strict=True)]
        take_changes_(*(list(itertools.compress(column, same)) for column in columns))

    def sync_if_weights_changed(self) -> None:
        """Bring the masters up to date for a reader. This is free unless a weight was written in place."""
        if versions_of(weights_of(self.masters)) != self._weight_versions:
            self.write_edited_masters()
            sync_masters_from_weights(self.masters)
            self.accept_values()
