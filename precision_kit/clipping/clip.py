"""Clipping gradients by their total norm."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from precision_kit._checks import check_number
from precision_kit._masters import weight_of
from precision_kit._tensors import gradients_of, multiply_, outside_autocast
from precision_kit._torch_private import has_flat_shards, is_zero_tensor
from precision_kit._warnings import warn_caller
from precision_kit.clipping.layout import check_layout_options, plan_layout
from precision_kit.clipping.parameters import Parameters, unique_parameters
from precision_kit.clipping.total import measure_gradients, norm_dtype
from precision_kit.distributed import get_world_size


def check_max_norm(name: str, value: object) -> float | None:
    """The limit as a float, or None where it asks for no clipping."""
    if value is None:
        return None
    limit = check_number(name, value, lambda x: x >= 0, "a positive number, or 0 or None not to clip")
    return limit if 0 < limit < math.inf else None


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """torch's factor, except that it is 1 for a non-finite norm."""
    return torch.where(norm < math.inf, max_norm / (norm + 1e-6), 1.0).clamp(max=1.0)


@torch.no_grad()
@outside_autocast()
def clip_grad_norm_(
    params: Parameters,
    max_norm: float | None,
    aggregate_norm_fn: Callable[[Tensor], Tensor] | None = None,
    *,
    norm_type: float | str = 2.0,
    experts: str = "include",
    expert_group: "dist.ProcessGroup | None" = None,
    stage_group: "dist.ProcessGroup | None" = None,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the gradients in place so that the whole model's norm is at most `max_norm`.

    The norm covers the shards of DTensors and the experts that other ranks hold, so with either of those,
    every rank must call this. If the norm is inf or NaN, the gradients are left as they are. Under loss
    scaling, use `AmpOptimizer.clip_grad_norm_` instead.

    Args:
        params: A module, a parameter, or an iterable of parameters. Each parameter counts once.
        max_norm: The limit. 0 or None only measures.
        aggregate_norm_fn: A function that turns this rank's norm into the whole model's. It is for
            parameters that you have sharded as plain tensors.
        norm_type: The order of the norm: a positive number or infinity.
        experts: "include" counts the experts (see `mark_experts`) in the norm. "exclude" leaves them out, as
            fairseq does, but still scales their gradients.
        expert_group: The ranks across which the experts are spread. It is needed only for experts that
            another library, such as DeepSpeed, has marked without recording those ranks.
        stage_group: The ranks that hold the other stages of a pipeline, whose gradients count too.
        error_if_nonfinite: Raise an error if the norm is inf or NaN. This waits for the device.

    Returns:
        The norm before clipping, as a 0-d tensor. It is fp32, or fp64 if any parameter is.

    Raises:
        RuntimeError: As `error_if_nonfinite` asks, or if `params` are an `AmpOptimizer`'s fp32 masters whose
            gradients are still on the model.
        ValueError: If an argument is out of range, or the ranks of an expert are not known.

    Example:
        >>> layer = nn.Linear(4, 1, bias=False)
        >>> layer(torch.ones(4)).backward()
        >>> pk.clip_grad_norm_(layer.parameters(), 1.0)
        tensor(2.)
        >>> layer.weight.grad
        tensor([[0.5000, 0.5000, 0.5000, 0.5000]])
    """
    limit = check_max_norm("max_norm", max_norm)
    order = math.inf if norm_type == "inf" else norm_type
    order = check_number("norm_type", order, lambda x: x > 0, "a positive number or 'inf'")
    check_layout_options(experts, expert_group, stage_group)
    if aggregate_norm_fn is not None and not callable(aggregate_norm_fn):
        raise TypeError(
            f"aggregate_norm_fn must be a function or None, got {aggregate_norm_fn!r}: "
            "pass the order of the norm as norm_type=."
        )
    can_run_out, params = isinstance(params, Iterator), unique_parameters(params, "params")
    if can_run_out and not params:
        warn_caller(
            "clip_grad_norm_ got an empty iterator, so nothing is clipped. model.parameters() can be read "
            "only once: call it again each time, or pass the model."
        )
    if limit is not None and aggregate_norm_fn is None and get_world_size() > 1 and has_flat_shards(params):
        raise ValueError(
            "These parameters belong to FullyShardedDataParallel (FSDP1), whose shards look like whole "
            "parameters, so each rank would clip by another norm. Call that model's own clip_grad_norm_, "
            "pass aggregate_norm_fn, or shard with torch.distributed.fsdp.fully_shard."
        )
    if any(p.grad is None and p.requires_grad and weight_of(p).grad is not None for p in params):
        raise RuntimeError(
            "These are fp32 master weights, and their gradients are still on the model. "
            "Call optimizer.clip_grad_norm_(max_norm), or optimizer.unscale_() first."
        )
    device = params[0].device if params else torch.device("cpu")
    layout = plan_layout(params, experts, expert_group, stage_group)
    total, _ = measure_gradients(params, layout, order, device)
    norm = total.to(norm_dtype(params))
    if aggregate_norm_fn is not None:
        aggregate = aggregate_norm_fn(norm)
        if not isinstance(aggregate, Tensor | float | int):
            raise TypeError(f"aggregate_norm_fn returned {aggregate!r}: it must return the new norm.")
        norm = torch.as_tensor(aggregate, dtype=norm.dtype, device=device).reshape(())
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"The gradient norm is {norm.item()}, which is non-finite, so nothing was clipped. "
            "Skip this step, or find the cause with trace_nonfinite(model)."
        )
    if limit is not None:
        grads = [g for g in gradients_of(params) if torch.compiler.is_compiling() or not is_zero_tensor(g)]
        multiply_(grads, clip_factor(norm, limit))
    return norm
