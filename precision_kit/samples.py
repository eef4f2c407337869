"""Apply a function to every tensor in a nested batch, and move batches between devices."""

import array
import contextlib
import dataclasses
from collections import OrderedDict, UserString, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence, Set
from types import MemberDescriptorType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from precision_kit._tensors import HALF_DTYPES

__all__ = ["apply_to_sample", "move_to_cpu", "move_to_cuda", "move_to_device"]

T = TypeVar("T")

MAX_DEPTH = 256  # Each level takes three frames of Python's stack, which has 1,000.

_SCALARS = (type(None), int, float, str)
_FLAT_SEQUENCES = (str, bytes, bytearray, memoryview, range, array.array, UserString, torch.Size)
_UNFINISHED = object()


def apply_to_sample(f: Callable[[Tensor], Any], sample: Any) -> Any:
    """Apply a function to every tensor in a sample, which is a tensor or any nest of containers.

    Args:
        f: A function of one tensor. It runs once for a tensor that appears twice. It is never given a
            mapping's keys, or the `batch_sizes` of a `PackedSequence`.
        sample: The sample. It is not changed.

    Returns:
        The sample with each tensor `t` replaced by `f(t)`. Mappings, sequences, sets and dataclasses keep
            their types, and any other object is passed through as it is.

    Raises:
        ValueError: If the sample contains itself, or its containers are nested more than 256 deep.
        TypeError: If a container is of a class that cannot be rebuilt around new tensors.

    Example:
        >>> pk.apply_to_sample(torch.neg, {"ids": [torch.tensor(1)], "text": "one"})
        {'ids': [tensor(-1)], 'text': 'one'}
    """
    if not callable(f):
        raise TypeError(f"f must be callable, got {type(f).__name__}: call apply_to_sample(f, sample).")
    return f(sample) if isinstance(sample, Tensor) else _Walk(f).visit(sample)


def tensors_in(sample: Any) -> list[Tensor]:
    """The tensors that `apply_to_sample` would visit."""
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    apply_to_sample(collect, sample)
    return found


def move_to_device(sample: T, device: torch.device | str | int) -> T:
    """Move every tensor in a sample to a device. Copies to a GPU do not block.

    Args:
        sample: A tensor or a nest of containers, as for `apply_to_sample`. It is not changed.
        device: The device. An int is the index of a GPU.

    Returns:
        The sample with its tensors on `device`, in the dtypes that they had.

    Raises:
        RuntimeError: If `device` is a GPU, and torch sees none.

    Example:
        >>> pk.move_to_device({"x": torch.ones(2)}, "meta")
        {'x': tensor(..., device='meta', size=(2,))}
    """
    target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if target.type == "cpu":
        return move_to_cpu(sample, upcast=False)
    to_gpu = target.type == "cuda"
    if to_gpu and not torch.cuda.is_available():
        raise RuntimeError(
            f"Cannot move the sample to {target}: torch sees no CUDA GPU. Check the driver and the build of "
            "torch, or call move_to_device(sample, 'cpu')."
        )
    return apply_to_sample(lambda tensor: tensor.to(target, non_blocking=to_gpu), sample)


def move_to_cuda(sample: T, device: torch.device | str | int | None = None) -> T:
    """Move every tensor in a sample to a GPU, without blocking.

    Args:
        sample: A tensor or a nest of containers, as for `apply_to_sample`. It is not changed.
        device: The GPU. By default it is the current one.

    Returns:
        The sample with its tensors on the GPU, in the dtypes that they had.

    Raises:
        ValueError: If `device` is not a CUDA device.
        RuntimeError: If torch sees no GPU.
    """
    if isinstance(device, (str, torch.device)) and torch.device(device).type != "cuda":
        raise ValueError(f"device must be a CUDA device, got {device!r}: use move_to_device for any other.")
    return move_to_device(sample, "cuda" if device is None else device)


def move_to_cpu(sample: T, *, upcast: bool = True, detach: bool = False) -> T:
    """Move every tensor in a sample to the CPU. The host waits once for each GPU, not for each tensor.

    Args:
        sample: A tensor or a nest of containers, as for `apply_to_sample`. It is not changed.
        upcast: Turn fp16 and bf16 tensors into fp32 after they arrive. Other dtypes are always kept.
        detach: Detach the tensors from autograd's graph.

    Returns:
        The sample with its tensors on the CPU.

    Example:
        >>> pk.move_to_cpu({"logits": torch.ones(2, dtype=torch.float16)})["logits"].dtype
        torch.float32
    """
    gpus: set[torch.device] = set()
    pinned: set[Tensor] = set()

    # Always `to`: torchvision's tensor subclasses lose their class in `cpu()` and `float()`.
    def widen(tensor: Tensor) -> Tensor:
        return tensor.to(torch.float32) if upcast and tensor.dtype in HALF_DTYPES else tensor

    def start(tensor: Tensor) -> Tensor:
        if detach:
            tensor = tensor.detach()
        if not tensor.is_cuda:
            return widen(tensor.to("cpu"))
        gpus.add(tensor.device)
        tensor = tensor.to("cpu", non_blocking=True)
        pinned.add(tensor)
        return tensor

    def finish(tensor: Tensor) -> Tensor:
        # Results may be kept for a whole epoch, so they must not hold on to page-locked memory.
        wide = widen(tensor)
        return tensor.clone() if wide is tensor and tensor in pinned else wide

    moved = apply_to_sample(start, sample)
    for gpu in gpus:
        torch.cuda.current_stream(gpu).synchronize()
    return apply_to_sample(finish, moved) if gpus else moved


class _Walk:
    """One pass over a sample."""

    def __init__(self, f: Callable[[Tensor], Any]) -> None:
        self.f = f
        self.depth = 0
        self.tensors: dict[Tensor, Any] = {}
        self.found = 0  # Grows whenever a tensor is met, so it tells whether a container holds any.
        self.containers: dict[int, tuple[Any, Any, int]] = {}  # id -> original, result, tensors in it

    def visit(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.found += 1
            if value not in self.tensors:
                self.tensors[value] = self.f(value)
            return self.tensors[value]
        if isinstance(value, _SCALARS):
            return value
        if torch.compiler.is_compiling():  # id() would tie the compiled graph to this very batch.
            return self.rebuild(value)
        key, before = id(value), self.found
        if key in self.containers:
            _, result, found = self.containers[key]
            if result is _UNFINISHED:
                raise ValueError(
                    f"The sample has a cycle: a {type(value).__name__} contains itself. Remove the reference "
                    "back to it, or pass only the part that holds the tensors."
                )
            self.found += found
            return result
        self.containers[key] = (value, _UNFINISHED, 0)
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(
                f"The sample's containers are nested more than {MAX_DEPTH} deep: flatten it, or pass only "
                "the part that holds the tensors."
            )
        result = self.rebuild(value)
        self.depth -= 1
        self.containers[key] = (value, result, self.found - before)
        return result

    def rebuild(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            return {key: self.visit(item) for key, item in value.items()}
        if kind is list:
            return [self.visit(item) for item in value]
        if kind is tuple:
            return tuple([self.visit(item) for item in value])
        if isinstance(value, PackedSequence):
            data, batch_sizes, order, inverse = value
            return kind(self.visit(data), batch_sizes, self.visit(order), self.visit(inverse))

        before = self.found
        items: Any
        if isinstance(value, Mapping):
            items = {key: self.visit(item) for key, item in value.items()}
        elif isinstance(value, (Sequence, Set)) and not isinstance(value, _FLAT_SEQUENCES):
            items = [self.visit(item) for item in value]
        elif hasattr(kind, "__dataclass_fields__") and not isinstance(value, torch.nn.Module):
            items = None
        else:
            return value
        if hasattr(kind, "__dataclass_fields__"):
            for field in dataclasses.fields(value):
                self.visit(getattr(value, field.name, None))
        return value if self.found == before else self.copy(value, items)

    def copy(self, original: Any, items: Any) -> Any:
        """A copy that holds `items`, made without the constructor, which may take any arguments."""
        kind = type(original)
        if isinstance(original, tuple) and hasattr(kind, "n_fields"):  # torch.return_types
            return kind(items)
        if torch.compiler.is_compiling():  # It cannot trace _allocate, but these constructors are known.
            if kind is OrderedDict:
                return kind(items)
            if isinstance(original, tuple) and hasattr(kind, "_fields"):
                return kind(*items)
            if isinstance(original, OrderedDict) and hasattr(kind, "__dataclass_fields__"):  # ModelOutput
                return kind(**items)
        new = _allocate(original, items)
        if new is not None:
            for name, attribute in _attributes(original).items():
                object.__setattr__(new, name, self.visit(attribute))
            if items is None or isinstance(new, (dict, list, tuple)) or _holds(new, items):
                return new
        with contextlib.suppress(TypeError):  # It keeps its items out of reach, as a mappingproxy does.
            new = kind(items)
            if _holds(new, items):
                return new
        raise TypeError(
            f"Cannot rebuild a {kind.__name__} around new tensors: it does not keep them in its attributes, "
            "and its constructor does not take them. Convert it to a dict or a list first."
        )


def _allocate(original: Any, items: Any) -> Any:
    """A bare instance with the built-in part filled, past any overrides. None for other C types."""
    kind, new = type(original), None
    if isinstance(original, dict):
        base: Any = OrderedDict if isinstance(original, OrderedDict) else dict
        new = base.__new__(kind)
        for key, item in items.items():
            base.__setitem__(new, key, item)
        if isinstance(original, defaultdict):
            new.default_factory = original.default_factory
        if _instance_dict(original) is original:  # The `self.__dict__ = self` idiom.
            object.__setattr__(new, "__dict__", new)
    elif isinstance(original, (tuple, frozenset)):
        base = tuple if isinstance(original, tuple) else frozenset
        new = base.__new__(kind, items)
    elif isinstance(original, (list, set)):
        base = list if isinstance(original, list) else set
        new = base.__new__(kind)
        base.__init__(new, items)
    elif isinstance(original, deque):
        new = deque.__new__(kind)
        deque.__init__(new, items, original.maxlen)
    else:
        try:
            new = object.__new__(kind)
        except TypeError:
            return None
    return new


def _instance_dict(value: Any) -> dict[str, Any]:
    return value.__dict__ if type(value).__dictoffset__ else {}


def _attributes(value: Any) -> dict[str, Any]:
    """What an instance keeps in its `__dict__` and its slots."""
    own = _instance_dict(value)
    attributes = {} if own is value else dict(own)
    for base in type(value).__mro__:
        if getattr(base, "__slots__", None):
            for name, member in vars(base).items():
                if isinstance(member, MemberDescriptorType) and hasattr(value, name):
                    attributes[name] = getattr(value, name)
    return attributes


def _holds(container: Any, items: Any) -> bool:
    """Whether `container` really gives back the tensors among `items`."""
    held = list(container.values() if isinstance(container, Mapping) else container)
    wanted = items.values() if isinstance(items, dict) else items
    ids = {id(item) for item in held}
    return len(held) <= len(items) and all(
        id(item) in ids for item in wanted if not isinstance(item, _SCALARS)
    )
