"""Capture the outputs of chosen layers of any model."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from precision_kit._modules import check_module, suggest_names
from precision_kit._warnings import warn_caller
from precision_kit.samples import apply_to_sample
from precision_kit.vision.indices import feature_take_indices


@contextlib.contextmanager
def capture_features(
    model: nn.Module,
    layers: str | Iterable[str],
    indices: int | list[int] | None = None,
    *,
    detach: bool = False,
) -> Iterator[dict[str, Any]]:
    """Record the outputs of chosen layers during the forward passes of a block.

    Args:
        model: Any model. It needs no support for this.
        layers: A list of names from `model.named_modules()`, or one name. One name of a container, such as a
            `Sequential`, stands for its children.
        indices: Which of those layers to take, as in `feature_take_indices`. By default all are taken.
        detach: Detach the outputs. Otherwise gradients flow both to them and through them.

    Yields:
        A dict from each layer's name to its output, in the order asked for. Each forward pass fills it
            afresh. The outputs are copies, so a later in-place op does not change them.

    Raises:
        ValueError: If a name belongs to no layer.
        RuntimeError: When the block ends, if a chosen layer did not run in the last forward pass.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> with pk.capture_features(model, ["1"]) as features:
        ...     logits = model(torch.ones(3, 4))
        >>> features["1"].shape
        torch.Size([3, 8])
    """
    check_module(model)
    chosen = _choose(model, layers, indices)
    recorder = _Recorder(list(chosen), detach)
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(recorder.begin))
        for encoder in (module for module in model.modules() if isinstance(module, nn.TransformerEncoder)):
            hooks.enter_context(encoder.register_forward_pre_hook(recorder.enter_encoder, with_kwargs=True))
            hooks.enter_context(encoder.register_forward_hook(recorder.leave_encoder, always_call=True))
        for name, layer in chosen.items():
            hooks.enter_context(layer.register_forward_hook(functools.partial(recorder.record, name)))
        hooks.enter_context(model.register_forward_hook(recorder.end, always_call=True))
        yield recorder.features
    if missing := [name for name in chosen if name not in recorder.ran]:
        raise RuntimeError(
            f"Nothing was captured from {', '.join(map(repr, missing))}: not called in the block's last "
            "forward pass. Run the model inside the block, and name layers that it calls (a ModuleList is "
            "never called, its children are). A model that torch.compile has already run ignores new hooks."
        )


def _is_recomputing() -> bool:
    """Whether activation checkpointing is running layers again, inside a backward pass."""
    return not torch.compiler.is_compiling() and ModuleTracker().is_bw


class _Recorder:
    def __init__(self, names: list[str], detach: bool) -> None:
        self.positions, self.detach = {name: position for position, name in enumerate(names)}, detach
        self.padded_size: torch.Size | None = None  # The batch and length of a running encoder's input.
        self.features: dict[str, Any] = {}
        self.ran: set[str] = set()  # The caller is free to empty `features`.
        self.in_forward = self.wants_grad = False

    def begin(self, *_: Any) -> None:
        if _is_recomputing():
            return
        self.features.clear()
        self.ran.clear()
        self.in_forward, self.wants_grad = True, torch.is_grad_enabled() and not self.detach

    def end(self, *_: Any) -> None:
        self.in_forward = False
        self.sort()

    def sort(self) -> None:
        for name in sorted(self.features.keys() & self.positions.keys(), key=self.positions.__getitem__):
            self.features[name] = self.features.pop(name)

    def enter_encoder(self, encoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        source = args[0] if args else kwargs.get("src")
        self.padded_size = source.shape[:2] if isinstance(source, Tensor) and not source.is_nested else None

    def leave_encoder(self, *_: Any) -> None:
        self.padded_size = None

    def record(self, name: str, layer: nn.Module, args: Any, output: Any) -> Any:
        if _is_recomputing():
            return None
        if self.in_forward and name in self.ran:
            warn_caller(
                f"Layer {name!r} runs more than once in a forward pass, and only its last output is kept. "
                "For an earlier one, capture a neighbouring layer."
            )
        if self.in_forward and self.wants_grad and not torch.is_grad_enabled():
            warn_caller(
                f"Layer {name!r} runs without gradients, so none flows through its feature. If it is "
                "checkpointed, set use_reentrant=False. If you need no gradient, pass detach=True."
            )
        self.ran.add(name)
        copies: dict[Tensor, Tensor] = {}

        def keep(tensor: Tensor) -> Tensor:
            if (
                tensor.is_nested and self.padded_size
            ):  # The encoder has dropped the padding, without gradients.
                return tensor.to_padded_tensor(0.0, (*self.padded_size, tensor.size(-1)))
            copies[tensor] = (tensor.detach() if self.detach else tensor).clone()
            return copies[tensor]

        self.features[name] = apply_to_sample(keep, output)
        if not self.in_forward:  # Otherwise once, when the pass ends.
            self.sort()
        if not any(copy.requires_grad for copy in copies.values()):
            return None
        # The model goes on from the copies, so that the loss has a gradient with respect to them.
        return apply_to_sample(lambda t: copies[t].clone() if t.requires_grad else t, output)


def _choose(model: nn.Module, layers: str | Iterable[str], indices: Any) -> dict[str, nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    names = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"layers must be names from model.named_modules(), got a {type(name).__name__}.")
        if name not in modules:
            raise ValueError(f"The model has no layer named {name!r}. {suggest_names(name, modules)}")
    if not names:
        raise ValueError("layers is empty: name at least one layer from model.named_modules().")
    if isinstance(layers, str):
        names = [name for name in modules if name and name.rpartition(".")[0] == layers] or names
    return {names[index]: modules[names[index]] for index in feature_take_indices(len(names), indices)[0]}
