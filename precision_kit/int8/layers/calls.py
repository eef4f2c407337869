"""Reads the calls that reach `__torch_function__`, in ways that the compiler can trace."""

import inspect
from typing import Any

from torch import Tensor

from precision_kit._torch_private import run_while_tracing, viewed_tensor


@run_while_tracing
def function_name(func: Any) -> str:
    """The name of the function, method or property that `__torch_function__` was given."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return func.__self__.__name__
    # Another library's function must not pass for the one of torch's that it is named after.
    home = getattr(func, "__module__", None) or "torch"
    is_torchs = home.partition(".")[0] in ("torch", "_operator") and not home.startswith("torch._ops")
    return name if is_torchs else f"{home}.{name}"


def trace_python_methods(cls: Any) -> None:
    """Override `Tensor`'s methods that are written in Python, which the compiler takes for properties."""

    def override(name: str) -> Any:
        def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            return getattr(tensor, name)(*args, **kwargs)

        def method(*args: Any, **kwargs: Any) -> Any:
            return cls.__torch_function__(call, (cls,), args, kwargs)

        call.__name__, call.__module__ = name, "torch"
        return method

    for name, member in vars(Tensor).items():
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, override(name))


@run_while_tracing
def is_in_place(name: str) -> bool:
    """Whether the function writes to its first argument, as `mul_`, `*=` and `x[i] = y` do."""
    bare = name.strip("_")
    augmented = bare.startswith("i") and hasattr(Tensor, f"__{bare}__") and hasattr(Tensor, f"__{bare[1:]}__")
    return augmented or bare in ("setitem", "set") or (name.endswith("_") and not name.endswith("__"))


def written(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The argument to which the call writes, or None."""
    if is_in_place(name) or kwargs.get("inplace"):
        return [*args, *kwargs.values(), None][0]
    return kwargs.get("out") if kwargs.get("max_norm") is None else args[1]  # An embedding's weight.


def is_view(name: str, result: Tensor, tensor: Tensor) -> bool:
    """Whether `result`, which the function made from `tensor`, shares its memory."""
    return name in ("data", "detach") or viewed_tensor(result) is viewed_tensor(tensor)
