"""Choosing the precision of single functions, and of regions, at O1."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from precision_kit._tensors import HALF_DTYPES, outside_autocast
from precision_kit.amp.state import _amp_state
from precision_kit.samples import apply_to_sample, tensors_in

Function = TypeVar("Function", bound=Callable[..., Any])

_ORIGINAL = "_precision_kit_original"
_CASTABLE = (*HALF_DTYPES, torch.float32)

_thread = threading.local()  # Like autocast's own state. DataParallel runs each replica in a thread.
_registered: list[tuple[object, str, Callable[[Any], Any]]] = []


def casts_are_disabled() -> bool:
    return getattr(_thread, "disabled", False)


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    """Suspend O1's autocast, and the decorators such as `half_function`, for a block.

    Tensors keep the dtypes that they have, so cast any fp16 input to fp32 yourself.
    """
    before, _thread.disabled = casts_are_disabled(), True
    try:
        with outside_autocast():
            yield
    finally:
        _thread.disabled = before


def autocast(device_type: str, dtype: torch.dtype) -> torch.autocast:
    """Without the cache of cast weights: filled under `no_grad`, it cuts them off from their gradients."""
    return torch.autocast(device_type, dtype, cache_enabled=False)


def _half_dtype() -> torch.dtype | None:
    """O1's dtype, or None where the decorators do nothing."""
    options = _amp_state.opt_properties
    return None if options is None or casts_are_disabled() else options.autocast_dtype


def _decorate(fn: Function, choose: Callable[[list[Tensor], torch.dtype], torch.dtype | None]) -> Function:
    """`choose` takes the float arguments and O1's dtype, and gives the dtype to run in."""
    if not callable(fn):
        raise TypeError(f"Only a function can be given a precision, got {fn!r}: write the decorator bare.")

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (half := _half_dtype()) is None:
            return fn(*args, **kwargs)
        tensors = [tensor for tensor in tensors_in((args, kwargs)) if tensor.dtype in _CASTABLE]
        if (dtype := choose(tensors, half)) is None:
            return fn(*args, **kwargs)
        args, kwargs = apply_to_sample(lambda t: t.to(dtype) if t.dtype in _CASTABLE else t, (args, kwargs))
        if dtype == torch.float32:  # Spelled out, because torch.compile cannot trace `outside_autocast`.
            with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
                return fn(*args, **kwargs)
        # Autocast brings along the weights that are not among the arguments.
        with autocast("cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu", dtype):
            return fn(*args, **kwargs)

    setattr(wrapper, _ORIGINAL, fn)
    return cast(Function, wrapper)


def half_function(fn: Function) -> Function:
    """Decorate a function so that at O1 it runs in half precision.

    Args:
        fn: The function.

    Returns:
        A function that casts its float tensors to O1's half dtype, and calls `fn` under autocast. At other
            levels it only calls `fn`.
    """
    return _decorate(fn, lambda tensors, half: half if tensors else None)


def float_function(fn: Function) -> Function:
    """Decorate a function so that at O1 it runs in fp32.

    Args:
        fn: The function.

    Returns:
        A function that casts its fp16 and bf16 tensors to fp32, and calls `fn` with autocast off. At other
            levels it only calls `fn`.

    Example:
        >>> model = pk.amp.initialize(nn.Linear(4, 4), opt_level="O1")
        >>> pk.amp.float_function(torch.exp)(torch.tensor(12.0, dtype=torch.float16))
        tensor(162754.7969)
    """
    return _decorate(fn, lambda tensors, half: torch.float32)


def promote_function(fn: Function) -> Function:
    """Decorate a function so that at O1 it runs in fp32 whenever its float tensors differ in dtype.

    Args:
        fn: The function.

    Returns:
        A function that acts as `float_function(fn)` for mixed dtypes, and otherwise only calls `fn`.
    """
    return _decorate(fn, lambda tensors, half: torch.float32 if len({t.dtype for t in tensors}) > 1 else None)


def apply_registrations() -> None:
    """Wrap the registered functions, once O1 is on. Other levels leave them as they are."""
    options = _amp_state.opt_properties
    while _registered and options is not None and options.autocast_dtype is not None:
        owner, name, decorator = _registered.pop(0)
        function = getattr(owner, name)
        setattr(owner, name, decorator(getattr(function, _ORIGINAL, function)))


def _register(owner: object, name: str, decorator: Callable[[Any], Any]) -> None:
    if not isinstance(name, str) or not callable(getattr(owner, name, None)):
        raise ValueError(
            f"{getattr(owner, '__name__', owner)} has no function named {name!r}: pass the module and the "
            "name, as in (torch, 'einsum')."
        )
    _registered.append((owner, name, decorator))
    apply_registrations()


def register_half_function(module: object, name: str) -> None:
    """Apply `half_function` to a function of another module, once `initialize` has turned O1 on.

    Args:
        module: The module or object whose attribute is replaced.
        name: The function's name.

    Raises:
        ValueError: If `module` has no function of that name.
    """
    _register(module, name, half_function)


def register_float_function(module: object, name: str) -> None:
    """Apply `float_function` to a function of another module, once `initialize` has turned O1 on.

    Args:
        module: The module or object whose attribute is replaced.
        name: The function's name.

    Raises:
        ValueError: If `module` has no function of that name.
    """
    _register(module, name, float_function)


def register_promote_function(module: object, name: str) -> None:
    """Apply `promote_function` to a function of another module, once `initialize` has turned O1 on.

    Args:
        module: The module or object whose attribute is replaced.
        name: The function's name.

    Raises:
        ValueError: If `module` has no function of that name.
    """
    _register(module, name, promote_function)
