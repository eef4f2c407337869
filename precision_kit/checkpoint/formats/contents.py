"""What a checkpoint holds for this rank, whoever wrote it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch


@dataclass
class Contents:
    """The tensors here may be mapped from the file, or be `StoredShards`.

    Attributes:
        parameter_names: The name of each of the optimizer's parameters, if the file says.
        parameter_dtypes: The dtype of each. The weights do not tell it: apex widens its state dicts.
        outside: The values of those that have no name, by their place in the optimizer.
        scalers: Another tool's loss scalers, under our keys. Ours are in the optimizer's "amp" entry.
        scaler_key: The entry of `extra` that has nothing more to give once `scalers` are loaded.
        world_size: The number of ranks of the run that saved it, if the file says.
        stateful_by_rank: The keys of `stateful` whose states differed between those ranks.
        finite: Whether the weights and the optimizers' state are finite, if the file says.
        nested: Whether the model may be one attribute of the saved module, as under Lightning.
        source: The file with the weights, if another tool wrote it.
        optional_keys: The model's keys that the tool's own loader does not miss.
        string_keys: Whether the writer turned the keys of all dicts into strings.
        optimizer_hint: A sentence to add to the error if `optimizer` is None.
        notes: What a resume from this will lack.
    """

    model: Mapping[str, Any]
    optimizer: Any = None
    optimizer_class: str | None = None
    parameter_names: list[str | None] | None = None
    parameter_dtypes: list[torch.dtype] | None = None
    outside: dict[int, Any] = field(default_factory=dict)
    scheduler: Any = None
    scheduler_class: str | None = None
    rng: Any = None
    step: Any = None
    epoch: Any = None
    extra: dict[Any, Any] = field(default_factory=dict)
    stateful: dict[str, Any] = field(default_factory=dict)
    stateful_by_rank: list[str] = field(default_factory=list)
    world_size: int | None = None
    scalers: list[dict[str, Any]] = field(default_factory=list)
    scaler_key: str | None = None
    finite: bool | None = None
    nested: bool = False
    source: Path | None = None
    optional_keys: set[str] = field(default_factory=set)
    string_keys: bool = False
    optimizer_hint: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def amp(self) -> Mapping[str, Any]:
        """The entry that our optimizers add to their state, or an empty one."""
        return (self.optimizer.get("amp") if isinstance(self.optimizer, Mapping) else None) or {}

    @property
    def masters(self) -> Mapping[Any, Any]:
        return self.amp.get("master_weights", {})
