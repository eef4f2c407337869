"""Runs a model once to look at its int8 products, and leaves it as it was."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from precision_kit._torch_private import compiler_is_imported
from precision_kit.int8.layers.base import Int8Layer


@contextlib.contextmanager
def observing(model: nn.Module, observers: Mapping[Int8Layer, Callable[..., Tensor]]) -> Iterator[None]:
    """Put each observer in place of its layer's `_linear`, in eval mode, without gradients or compilation."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        for layer, observer in observers.items():
            vars(layer)["_linear"] = observer
            stack.callback(vars(layer).pop, "_linear")
        if compiler_is_imported():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        with torch.no_grad():
            yield
