"""Runs a model once to look at its int8 products, and leaves it as it was."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit._torch_private import compiler_is_imported
from precision_kit.int8.conversion.progress import layer_progress
from precision_kit.int8.layers.base import Int8Layer


@contextlib.contextmanager
def observing(
    model: nn.Module, observers: Mapping[Int8Layer, Callable[..., Tensor]], description: str
) -> Iterator[None]:
    """Put each observer in place of its layer's `multiply`, in eval mode, without gradients or compilation.

    A progress bar with this `description` counts the layers that have run.
    """
    waiting = set(observers)

    def observe(layer: Int8Layer, /, *args: Any) -> Tensor:
        out = observers[layer](*args)
        if layer in waiting:
            waiting.discard(layer)
            advance()
        return out

    with contextlib.ExitStack() as stack:
        advance = stack.enter_context(layer_progress(description, len(observers)))
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        for layer in observers:
            vars(layer)["multiply"] = functools.partial(observe, layer)
            stack.callback(vars(layer).pop, "multiply")
        if compiler_is_imported():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        with torch.no_grad():
            yield
