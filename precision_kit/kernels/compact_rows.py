"""What the kernels of `CompactAdamW` work on, and the plain reference of its step."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from precision_kit.kernels import compact_codes as codes
from precision_kit.kernels.compact_codes import BLOCK, FIELDS


class Settings(NamedTuple):
    """Those of one parameter group. `lr` is a tensor only if it is on an accelerator."""

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool


class Row(NamedTuple):
    """One parameter's tensors. A kernel takes them only if they are contiguous.

    With `blocks`, the moments are codes and `low` is the residual. Without, the moments are fp32 and `low` is
    an fp32 master. The `low` of an fp32 weight is that weight.
    """

    grad: Tensor
    weight: Tensor
    low: Tensor
    first: Tensor
    second: Tensor
    blocks: Tensor | None
    step: Tensor

    @property
    def width(self) -> int:
        """The length of the runs of elements that are cut into blocks."""
        return width_of(self.weight, self.blocks)


Batch = tuple[Settings, Sequence[Row]]


def width_of(tensor: Tensor, blocks: Tensor | None) -> int:
    return tensor.numel() if blocks is None else math.prod(tensor.shape[blocks.dim() - 2 :])


def pieces(tensors: Sequence[Tensor], blocks: Tensor | None = None) -> Iterator[list[Tensor]]:
    """Contiguous tensors of one shape as small matrices of whole blocks, followed by those blocks' fields."""
    if not tensors[0].numel():
        return
    size = 1 << (16 if tensors[0].is_cpu else 21)  # For a CPU's cache, or to be worth a GPU's launches.
    width = width_of(tensors[0], blocks)
    matrices, height = [tensor.view(-1, width) for tensor in tensors], max(size // width, 1)
    for top in range(0, len(matrices[0]), height):
        for left in range(0, width, size):
            piece = [matrix[top : top + height, left : left + size] for matrix in matrices]
            if blocks is not None:
                by_row = blocks.view(torch.int16).view(len(matrices[0]), -1, FIELDS)
                piece.append(by_row[top : top + height, left // BLOCK : (left + size) // BLOCK])
            yield piece


def _store(target: Tensor, padded: Tensor) -> None:
    target.copy_(padded.flatten(1)[:, : target.shape[1]])


def load_moments(mean: Tensor, square: Tensor, blocks: Tensor) -> list[Tensor]:
    """The moments of one piece, in fp32."""
    moments = codes.decode_moments(codes.in_blocks(mean), codes.in_blocks(square), blocks)
    return [moment.flatten(1)[:, : mean.shape[1]] for moment in moments]


def store_moments(moments: Sequence[Tensor], piece: Sequence[Tensor], step: Tensor, floor: int) -> None:
    """Write fp32 moments into the mean, the square and the blocks of one piece."""
    first, second = map(codes.in_blocks, moments)
    mean, square, blocks = codes.encode_moments(first, second, piece[2], step, floor)
    _store(piece[0], mean)
    _store(piece[1], square)
    piece[2].copy_(blocks)


def master_value(weight: Tensor, low: Tensor, break_ties: bool = False) -> Tensor:
    """The weight in fp32. Where a master does not round to its weight, an edit of the weight stands."""
    if low.dtype == torch.int8:
        return codes.join_weight(weight, low, break_ties)
    return torch.where(low.to(weight.dtype) == weight, low, weight)


def _update_piece(row: Row, settings: Settings, factor: Tensor) -> None:
    lr, beta1, beta2, eps, decay, _ = settings
    step, floor = row.step.double() + 1, codes.floor_for(beta2, eps)
    lr = lr.to(step).reshape(()) if isinstance(lr, Tensor) else torch.full_like(step, lr)
    step_size, correction = (lr / (1 - beta1**step)).float(), (1 - beta2**step).rsqrt().float()

    first, second = (row.first, row.second) if row.blocks is None else load_moments(*row[3:6])  # type: ignore[arg-type]
    if row.blocks is not None:  # The floor of a larger `eps` must not pass for a moment.
        second = second.where(row.second > 0, second.clamp_max(2.0 ** ((floor >> 23) - 127)))
    grad = row.grad.float() * factor
    first, second = beta1 * first + (1 - beta1) * grad, beta2 * second + (1 - beta2) * grad * grad
    value = master_value(row.weight, row.low) * (1 - lr * decay).float()
    root = second.double().sqrt().float()  # torch's own in fp32 is not always the nearest.
    value -= step_size * first / (root * correction + eps)

    if row.blocks is None:
        for target, source in zip(row[1:5], (value, value, first, second), strict=True):
            target.copy_(source)  # type: ignore[union-attr]
        return
    store_moments((first, second), (row.first, row.second, row.blocks), step, floor)
    if row.weight.dtype == torch.float32:
        row.weight.copy_(value)
    else:
        noise = codes.dither(row.blocks, step, codes.RESIDUAL_STRIDE)
        weight, residual = codes.split_weight(codes.in_blocks(value), row.weight.dtype, noise)
        _store(row.weight, weight)
        _store(row.low, residual)


def reference(batches: Sequence[Batch], divisor: Tensor | None, skipped: Tensor | None) -> None:
    """The step in plain PyTorch, a piece at a time, with no read of a value. `step` is not counted here."""
    for settings, rows in batches:
        for row in rows:
            factor = torch.full_like(row.step, -1.0 if settings.maximize else 1.0)
            factor = factor if divisor is None else factor / divisor
            for piece in pieces(row[:5], row.blocks):
                before = [] if skipped is None else [(tensor, tensor.clone()) for tensor in piece[1:]]
                blocks = None if row.blocks is None else piece[5]
                _update_piece(Row._make([*piece[:5], blocks, row.step]), settings, factor)
                for tensor, old in before:
                    torch.where(skipped, old, tensor, out=tensor)  # type: ignore[arg-type]
