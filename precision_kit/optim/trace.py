"""Finding the module in which the first inf or NaN appears."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit._modules import check_module
from precision_kit.clipping.norms import tensor_norms
from precision_kit.samples import tensors_in


@dataclass(frozen=True)
class NonFinite:
    """Where the first inf or NaN was seen. It prints as a sentence.

    Attributes:
        module: The module's name; "" is the model itself.
        direction: "forward" or "backward".
        inherited: True if what the module was given was already not finite: the batch in the forward
            pass, or the gradient of the scaled loss in the backward pass.
    """

    module: str
    direction: str
    inherited: bool

    def __str__(self) -> str:
        verb = "reached" if self.inherited else "arose in"
        return f"The first inf or NaN {verb} {self.module or 'the model'!r} in the {self.direction} pass."


def _tensors(sample: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(sample) if tensor.is_floating_point() or tensor.is_complex()]


def _finite(sample: Any) -> bool:
    parts = [
        part for t in _tensors(sample) for part in (t.detach().unbind() if t.is_nested else [t.detach()])
    ]
    return bool(tensor_norms(parts, torch.inf, torch.device("cpu")).isfinite().all())


class Trace:
    """What `trace_nonfinite` yields. Its attribute `first` is a `NonFinite`, or None while all is finite.

    The backward pass is watched through hooks on autograd's nodes. Each node is credited to the innermost
    module that was running when the node was made. A module's own backward hooks would not do, because they
    reject in-place ops and do not see the parameters' gradients.
    """

    def __init__(self) -> None:
        self.first: NonFinite | None = None
        self._running: list[tuple[str, bool]] = []
        self._open = True

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._claim((args, kwargs), self._running[-1][0] if self._running else None)
        self._running.append((name, self.first is None and not _finite((args, kwargs))))

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._running:  # An earlier hook raised before ours ran.
            return
        name, inherited = self._running.pop()
        if self.first is None and not _finite(output):
            self.first = NonFinite(name, "forward", inherited)
        self._claim(output, name)

    def _claim(self, sample: Any, name: str | None) -> None:
        """Give the unclaimed nodes behind these tensors to `name`, or to nobody if made outside the model."""
        nodes: list[Any] = [tensor.grad_fn for tensor in _tensors(sample)]
        while nodes:
            node = nodes.pop()
            if node is not None and node.next_functions and self not in node.metadata:
                node.metadata[self] = name
                if name is not None:
                    node.register_hook(functools.partial(self._after_node, name))
                nodes.extend(parent for parent, _ in node.next_functions)

    def _after_node(self, name: str, produced: Any, received: Any) -> None:
        if self._open and self.first is None and not _finite(produced):
            self.first = NonFinite(name, "backward", not _finite(received))


@contextlib.contextmanager
def trace_nonfinite(model: nn.Module) -> Iterator[Trace]:
    """Find the module in which the first inf or NaN appears, in the forward or backward passes of a block.

    Every module's result is read on the host, which is slow, so use this only for debugging.

    Args:
        model: The model to watch.

    Yields:
        An object whose attribute `first` is None until an inf or NaN appears. From then on, `first.module`
            is the module's name, and `first.direction` is "forward" or "backward". `first.inherited` is True
            if the module's input, or the gradient that reached it, was already not finite.

    Example:
        >>> model = nn.Sequential(nn.ReLU(), nn.Linear(4, 4))
        >>> _ = nn.init.constant_(model[1].weight, 1e38)
        >>> with pk.trace_nonfinite(model) as trace:
        ...     output = model(torch.ones(4))
        >>> print(trace.first)
        The first inf or NaN arose in '1' in the forward pass.
    """
    check_module(model)
    trace = Trace()
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            before = functools.partial(trace._before, name)
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(trace._after, always_call=True))
        try:
            yield trace
        finally:
            trace._open = False
