"""Makes transformers' `from_pretrained` refuse int8 codes that no config announces.

Placeholders stop most such loads, but older state dicts and ComfyUI's files have none, and
`ignore_mismatched_sizes=True` passes over them. transformers asks no quantizer then. So the last stage of its
load is wrapped, which alone sees the keys of the base under an adapter.
"""

import functools
from typing import Any

from precision_kit._messages import format_names
from precision_kit.int8.files.comfy_layer import MARKER
from precision_kit.int8.files.description import is_ours


def _refuse_codes(quantizer: Any, info: Any) -> None:
    described = set()  # Unused codes of these are a head that has been exchanged.
    if quantizer is not None and quantizer.pre_quantized and is_ours(quantizer.quantization_config):
        described = {n for group in quantizer.quantization_config.to_dict()["layers"] for n in group["names"]}
    ignored = {key for key in info.unexpected_keys if key.rpartition(".")[0] not in described}
    codes = [key for key in ignored if key.endswith("." + MARKER)]  # These codes would pass for floats.
    if info.missing_keys or info.mismatched_keys:
        codes += [key for key in ignored if key.endswith("_int8") and f"{key[:-5]}_rotation" in ignored]
    if codes:
        raise ValueError(
            f"The files hold int8 codes, such as {format_names(sorted(codes), 2)}, and the config does not "
            "say so. Those layers would get wrong weights: build the model, and call "
            "load_int8(model, folder). Its save_pretrained then writes a folder that opens here."
        )


@functools.cache
def wrap_from_pretrained(model_class: Any) -> None:
    original = model_class._finalize_model_loading

    @functools.wraps(original)
    def finalize(model: Any, load_config: Any, loading_info: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_codes(load_config.hf_quantizer, loading_info)
        return original(model, load_config, loading_info, *args, **kwargs)

    model_class._finalize_model_loading = staticmethod(finalize)
