"""The order of a data loader's epoch, where its own state leaves that out.

`StatefulDataLoader` stores only how far it has come in a sampler that has no state, such as torch's random
ones. So the generators are recorded when the sampler starts an epoch, and a resume draws that epoch again.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from precision_kit._files import FileError
from precision_kit._modules import imported_class
from precision_kit._torch_private import batches_into_epoch, has_unused_iterator, make_next_iterator_within
from precision_kit.rng import get_host_state, set_host_state

# The keys that are added to a loader's state.
GENERATOR_KEY, SAMPLER_KEY = "precision_kit_generator", "precision_kit_sampler"

_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_REPLAYED_AT_ONCE = 1 << 16


@dataclass
class _Epoch:
    """The generators' states when a sampler's iterator was made and first asked, and how often it was."""

    made: dict[str, Any]
    started: dict[str, Any] | None = None
    asked: int = 0


class _RecordedSampler:
    """Stands in a loader for a sampler, and gives the same indices.

    Attributes:
        epoch_record: The record of the newest iterator.
        replay_record: While this is set, new iterators repeat that epoch.
    """

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.epoch_record: _Epoch | None = None
        self.replay_record: _Epoch | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "_sampler":  # It is being unpickled.
            raise AttributeError(name)
        return getattr(self._sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = name in ("_sampler", "epoch_record", "replay_record")
        super().__setattr__(name, value) if own else setattr(self._sampler, name, value)

    def __len__(self) -> int:
        return len(self._sampler)

    def _chain(self) -> list[Any]:
        """The sampler, and those inside it, as in a `BatchSampler`."""
        chain = [self._sampler]
        while (inner := getattr(chain[-1], "sampler", None)) is not None and inner not in chain:
            chain.append(inner)
        return chain

    def is_torchs_random(self) -> bool:
        return type(self._chain()[-1]) in _RANDOM

    def own_generators(self) -> list[torch.Generator]:
        found = (getattr(sampler, "generator", None) for sampler in self._chain())
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _states(self) -> dict[str, Any]:
        return {**get_host_state(), "own": [generator.get_state() for generator in self.own_generators()]}

    def _set_states(self, states: dict[str, Any]) -> None:
        set_host_state(states)
        for generator, state in zip(
            self.own_generators(), states["own"], strict=False
        ):  # It may make one late.
            generator.set_state(state)

    @contextlib.contextmanager
    def _generators_at(self, states: dict[str, Any]) -> Iterator[None]:
        before = self._states()
        try:
            self._set_states(states)
            yield
        finally:
            self._set_states(before)

    def __iter__(self) -> Iterator[Any]:
        replay = self.replay_record
        self.epoch_record = epoch = copy.copy(replay) if replay else _Epoch(self._states())
        with self._generators_at(replay.made) if replay else contextlib.nullcontext():
            indices = iter(self._sampler)
        if hasattr(indices, "state_dict"):  # The loader saves that itself.
            return indices
        return self._recording(self._replaying(indices, replay) if replay else indices, epoch)

    def _recording(self, indices: Iterator[Any], epoch: _Epoch) -> Iterator[Any]:
        epoch.started = epoch.started or self._states()
        count = 0
        for count, index in enumerate(indices, 1):
            epoch.asked = max(epoch.asked, count)  # A replay may have been asked for more before.
            yield index
        epoch.asked = count + 1  # A sampler may draw once more as it ends.

    def _replaying(self, indices: Iterator[Any], replay: _Epoch) -> Iterator[Any]:
        states = replay.started or replay.made
        for done in range(0, replay.asked, _REPLAYED_AT_ONCE):
            with self._generators_at(states):
                drawn = list(itertools.islice(indices, min(replay.asked - done, _REPLAYED_AT_ONCE)))
                states = self._states()
            yield from drawn
        yield from indices


def _stateful_loader(loader: Any) -> Any:
    """The loader itself, or the one inside accelerate's."""
    return getattr(loader, "base_dataloader", loader)


def record_sampler(loader: Any) -> _RecordedSampler | None:
    """Have the loader's sampler recorded from its next epoch on. Returns None if it needs no record."""
    owner, kind = (
        _stateful_loader(loader),
        imported_class("torchdata.stateful_dataloader", "StatefulDataLoader"),
    )
    if not issubclass(type(owner), kind) or isinstance(owner.dataset, data.IterableDataset):
        return None
    name = "sampler" if owner.batch_sampler is None else "batch_sampler"
    if isinstance(
        owner.batch_sampler, imported_class("torchdata.stateful_dataloader.sampler", "BatchSampler")
    ):
        owner, name = owner.batch_sampler, "sampler"
    sampler = getattr(owner, name)
    own_state = imported_class("torchdata.stateful_dataloader.sampler", "RandomSampler")
    if type(sampler) in (data.SequentialSampler, data.DistributedSampler, *own_state):
        return None
    if hasattr(sampler, "state_dict"):
        return None
    if not isinstance(sampler, _RecordedSampler):
        sampler = vars(owner)[name] = _RecordedSampler(sampler)
        if sampler.is_torchs_random() and has_unused_iterator(stateful := _stateful_loader(loader)):
            stateful.load_state_dict({})  # accelerate has asked for its state. This drops that iterator.
    return sampler


def loader_state(loader: Any) -> dict[str, Any]:
    """The loader's own state, with its generator's and the record of its sampler."""
    sampler, state = record_sampler(loader), dict(loader.state_dict())
    if loader.generator is not None:  # It shuffles the later epochs.
        state[GENERATOR_KEY] = loader.generator.get_state()
    if sampler is None:
        return state
    given = batches_into_epoch(_stateful_loader(loader))
    unrecorded = sampler.epoch_record is None and sampler.is_torchs_random()
    if unrecorded and given is not None and given < len(loader) and (given or loader.num_workers):
        raise FileError(
            "its random sampler began this epoch before the loader was passed to any save or load, so the "
            "order is lost. Call CheckpointManager.load, or save once, before the loop."
        )
    state[SAMPLER_KEY] = {
        "generators": [generator.get_state() for generator in sampler.own_generators()],
        "epoch": None if sampler.epoch_record is None else dict(vars(sampler.epoch_record)),
    }
    return state


class LoaderPlan:
    """A checked load of a data loader's state. Building it raises if the state does not fit."""

    def __init__(self, loader: Any, state: Any, notes: list[str]) -> None:
        self._loader, self._state, self._sampler = loader, state, record_sampler(loader)
        self._generators: list[tuple[torch.Generator, torch.Tensor]] = []
        self._epoch: _Epoch | None = None
        added = {key: state.pop(key, None) for key in (GENERATOR_KEY, SAMPLER_KEY) if isinstance(state, dict)}
        if (saved := added.get(GENERATOR_KEY)) is not None and loader.generator is not None:
            self._generators.append((loader.generator, saved))
        if self._sampler is None:
            return
        if (record := added.get(SAMPLER_KEY)) is None:
            if self._sampler.is_torchs_random():
                notes.append("it has no record of a random sampler, so the rest of this epoch is drawn anew")
            return
        own = self._sampler.own_generators()
        if len(own) != len(record["generators"]) and self._sampler.is_torchs_random():
            raise FileError("only one of the saved sampler and this one has a generator. Build it as it was.")
        self._generators += zip(own, record["generators"], strict=False)
        self._epoch = record["epoch"] and _Epoch(**record["epoch"])

    def apply(self) -> None:
        self._loader.load_state_dict(self._state)
        # The iterator cannot be made now: the script has yet to call set_epoch.
        make_next_iterator_within(_stateful_loader(self._loader), self._resuming())

    @contextlib.contextmanager
    def _resuming(self) -> Iterator[None]:
        """The saved run drew this epoch's seeds before its generators were saved, so no draw counts now."""
        before = get_host_state()
        if self._sampler is not None:
            self._sampler.replay_record = self._epoch
        try:
            yield
        finally:
            if self._sampler is not None:
                self._sampler.replay_record = None
            set_host_state(before)
        for generator, state in self._generators:
            generator.set_state(state)
