"""Seeding, saving and restoring the global random generators of Python, NumPy and torch."""

import contextlib
import copy
import numbers
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

__all__ = ["get_rng_state", "seed_everything", "set_rng_state", "temporary_seed"]


def _checked_seed(seed: object) -> int:
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be a whole number, got {seed!r} ({type(seed).__name__}).")
    if not 0 <= int(seed) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, got {seed!r}.")
    return int(seed)


def _seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed if seed < 2**32 else divmod(seed, 2**32))


def seed_everything(seed: int) -> int:
    """Seed Python, NumPy and torch on every device, and return the seed. This does not start CUDA."""
    seed = _checked_seed(seed)
    _seed_host(seed)
    torch.manual_seed(seed)
    return seed


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def get_rng_state() -> dict[str, Any]:
    """The generators' states, as plain data that `torch.load(weights_only=True)` accepts.

    CUDA's are included only if it has started.
    """
    cuda = None
    if torch.cuda.is_initialized():
        cuda = {"current": torch.cuda.current_device(), "states": torch.cuda.get_rng_state_all()}
    return {
        "python": random.getstate(),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
        "cuda": cuda,
    }


def check_rng_state(state: Mapping[str, Any]) -> None:
    """Try the state on spare generators, so that a bad one changes none of the real ones."""
    try:
        random.Random(0).setstate(state["python"])
        bits = copy.deepcopy(np.random.get_bit_generator())  # type: ignore[attr-defined]
        np.random.RandomState(bits).set_state(state["numpy"])
        torch.Generator().set_state(state["torch"].cpu())
        if state["cuda"] is not None:
            state["cuda"]["states"][state["cuda"]["current"]].cpu()
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"This {type(state).__name__} is not a usable state of the random generators ({error!r}): "
            "pass what get_rng_state() returned."
        ) from error


def _set_host(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())


def _set_cuda(saved: Mapping[str, Any]) -> None:
    torch.cuda.init()  # A state that is only queued would be overwritten by any queued seed.
    then, now = saved["current"], torch.cuda.current_device()
    for index, state in enumerate(saved["states"]):
        device = {then: now, now: then}.get(index, index)
        if device < torch.cuda.device_count():
            torch.cuda.set_rng_state(state.cpu(), device)


def set_rng_state(state: Mapping[str, Any]) -> None:
    """Restore what `get_rng_state` returned. The GPU that is current now continues the one that was then.

    A state from before CUDA started gives the GPUs torch's seed, as `seed_everything` had left them.
    """
    check_rng_state(state)
    _set_host(state)
    if state["cuda"] is None:
        torch.cuda.manual_seed_all(torch.initial_seed())
    elif torch.cuda.is_available():
        _set_cuda(state["cuda"])


@contextlib.contextmanager
def _keeping_queued_seeds() -> Iterator[None]:
    """Until CUDA starts, its state is the seeds that torch has queued for it."""
    queue = torch.cuda._lazy_seed_tracker
    before = dict(vars(queue))
    try:
        yield
    finally:
        vars(queue).update(before)
        if torch.cuda.is_initialized():
            torch.cuda.seed_all()
            for seed_devices, _ in filter(None, queue.get_calls()):
                seed_devices()


@contextlib.contextmanager
def temporary_seed(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and torch (CPU and CUDA) for a block. Afterwards they go on as if it had not run."""
    seed, state = _checked_seed(seed), get_rng_state()
    with contextlib.ExitStack() as stack:
        stack.callback(_set_host, state)
        if state["cuda"] is None:
            stack.enter_context(_keeping_queued_seeds())
        else:
            stack.callback(torch.cuda.set_rng_state_all, state["cuda"]["states"])
        _seed_host(seed)
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed_all(seed)
        yield
