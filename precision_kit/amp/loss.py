"""The `scale_loss` block."""

import contextlib
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from precision_kit._masters import weights_of
from precision_kit._tensors import at_least_fp32, local_shard, outside_autocast, to_device
from precision_kit.amp.no_sync import joined_wrappers, ran_under_no_sync
from precision_kit.amp.optimizer import ApexOptimizerState, apex_state_of
from precision_kit.amp.options import UsageError
from precision_kit.amp.scalers import Scaler
from precision_kit.amp.state import _amp_state
from precision_kit.optim.guards.marks import share_a_buffer
from precision_kit.optim.guards.other_optimizers import marking_others
from precision_kit.optim.join import check_join


def _assign_params(
    states: Sequence[ApexOptimizerState], delay: bool
) -> tuple[dict[ApexOptimizerState, list[Tensor]], bool]:
    """Each optimizer's parameters, with a shared one under its first optimizer only; and whether to delay."""
    parts: dict[ApexOptimizerState, list[Tensor]] = {}
    seen: set[int] = set()
    weights: list[Tensor] = []
    for state in dict.fromkeys(states):
        if state.accumulation.is_open:
            raise RuntimeError(
                "amp.scale_loss blocks for one optimizer cannot be nested. Run one after the other, or add "
                "the losses up."
            )
        params = state.params()
        check_join(state.engine.optimizer, joined_wrappers(weights_of(params)))
        parts[state] = [param for param in params if id(param) not in seen]
        seen.update(map(id, params))
        weights += weights_of(params)
    delay = ran_under_no_sync(weights) or delay
    if delay and len(parts) > 1 and len(set(map(id, weights))) < len(weights):
        raise UsageError(
            "delay_unscale=True and no_sync() do not work with optimizers that share a parameter: "
            "give each parameter to one optimizer."
        )
    return parts, delay


@contextlib.contextmanager
def scaled_block(
    loss: Tensor,
    states: Sequence[ApexOptimizerState],
    scaler: Scaler,
    delay: bool = False,
    check: bool = True,
) -> Iterator[Tensor]:
    """`scale_loss` for a given scaler. Nothing here waits for the device."""
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, got {type(loss).__name__}: pass it without .item().")
    parts, delay = _assign_params(states, delay)
    device = parts[states[0]][0].device
    scale = scaler.current(device)
    scaled = at_least_fp32(loss)
    if scale is not None:
        scaled = scaled * to_device(scale, loss.device)
    for state, params in parts.items():
        state.accumulation.prepare(params)
    try:
        with contextlib.ExitStack() as stack:
            others: list[Tensor] = []
            if scale is not None:
                own = {key for state in parts for key in state.engine.passes.leaves}
                others = stack.enter_context(marking_others(scaled.grad_fn, states[0].engine.model, own))
            for state, params in parts.items():
                state.accumulation.open(params, scale, delay)
                passes = state.engine.passes
                stack.enter_context(passes.running(passes.summing(weights_of(params), first=False)))
            yield scaled
        for state, params in parts.items():
            state.accumulation.raise_if_wrong()
            beside = [*others, *(w for each in parts if each is not state for w in weights_of(parts[each]))]
            state.accumulation.shares_buffer |= share_a_buffer(weights_of(params), beside)
    except BaseException:
        for state, params in parts.items():
            state.accumulation.abandon(params)
        raise
    finally:
        for state in parts:
            state.accumulation.is_open = False
    if delay:
        return
    with outside_autocast():
        measured = {state: state.accumulation.unscale(params, device) for state, params in parts.items()}
        if check:
            overflowed = ~torch.stack([total for total, _ in measured.values()]).isfinite().all()
            loss_sum = local_shard(loss.detach()).sum(dtype=torch.float64)
            for state, (_, norms) in measured.items():
                state.note_block(overflowed, norms, loss_sum, scale)
            if scale is not None or states[0].engine.use_masters:  # apex counted nothing at O0 and O3.
                scaler.update(overflowed)


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: object = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Open the block in which to run a loss's backward pass. `initialize` has an example.

    When the block ends, the new gradients are divided by the loss scale and added to any earlier ones, on
    `master_params(optimizer)`, and the scale is updated. If a new gradient is inf or NaN, each of the
    optimizers skips its next step.

    Args:
        loss: The loss, not yet scaled.
        optimizers: The optimizer, or a list of all those that get gradients from this loss.
        loss_id: Which of the `num_losses` scales of `initialize` to use.
        model: This is ignored, as in apex.
        delay_unscale: Leave the gradients scaled on the model, for a later block to finish.
        delay_overflow_check: Unscale the gradients, but neither update the scale nor skip a step.

    Yields:
        The loss times its scale. Call `backward` on it inside the block.

    Raises:
        RuntimeError: If an optimizer did not go through `initialize`, `loss_id` is out of range, or another
            block is open for the same optimizer, or gradients from a pass outside any block would be lost.
    """
    enabled = _amp_state.options_for("scale_loss").enabled
    optimizers = optimizers if isinstance(optimizers, list | tuple) else [optimizers]
    states = [state for state in map(apex_state_of, optimizers) if state is not None]
    if not enabled and not states:
        yield loss
        return
    if not states or len(states) < len(optimizers):
        names = [type(optimizer).__name__ for optimizer in optimizers if apex_state_of(optimizer) is None]
        raise UsageError(
            f"amp.scale_loss takes optimizers that went through amp.initialize, got {names}. Write "
            "model, optimizer = amp.initialize(model, optimizer), and amp.scale_loss(loss, optimizer)."
        )
    # Optimizers from different calls of `initialize` take the scales of one that scales.
    scalers = next((state for state in states if state.is_scaling), states[0]).loss_scalers
    if isinstance(loss_id, numbers.Integral) and loss_id >= len(scalers):
        scalers = max((state.loss_scalers for state in states), key=len)
        scalers = scalers if loss_id < len(scalers) else _amp_state.loss_scalers
    if not isinstance(loss_id, numbers.Integral) or not 0 <= loss_id < len(scalers):
        raise UsageError(
            f"loss_id={loss_id!r} is not between 0 and {len(scalers) - 1}: pass amp.initialize a larger "
            "num_losses."
        )
    with scaled_block(loss, states, scalers[loss_id], delay_unscale, not delay_overflow_check) as scaled:
        yield scaled
