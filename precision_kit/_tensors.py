"""Operations on lists of tensors that may be sharded, sparse, or of mixed dtypes and devices."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded if any DTensor exists.
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def settled_gradient(param: Tensor) -> Tensor | None:
    """`param.grad`, laid out like `param`. Tensor parallelism can leave it as a partial sum on each rank."""
    grad = param.grad
    if grad is not None and is_dtensor(grad) and grad.placements != param.placements:  # type: ignore[attr-defined]
        param.grad = grad = grad.redistribute(placements=param.placements)  # type: ignore[attr-defined]
    return grad


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor. Only a copy to the CPU waits, because the host may read it next."""
    return tensor.to(device, non_blocking=device.type != "cpu")


def indices_by_kind(tensors: Iterable[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[int]]:
    """Positions by device and dtype: a foreach op is one kernel only within such a set."""
    kinds: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        kinds.setdefault((tensor.device, tensor.dtype), []).append(index)
    return kinds


def buckets(tensors: Sequence[Tensor], limit: float, size: Callable[[Tensor], int]) -> Iterator[list[Tensor]]:
    """Runs of one device and dtype, each closed once its tensors' `size` reaches `limit`."""
    for indices in indices_by_kind(tensors).values():
        bucket, total = [], 0
        for index in indices:
            bucket.append(tensors[index])
            total += size(tensors[index])
            if total >= limit or index == indices[-1]:
                yield bucket
                bucket, total = [], 0


def _stored_values(tensor: Tensor) -> Tensor:
    tensor = local(tensor)
    if tensor.layout == torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


@torch.no_grad()
def multiply_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply each tensor once by a 0-d factor, in fp32 or wider, without reading the factor."""
    tensors = list({id(tensor): tensor for tensor in tensors}.values())
    values = [_stored_values(tensor) for tensor in tensors]
    for (device, dtype), indices in indices_by_kind(values).items():
        multiplier = send(factor, device).to(torch.promote_types(dtype, torch.float32))
        if dtype in HALF_DTYPES:
            # CUDA would round a 0-d factor to half precision first, and fp16 has no 1e-8.
            # A factor with dimensions takes part in type promotion.
            for index in indices:
                values[index].mul_(multiplier.view([1] * values[index].dim()))
        else:
            torch._foreach_mul_([values[index] for index in indices], multiplier)
    wrappers = [tensor for tensor, value in zip(tensors, values, strict=True) if tensor is not value]
    torch.autograd.graph.increment_version(wrappers)


@torch.no_grad()
def copy_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy dense tensors pair by pair, converting dtypes. Sharded pairs are laid out alike."""
    batches: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        batch = batches.setdefault((target.device, target.dtype, source.dtype), ([], []))
        batch[0].append(local(target))
        batch[1].append(local(source))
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
