"""`CompactAdamW`'s step on one device: which backend takes it, their check on first use, and their call."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from precision_kit._tensors import PLAIN_TYPES, has_memory
from precision_kit._warnings import FallbackWarning, warn_caller
from precision_kit.kernels import compact_codes, compact_rows
from precision_kit.kernels.adam import _backend_on, may_run_on
from precision_kit.kernels.checks import MismatchError
from precision_kit.kernels.compact_rows import Batch, Row, Settings, reference
from precision_kit.kernels.native import compact as native
from precision_kit.kernels.selection import requested_backend, why_unavailable
from precision_kit.kernels.tuning import verdict_of

Kernel = Callable[[Sequence[Batch], Tensor | None, Tensor | None], None]

_STAGED = 1 << 22  # How many elements of weights in another memory order are copied at a time.


def _kernel(device: torch.device, checking: bool = False) -> Kernel:
    if _backend_on(device) == "native":
        return native.launch
    from precision_kit.kernels.triton import compact
    from precision_kit.kernels.triton.launcher import CheckingLauncher, Launcher

    return functools.partial(compact.launch, (CheckingLauncher if checking else Launcher)(device))


def sample_batches(weight_dtype: torch.dtype, grad_dtype: torch.dtype, device: torch.device) -> list[Batch]:
    """Random rows for all of the kernel: several chunks, short blocks, an odd width, fp32 moments."""
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")

    def row(height: int, width: int, coded: bool) -> Row:
        values = torch.randn(4, height, width, generator=generator, dtype=torch.float32, device=cpu)
        values[2:, :, ::9] = 0
        grad, master, first, second = *values[:3], values[3].square() + values[2].square()
        weight, step = master.to(weight_dtype), torch.full((), 3.0, dtype=torch.float32, device=cpu)
        state: list[Tensor | None] = [master, first, second, None]
        if coded:
            piece = [torch.empty_like(weight, dtype=dtype) for dtype in (torch.int8, torch.uint8)]
            blocks, floor = compact_codes.new_blocks(weight.shape, cpu), compact_codes.floor_for(0.95, 1e-3)
            compact_rows.store_moments((first, second), [*piece, blocks.view(torch.int16)], step, floor)
            low = master if weight_dtype == torch.float32 else compact_codes.residual_of(master, weight_dtype)
            state = [low, *piece, blocks]
        tensors = [grad.to(grad_dtype), weight, *state, step]
        made = Row._make(None if tensor is None else tensor.to(device, copy=True) for tensor in tensors)
        return made._replace(low=made.weight) if weight_dtype == torch.float32 else made

    return [
        (Settings(0.1, 0.8, 0.95, 1e-3, 0.2, False), [row(17, 328, True), row(3, 700, False)]),
        (Settings(0.01, 0.9, 0.99, 1e-8, 0.0, True), [row(5, 301, True)]),
    ]


def _values(row: Row) -> dict[str, Tensor]:
    weight, low, first, second = (tensor.cpu() for tensor in row[1:5])
    if row.blocks is not None:
        first, second = compact_rows.load_moments(first, second, row.blocks.cpu().view(torch.int16))
    return {"weight": compact_rows.master_value(weight, low), "first moment": first, "second moment": second}


def _check(device: torch.device, weight: torch.dtype, grad: torch.dtype) -> None:
    ours, theirs = sample_batches(weight, grad, device), sample_batches(weight, grad, torch.device("cpu"))
    divisor = torch.full((), 3.0, dtype=torch.float32, device="cpu")
    reference(theirs, divisor, None)
    for skipped in (True, False):
        _kernel(device, checking=True)(ours, divisor.to(device), torch.full((), skipped, device=device))
    for (_, rows), (_, wanted_rows) in zip(ours, theirs, strict=True):
        for actual, wanted in zip(map(_values, rows), map(_values, wanted_rows), strict=True):
            for name, limit in zip(actual, (1e-4, 0.13, 0.13), strict=True):
                # A GPU rounds its last bit otherwise, which moves a few values on to the next code.
                error = (actual[name] - wanted[name]).abs() / (wanted[name].abs() + 1)
                if not (error.max() <= limit and (error > 1e-6).sum() <= error.numel() // 50):
                    raise MismatchError(f"its {name} differs from the reference's")


@functools.cache
def is_usable(device: torch.device, weight: torch.dtype, grad: torch.dtype) -> bool:
    """Whether the kernel compiles here and agrees with the reference. If not, this warns once."""
    reason = why_unavailable(_backend_on(device), device) or verdict_of(lambda: _check(device, weight, grad))
    if reason:
        message = f"CompactAdamW on {device} will use its much slower step in plain PyTorch: {reason}."
        warn_caller(message, FallbackWarning)
    return not reason


def choose_kernel(device: torch.device, batches: Sequence[Batch]) -> Kernel:
    """The fastest backend that can take these rows. Its check runs here, before anything has changed."""
    if requested_backend() == "reference" or not may_run_on(device):
        return reference
    variants = {(row.weight.dtype, row.grad.dtype) for _, rows in batches for row in rows}
    return _kernel(device) if all(is_usable(device, *variant) for variant in variants) else reference


def _is_ready(tensor: Tensor) -> bool:
    """Whether its values lie at its address. Autograd's lazy zeros and lazily negated views do not."""
    return (
        type(tensor) in PLAIN_TYPES and tensor.is_contiguous() and has_memory(tensor) and not tensor.is_neg()
    )


def _ready(tensor: Tensor) -> Tensor:
    if _is_ready(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _slices(row: Row) -> Iterator[Row]:
    if row.weight.numel() <= _STAGED:
        yield row
        return
    height = max(_STAGED * len(row.weight) // row.weight.numel(), 1)
    for top in range(0, len(row.weight), height):
        yield Row._make([*(t if t is None else t[top : top + height] for t in row[:-1]), row.step])


def _run_on_copies(kernel: Callable[[Sequence[Batch]], None], parts: Sequence[tuple[Settings, Row]]) -> None:
    batches = []
    for settings, row in parts:
        weight = _ready(row.weight)
        low = weight if weight.dtype == torch.float32 else row.low
        batches.append((settings, [row._replace(grad=_ready(row.grad), weight=weight, low=low)]))
    kernel(batches)
    for (_, row), (_, (copy,)) in zip(parts, batches, strict=True):
        if copy.weight is not row.weight:
            row.weight.copy_(copy.weight)


def update(kernel: Kernel, batches: Sequence[Batch], divisor: Tensor | None, skipped: Tensor | None) -> None:
    """Take one step on the gradients over `divisor`, and count it, or touch nothing if `skipped`.

    `divisor` is fp32 and `skipped` is bool, both on the rows' device. Nothing is read, and the gradients stay
    as they are. The state must be contiguous. Weights and gradients that are not go through copies.
    No tensor's storage may have been freed or shrunk.
    """

    def run(some: Sequence[Batch]) -> None:
        kernel(some, divisor, skipped)

    direct: list[Batch] = []
    staged: list[tuple[Settings, Row]] = []
    size = 0
    for settings, rows in batches:
        direct.append((settings, ready := []))
        for row in rows:
            if not row.weight.numel():
                continue
            if _is_ready(row.weight) and _is_ready(row.grad):
                ready.append(row)
                continue
            for part in _slices(row):
                staged.append((settings, part))
                if (size := size + part.weight.numel()) >= _STAGED // 2:
                    _run_on_copies(run, staged)
                    staged, size = [], 0
    _run_on_copies(run, staged)
    run(direct)
    if steps := [row.step for _, rows in batches for row in rows]:
        torch._foreach_add_(steps, 1.0 if skipped is None else [(~skipped).float()] * len(steps))  # type: ignore[arg-type]
