"""Opening a checkpoint, and choosing what in it belongs to this rank."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from precision_kit._files import DamagedFileError, FileError
from precision_kit._files.reader import FileReader
from precision_kit._files.state_dicts import read_weights_file
from precision_kit._messages import format_names
from precision_kit._torch_private import state_metadata
from precision_kit._wrappers import ModelNames
from precision_kit.checkpoint.arguments import LoadRequest
from precision_kit.checkpoint.formats import dcp, shards
from precision_kit.checkpoint.formats.adapters import adapter_files, use_adapters
from precision_kit.checkpoint.formats.contents import Contents
from precision_kit.checkpoint.formats.encoding import decode, find_tensors, map_tensors
from precision_kit.checkpoint.formats.experts import Experts, expert_positions, names_expert_groups
from precision_kit.checkpoint.formats.folders import read_folder
from precision_kit.checkpoint.formats.foreign import read_foreign, use_training_weights
from precision_kit.checkpoint.formats.hugging_face import rename_as_the_library_does
from precision_kit.checkpoint.formats.parameters import is_described
from precision_kit.checkpoint.formats.snapshot import VERSION, VERSION_KEY
from precision_kit.checkpoint.ranks.coordinator import RankCoordinator
from precision_kit.distributed import get_rank, get_world_size


def _read_main_file(
    reader: FileReader, needed: Collection[str], adapter: Path | None = None
) -> Contents | dict[str, Any]:
    """The dict in our own file or index, or else the contents of another tool's checkpoint."""
    path = reader.root
    if (path / shards.INDEX).is_file():
        path = path / shards.INDEX
    elif path.is_dir():
        if any(map(shards.is_own, path.iterdir())):
            raise DamagedFileError(f"it has no {shards.INDEX}: its save never finished.")
        if (path / dcp.METADATA).exists():
            return dcp.read_dcp(reader, path)
        if any(path.glob(dcp.SAFETENSORS_SHARDS)):
            return dcp.read_dcp_safetensors(reader, path)
        return read_folder(reader, path, needed, adapter)
    stored = read_weights_file(reader, path).value
    if not isinstance(stored, Mapping) or VERSION_KEY not in stored:
        return dataclasses.replace(read_foreign(stored), source=path)
    if stored[VERSION_KEY] != VERSION:
        raise FileError(
            f"its format is version {stored[VERSION_KEY]!r}, and this release reads version {VERSION}: "
            "upgrade precision_kit."
        )
    return dict(stored)


def stored_as_finite(path: Path) -> bool | None:
    """Whether a checkpoint's weights and optimizer state are finite, or None if it does not say.

    Raises:
        FileError: If it says that they are, but does not read back.
    """
    reader = FileReader(path)
    stored = _read_main_file(reader, ())
    if isinstance(stored, Contents):
        return None
    if stored.get("finite") and "folder" in stored:
        for rank in range(len(stored["layout_of_rank"])):  # One at a time, to hold no more in memory.
            shards.DirectoryReader(reader, path, stored).verify([rank])
    return stored.get("finite")


def _contents(state: dict[str, Any]) -> Contents:
    state = decode(state, state["types"])
    return Contents(**{f.name: state[f.name] for f in dataclasses.fields(Contents) if f.name in state})


def _leave_rng(contents: Contents, saved_by: str) -> None:
    contents.rng = None
    contents.notes.append(f"the random generators are left as they are, since {saved_by} saved it")


def _from_file(stored: dict[str, Any], ranks: RankCoordinator) -> Contents:
    rank, world_size, others = get_rank(), get_world_size(), stored["other_ranks"]
    if len(others) + 1 == world_size and rank:
        own = others[rank - 1]
        model, extra = copy.copy(stored["model"]), {**stored["extra"], **own["extra"]}
        model.update(own["model"])
        first = find_tensors(stored.get("stateful", {}))
        stateful = map_tensors(own.get("stateful", {}), lambda t, at: first.get(at, t) if t.is_meta else t)
        extra = {key: extra[key] for key in own["extra_keys"]}
        return _contents({**stored, **own, "model": model, "extra": extra, "stateful": stateful})
    contents = _contents(stored)
    own_file = not ranks.collective and (stored["rank"], stored["world_size"]) == (rank, world_size)
    if world_size not in (1, len(others) + 1) and not own_file:
        _leave_rng(contents, f"{len(others) + 1} rank(s)")
    return contents


def _describe(experts: Experts) -> str:
    sizes = sorted({size for _, size in experts.values()})
    return (
        f"experts across {format_names(sizes)} ranks ({format_names(experts, 2)})"
        if experts
        else "no rank-local experts"
    )


def _source_rank(index: dict[str, Any], names: ModelNames, optimizer: Any, needed: Collection[str]) -> int:
    """The saved rank that held what this one does: itself if possible, else a replica."""
    layouts, layout_of_rank = index["expert_layouts"], index["layout_of_rank"]
    rank, saved_size = get_rank(), len(layout_of_rank)
    same_world = saved_size == get_world_size()
    tied = [part for part in index["tied_to_ranks"] if part in needed]
    if tied and not same_world:
        raise FileError(
            f"each of its {saved_size} ranks had its own {tied[0]} state, which neither DTensors nor "
            f"mark_experts described. Load it on {saved_size} ranks, not {get_world_size()}."
        )
    mine, saved = expert_positions(names, optimizer), layouts[layout_of_rank[rank % saved_size]]
    if same_world and not mine:  # Any experts are not marked yet.
        return rank
    if same_world and mine.keys() == saved.keys():
        # Experts whose marker names no group were or are taken to span all ranks, if no optimizer named one.
        unplaced = expert_positions(names, None)
        if saved == unplaced or (optimizer is None and not names_expert_groups(names)):
            return rank
    keys = {names.clean(key) for key in names.state}
    fitting = [number for number, layout in enumerate(layouts) if layout == mine and mine]
    fitting = fitting or [
        number
        for number, layout in enumerate(layouts)
        if (layout or len(layouts) == 1)
        and all(mine.get(key) == position for key, position in layout.items() if key in keys)
    ]
    if same_world and layout_of_rank[rank] in fitting:
        return rank
    if tied or not fitting:
        raise FileError(
            f"it has {_describe(max(layouts, key=len))}, but this model has {_describe(mine)}. Experts "
            "cannot be dealt out anew: use expert groups of the saved size, and call mark_experts first."
        )
    return layout_of_rank.index(fitting[0])


def _goes_with_experts(state: Any) -> bool:
    """Whether this is the state of a module or an optimizer. Any other, such as a loader's, is the rank's."""
    return state_metadata(state) is not None or is_described(state)


def _from_directory(directory: shards.DirectoryReader, source: int, ranks: RankCoordinator) -> Contents:
    # Between them the ranks verify every file, also those that this load does not need.
    directory.verify(range(ranks.rank, directory.world_size, ranks.size))
    contents = _contents(directory.state(source))
    if directory.world_size == get_world_size() and source != get_rank():
        own = _contents(directory.state(get_rank()))
        contents.rng = own.rng
        contents.stateful |= {k: state for k, state in own.stateful.items() if not _goes_with_experts(state)}
    if get_world_size() not in (1, directory.world_size):
        _leave_rng(contents, f"{directory.world_size} rank(s)")
    return contents


def open_checkpoint(
    reader: FileReader,
    ranks: RankCoordinator,
    names: ModelNames,
    request: LoadRequest,
    needed: Collection[str],
) -> Contents:
    """Return what the checkpoint at `reader.root` holds for this rank.

    Args:
        needed: Which of "model", "optimizer" and "scheduler" will be loaded.
    """
    optimizer = request.optimizer  # It says in which group experts lie.
    adapters, mine = adapter_files(reader.root, names.model), expert_positions(names, optimizer)
    stored = _read_main_file(reader, needed, next(iter(adapters.values()), None))
    saved_experts: Experts = {}
    if isinstance(stored, Contents):
        contents = stored
        if request.mode == "resume":
            use_training_weights(contents)
        if contents.source in adapters.values():
            use_adapters(contents, reader, adapters, names, request.strict)
        else:
            rename_as_the_library_does(contents, names)
    else:
        try:
            if "folder" in stored:
                folder = reader.root if reader.root.is_dir() else reader.root.parent
                directory = shards.DirectoryReader(reader, folder, stored)
                source = _source_rank(stored, names, optimizer, needed)
                contents = _from_directory(directory, source, ranks)
                saved_experts = stored["expert_layouts"][stored["layout_of_rank"][source]]
            else:
                contents = _from_file(stored, ranks)
        except KeyError as error:
            raise FileError(f"it lacks the entry {error}, so it was changed after it was saved.") from error
        contents.stateful_by_rank = stored.get("stateful_by_rank", [])
        contents.finite = stored.get("finite")
        if contents.finite is False:
            contents.notes.append("its weights or optimizer state hold NaN or infinity")
    if mine and ranks.collective:
        supplied = [names.clean(key) for key in names.match(contents.model).values()]
        if shared := [key for key in supplied if key in mine and key not in saved_experts]:
            raise FileError(
                f"{format_names(shared, 3)} are rank-local experts here, but it has one value for each, "
                "which all ranks would get. If that is meant, or each rank has its own file, pass "
                "collective=False."
            )
    return contents
