"""Guards the methods of a diffusers model that would go wrong on int8 layers.

Only the modules that were converted get a guard, as an attribute. They keep their class, because
`from_pipe` compares it, and diffusers itself is left as it is.
"""

import json
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from precision_kit.int8.interop.diffusers_fusion import fuse
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.weight_view import read_only_error

# diffusers refuses this `quant_method`, and quotes it. `from_config` passes over it.
_READER_NOTE = {"quant_method": "int8: build the model with from_config, and call precision_kit.load_int8"}


def _inference_layers(model: nn.Module) -> list[str]:
    return [name for name, m in model.named_modules() if isinstance(m, Int8Layer) and m.is_inference]


def _fuse_lora(method: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """By the time of its first write, diffusers would have applied `lora_scale` to some adapters."""
    if bases := [name for name in _inference_layers(model) if name.endswith(".base_layer")]:
        raise read_only_error(f"{bases[0]}.weight")
    return method(model, *args, **kwargs)


def _has_note(module: nn.Module) -> bool:
    """A model that was built from such a config keeps the note, also once it is float again."""
    return getattr(getattr(module, "config", None), "quantization_config", None) == _READER_NOTE


def _to_json_string(method: Callable[..., str], model: nn.Module) -> str:
    """`from_pretrained` would refuse the codes with advice that leads to random weights."""
    config = json.loads(method(model))
    if _inference_layers(model):
        config["quantization_config"] = _READER_NOTE
    elif _has_note(model):
        del config["quantization_config"]
    return json.dumps(config, indent=2, sort_keys=True) + "\n"


_GUARDS: dict[str, Callable[..., Any]] = {
    "fuse_projections": fuse,
    "fuse_qkv_projections": fuse,
    "fuse_lora": _fuse_lora,
    "to_json_string": _to_json_string,
}


class Guarded:
    """Stands for the method `name` of `module`, and does not keep it alive. Pickles refer to this class."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = weakref.ref(module), name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        return _GUARDS[self.name](getattr(type(module), self.name), module, *args, **kwargs)

    def __reduce__(self) -> Any:
        return Guarded, (self.module(), self.name)


def guard_methods(model: nn.Module) -> None:
    """Give guards to just those of diffusers' modules that hold an int8 layer."""
    for module in model.modules():
        names = [name for name in _GUARDS if hasattr(type(module), name)]
        if names and any(cls.__module__.startswith("diffusers.") for cls in type(module).__mro__):
            holds_int8 = any(isinstance(layer, Int8Layer) for layer in module.modules())
            for name in names:
                if holds_int8 or _has_note(module):
                    vars(module).setdefault(name, Guarded(module, name))
                elif isinstance(vars(module).get(name), Guarded):
                    del vars(module)[name]


def check_no_group_offloading(model: nn.Module, only_to_disk: bool = False) -> None:
    """Group offloading keeps lists of a model's tensors, and leaves garbage in those that are on the disk."""
    for module in model.modules():
        hooks = vars(module).get("_diffusers_hook")
        hook = hooks and hooks.get_hook("group_offloading")
        if hook and (hook.group.offload_to_disk_path or not only_to_disk):
            raise ValueError(
                "The model is under diffusers' group offloading, which owns its weights: convert, load and "
                "save the model before you enable that."
            )
