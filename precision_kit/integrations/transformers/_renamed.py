"""Completes the Trainer's loads of models whose keys transformers renames in its files."""

import copy
from collections.abc import Collection
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from precision_kit._messages import format_names


def _unloaded(state: dict[str, Any], missing: Collection[str]) -> list[str]:
    """Leave out tied weights, which a file holds under one of their names."""
    loaded = {id(value) for key, value in state.items() if key not in missing}
    return [key for key, value in state.items() if id(value) not in loaded]


def complete_load(model: nn.Module, bare: nn.Module, folder: str, missing: Collection[str]) -> bool:
    """After a load into `model` that missed these keys, load `folder` as `from_pretrained` would.

    Args:
        bare: `model` without its wrappers.

    Returns:
        Whether anything was loaded again.

    Raises:
        ValueError: If the folder lacks weights that are trained.
    """
    unsaved = set(getattr(bare, "_keys_to_ignore_on_save", None) or ())
    state = model.state_dict(keep_vars=True)
    lacking = [key for key in _unloaded(state, set(missing)) if key not in unsaved]
    reloads = bool(lacking) and isinstance(bare, PreTrainedModel)
    if reloads and isinstance(bare, PreTrainedModel):
        dtypes = {weight.dtype for weight in bare.parameters() if weight.is_floating_point()}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        with torch.random.fork_rng(devices=[]):
            stored, info = cast(Any, type(bare)).from_pretrained(
                folder, config=copy.deepcopy(bare.config), dtype=dtype, output_loading_info=True
            )
        found = {key: value for key, value in stored.state_dict().items() if key not in info["missing_keys"]}
        state = bare.state_dict(keep_vars=True)
        still = set(bare.load_state_dict(found, strict=False).missing_keys)
        if bare is model:
            still.intersection_update(missing)
        lacking = [key for key in _unloaded(state, still) if key not in unsaved]
    if trained := [key for key in lacking if isinstance(state[key], Tensor) and state[key].requires_grad]:
        raise ValueError(
            f"The checkpoint in {folder} lacks {format_names(trained, 8)}, so training would go on from "
            "untrained weights. Build the model as the saved one was built, or start a new run from "
            "from_pretrained."
        )
    return reloads
