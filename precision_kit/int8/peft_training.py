"""Gives float weights back to the inference layers whose weights peft means to train.

peft trains through Parameters, and an inference layer has none for its weights. With `modules_to_save` it
would train the biases alone, and with `target_parameters` it would find nothing. It has no interface for
other libraries' layers here, so this module watches for its wrappers as they are built.
"""

import functools
import weakref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from precision_kit._warnings import warn_caller
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.registry import to_float

# The tables in which peft's wrappers keep what each adapter trains, such as a copy of a module.
_trainable_copies: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if type(parent) is nn.ModuleDict and parent in _trainable_copies:
        for layer in list(child.modules()):
            if isinstance(layer, Int8Layer) and layer._inference_weights:
                to_float(layer)
    elif not type(parent).__module__.startswith("peft."):
        return
    elif type(child) is nn.ModuleDict and not child:
        _trainable_copies.add(child)
    elif type(parent).__name__ == "ParamWrapper" and isinstance(child, Int8Layer):
        if not child._inference_weights or child._parametrizable:
            return
        # peft adds its update to the weight in each call. Rounded to codes again, a small one would vanish.
        warn_caller(
            "peft's target_parameters needs float weights, so the int8 inference layers that it targets are "
            "dequantized, and run in float. The other layers stay in int8."
        )
        to_float(child)


@functools.cache
def watch_for_peft() -> None:
    """Register the hook, once. It is called when the first inference layer appears."""
    register_module_module_registration_hook(_on_new_child)
