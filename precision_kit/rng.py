"""Seeding, saving and restoring the global random generators of Python, NumPy and torch."""

import contextlib
import copy
import numbers
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from precision_kit._torch_private import keeping_queued_seeds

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
    """Seed the global random generators of Python, NumPy and torch, on every device, without starting CUDA.

    Args:
        seed: A whole number from 0 to 2**64 - 1.

    Returns:
        The seed.
    """
    seed = _checked_seed(seed)
    _seed_host(seed)
    torch.manual_seed(seed)
    return seed


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def get_host_state() -> dict[str, Any]:
    """The states of the generators that are not on a GPU."""
    return {
        "python": random.getstate(),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
    }


def get_rng_state() -> dict[str, Any]:
    """Capture the global random generators of Python, NumPy and torch.

    Returns:
        Their states, as plain data that `torch.load(weights_only=True)` accepts. The states of the GPUs are
            included only if CUDA has started.

    Example:
        >>> state, first = pk.get_rng_state(), torch.rand(2)
        >>> pk.set_rng_state(state)
        >>> torch.equal(torch.rand(2), first)
        True
    """
    cuda = None
    if torch.cuda.is_initialized():
        cuda = {"current": torch.cuda.current_device(), "states": torch.cuda.get_rng_state_all()}
    return {**get_host_state(), "cuda": cuda}


def check_rng_state(state: Mapping[str, Any]) -> None:
    """Raise a ValueError unless `state` can be restored. It is tried on spare generators."""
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


def set_host_state(state: Mapping[str, Any]) -> None:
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
    """Restore the global random generators of Python, NumPy and torch.

    The GPU that is current now gets the state of the GPU that was current then, even if its index differs.
    If the state was captured before CUDA had started, the GPUs are seeded with torch's seed, which is how
    `seed_everything` had left them.

    Args:
        state: What `get_rng_state` returned.

    Raises:
        ValueError: If `state` is anything else. No generator has changed then.
    """
    check_rng_state(state)
    set_host_state(state)
    if state["cuda"] is None:
        torch.cuda.manual_seed_all(torch.initial_seed())
    elif torch.cuda.is_available():
        _set_cuda(state["cuda"])


@contextlib.contextmanager
def temporary_seed(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and torch (CPU and CUDA) for a block. Afterwards they go on as if it had not run.

    Args:
        seed: A whole number from 0 to 2**64 - 1.

    Example:
        >>> def noise():
        ...     with pk.temporary_seed(7):
        ...         return torch.rand(2)
        >>> torch.equal(noise(), noise())
        True
    """
    seed, state = _checked_seed(seed), get_rng_state()
    with contextlib.ExitStack() as stack:
        stack.callback(set_host_state, state)
        if state["cuda"] is None:
            stack.enter_context(keeping_queued_seeds())
        else:
            stack.callback(torch.cuda.set_rng_state_all, state["cuda"]["states"])
        _seed_host(seed)
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed_all(seed)
        yield
