"""Makes transformers' `from_pretrained` refuse int8 codes that no config announces.

Placeholders stop most such loads, but older state dicts have none, and `ignore_mismatched_sizes=True` passes
over them. transformers then gives those layers random weights and asks no quantizer, so the method is
wrapped.
"""

import functools
from collections.abc import Collection
from typing import Any

from precision_kit._messages import format_names
from precision_kit.int8.files.description import is_ours


def refuse_codes(ignored: Collection[str]) -> None:
    """Raise if these keys, which a load does not use, hold a layer's codes."""
    if codes := sorted(key for key in ignored if key.endswith("_int8") and f"{key[:-5]}_rotation" in ignored):
        raise ValueError(
            f"The files hold int8 codes, such as {format_names(codes, 2)}, and the config does not say so. "
            "Those layers would get random weights: build the model, and call load_int8(model, folder). "
            "Its save_pretrained then writes a folder that opens here."
        )


@functools.cache
def wrap_from_pretrained(model_class: Any) -> None:
    original = model_class.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(cls: type, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, info = original(cls, *args, output_loading_info=True, **kwargs)
        quantizer = getattr(model, "hf_quantizer", None)
        announced = (
            quantizer is not None and quantizer.pre_quantized and is_ours(quantizer.quantization_config)
        )
        if not announced and (info["missing_keys"] or info["mismatched_keys"]):
            refuse_codes(set(info["unexpected_keys"]))
        return (model, info) if output_loading_info else model

    model_class.from_pretrained = classmethod(from_pretrained)
