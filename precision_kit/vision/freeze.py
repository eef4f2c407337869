"""Swap a model's BatchNorm layers for frozen ones, and back."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from precision_kit._modules import check_module, names_by_module, replace_modules, suggest_names
from precision_kit._torch_private import copy_as_class
from precision_kit._warnings import warn_caller

_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, nn.LazyBatchNorm2d)


def freeze_batch_norm_2d(
    module: nn.Module, module_match: str | Iterable[str] | None = None, name: str = ""
) -> nn.Module:
    """Replace `BatchNorm2d`, `SyncBatchNorm` and timm's fused layers with `FrozenBatchNorm2d`, in place.

    A frozen layer's statistics, weight and bias no longer change, in training mode either. If no layer is
    found, a warning says so. This needs torchvision.

    Args:
        module: A model, or one layer.
        module_match: The full names of the modules to freeze, each with all that it contains. None or an
            empty list selects the whole model.
        name: The full name of `module` itself, if `module_match` gives names in a larger model.

    Returns:
        `module`, or the new layer if `module` is itself a BatchNorm.

    Raises:
        ValueError: If a name belongs to no module, or a selected layer cannot be frozen, such as one that
            keeps no statistics. Nothing has changed then.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
        >>> pk.freeze_batch_norm_2d(model)[1]
        FrozenBatchNorm2d(8, eps=1e-05)
        >>> type(pk.unfreeze_batch_norm_2d(model)[1]).__name__
        'BatchNorm2d'
    """
    from precision_kit.vision.frozen_batch_norm import TorchvisionFrozenBatchNorm2d

    check_module(module, "module")
    selected = _select(names_by_module(module, name), module_match)
    frozen: dict[nn.Module, nn.Module] = {
        norm: _freeze(norm, label) for norm, label in selected.items() if isinstance(norm, _NORMS)
    }
    already = (TorchvisionFrozenBatchNorm2d, *_timm_classes("FrozenBatchNormAct2d"))
    if not frozen and not any(isinstance(layer, already) for layer in selected):
        where = "module_match selects" if module_match else f"this {type(module).__name__} has"
        warn_caller(f"Nothing was frozen: {where} no BatchNorm2d or SyncBatchNorm.")
    return replace_modules(module, frozen)


def unfreeze_batch_norm_2d(module: nn.Module) -> nn.Module:
    """Give each frozen layer its original class and settings back, in place. It keeps its present values.

    A layer that was built frozen, here or by torchvision or timm, becomes a default `BatchNorm2d` or
    `BatchNormAct2d`. If no frozen layer is found, a warning says so.

    Args:
        module: A model, or one layer.

    Returns:
        `module`, or the new layer if `module` is itself a frozen one.

    Raises:
        ValueError: If a frozen layer has a `forward` of its own, which would be lost. Nothing has changed
            then.
    """
    from precision_kit.vision.frozen_batch_norm import TorchvisionFrozenBatchNorm2d

    check_module(module, "module")
    kinds = (TorchvisionFrozenBatchNorm2d, *_timm_classes("FrozenBatchNormAct2d"))
    frozen = {
        layer: label for layer, label in _select(names_by_module(module)).items() if isinstance(layer, kinds)
    }
    if not frozen:
        warn_caller(f"Nothing was unfrozen: this {type(module).__name__} has no frozen BatchNorm.")
    classes = {layer: _live_class(layer, label) for layer, label in frozen.items()}
    return replace_modules(module, {layer: _unfreeze(layer, kind) for layer, kind in classes.items()})


def _select(names: dict[nn.Module, list[str]], module_match: Any = None) -> dict[nn.Module, str]:
    """The modules in the chosen subtrees, each with a label for messages."""
    if module_match is None:
        module_match = []
    roots = list(module_match) if isinstance(module_match, Iterable) else [module_match]
    roots = [module_match] if isinstance(module_match, str) else roots
    known = dict.fromkeys(name for aliases in names.values() for name in aliases)
    for root in roots:
        if not isinstance(root, str):
            raise TypeError(
                f"module_match must hold names from named_modules(), got a {type(root).__name__}."
            )
        if root not in known:
            raise ValueError(
                f"module_match has {root!r}, which names no module. {suggest_names(root, known)}"
            )
    prefixes = tuple(root and f"{root}." for root in roots) or ""
    return {
        module: f"{aliases[0]!r} ({type(module).__name__})" if aliases[0] else f"this {type(module).__name__}"
        for module, aliases in names.items()
        if any(f"{alias}.".startswith(prefixes) for alias in aliases)
    }


def _timm_classes(*names: str) -> list[Any]:
    """Return these classes of timm's if it is imported. Until then, no model can hold one."""
    layers = sys.modules.get("timm.layers.norm_act")
    return [getattr(layers, name) for name in names if hasattr(layers, name)]


def _runs_forward_of(module: nn.Module, classes: Iterable[Any]) -> bool:
    return "forward" not in vars(module) and any(type(module).forward is kind.forward for kind in classes)


def _freeze(norm: Any, label: str) -> nn.Module:
    from precision_kit.vision import frozen_batch_norm as layers

    fused = _runs_forward_of(norm, _timm_classes("BatchNormAct2d", "SyncBatchNormAct"))
    parameters = {name for name, _ in norm.named_parameters(recurse=False)}
    problem = None
    if isinstance(norm, nn.LazyBatchNorm2d):
        problem = "it has no statistics until it has run. Run the model once first"
    elif not fused and not _runs_forward_of(norm, _NORMS):
        problem = "it has its own forward, which would be lost. Call its .eval() instead"
    elif norm.running_mean is None or norm.running_var is None:
        problem = "it has track_running_stats=False, so it has no statistics. Build it with True"
    elif parameters - {"weight", "bias"} or nn.utils.parametrize.is_parametrized(norm):
        problem = "it is pruned or parametrized. Make its weights plain first"
    if problem:
        raise ValueError(f"Cannot freeze {label}: {problem}, or leave it out with module_match.")

    frozen = copy_as_class(norm, layers.FrozenBatchNormAct2d if fused else layers.FrozenBatchNorm2d)
    frozen._live_class, frozen._live_tensors = type(norm), {}
    for name in (*layers.STATISTICS, "num_batches_tracked"):
        value = getattr(norm, name)
        if value is not None and name in layers.STATISTICS:
            frozen._live_tensors[name] = value
            value = layers.at_least_fp32(value)
        delattr(frozen, name)
        frozen.register_buffer(name, None if value is None else value.detach().clone())
    for name in ("drop", "act"):
        if fused and not hasattr(frozen, name):  # SyncBatchNormAct may lack either.
            frozen.add_module(name, nn.Identity())
    return frozen


def _live_class(frozen: nn.Module, label: str) -> type[nn.Module]:
    from precision_kit.vision import frozen_batch_norm as layers

    if _runs_forward_of(frozen, [layers.FrozenBatchNorm2d, layers.FrozenBatchNormAct2d]):
        return vars(frozen)["_live_class"]
    if _runs_forward_of(frozen, [layers.TorchvisionFrozenBatchNorm2d]):
        return nn.BatchNorm2d
    if _runs_forward_of(frozen, _timm_classes("FrozenBatchNormAct2d")):
        return _timm_classes("BatchNormAct2d")[0]
    raise ValueError(
        f"Cannot unfreeze {label}: it has its own forward, which would be lost. Replace that layer yourself, "
        "or pass only the submodules that do not hold it."
    )


@torch.no_grad()
def _unfreeze(frozen: Any, kind: type[nn.Module]) -> nn.Module:
    from precision_kit.vision.frozen_batch_norm import STATISTICS

    norm = copy_as_class(frozen, kind)
    vars(norm).pop("_live_class", None)
    originals = vars(norm).pop("_live_tensors", {})
    defaults = {"num_features": len(frozen.running_mean), "momentum": 0.1, "track_running_stats": True}
    vars(norm).update({**defaults, **vars(norm), "affine": frozen.weight is not None})
    for name in STATISTICS:
        value = getattr(frozen, name)
        original = originals.get(name)
        if isinstance(original, nn.Parameter) and original.device == value.device:
            value = original.copy_(value)  # An optimizer from before the freeze still holds this one.
        elif value is not None:
            value = value.to(value.dtype if original is None else original.dtype, copy=True)
            if name in ("weight", "bias"):
                value = nn.Parameter(value, original is None or original.requires_grad)
        delattr(norm, name)
        (norm.register_parameter if name in ("weight", "bias") else norm.register_buffer)(name, value)
    count = dict(norm.named_buffers(recurse=False)).get("num_batches_tracked")
    if hasattr(norm, "num_batches_tracked"):  # So that it is registered last, as BatchNorm has it.
        del norm.num_batches_tracked
    zero = torch.zeros((), dtype=torch.long, device=frozen.running_mean.device)
    norm.register_buffer("num_batches_tracked", zero if count is None else count.clone())
    return norm
