"""DistributedDataParallel for models whose experts differ from rank to rank."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakTensorKeyDictionary

from precision_kit._modules import check_module
from precision_kit._tensors import buckets, copy_, is_dtensor, outside_autocast, to_device
from precision_kit._torch_private import after_backward, hidden_from_ddp, hide_from_ddp
from precision_kit.clipping.experts import ExpertMark, check_group, expert_marks, module_mark
from precision_kit.samples import tensors_in

_BUCKET_BYTES = 64 << 20

# So that wrapping a model again replaces each hook, and does not divide the gradient twice.
_scaling_hooks: "dict[Tensor, RemovableHandle]" = WeakTensorKeyDictionary()  # type: ignore[assignment]


@torch.no_grad()
def _average_gradients(params: Sequence[Tensor], group: "dist.ProcessGroup") -> None:
    """Average over the replicas. An expert that was idle on all of them keeps its gradient of None."""
    trainable = [param for param in params if param.requires_grad]
    for bucket in buckets(trainable, _BUCKET_BYTES, lambda param: param.nbytes):
        idle = [param.grad is None for param in bucket]
        grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in bucket]
        used = to_device(torch.tensor([not flag for flag in idle], dtype=bucket[0].dtype), bucket[0].device)
        flat = torch.cat([*(grad.reshape(-1) for grad in grads), used]).div_(group.size())
        dist.all_reduce(flat, group=group)
        *averages, used = flat.split([*(grad.numel() for grad in grads), len(bucket)])
        copy_(grads, [average.view(grad.shape) for average, grad in zip(averages, grads, strict=True)])
        if any(idle):  # Only then must the host wait.
            for param, grad, used_anywhere in zip(bucket, grads, used.tolist(), strict=True):
                param.grad = grad if used_anywhere else None


def _divide(divisor: int, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad / divisor


def _group_size(
    name: str, mark: ExpertMark, expert_group: "dist.ProcessGroup | None", world: "dist.ProcessGroup | None"
) -> int:
    """The size of an expert's group, which with its replicas must make up the data-parallel world."""
    size, world_size = dist.get_world_size(mark.resolve(expert_group)), dist.get_world_size(world)
    replicas = 1 if mark.replica_group is None else mark.replica_group.size()
    if size * replicas != world_size:
        raise ValueError(
            f"{name} is an expert across {size} ranks with {replicas} replica(s), which does not make up the "
            f"{world_size} data-parallel ranks. Call mark_experts(module, group, replica_group=...) with the "
            "ranks that hold the same experts."
        )
    return size


def experts_that_ddp_overwrites(module: nn.Module) -> list[str]:
    """The names of the experts that plain DDP would replace with rank 0's, and then average."""
    named = [(name, param) for name, param in module.named_parameters() if not is_dtensor(param)]
    marks = dict(zip(dict(named), expert_marks([param for _, param in named]), strict=True))
    for prefix, owner in module.named_modules():
        marks.update({name: module_mark(owner) for name, _ in owner.named_buffers(prefix, recurse=False)})
    hidden = hidden_from_ddp(module)
    return [name for name, mark in marks.items() if mark and mark.ranks() > 1 and name not in hidden]


class ExpertDataParallel(DistributedDataParallel):
    """`DistributedDataParallel` for a mixture-of-experts model in which each rank holds its own experts.

    Every parameter gets the gradient that one process would compute for the whole model and batch. Experts
    stay out of DDP's broadcast and all-reduce. The model's all-to-all exchange of tokens has already summed
    their gradients over the expert group, so those are divided by the size of that group.

    *Replicas* are copies of one expert on several ranks. They start from the same values, and their
    gradients are averaged when the backward pass ends, except under `no_sync`.

    Args:
        module: A model whose experts are marked, by `mark_experts` or another library. Each rank's loss must
            be a mean over its own batch.
        expert_group: The ranks across which the experts are spread. It is needed only for experts that
            another library has marked without recording those ranks, and on a rank that holds no experts.
        **kwargs: The arguments of `DistributedDataParallel`.

    Raises:
        ValueError: If the model has no experts or holds DTensors, or if an expert's group and its replicas
            do not make up all the data-parallel ranks.
    """

    def __init__(self, module: nn.Module, *, expert_group: "dist.ProcessGroup | None" = None, **kwargs: Any):
        check_module(module, "module")
        check_group("expert_group", expert_group)
        named = list(module.named_parameters(remove_duplicate=False))
        marks = expert_marks([param for _, param in named])
        experts = {name: (tensor, mark) for (name, tensor), mark in zip(named, marks, strict=True) if mark}
        if not experts and expert_group is None:
            raise ValueError(
                f"This {type(module).__name__} has no experts: call mark_experts first, or use plain DDP. "
                "If only other ranks hold experts, pass expert_group=."
            )
        # Every rank holds all the experts of a group of one, so DDP serves them like any other layer.
        experts = {name: (tensor, mark) for name, (tensor, mark) in experts.items() if mark.size != 1}
        if any(is_dtensor(param) for _, param in named):
            raise ValueError("This model holds DTensors, which DDP cannot wrap: use fully_shard throughout.")
        buffers = {
            name: (buffer, mark)
            for prefix, owner in module.named_modules(remove_duplicate=False)
            if (mark := module_mark(owner))
            for name, buffer in owner.named_buffers(prefix, recurse=False, remove_duplicate=False)
        }
        world = (
            kwargs["device_mesh"].get_group() if kwargs.get("device_mesh") else kwargs.get("process_group")
        )
        sizes = {
            param: _group_size(name, mark, expert_group, world) for name, (param, mark) in experts.items()
        }

        hide_from_ddp(module, [*experts, *buffers])
        super().__init__(module, **kwargs)

        self._replicated: dict[ExpertMark, list[Tensor]] = {}  # Marks can be deep-copied; groups cannot.
        for tensor, mark in dict([*experts.values(), *buffers.values()]).items():
            if mark.replica_group is not None and mark.replica_group.size() > 1:
                dist.broadcast(
                    tensor.detach(), dist.get_global_rank(mark.replica_group, 0), mark.replica_group
                )
                self._replicated.setdefault(mark, []).append(tensor)
        self._sizes = sizes
        self._average_is_queued = False
        for param in sizes:
            if param in _scaling_hooks:
                _scaling_hooks.pop(param).remove()
        self._install_scaling()

    def _install_scaling(self) -> None:
        """Before each forward pass too, for experts that have been unfrozen."""
        for param, size in self._sizes.items():
            if param.requires_grad and param not in _scaling_hooks:
                _scaling_hooks[param] = param.register_hook(functools.partial(_divide, size))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._install_scaling()
        self._average_is_queued = False  # In case a backward pass raised.
        output = super().forward(*args, **kwargs)
        if self._replicated and self.require_backward_grad_sync and torch.is_grad_enabled():
            self._watch(output)
        return output

    def _watch(self, output: Any) -> None:
        """Hook the outputs, which every rank's backward pass reaches. An idle expert's hook never runs."""
        if any(mark.replica_group is None for mark in self._replicated):
            raise RuntimeError("Pickling lost the replica groups: mark the experts and wrap the model again.")
        tensors = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if not tensors:
            raise TypeError(
                f"The model returned a {type(output).__name__} with no tensor in it that needs a gradient, "
                "so the replicas' gradients cannot be averaged. Return tensors, alone or in containers or "
                "dataclasses, or evaluate under torch.no_grad()."
            )
        for tensor in tensors:
            tensor.register_hook(self._queue_average)

    def _queue_average(self, grad: Tensor) -> None:
        if not self._average_is_queued:
            self._average_is_queued = True
            after_backward(self._average)

    def _average(self) -> None:
        self._average_is_queued = False
        groups: dict[Any, list[Tensor]] = {}
        for mark, params in self._replicated.items():
            groups.setdefault(mark.replica_group, []).extend(params)
        with outside_autocast():
            for group, params in groups.items():
                _average_gradients(params, group)
