"""Everything that int8 layers change in the process. The first two changes wait for an inference layer.

1. transformers' `save_pretrained` is wrapped, if it has been imported: see save_pretrained.py.
2. One global hook watches peft's wrappers as they are built. peft trains through Parameters, so the hook
   gives float weights back to each inference layer whose weights peft means to train or to write to.
3. Importing our transformers integration wraps a stage of `from_pretrained`: see from_pretrained.py.
"""

import functools
import weakref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from precision_kit._modules import imported_class
from precision_kit._warnings import warn_caller
from precision_kit.int8.interop.save_pretrained import wrap_save_pretrained
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.experts import Int8Experts
from precision_kit.int8.layers.registry import to_float
from precision_kit.int8.layers.storage import before_inference

# The private names of other libraries that int8/ and the quantizer rely on. Each has a test.
PRIVATE_NAMES = {
    "transformers": (
        "_apply_gate", "_apply_post_expert_norm", "_finalize_model_loading", "_get_dtype_plan",
        "_hf_peft_config_loaded", "_is_hf_initialized", "_keys_to_ignore_on_load_unexpected",
        "_keys_to_ignore_on_save", "_upload_modified_files",
    ),
    "accelerate": ("_hf_hook",),
    "diffusers": ("_diffusers_hook",),
    "peft": ("ParamWrapper",),
}  # fmt: skip

# The tables in which peft's wrappers keep what each adapter trains, such as a copy of a module.
_trainable_copies: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _dequantize(module: nn.Module) -> bool:
    layers = [layer for layer in module.modules() if isinstance(layer, Int8Layer) and layer.is_inference]
    for layer in layers:
        to_float(layer)
    return bool(layers)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and type(parent) is nn.ModuleDict and parent in _trainable_copies:
        _dequantize(child)
    elif not type(parent).__module__.startswith("peft."):
        return
    elif type(child) is nn.ModuleDict and not child:
        _trainable_copies.add(child)
    elif name == "base_layer" and isinstance(child, Int8Layer) and not isinstance(child, Int8Experts):
        # These add their update to the weight in each call. Rounded to codes again, a small one would vanish.
        merges = type(parent).__name__ == "ParamWrapper" or isinstance(child, nn.MultiheadAttention)
        if merges and _dequantize(child):
            warn_caller(
                "peft's target_parameters and its LoRA on attention need float weights, so the inference "
                "layers that they target are dequantized, and run in float. The other layers stay in int8."
            )


@functools.cache
def _watch_for_peft() -> None:
    register_module_module_registration_hook(_on_new_child)


def _install() -> None:
    _watch_for_peft()
    for model_class in imported_class("transformers.modeling_utils", "PreTrainedModel"):
        wrap_save_pretrained(model_class)


before_inference.append(_install)
