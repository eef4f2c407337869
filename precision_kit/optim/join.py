"""`AmpOptimizer` under `torch.distributed.algorithms.Join`, for ranks with uneven numbers of batches."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import JoinHook

from precision_kit._torch_private import join_config
from precision_kit._warnings import warn_caller
from precision_kit.clipping.parameters import weight_of
from precision_kit.optim.engine import StepEngine
from precision_kit.optim.masters import masters_among, optimizer_params
from precision_kit.optim.scaler import LossScaler
from precision_kit.samples import apply_to_sample, tensors_in


class CatchUp(JoinHook):
    """When all ranks have joined, gives each the scale, masters and state of one that took every step."""

    def __init__(self, engine: StepEngine, scaler: LossScaler | None, group: "dist.ProcessGroup") -> None:
        self._engine, self._scaler, self._group = engine, scaler, group

    def _broadcast(self, value: Any, source: int, device: torch.device) -> Any:
        """Through the host, since a pickled tensor would come back on the source's GPU."""
        on_cpu = [tensor.is_cpu for tensor in tensors_in(value)]
        message = [apply_to_sample(Tensor.cpu, value), on_cpu]
        dist.broadcast_object_list(message, source, self._group)
        stays = iter(message[1])
        return apply_to_sample(lambda tensor: tensor if next(stays) else tensor.to(device), message[0])

    @torch.no_grad()
    def post_hook(self, is_last_joiner: bool) -> None:
        engine = self._engine
        device = engine.params()[0].device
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
        scale = None if self._scaler is None else self._scaler.state_dict()
        scale, record = self._broadcast((scale, vars(engine.skips)), source, device)
        if behind:
            vars(engine.skips).update(record)
            if self._scaler is not None:
                self._scaler.load_state_dict(scale)


def check_join(optimizer: object, engine: StepEngine, scaler: LossScaler | None) -> bool:
    """Before a step: raise or warn if `Join` was given the wrong objects. Returns whether it warned."""
    ours, theirs = join_config(optimizer), join_config(engine.model)
    if ours is not None and ours.is_first_joinable:
        raise ValueError("Join must get the DDP model before the optimizer: write Join([model, optimizer]).")
    if ours is not None or theirs is None or theirs.throw_on_early_termination:
        return False
    if (scaler is None or not scaler.dynamic) and not masters_among(engine.params()):
        return False
    warn_caller(
        "The model is under DDP's join() without this optimizer. A rank that runs out of batches then falls "
        "behind in its loss scale and its masters, and the replicas drift apart. Write "
        "torch.distributed.algorithms.Join([model, optimizer]) in place of model.join()."
    )
    return True
