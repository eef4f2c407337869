"""Makes the old imports resolve, each when it is first asked for.

This file imports the standard library alone: `startup/sitecustomize.py` loads it into child processes
that may never need torch.
"""

import functools
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_AMP = "precision_kit.amp"
_APEX_VERSION = "0.1"  # What apex's own metadata says, whatever the release.

_SWITCHBACK = (
    "StandardLinear SwitchBackLinear SwitchBackLinearBnb SwitchBackLinearGlobal "
    "SwitchBackLinearGlobalMemEfficient SwitchBackLinearVectorwise"
)
_SYNC_BATCH_NORM = "SyncBatchNorm convert_syncbn_model create_syncbn_process_group"
_FP16_HELPERS = (
    "BN_convert_float FP16Model convert_network master_params_to_model_params model_grads_to_master_grads "
    "network_to_half prep_param_lists to_python_float tofp16"
)

# Old modules that are modules of this package themselves.
_ALIASES = {"apex.amp": _AMP, "apex.amp._initialize": f"{_AMP}._initialize"}

# Each old module, with the names that it takes from each module of this package.
_PROVIDED: dict[str, dict[str, str]] = {
    "apex": {},
    **{name: {} for name in _ALIASES},
    "apex.amp.scaler": {"compat.pickled": "LossScaler"},
    "apex.contrib": {},
    "apex.contrib.clip_grad": {"compat.contrib": "clip_grad_norm_"},
    "apex.contrib.clip_grad.clip_grad": {"compat.contrib": "clip_grad_norm_"},
    "apex.contrib.xentropy": {"compat.contrib": "SoftmaxCrossEntropyLoss"},
    "apex.contrib.xentropy.softmax_xentropy": {"compat.contrib": "SoftmaxCrossEntropyLoss"},
    "apex.fp16_utils": {"compat.fp16_optimizer": "FP16_Optimizer", "compat.fp16_utils": _FP16_HELPERS},
    "apex.fp16_utils.fp16_optimizer": {"compat.fp16_optimizer": "FP16_Optimizer"},
    "apex.fp16_utils.fp16util": {"compat.fp16_utils": _FP16_HELPERS},
    "apex.fp16_utils.loss_scaler": {"compat.pickled": "DynamicLossScaler LossScaler"},
    "apex.multi_tensor_apply": {"compat.optimizers": "multi_tensor_applier"},
    "apex.normalization": {"compat.normalization": "FusedLayerNorm"},
    "apex.normalization.fused_layer_norm": {"compat.normalization": "FusedLayerNorm"},
    "apex.optimizers": {
        "compat.optimizers": "FusedAdam FusedSGD",
        "compat.foreach_optimizers": "FusedAdagrad FusedLAMB FusedNovoGrad",
        "compat.fused_fp16_optimizer": "FP16_Optimizer",
    },
    "apex.optimizers.fp16_optimizer": {"compat.fused_fp16_optimizer": "FP16_Optimizer"},
    "apex.optimizers.fused_adagrad": {"compat.foreach_optimizers": "FusedAdagrad"},
    "apex.optimizers.fused_adam": {"compat.optimizers": "FusedAdam"},
    "apex.optimizers.fused_lamb": {"compat.foreach_optimizers": "FusedLAMB"},
    "apex.optimizers.fused_novograd": {"compat.foreach_optimizers": "FusedNovoGrad"},
    "apex.optimizers.fused_sgd": {"compat.optimizers": "FusedSGD"},
    "apex.parallel": {"compat.parallel": "DistributedDataParallel", "compat.normalization": _SYNC_BATCH_NORM},
    "apex.parallel.LARC": {"amp.larc": "LARC"},
    "apex.parallel.distributed": {"compat.parallel": "DistributedDataParallel"},
    "apex.parallel.optimized_sync_batchnorm": {"compat.normalization": "SyncBatchNorm"},
    "apex.parallel.sync_batchnorm": {"compat.normalization": "SyncBatchNorm"},
    "bitsandbytes": {},
    "bitsandbytes.nn": {"compat.switchback": _SWITCHBACK},
    "bitsandbytes.nn.triton_based_modules": {"compat.switchback": _SWITCHBACK},
}

# What to use in place of apex's compiled extensions, which are top-level modules.
_EXTENSIONS = {
    "amp_C": "torch.nn.utils.get_total_norm for multi_tensor_l2norm, torch._foreach_mul_ for "
    "multi_tensor_scale, and the classes of apex.optimizers for the optimizers' kernels",
    "apex_C": "torch.nn.utils.parameters_to_vector and Tensor.split",
    "fused_adam_cuda": "apex.optimizers.FusedAdam",
    "fused_lamb_cuda": "apex.optimizers.FusedLAMB",
    "fused_layer_norm_cuda": "torch.nn.functional.layer_norm",
    "xentropy_cuda": "apex.contrib.xentropy.SoftmaxCrossEntropyLoss",
}

# What to use in place of other missing names, by their last part.
_REPLACEMENTS = {
    **_EXTENSIONS,
    "FusedMixedPrecisionLamb": "apex.optimizers.FusedLAMB with amp.initialize(opt_level='O2')",
    "FusedRMSNorm": "torch.nn.RMSNorm",
    "MixedFusedLayerNorm": "torch.nn.LayerNorm",
    "RNN": "torch.nn.LSTM or torch.nn.GRU",
    "Reducer": "apex.parallel.DistributedDataParallel",
    "clip_grad_norm": "torch.nn.utils.clip_grad_norm_",
    "convert_module": "apex.fp16_utils.convert_network",
    "flat_dist_call": "torch.distributed.all_reduce or torch.distributed.broadcast",
    "fused_dense": "torch.nn.Linear",
    "groupbn": "apex.parallel.SyncBatchNorm",
    "layer_norm": "torch.nn.LayerNorm",
    "mlp": "torch.nn.Linear",
    "multihead_attn": "torch.nn.MultiheadAttention",
    "multiproc": "torchrun",
    "optimizers": "the classes of apex.optimizers",
    "sparsity": "torch.sparse.to_sparse_semi_structured",
    "transformer": "Megatron Core or torch.distributed.tensor.parallel",
}


def _children(name: str) -> list[str]:
    return [other for other in _PROVIDED if other.rpartition(".")[0] == name]


def _provided_in(module: str) -> list[str]:
    """The names and the submodules that we give this old module."""
    names = " ".join(_PROVIDED.get(module, {}).values()).split()
    return sorted(names) or [child.rpartition(".")[2] for child in _children(module)]


def _not_provided(name: str) -> str:
    package = "apex" if name in _EXTENSIONS else name.partition(".")[0]
    replacement = _REPLACEMENTS.get(name.rpartition(".")[2]) if package == "apex" else None
    advice = f"Use {replacement}, or install" if replacement else "Install"
    parent = name.rpartition(".")[0]
    parent = parent if parent in _PROVIDED and parent not in _ALIASES else package
    return (
        f"precision_kit does not provide {name}. {advice} a release of {package} that has it. "
        f"From {parent}, precision_kit provides {', '.join(_provided_in(parent))}."
    )


def _missing_attribute(module: str, name: str) -> Any:
    raise AttributeError(_not_provided(f"{module}.{name}"))


def _is_stand_in(name: str) -> bool:
    module = sys.modules.get(name)
    loader = getattr(getattr(module, "__spec__", None), "loader", None)
    return getattr(module, "__name__", None) in _ALIASES.values() or getattr(loader, "makes_stand_ins", False)


def _complete(name: str, module: ModuleType) -> None:
    """Add what the module lacks, and nothing else."""
    for source, attributes in _PROVIDED[name].items():
        for attribute in attributes.split():
            if not hasattr(module, attribute):
                ours = importlib.import_module(f"precision_kit.{source}")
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
        if name in _ALIASES:
            sys.modules[name] = importlib.import_module(_ALIASES[name])
        else:
            if name.startswith("apex"):  # Scripts log it to show which apex they found.
                module.__file__ = os.path.join(os.path.dirname(os.path.realpath(__file__)), "__init__.py")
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


def _apex_distribution() -> Any:
    import importlib.metadata  # These are too slow to import whenever Python starts.
    import pathlib

    class StandInDistribution(importlib.metadata.Distribution):
        def read_text(self, filename: str) -> str | None:
            fields = f"Name: apex\nVersion: {_APEX_VERSION}\nSummary: precision_kit's stand-in for apex\n"
            return f"Metadata-Version: 2.1\n{fields}" if filename == "METADATA" else None

        def locate_file(self, path: Any) -> Any:
            return pathlib.Path(__file__).resolve().parent / path

    return StandInDistribution()


class _Finder:
    # Marks, and not classes, identify our objects, because a child process loads this file twice.
    finds_stand_ins = True

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        aliased = getattr(sys.modules.get("apex.amp"), "__name__", None) == _AMP
        if name in _EXTENSIONS:
            # A script that only asks `importlib.util.find_spec` whether it is there expects None.
            if sys._getframe(2).f_globals.get("__name__") == "importlib.util" or _real_spec(name, path):
                return None
            raise ModuleNotFoundError(_not_provided(name), name=name)
        if parent == _AMP and aliased and _real_spec(name, path) is None:  # `from apex.amp import missing`.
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

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Answer `importlib.metadata.version("apex")`, unless a real apex does. Listings do not change."""
        if getattr(context, "name", None) == "apex" and context.path == sys.path:
            others: list[Any] = [finder for finder in sys.meta_path if not hasattr(finder, "finds_stand_ins")]
            searches = [
                finder.find_distributions for finder in others if hasattr(finder, "find_distributions")
            ]
            if not any(list(search(context)) for search in searches):
                yield _apex_distribution()


def install() -> None:
    """Make `apex.amp`, `apex.parallel`, bitsandbytes' SwitchBack layers and other old imports work again.

    This holds for the present process, and is safe to repeat. Where the real apex or bitsandbytes is
    installed, only what it lacks is added. Call this before you import a library that looks for apex, such
    as timm. To leave a script unedited, start it with `precision-kit run` instead.

    Example:
        >>> pk.compat.install()
        >>> from apex import amp
        >>> amp.initialize is pk.amp.initialize
        True
    """
    if not any(hasattr(finder, "finds_stand_ins") for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
    for name in _PROVIDED:
        if sys.modules.get(name) is not None and not _is_stand_in(name):
            _complete(name, sys.modules[name])
