"""Starting a process group, and queries that work with or without one."""

import datetime
import functools
import io
import os
import pickle
import re
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from precision_kit._tensors import is_dtensor

__all__ = ["all_gather", "get_rank", "get_world_size", "init_distributed", "is_main_process"]


def _initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank(group: "dist.ProcessGroup | None" = None) -> int:
    """Find this process's rank, whether or not a process group has been started.

    Args:
        group: The group in which to count. By default it is that of all processes.

    Returns:
        The rank, or 0 if there is no process group.
    """
    return dist.get_rank(group) if _initialized() else 0


def get_world_size(group: "dist.ProcessGroup | None" = None) -> int:
    """Count the ranks, whether or not a process group has been started.

    Args:
        group: The group to count. By default it is that of all processes.

    Returns:
        The number of ranks, or 1 if there is no process group.
    """
    return dist.get_world_size(group) if _initialized() else 1


def is_main_process() -> bool:
    """Tell whether this process is the one that should log and write files.

    Returns:
        True on rank 0, and where there is no process group.
    """
    return get_rank() == 0


def collective_device(group: "dist.ProcessGroup | None", preferred: torch.device) -> torch.device:
    """`preferred` if the group's backend serves it, else a device that it does serve."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if preferred.type in served:
        return preferred
    return torch.device("cuda", torch.cuda.current_device()) if "cuda" in served else torch.device(served[0])


def _integer(variable: str) -> int:
    value = os.environ.get(variable, "")
    if not value.isdecimal():
        found = f"is {value!r}" if variable in os.environ else "is not set"
        raise ValueError(
            f"{variable} {found}, but a distributed run needs it to be a whole number. Start the script "
            "with torchrun or srun, or unset RANK and WORLD_SIZE to run one process."
        )
    return int(value)


def _first_host(nodes: str) -> str:
    """The first name in a SLURM node list such as "gpu[03-05,9]-ib,other"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _launch() -> tuple[int, int, int, dict[str, str]] | None:
    """Rank, world size, local rank and default rendezvous variables, if a launcher started this process."""
    environ = os.environ
    if "RANK" in environ or environ.get("WORLD_SIZE", "1") != "1":
        rank = _integer("RANK")
        return rank, _integer("WORLD_SIZE"), _integer("LOCAL_RANK") if "LOCAL_RANK" in environ else rank, {}
    # Only srun sets the step's task count. An sbatch script has SLURM_NTASKS, but is a single process.
    if environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        rendezvous = {
            "MASTER_ADDR": _first_host(environ.get("SLURM_STEP_NODELIST", "")),
            "MASTER_PORT": str(20000 + _integer("SLURM_JOB_ID") % 10000),
        }
        return (
            _integer("SLURM_PROCID"),
            _integer("SLURM_STEP_NUM_TASKS"),
            _integer("SLURM_LOCALID"),
            rendezvous,
        )
    return None


def _local_gpu(local_rank: int) -> torch.device:
    count = torch.cuda.device_count()
    if count == 1 and "SLURM_LOCALID" in os.environ and "LOCAL_RANK" not in os.environ:
        local_rank = 0  # SLURM can show each task only its own GPU.
    if local_rank >= count:
        raise ValueError(
            f"Local rank {local_rank} has no GPU: this node shows {count}. "
            "Start at most one process per GPU, or pass backend='gloo' to run on the CPU."
        )
    return torch.device("cuda", local_rank)


def init_distributed(
    backend: str | None = None, *, timeout: datetime.timedelta | None = None
) -> torch.device:
    """Join the process group that torchrun or SLURM's srun has set up.

    A process that no launcher started gets no group, so one script serves for one process or many. Calling
    this again is harmless.

    Args:
        backend: "nccl" for one GPU on each rank, or "gloo" for the CPU. By default it is NCCL if there is a
            GPU.
        timeout: How long a collective may wait. By default it is torch's limit.

    Returns:
        The device on which this rank should train. A GPU is also made the current one.

    Raises:
        ValueError: If the launcher's environment variables do not make sense, or this rank has no GPU for
            NCCL.

    Example:
        >>> device = pk.init_distributed("gloo")
        >>> device, pk.get_rank(), pk.get_world_size()
        (device(type='cpu'), 0, 1)
    """
    if backend not in (None, "nccl", "gloo"):
        raise ValueError(f"backend must be 'nccl', 'gloo' or None, got {backend!r}.")
    if backend == "nccl" and not torch.cuda.is_available():
        raise ValueError("backend='nccl' needs a CUDA GPU, and torch sees none: use 'gloo' or None.")
    if _initialized():
        on_gpu = "nccl" in dist.get_backend_config()
        return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    on_gpu = backend != "gloo" and torch.cuda.is_available()
    if (launch := _launch()) is None:
        return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    rank, world_size, local_rank, rendezvous = launch
    if rank >= world_size:
        raise ValueError(f"Rank {rank} is outside a world of {world_size}: check RANK and WORLD_SIZE.")
    device = _local_gpu(local_rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    for name, value in rendezvous.items():
        if value:
            os.environ.setdefault(name, value)
    dist.init_process_group("nccl" if on_gpu else "gloo", rank=rank, world_size=world_size, timeout=timeout)
    return device


def _gather_objects(value: object, group: "dist.ProcessGroup | None") -> list[Any]:
    gathered: list[Any] = [None] * get_world_size(group)
    dist.all_gather_object(gathered, value, group)
    return gathered


def _gather_onto_own_devices(value: object, group: "dist.ProcessGroup | None") -> list[Any]:
    """Gather any objects. Their tensors travel on the CPU, or each would land on its sender's GPU."""
    own: dict[str, torch.device] = {}
    tensors: dict[int, tuple[Tensor, Tensor]] = {}  # The first of each keeps its id from being used again.

    class Packer(pickle.Pickler):
        def persistent_id(self, item: object) -> tuple[int, str] | None:
            if not isinstance(item, Tensor) or item.is_meta or is_dtensor(item):
                return None
            own.setdefault(item.device.type, item.device)
            if id(item) not in tensors:
                tensors[id(item)] = item, item.detach().cpu()
            return id(item), item.device.type

    def unpack(data: bytes, sent: dict[int, Tensor]) -> Any:
        @functools.cache  # A tensor that the value holds twice stays one.
        def placed(number: int, kind: str) -> Tensor:
            return sent[number].to(own.get(kind, kind))

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, name: tuple[int, str]) -> Tensor:
                return placed(*name)

        return Unpacker(io.BytesIO(data)).load()

    Packer(buffer := io.BytesIO()).dump(value)
    message = buffer.getvalue(), {number: on_cpu for number, (_, on_cpu) in tensors.items()}
    return [unpack(*received) for received in _gather_objects(message, group)]


def all_gather(value: Any, group: "dist.ProcessGroup | None" = None) -> list[Any]:
    """Collect one value from each rank. All ranks of the group must call this.

    Args:
        value: This rank's value. Tensors may differ between ranks in shape and dtype. Anything else is
            pickled, so the ranks must trust each other.
        group: The ranks that take part. By default all do.

    Returns:
        The values in the order of the ranks, or `[value]` if there is no process group. Tensors arrive
            detached. One from another rank's GPU, even inside an object, arrives on this rank's GPU.

    Example:
        >>> pk.all_gather({"correct": 3})
        [{'correct': 3}]
    """
    if isinstance(value, Tensor):
        value = value.detach()
    if get_world_size(group) == 1:
        return [value]
    dense = type(value) is Tensor and value.layout == torch.strided
    headers = _gather_objects((value.shape, value.dtype) if dense else None, group)
    if None in headers:
        return _gather_onto_own_devices(value, group)
    # As bytes, so that one collective serves any shapes and dtypes.
    sizes = [shape.numel() * dtype.itemsize for shape, dtype in headers]
    payload = torch.zeros(max(*sizes, 1), dtype=torch.uint8, device=collective_device(group, value.device))
    payload[: sizes[get_rank(group)]].view(value.dtype).view(value.shape).copy_(value)
    received = [torch.empty_like(payload) for _ in headers]
    dist.all_gather(received, payload, group)
    return [
        data[:size].view(dtype).view(shape).to(value.device)
        for data, size, (shape, dtype) in zip(received, sizes, headers, strict=True)
    ]
