"""A true gradient that shows both on a master and on its weight, so that either may be edited."""

from collections.abc import Collection

import torch
from torch import Tensor

from precision_kit._tensors import copy_, is_capturing, local_shards, take_changes_, to_device
from precision_kit.optim.guards.marks import Stamps, all_zero
from precision_kit.optim.masters.copies import collect_gradients
from precision_kit.optim.table import Table


def _are_alike(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or not first.layout == second.layout == torch.strided:
        return False
    return getattr(first, "placements", None) == getattr(second, "placements", None)


def _differs(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())


def _compare(wide: Tensor, narrow: Tensor, shown: Tensor) -> Tensor:
    """Whether the weight's gradient was zeroed, and whether an element was edited on both sides."""
    wide, narrow, shown = local_shards([wide, narrow, shown])
    edited = _differs(narrow, shown)
    clashes = edited & _differs(wide.to(shown.dtype), shown) & (narrow != 0)
    return torch.stack([edited.any() & ~narrow.any(), clashes.any()])


class GradientTwins:
    """Keeps a copy of what each weight was shown. Only values can tell of an edit through `.data`."""

    def __init__(self) -> None:
        self._shown: dict[int, Tensor] = {}  # By the id of the weight.
        self._stamps = Stamps()  # Of the masters' gradients.

    def forget(self) -> None:
        self._shown = {}
        self._stamps.record(())

    @torch.no_grad()
    def show(self, table: Table) -> None:
        """Round the masters' gradients into their weights'."""
        earlier, self._shown = self._shown, {}
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        for master, weight in zip(table.masters, table.halves, strict=True):
            if not _are_alike(master.grad, weight.grad):
                weight.grad = None if master.grad is None else master.grad.to(weight.dtype)
            if master.grad is not None and weight.grad is not None and master.grad.layout == torch.strided:
                shown = earlier.get(id(weight))
                shown = self._shown[id(weight)] = torch.empty_like(weight.grad) if shown is None else shown
                targets += weight.grad, shown
                sources += master.grad, master.grad
        copy_(targets, sources)
        self._stamps.record(table.masters)

    @torch.no_grad()
    def take_edits(self, table: Table, written: Collection[int]) -> list[Tensor]:
        """Copy edits of the weights' gradients to the masters'. `written` has the ids of those known of.

        Returns the weights for which an element was edited on both sides.
        """
        on_masters = set(map(id, self._stamps.changed(table.masters)))
        whole, conflicts, unclear = [], [], []
        rows: list[tuple[Tensor, Tensor, Tensor]] = []
        for master, weight in zip(table.masters, table.halves, strict=True):
            wide, narrow, shown = master.grad, weight.grad, self._shown.get(id(weight))
            both = id(weight) in written and id(master) in on_masters and not is_capturing(weight.device)
            if wide is None or narrow is None or shown is None or not _are_alike(wide, narrow):
                if id(weight) in written:
                    whole.append(master)
                    conflicts += [weight] if both and wide is not None and not all_zero([weight]) else []
            elif both or (type(wide) is not Tensor and not is_capturing(weight.device)):
                unclear.append(
                    (master, weight, (wide, narrow, shown))
                )  # Foreach ops on shards leave no sign.
            elif id(weight) in written:  # All of it, since a mask leaves no sign where fp16 had rounded to 0.
                whole.append(master)
            else:
                rows.append((wide, narrow, shown))
        compared = [to_device(_compare(*row), table.device) for *_, row in unclear]
        verdicts = torch.stack(compared).tolist() if compared else []
        for (master, weight, row), (cleared, clashes) in zip(unclear, verdicts, strict=True):
            if cleared:
                whole.append(master)
            elif clashes:
                conflicts.append(weight)
            else:
                rows.append(row)
        collect_gradients(whole)
        if rows:
            take_changes_(*zip(*rows, strict=True))
        return conflicts
