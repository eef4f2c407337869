"""Opening a checkpoint, and choosing what in it belongs to this rank."""

import copy
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from precision_kit.checkpoint import files, shards
from precision_kit.checkpoint.capture import VERSION, VERSION_KEY, Experts, expert_positions
from precision_kit.checkpoint.contents import Contents
from precision_kit.checkpoint.errors import DamagedError, Refusal, some
from precision_kit.checkpoint.foreign import read_foreign
from precision_kit.checkpoint.names import ModelNames
from precision_kit.checkpoint.plain import decode
from precision_kit.checkpoint.team import Team
from precision_kit.distributed import get_rank, get_world_size


def _main_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    if (path / shards.INDEX).is_file():
        return path / shards.INDEX
    if any(map(shards.is_own, path.iterdir())):
        raise DamagedError(f"{path} has no {shards.INDEX}: its save never finished.")
    if (path / ".metadata").exists():
        raise Refusal(
            "torch.distributed.checkpoint wrote it, and its .metadata is a pickle that can run code. If you "
            "trust it, make one file of it with torch.distributed.checkpoint.format_utils.dcp_to_torch_save."
        )
    raise Refusal("it is a directory that holds no checkpoint. Name a file in it, or use CheckpointManager.")


def _contents(state: dict[str, Any]) -> Contents:
    state = decode(state, state["types"])
    return Contents(**{f.name: state[f.name] for f in dataclasses.fields(Contents) if f.name in state})


def _leave_rng(contents: Contents, saved_by: str) -> None:
    contents.rng = None
    contents.notes.append(f"the random generators are left as they are, since {saved_by} saved it")


def _from_file(stored: dict[str, Any], team: Team) -> Contents:
    rank, world_size, others = get_rank(), get_world_size(), stored["other_ranks"]
    if len(others) + 1 == world_size and rank:
        own = others[rank - 1]
        model, extra = copy.copy(stored["model"]), {**stored["extra"], **own["extra"]}
        model.update(own["model"])
        return _contents({**stored, **own, "model": model, "extra": {k: extra[k] for k in own["extra_keys"]}})
    contents = _contents(stored)
    own_file = not team.collective and (stored["rank"], stored["world_size"]) == (rank, world_size)
    if world_size not in (1, len(others) + 1) and not own_file:
        _leave_rng(contents, f"{len(others) + 1} rank(s)")
    return contents


def _describe(experts: Experts) -> str:
    sizes = sorted({size for _, size in experts.values()})
    return f"experts across {some(sizes)} ranks ({some(experts, 2)})" if experts else "no rank-local experts"


def _source_rank(index: dict[str, Any], names: ModelNames, mine: Experts, needed: tuple[str, ...]) -> int:
    """The saved rank that held what this one does: itself if possible, else a replica."""
    layouts, layout_of_rank = index["expert_layouts"], index["layout_of_rank"]
    rank, saved_size = get_rank(), len(layout_of_rank)
    same_world = saved_size == get_world_size()
    tied = [part for part in index["tied_to_ranks"] if part in needed]
    if tied and not same_world:
        raise Refusal(
            f"each of its {saved_size} ranks had its own {tied[0]} state, which neither DTensors nor "
            f"mark_experts described. Load it on {saved_size} ranks, not {get_world_size()}."
        )
    if same_world and not mine:  # Any experts are not marked yet.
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
        raise Refusal(
            f"it has {_describe(max(layouts, key=len))}, but this model has {_describe(mine)}. Experts "
            "cannot be dealt out anew: use expert groups of the saved size, and call mark_experts first."
        )
    return layout_of_rank.index(fitting[0])


def _from_directory(
    reader: shards.Reader, team: Team, names: ModelNames, mine: Experts, needed: tuple[str, ...]
) -> tuple[Contents, Experts]:
    for rank in range(team.rank, reader.world_size, team.size):
        reader.verify(rank)
    index = reader.index
    source = _source_rank(index, names, mine, needed)
    try:
        contents = _contents(reader.state(source))
        if reader.world_size == get_world_size() and source != get_rank():
            contents.rng = reader.state(get_rank())["rng"]
    except FileNotFoundError as error:
        raise DamagedError(
            f"{error.filename} is missing: a sharded checkpoint needs all its files."
        ) from None
    if get_world_size() not in (1, reader.world_size):
        _leave_rng(contents, f"{reader.world_size} rank(s)")
    return contents, index["expert_layouts"][index["layout_of_rank"][source]]


def open_checkpoint(
    path: Path, team: Team, names: ModelNames, needed: tuple[str, ...], trusted: bool
) -> Contents:
    """`needed` says whether the "optimizer" will be loaded besides the "model". Ranks share the checks."""
    main = _main_file(path)
    if not team.rank:
        files.verify(main)
    stored, mine = files.read(main, trusted), expert_positions(names)
    saved_experts: Experts = {}
    if not isinstance(stored, Mapping) or VERSION_KEY not in stored:
        contents = read_foreign(stored)
    elif stored[VERSION_KEY] != VERSION:
        raise Refusal(
            f"its format is version {stored[VERSION_KEY]!r}, and this release reads version {VERSION}: "
            "upgrade precision_kit."
        )
    else:
        try:
            if "folder" in stored:
                reader = shards.Reader(main.parent, dict(stored), trusted)
                contents, saved_experts = _from_directory(reader, team, names, mine, needed)
            else:
                contents = _from_file(dict(stored), team)
        except KeyError as error:
            raise Refusal(f"it lacks the entry {error}, so it was changed after it was saved.") from error
    if mine and team.collective:
        supplied = [names.clean(key) for key in names.match(contents.model).values()]
        if shared := [key for key in supplied if key in mine and key not in saved_experts]:
            raise Refusal(
                f"{some(shared, 3)} are rank-local experts here, but it has one value for each, which all "
                "ranks would get. If that is meant, or each rank has its own file, pass collective=False."
            )
    return contents
