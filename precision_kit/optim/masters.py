"""fp32 master weights.

A master takes its half weight's place in the optimizer's `param_groups` and points back to it, so
the optimizer itself is the only record of which masters exist.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_kit._tensors import HALF_DTYPES, copy_, local, settled_gradient
from precision_kit.clipping.parameters import link_master, weight_of


def optimizer_params(optimizer: Optimizer) -> list[Tensor]:
    """The tensors that the optimizer updates, in the order of its state dict."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def _has_repeats(params: Sequence[Tensor]) -> bool:
    return len({id(weight_of(param)) for param in params}) < len(params)


def check_listed_once(params: Sequence[Tensor]) -> None:
    if not params:
        raise ValueError("The optimizer has no parameters: build it from model.parameters().")
    if _has_repeats(params):
        raise ValueError(
            "The optimizer lists a parameter twice, so it would be unscaled and updated twice. "
            "List each once: model.parameters() does that for tied weights."
        )


def check_added_group(optimizer: Optimizer) -> None:
    """Withdraw the last group if it repeats a parameter. torch's own check sees only the masters."""
    if _has_repeats(optimizer_params(optimizer)):
        optimizer.param_groups.pop()
        raise ValueError(
            "Some parameters appear twice, or in more than one parameter group: add each only once."
        )


def masters_among(params: Sequence[Tensor]) -> list[Tensor]:
    return [param for param in params if weight_of(param) is not param]


def check_replaceable(optimizer: Optimizer) -> None:
    for value in vars(optimizer).values():
        if isinstance(value, Optimizer) and value.param_groups is not optimizer.param_groups:
            raise ValueError(
                f"{type(optimizer).__name__} updates its parameters through another optimizer, which would "
                "never see fp32 masters. Keep the model's weights in fp32, or pass master_weights=False."
            )


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_DTYPES else value


def create_masters(optimizer: Optimizer) -> None:
    """Give a master to each trainable half parameter that has none yet. Its state moves with it."""
    for group in optimizer.param_groups:
        for index, param in enumerate(group["params"]):
            if param.dtype in HALF_DTYPES and param.requires_grad:
                check_replaceable(optimizer)
                master = group["params"][index] = param.detach().float().requires_grad_()
                vars(master).update(vars(param))  # Some optimizers read options from attributes.
                link_master(master, param)
                if param in optimizer.state:
                    state = optimizer.state.pop(param)
                    optimizer.state[master] = {key: _widened(value) for key, value in state.items()}
            elif param.device != (device := weight_of(param).device):  # The model was moved.
                param.data = param.data.to(device)


@torch.no_grad()
def follow_weights(masters: Sequence[Tensor]) -> None:
    """Give each master its weight's value wherever it no longer rounds to it.

    This compares values, since `weight.data.clamp_()` and a broadcast leave no other sign of a change.
    """
    for master in masters:
        wide, narrow = local(master), local(weight_of(master))
        torch.where(wide.to(narrow.dtype) == narrow, wide, narrow, out=wide)


def write_weights(masters: Sequence[Tensor]) -> None:
    """Round each master into its weight."""
    copy_([weight_of(master) for master in masters], masters)


def collect_gradients(masters: Sequence[Tensor]) -> None:
    """Set each master's gradient to an fp32 copy of its weight's. A frozen master gets none."""
    targets, sources = [], []
    for master in masters:
        grad = settled_gradient(weight_of(master)) if master.requires_grad else None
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


def match_masters(params: Sequence[Tensor], saved: Mapping[int, Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pair each master with its saved value, for `restore_masters`. Raises if one does not fit."""
    pairs = []
    for index, value in saved.items():
        if not 0 <= index < len(params) or params[index].shape != value.shape:
            found = f"shape {tuple(params[index].shape)}" if 0 <= index < len(params) else "no such parameter"
            raise ValueError(
                f"Saved master weight {index} has shape {tuple(value.shape)}, but this optimizer has "
                f"{found}. Build it from the same parameters, in the same order, as the saved one."
            )
        if weight_of(params[index]) is not params[index]:
            pairs.append((params[index], value))
    return pairs


@torch.no_grad()
def restore_masters(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """The weights are left alone: whether they load before or after, they round from these values."""
    for master, value in pairs:
        master.copy_(value)
