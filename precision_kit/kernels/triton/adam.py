# mypy: allow-untyped-defs, allow-incomplete-defs
"""Adam and AdamW over any number of tensors in one launch. Each program updates one chunk of one tensor.

Per element it reads a gradient, a half weight, its fp32 master and two moments, and writes the last four:
30 bytes. A table on the device has one row for each tensor, with its addresses and its group's settings.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from precision_kit.kernels.adam_rows import Batch, Row
from precision_kit.kernels.arithmetic import cdiv
from precision_kit.kernels.triton.common import device_function, narrow, widen
from precision_kit.kernels.triton.launcher import Launcher

# Elements for a program, and for one turn of its loop. 4 for each thread take about 80 registers, 8 take 130.
CHUNK, BLOCK = 16384, 512

_ROW = struct.Struct("8q6d")  # A `Row`'s seven addresses, its size, and its `_settings`.
_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


@device_function
def _load(pointer, mask):
    if mask is None:  # noqa: SIM108
        value = tl.load(pointer)
    else:
        value = tl.load(pointer, mask=mask, other=0.0)
    return widen(value)


@device_function
def _pointer(address, dtype: tl.constexpr, ALIGNED: tl.constexpr):
    if ALIGNED:  # The hint allows 16-byte loads. Clearing the low bits keeps it true for any address.
        pointer = tl.multiple_of((address & -16).to(tl.pointer_type(dtype)), 16)
    else:
        pointer = address.to(tl.pointer_type(dtype))
    return pointer


@device_function
def _update_block(
    addresses, settings, at, mask, GRAD: tl.constexpr, WEIGHT: tl.constexpr, AMSGRAD: tl.constexpr
):
    divisor, step_size, root_of_correction, rate1, beta2, rate2, eps, l2, shrink = settings
    grads = _pointer(addresses[0], GRAD, mask is None) + at
    weights = _pointer(addresses[1], WEIGHT, mask is None) + at
    masters = _pointer(addresses[2], tl.float32, mask is None) + at
    firsts = _pointer(addresses[3], tl.float32, mask is None) + at
    seconds = _pointer(addresses[4], tl.float32, mask is None) + at
    grad, weight, value = _load(grads, mask), _load(weights, mask), _load(masters, mask)
    first, second = _load(firsts, mask), _load(seconds, mask)

    # Where the weight is not its master, rounded, someone has edited it, and the edit stands.
    value = tl.where(widen(narrow(value, WEIGHT)) == weight, value, weight)
    grad = tl.div_rn(grad, divisor)
    grad = tl.where(l2 == 0, grad, grad + l2 * value)
    first += rate1 * (grad - first)
    second = beta2 * second + rate2 * grad * grad
    largest = second
    if AMSGRAD:
        maxima = _pointer(addresses[5], tl.float32, mask is None) + at
        largest = tl.maximum(_load(maxima, mask), second)
        tl.store(maxima, largest, mask=mask)
    denominator = tl.div_rn(tl.sqrt_rn(largest), root_of_correction) + eps
    value = value - shrink * value - tl.div_rn(step_size * first, denominator)

    tl.store(firsts, first, mask=mask)
    tl.store(seconds, second, mask=mask)
    tl.store(masters, value, mask=mask)
    tl.store(weights, narrow(value, WEIGHT), mask=mask)


@device_function
def _setting(row, column: tl.constexpr):
    return tl.load(row + column).to(tl.float64, bitcast=True)


@triton.jit
def adam_kernel(
    table,
    chunks,
    scalars,
    GRAD: tl.constexpr,
    WEIGHT: tl.constexpr,
    AMSGRAD: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    if tl.load(scalars) == 0:  # Not skipped.
        # The high half of a chunk's entry is its row, and the low half its place in the tensor.
        chunk = tl.load(chunks + tl.program_id(0))
        row, start = table + (chunk >> 32) * 14, (chunk & 0x7FFFFFFF) * CHUNK
        grads, weights, masters = tl.load(row), tl.load(row + 1), tl.load(row + 2)
        firsts, seconds = tl.load(row + 3), tl.load(row + 4)
        maxima = seconds
        if AMSGRAD:
            maxima = tl.load(row + 5)
        addresses = grads, weights, masters, firsts, seconds, maxima
        count = tl.minimum(tl.load(row + 7) - start, CHUNK).to(tl.int32)

        # The settings are in fp64, because 1 - 0.999 has few right digits in fp32.
        step = tl.load(tl.load(row + 6).to(tl.pointer_type(tl.float32))).to(tl.float64) + 1
        lr = _setting(row, 8) * tl.load(scalars + 2).to(tl.float64)
        log_beta1, log_beta2 = _setting(row, 9), _setting(row, 10)
        settings = (
            tl.load(scalars + 1),
            (lr / (1 - tl.exp(step * log_beta1))).to(tl.float32),
            tl.sqrt_rn((1 - tl.exp(step * log_beta2)).to(tl.float32)),
            (1 - tl.exp(log_beta1)).to(tl.float32),
            tl.exp(log_beta2).to(tl.float32),
            (1 - tl.exp(log_beta2)).to(tl.float32),
            _setting(row, 11).to(tl.float32),
            _setting(row, 12).to(tl.float32),
            (lr * _setting(row, 13)).to(tl.float32),
        )

        # Whole blocks use wide loads. A tail, or a tensor at an odd address as in DDP's buckets, cannot.
        aligned = ((grads | weights | masters | firsts | seconds | maxima) & 15) == 0
        whole = tl.where(aligned, count // BLOCK, 0)
        for block in range(whole):
            at = start + block * BLOCK + tl.arange(0, BLOCK)
            _update_block(addresses, settings, at, None, GRAD, WEIGHT, AMSGRAD)
        for block in range(whole, (count + BLOCK - 1) // BLOCK):
            offsets = block * BLOCK + tl.arange(0, BLOCK)
            _update_block(addresses, settings, start + offsets, offsets < count, GRAD, WEIGHT, AMSGRAD)


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, so that the host does not wait for the GPU."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _with_chunks(table: Tensor, counts: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Upload a table together with the row and the number of each chunk. Row i has `counts[i]` of them."""
    repeats, total = torch.tensor(counts, device="cpu"), sum(counts)
    firsts = (torch.arange(len(counts), device="cpu") << 32) - (repeats.cumsum(0) - repeats)
    chunks = firsts.repeat_interleave(repeats, output_size=total) + torch.arange(total, device="cpu")
    both = _upload(torch.cat([table, chunks]), device)
    return both[: len(table)], both[len(table) :]


def _settings(group: Any, lr: float) -> list[float]:
    """Columns 8 to 13 of the table."""
    logs = [math.log(beta) if beta else -math.inf for beta in map(float, group["betas"])]
    decay = [0.0, group["weight_decay"]] if group["decoupled_weight_decay"] else [group["weight_decay"], 0.0]
    return [lr, *logs, group["eps"], *decay]


def _tables(rows: Sequence[tuple[Row, list[float]]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The kernel's `table` and `chunks`, in one upload."""
    addresses = [[*map(Tensor.data_ptr, row), row.master.numel()] for row, _ in rows]
    packed = (_ROW.pack(*integers, *floats) for integers, (_, floats) in zip(addresses, rows, strict=True))
    table = torch.frombuffer(bytearray().join(packed), dtype=torch.int64)
    return _with_chunks(table, [cdiv(row[-1], CHUNK) for row in addresses], device)


def launch(launcher: Launcher, batches: Sequence[Batch], divisor: Tensor | None, skipped: Tensor) -> None:
    """Update the rows, whose `step` is not counted here. Groups share a launch unless `lr` is on the GPU."""
    launches: dict[tuple[Any, ...], list[tuple[Row, list[float]]]] = {}
    for group, rows in batches:
        lr = group["lr"] if isinstance(group["lr"], Tensor) and not group["lr"].is_cpu else None
        settings = _settings(group, float(group["lr"]) if lr is None else 1.0)
        for row in rows:
            if row.master.numel():
                key = row.grad.dtype, row.weight.dtype, bool(group["amsgrad"]), bool(group["maximize"]), lr
                launches.setdefault(key, []).append((row, settings))
    one = torch.ones((), dtype=torch.float32, device=launcher.device)
    flag, divisor = skipped.float(), one if divisor is None else divisor.float()
    for (grad, weight, amsgrad, maximize, lr), members in launches.items():
        rate = one if lr is None else lr.to(one).reshape(())
        scalars = torch.stack([flag, -divisor if maximize else divisor, rate])
        table, chunks = _tables(members, launcher.device)
        constants = _TYPES[grad], _TYPES[weight], amsgrad, CHUNK, BLOCK
        # Given no limit, the assembler spills a few registers on sm_86, to fit one more block on each SM.
        options = {"num_warps": 4, "maxnreg": 128}
        launcher.launch(adam_kernel, len(chunks), table, chunks, scalars, *constants, **options)
