"""Keeps masters and weights in agreement when a script edits either."""

import torch
from torch import Tensor

from precision_kit._torch_private import version_of
from precision_kit.clipping.norms import tensor_norms
from precision_kit.clipping.parameters import weight_of
from precision_kit.optim.masters import sync_masters_from_weights, write_weights


class MasterEditTracker:
    """Notices when a script has edited a master, so that the edit reaches the weight.

    In `AmpOptimizer`, a master that differs from its weight takes the weight's value. But apex taught
    scripts to edit the masters, and that rule would undo their edits. `master.data.clamp_()` leaves no sign
    but its values, so an edit is known by a change in the master's norm. If the weight was written too, as
    by a load, the weight's value is kept.
    """

    def __init__(self) -> None:
        self.masters: list[Tensor] = []
        self._norms = torch.zeros(0, dtype=torch.float64, device="cpu")
        self._weight_versions: list[int] = []

    def _measure(self) -> Tensor:
        return tensor_norms(self.masters, 2.0, self.masters[0].device) if self.masters else self._norms[:0]

    def _versions(self) -> list[int]:
        return [version_of(weight_of(master)) for master in self.masters]

    def track(self, masters: list[Tensor]) -> None:
        """Watch these masters. If they are new or have moved, their present values count as unedited."""
        moved = bool(masters) and masters[0].device != self._norms.device
        if moved or list(map(id, masters)) != list(map(id, self.masters)):
            self.masters = masters
            self.accept_values()

    def accept_values(self) -> None:
        """Take the masters and the weights as they are now for unedited."""
        self._norms, self._weight_versions = self._measure(), self._versions()

    def edited(self) -> Tensor:
        """Return a bool tensor on the masters' device that says for each whether its norm has changed."""
        return self._measure() != self._norms

    def write_edited_masters(self, flags: list[bool]) -> None:
        """Round into its weight each master that `edited` has flagged, unless the weight was written too."""
        rows = zip(self.masters, flags, self._weight_versions, self._versions(), strict=True)
        write_weights([master for master, flag, before, now in rows if flag and now == before])

    def sync_if_weights_changed(self) -> None:
        """Bring the masters up to date for a reader. This is free unless a weight was written in place."""
        if self._versions() != self._weight_versions:
            self.write_edited_masters(self.edited().tolist())
            sync_masters_from_weights(self.masters)
            self.accept_values()
