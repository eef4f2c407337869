"""Makes fp32 masters, and copies values and gradients between them and their weights."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from precision_kit._masters import link_master, optimizer_params, weight_of, weights_of
from precision_kit._tensors import (
    HALF_DTYPES,
    PLAIN_TYPES,
    copy_,
    local_shard,
    redistributed_grad,
    take_changes_,
)
from precision_kit._torch_private import has_flat_shards
from precision_kit.optim.masters import substitution


def needs_master(param: Tensor) -> bool:
    return param.dtype in HALF_DTYPES and param.requires_grad


def _has_repeats(params: Sequence[Tensor]) -> bool:
    return len(set(map(id, weights_of(params)))) < len(params)


def check_params(params: Sequence[Tensor]) -> None:
    if not params:
        raise ValueError("The optimizer has no parameters: build it from model.parameters().")
    if _has_repeats(params):
        raise ValueError(
            "The optimizer lists a parameter twice, or two optimizers do, so it would be unscaled and "
            "updated twice. List each once: model.parameters() does that for tied weights."
        )
    if has_flat_shards(weights_of(params)):
        raise ValueError(
            "These parameters belong to FullyShardedDataParallel (FSDP1), whose shards look like whole "
            "parameters, so the ranks would clip and skip steps differently. Shard the model with "
            "torch.distributed.fsdp.fully_shard."
        )


def check_added_group(optimizer: Optimizer) -> None:
    """Withdraw the last group if it repeats a parameter. torch's own check sees only the masters."""
    if _has_repeats(optimizer_params(optimizer)):
        optimizer.param_groups.pop()
        raise ValueError(
            "Some parameters appear twice, or in more than one parameter group: add each only once."
        )


@torch.no_grad()
def check_weights(params: Sequence[Tensor], names: Callable[[], Sequence[str]]) -> None:
    """Raise unless each weight that has a master, or is about to get one, can follow it."""
    spans = []
    for index, (param, weight) in enumerate(zip(params, weights_of(params), strict=True)):
        if weight is param and (param.dtype not in HALF_DTYPES or not param.requires_grad or is_lazy(param)):
            continue
        if weight.shape != param.shape or weight.dtype not in (*HALF_DTYPES, torch.float32):
            raise ValueError(
                f"{names()[index]} is now {weight.dtype} of shape {tuple(weight.shape)}, which its fp32 "
                f"master of shape {tuple(param.shape)} cannot hold. Build the optimizer after resizing or "
                "casting the model."
            )
        values = weight if type(weight) in PLAIN_TYPES else local_shard(weight)
        if values.layout == torch.strided and values.numel() and (start := values.data_ptr()):
            spans.append((start, start + (values.nbytes if values.is_contiguous() else 1), index))
    for (_, end, first), (start, _, second) in itertools.pairwise(sorted(spans)):
        if start < end:
            raise ValueError(
                f"{names()[first]} and {names()[second]} are two Parameters that share memory, so each one's "
                "fp32 master would overwrite the other's update. Tie them with second.weight = first.weight, "
                "not through .data."
            )


def create_masters(optimizer: Optimizer, weights: Collection[Tensor]) -> None:
    """Put a new master in the place of each of these weights."""
    pairs = []
    for weight in weights:
        master = weight.detach().float().requires_grad_()
        vars(master).update(vars(weight))  # Some optimizers read options from attributes.
        link_master(master, weight)
        pairs.append((weight, master))
    substitution.substitute(optimizer, pairs)


def follow_devices(masters: Sequence[Tensor]) -> None:
    """Move the masters of a model that was moved."""
    for master, weight in zip(masters, weights_of(masters), strict=True):
        if master.device != weight.device:
            master.data = master.data.to(weight.device)


def sync_masters_from_weights(masters: Sequence[Tensor]) -> None:
    """Bring edits of the weights into their masters.

    Wherever a weight differs from its master rounded to the weight's dtype, the master takes the weight's
    value. The comparison is element by element.
    """
    take_changes_(masters, weights_of(masters))


def write_weights(masters: Sequence[Tensor]) -> None:
    """Round each master into its weight."""
    copy_(weights_of(masters), masters)


def collect_gradients(masters: Sequence[Tensor]) -> None:
    """Set each master's gradient to an fp32 copy of its weight's. A frozen master gets none."""
    targets, sources = [], []
    for master, weight in zip(masters, weights_of(masters), strict=True):
        grad = redistributed_grad(weight) if master.requires_grad else None
        if grad is None or grad.layout != torch.strided:
            master.grad = None if grad is None else grad.to(torch.float32, copy=True)
        else:
            master.grad = torch.empty_like(master)
            targets.append(master.grad)
            sources.append(grad)
    copy_(targets, sources)


def masters_state(params: Sequence[Tensor]) -> dict[int, Tensor]:
    """The masters, under the indices that `Optimizer.state_dict` gives them."""
    return {index: param.detach() for index, param in enumerate(params) if weight_of(param) is not param}


def check_saved_masters(params: Sequence[Tensor], saved: Mapping[int, Tensor]) -> None:
    for index, value in saved.items():
        if not 0 <= index < len(params) or params[index].shape != value.shape:
            found = f"shape {tuple(params[index].shape)}" if 0 <= index < len(params) else "no such parameter"
            raise ValueError(
                f"Saved master weight {index} has shape {tuple(value.shape)}, but this optimizer has "
                f"{found}. Build it from the same parameters, in the same order, as the saved one."
            )


@torch.no_grad()
def restore_masters(params: Sequence[Tensor], saved: Mapping[int, Tensor]) -> None:
    """Copy saved values into the masters. The weights are left alone, since the model loads those."""
    for index, value in saved.items():
        if weight_of(params[index]) is not params[index]:
            params[index].copy_(value)
