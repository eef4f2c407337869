"""Closes the fused paths of `nn.TransformerEncoder`, which read float weights and call no layer."""

from collections.abc import Collection
from typing import Any

from torch import nn

from precision_kit._torch_private import forward_pre_hooks

_WAS_NESTED = "_int8_closed_nested_path"


def _must_be_called(module: nn.Module, args: Any) -> None:
    """A `TransformerEncoderLayer` calls its children if any of them has a hook. This is that hook."""


def _hook_ids(layer: nn.Module) -> list[int]:
    return [key for key, hook in forward_pre_hooks(layer).items() if hook is _must_be_called]


def disable_fused_path(layer: nn.Module) -> None:
    if not _hook_ids(layer):
        layer.register_forward_pre_hook(_must_be_called)


def disable_fused_paths(model: nn.Module, layers: Collection[nn.Module]) -> None:
    """Make sure that `layers` are called. Hooks cost time, so only those that may need one get one."""
    if model in layers:  # Its parent is unknown.
        disable_fused_path(model)
    for parent in model.modules():
        if isinstance(parent, nn.TransformerEncoderLayer):
            for layer in parent.modules():
                if layer in layers:
                    disable_fused_path(layer)
        elif (
            isinstance(parent, nn.TransformerEncoder)
            and getattr(parent, "use_nested_tensor", False)
            and any(layer in layers for layer in parent.modules())
        ):
            parent.use_nested_tensor = False
            setattr(parent, _WAS_NESTED, True)


def restore_fused_paths(model: nn.Module, layers: Collection[nn.Module]) -> None:
    """Undo `disable_fused_paths`, for `layers` that are float again."""
    for layer in layers:
        for key in _hook_ids(layer):
            del forward_pre_hooks(layer)[key]
    for parent in model.modules():
        if _WAS_NESTED in vars(parent) and not any(map(_hook_ids, parent.modules())):
            delattr(parent, _WAS_NESTED)
            parent.use_nested_tensor = True  # type: ignore[assignment]
