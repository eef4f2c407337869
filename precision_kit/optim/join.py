"""Optimizers under `torch.distributed.algorithms.Join`, for ranks with uneven numbers of batches."""

import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from precision_kit._masters import optimizer_params, weight_of
from precision_kit._torch_private import join_config
from precision_kit.clipping.layout import Layout
from precision_kit.optim.engine import StepEngine
from precision_kit.samples import apply_to_sample, tensors_in


class Scaler(Protocol):
    """A `LossScaler`, or one of amp's."""

    @property
    def dynamic(self) -> bool: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Any) -> None: ...


class CatchUp(JoinHook):
    """When all ranks have joined, gives each the scales, masters and state of one that took every step."""

    def __init__(
        self, engine: StepEngine, layout: Layout, scalers: Sequence[Scaler], group: "dist.ProcessGroup | None"
    ) -> None:
        if layout.spans_ranks:
            raise ValueError(
                "With experts, shards or pipeline stages every rank must take every step, so Join cannot "
                "be used. Give all ranks the same number of batches."
            )
        self._engine, self._scalers, self._group = engine, scalers, group

    def _broadcast(self, value: Any, source: int, device: torch.device) -> Any:
        """Return rank `source`'s value. Tensors travel on the CPU, or they would land on the source's GPU."""
        on_cpu = [tensor.is_cpu for tensor in tensors_in(value)]
        message = [apply_to_sample(Tensor.cpu, value), on_cpu]
        dist.broadcast_object_list(message, source, self._group)
        stays = iter(message[1])
        return apply_to_sample(lambda tensor: tensor if next(stays) else tensor.to(device), message[0])

    @torch.no_grad()
    def post_hook(self, is_last_joiner: bool) -> None:
        engine = self._engine
        device = engine.table().device
        latest = torch.tensor(dist.get_rank() if is_last_joiner else -1, device=device)
        dist.all_reduce(latest, dist.ReduceOp.MAX, self._group)
        source = int(latest)
        behind = source != dist.get_rank()
        for member in engine.members:
            for param in optimizer_params(member):
                if weight_of(param) is not param:
                    dist.broadcast(param.detach(), source, self._group)
                state = self._broadcast(member.state.get(param), source, param.device)
                if behind and state is not None:
                    member.state[param] = state
        scales = [scaler.state_dict() for scaler in self._scalers]
        scales, record = self._broadcast((scales, vars(engine.skips)), source, device)
        if behind:
            vars(engine.skips).update(record)
            for scaler, scale in zip(self._scalers, scales, strict=True):
                scaler.load_state_dict(scale)


def wrappers_of(weights: Sequence[Tensor]) -> "list[weakref.ref[DistributedDataParallel]]":
    """The DDP models that hold any of these weights. Nothing leads from a weight to its wrapper."""
    kinds: list[type] = [DistributedDataParallel]
    for kind in kinds:
        kinds += kind.__subclasses__()
    ids = set(map(id, weights))
    found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds and hasattr(each, "module")]
    return [weakref.ref(each) for each in found if not ids.isdisjoint(map(id, each.parameters()))]


def check_join(optimizer: object, models: Iterable[object]) -> None:
    """Raise if `Join` was given the wrong objects."""
    ours = join_config(optimizer)
    if ours is not None and ours.is_first_joinable:
        raise ValueError("Join must get the DDP model before the optimizer: write Join([model, optimizer]).")
    configs = (config for config in map(join_config, models) if config is not None)
    if ours is None and not all(config.throw_on_early_termination for config in configs):
        raise ValueError(
            "The model is under DDP's join() without this optimizer. A rank that runs out of batches would "
            "fall behind in its loss scale, masters and optimizer state, and the replicas would drift apart. "
            "Write torch.distributed.algorithms.Join([model, optimizer]) in place of model.join()."
        )
