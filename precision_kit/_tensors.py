"""Operations on lists of tensors that may be sharded, sparse, or of mixed dtypes and devices."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from precision_kit._torch_private import ops_are_intercepted, sparse_values

HALF_DTYPES = (torch.float16, torch.bfloat16)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# In elements. A GPU works on a smaller tensor for less time than a launch takes, so those are packed.
_WORTH_A_LAUNCH = 1 << 22
_PACK_SIZE = 1 << 24


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded if any DTensor exists.
    return module is not None and isinstance(tensor, module.DTensor)


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def local_shards(tensors: Iterable[Tensor]) -> list[Tensor]:
    """`local_shard` of each, at no Python call for a plain tensor."""
    return [tensor if type(tensor) in PLAIN_TYPES else local_shard(tensor) for tensor in tensors]


def has_memory(tensor: Tensor) -> bool:
    """Whether a kernel can read at its address. FSDP frees storage, and some zeros of autograd have none."""
    return tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize


def gradients_of(params: Iterable[Tensor]) -> list[Tensor]:
    return [grad for param in params if (grad := param.grad) is not None]


def redistributed_grad(param: Tensor) -> Tensor | None:
    """`param.grad`, laid out like `param`. Tensor parallelism can leave it as a partial sum on each rank."""
    grad = param.grad
    if type(grad) is Tensor or grad is None or not is_dtensor(grad):
        return grad
    if grad.placements != param.placements:  # type: ignore[attr-defined]
        param.grad = grad = grad.redistribute(placements=param.placements)  # type: ignore[attr-defined]
    return grad


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor. Only a copy to the CPU waits, because the host may read it next."""
    return tensor.to(device, non_blocking=device.type != "cpu")


def indices_by_device_and_dtype(
    tensors: Iterable[Tensor],
) -> dict[tuple[torch.device, torch.dtype], list[int]]:
    """Positions by device and dtype: a foreach op is one kernel only within such a set."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    return groups


def buckets(tensors: Sequence[Tensor], limit: float, size: Callable[[Tensor], int]) -> Iterator[list[Tensor]]:
    """Runs of one device and dtype, each closed once its tensors' `size` reaches `limit`."""
    for indices in indices_by_device_and_dtype(tensors).values():
        bucket, total = [], 0
        for index in indices:
            bucket.append(tensors[index])
            total += size(tensors[index])
            if total >= limit or index == indices[-1]:
                yield bucket
                bucket, total = [], 0


def _is_worth_packing(tensor: Tensor) -> bool:
    return not tensor.is_cpu and tensor.numel() < _WORTH_A_LAUNCH


def _flat_row(row: Sequence[Tensor]) -> list[Tensor] | None:
    """Tensors of one shape, flattened in the first one's memory order. None if that has gaps."""
    if not row[0].is_contiguous():
        order = sorted(range(row[0].dim()), key=row[0].stride, reverse=True)
        row = [tensor.permute(order) for tensor in row]
    return [tensor.reshape(-1) for tensor in row] if row[0].is_contiguous() else None


def _apply_elementwise_(operation: Callable[..., object], rows: Iterable[Sequence[Tensor]]) -> None:
    """Call `operation(*row)`, which writes to its first argument, in a few launches for all small rows."""
    small: dict[object, dict[Tensor, list[Tensor]]] = {}
    for row in rows:
        if not _is_worth_packing(row[0]) or (flat := _flat_row(row)) is None:
            operation(*row)
        else:
            small.setdefault(tuple(tensor.dtype for tensor in row), {})[flat[0]] = flat
    for by_target in small.values():
        for targets in buckets(list(by_target), _PACK_SIZE, Tensor.numel):
            packed = [torch.cat(column) for column in zip(*map(by_target.__getitem__, targets), strict=True)]
            operation(*packed)
            torch._foreach_copy_(targets, packed[0].split([len(target) for target in targets]))


def _same_bits_on_cpu(first: Tensor, second: Tensor) -> bool:
    """A test that is ten times as fast as `where` on a CPU. False wherever it cannot be made without cost."""
    if not first.is_cpu or ops_are_intercepted() or first.numel() % 4 or first.numel() == 0:
        return False
    if not (first.is_contiguous() and second.is_contiguous()):
        return False
    if first.storage_offset() % 4 or second.storage_offset() % 4:
        return False
    return torch.equal(first.view(-1).view(torch.int64), second.view(-1).view(torch.int64))


def _take_changes(wide: Tensor, narrow: Tensor, before: Tensor | None = None) -> None:
    before = wide.to(narrow.dtype) if before is None else before
    if not _same_bits_on_cpu(before, narrow):
        torch.where(before == narrow, wide, narrow, out=wide)


@torch.no_grad()
def take_changes_(wide: Sequence[Tensor], narrow: Sequence[Tensor], before: Sequence[Tensor] = ()) -> None:
    """Copy into each `wide` tensor the elements of its `narrow` twin that have been changed.

    An element has changed if it differs from `before`, or by default from the rounded `wide` element.
    Values are compared because an edit through `.data` leaves no other sign.
    """
    columns = (wide, narrow, before) if before else (wide, narrow)
    _apply_elementwise_(_take_changes, zip(*map(local_shards, columns), strict=True))


def _multiply_in_fp32(factor: Tensor, tensor: Tensor) -> None:
    # CUDA would round a 0-d factor to half precision first, and fp16 has no 1e-8.
    # A factor with dimensions takes part in type promotion.
    tensor.mul_(factor.view([1] * tensor.dim()))


@torch.no_grad()
def multiply_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply each tensor once by a 0-d factor, in fp32 or wider. The host never waits for the factor."""
    if (
        type(factor) is Tensor
        and factor.is_cpu
        and not ops_are_intercepted()
        and not is_compiling()
        and factor == 1
    ):
        return
    tensors = list({id(tensor): tensor for tensor in tensors}.values())[::-1]  # The norm read these last.
    values = [each if each.layout == torch.strided else sparse_values(each) for each in local_shards(tensors)]
    for (device, dtype), indices in indices_by_device_and_dtype(values).items():
        multiplier = to_device(factor, device).to(torch.promote_types(dtype, torch.float32))
        if dtype in HALF_DTYPES:
            multiply = functools.partial(_multiply_in_fp32, multiplier)
            _apply_elementwise_(multiply, ([values[index]] for index in indices))
        elif not is_compiling() and any([values[i].is_conj() or values[i].is_neg() for i in indices]):  # noqa: C419
            for index in indices:  # No foreach op writes to such a view.
                values[index].mul_(multiplier)
        else:
            torch._foreach_mul_([values[index] for index in indices], multiplier)
    torch.autograd.graph.increment_version(tensors)  # Not every foreach kernel does, nor an edit of a part.


@torch.no_grad()
def copy_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy dense tensors pair by pair, converting dtypes. Sharded pairs are laid out alike."""
    batches: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(local_shards(targets), local_shards(sources), strict=True):
        batch = batches.setdefault((target.device, target.dtype, source.dtype), ([], []))
        batch[0].append(target)
        batch[1].append(source)
    for batch in batches.values():
        torch._foreach_copy_(*batch)


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded in a CUDA graph, where the host must not read."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def outside_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def widen(tensor: Tensor) -> Tensor:
    """A half tensor as fp32, and any other as it is."""
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
