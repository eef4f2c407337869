"""Makes the old imports resolve, each when it is first asked for.

This file imports the standard library alone: `startup/sitecustomize.py` loads it into child processes
that may never need torch.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_AMP = "precision_kit.amp"

_SWITCHBACK = (
    "StandardLinear SwitchBackLinear SwitchBackLinearBnb SwitchBackLinearGlobal "
    "SwitchBackLinearGlobalMemEfficient SwitchBackLinearVectorwise"
)
_SYNC_BATCH_NORM = "SyncBatchNorm convert_syncbn_model create_syncbn_process_group"
_FP16_HELPERS = (
    "BN_convert_float convert_network master_params_to_model_params model_grads_to_master_grads "
    "network_to_half prep_param_lists to_python_float tofp16"
)

# Each old module, with the names that it takes from each module of this package.
_PROVIDED: dict[str, dict[str, str]] = {
    "apex": {},
    "apex.amp": {},  # It is precision_kit.amp itself.
    "apex.amp.scaler": {"pickled": "LossScaler"},
    "apex.fp16_utils": {"fp16_optimizer": "FP16_Optimizer", "fp16_utils": _FP16_HELPERS},
    "apex.fp16_utils.fp16_optimizer": {"fp16_optimizer": "FP16_Optimizer"},
    "apex.fp16_utils.fp16util": {"fp16_utils": _FP16_HELPERS},
    "apex.fp16_utils.loss_scaler": {"pickled": "DynamicLossScaler LossScaler"},
    "apex.multi_tensor_apply": {"optimizers": "multi_tensor_applier"},
    "apex.normalization": {"normalization": "FusedLayerNorm"},
    "apex.normalization.fused_layer_norm": {"normalization": "FusedLayerNorm"},
    "apex.optimizers": {"optimizers": "FusedAdam FusedSGD"},
    "apex.optimizers.fused_adam": {"optimizers": "FusedAdam"},
    "apex.optimizers.fused_sgd": {"optimizers": "FusedSGD"},
    "apex.parallel": {"parallel": "DistributedDataParallel", "normalization": _SYNC_BATCH_NORM},
    "apex.parallel.distributed": {"parallel": "DistributedDataParallel"},
    "apex.parallel.optimized_sync_batchnorm": {"normalization": "SyncBatchNorm"},
    "apex.parallel.sync_batchnorm": {"normalization": "SyncBatchNorm"},
    "bitsandbytes": {},
    "bitsandbytes.nn": {"switchback": _SWITCHBACK},
    "bitsandbytes.nn.triton_based_modules": {"switchback": _SWITCHBACK},
}


def _children(name: str) -> list[str]:
    return [other for other in _PROVIDED if other.rpartition(".")[0] == name]


def _not_provided(name: str) -> str:
    package = name.partition(".")[0]
    return (
        f"precision_kit does not provide {name}. It stands in for a part of {package} only: its "
        f"docs/migration.md lists the names. For others, install a release of {package} that has them."
    )


def _missing_attribute(module: str, name: str) -> Any:
    raise AttributeError(_not_provided(f"{module}.{name}"))


def _is_stand_in(name: str) -> bool:
    module = sys.modules.get(name)
    loader = getattr(getattr(module, "__spec__", None), "loader", None)
    return getattr(module, "__name__", None) == _AMP or getattr(loader, "makes_stand_ins", False)


def _complete(name: str, module: ModuleType) -> None:
    """Add what the module lacks, and nothing else."""
    for source, attributes in _PROVIDED[name].items():
        for attribute in attributes.split():
            if not hasattr(module, attribute):
                ours = importlib.import_module(f"precision_kit.compat.{source}")
                setattr(module, attribute, getattr(ours, attribute))
    for child in _children(name):  # `import apex` alone gave `apex.amp`.
        if hasattr(module, "__path__") and _real_spec(child, module.__path__) is None:
            importlib.import_module(child)


def _real_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    for finder in sys.meta_path:
        if not hasattr(finder, "finds_stand_ins") and hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path)
            # A bare folder is no installation: it is a clone of apex, or a deleted module's cache.
            if spec is not None and spec.origin is not None:
                return spec
    return None


class _StandInLoader:
    makes_stand_ins = True

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name == "apex.amp":
            sys.modules[name] = importlib.import_module(_AMP)
        else:
            _complete(name, module)
            vars(module)["__getattr__"] = functools.partial(_missing_attribute, name)


class _CompletingLoader:
    """Loads a real module with its own loader, and then completes it."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _complete(self._spec.name, sys.modules.get(self._spec.name, module))


class _Finder:
    # Marks, and not classes, identify our objects, because a child process loads this file twice.
    finds_stand_ins = True

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        aliased = getattr(sys.modules.get("apex.amp"), "__name__", None) == _AMP
        if parent == _AMP and aliased and target is None:  # `from apex.amp import missing`.
            name = f"apex.amp.{last}"
        elif name in _PROVIDED:
            spec = None if _is_stand_in(parent) else _real_spec(name, path)
            if spec is None:
                # A package, so that `from module import missing` comes back here and gets our message.
                return ModuleSpec(name, _StandInLoader(), is_package=True)  # type: ignore[arg-type]
            spec.loader = _CompletingLoader(spec)  # type: ignore[assignment]
            return spec
        elif parent not in _PROVIDED or not _is_stand_in(parent):
            return None
        # `from ... import` would replace the message if the error bore the full name.
        raise ModuleNotFoundError(_not_provided(name), name=parent)


def install() -> None:
    """Make `apex.amp`, `apex.parallel`, SwitchBack and the other old imports resolve, in this process.

    Where the real apex or bitsandbytes is installed, only what it lacks is added. Call this before
    importing libraries that look for apex, such as timm. It is safe to repeat.
    """
    if not any(hasattr(finder, "finds_stand_ins") for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
    for name in _PROVIDED:
        if sys.modules.get(name) is not None and not _is_stand_in(name):
            _complete(name, sys.modules[name])
