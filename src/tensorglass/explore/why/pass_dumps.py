"""XLA's folders of dumps, with a file after each pass that changed a module."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorglass.explore.lineage.locating import no_such_node
from tensorglass.formats.files import explaining, load, read_text
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location

_NAME = re.compile(
    r"(?P<module>.+?)\.(?:(?P<number>\d{4,})\.(?P<pipeline>.+?)\.after_(?P<after>.+?)(?:\.before_.+)?"
    r"|(?P<first>before_optimizations)|(?:sm_\d+\.\w+_|\w+_)?after_optimizations)\.txt(?:\.gz|\.xz)?"
)


@dataclass(frozen=True)
class Snapshot:
    path: Path
    order: float
    after: str | None = None
    """The pass that has just run, where the name of the file tells."""
    pipeline: str | None = None


@dataclass
class History:
    module: str
    first_file: str
    first_pass: str | None
    pipeline: str | None
    is_original: bool
    """Whether it is there in the earliest file, so that no pass that was dumped made it."""
    previous_file: str | None
    last_file: str
    removed_by: str | None
    is_final: bool


def snapshots(folder: str, choice: int | str | None) -> dict[str, list[Snapshot]]:
    """By module, and in order."""
    found: defaultdict[str, list[Snapshot]] = defaultdict(list)
    with explaining("read", folder):
        paths = sorted(Path(folder).iterdir())
    for path in paths:
        if name := _NAME.fullmatch(path.name):
            order = int(name["number"]) if name["number"] else -1 if name["first"] else float("inf")
            after = None if name["after"] == "pipeline-start" else name["after"]
            found[name["module"]].append(Snapshot(path, order, after, name["pipeline"]))
    chosen = {x: y for at, (x, y) in enumerate(found.items()) if choice in (None, at, x, x.partition(".")[2])}
    if not chosen:
        advice = (
            f"choose among {', '.join(found)}"
            if found
            else "XLA writes them with --xla_dump_to and --xla_dump_hlo_pass_re=.*"
        )
        raise Error("there are no such dumps of XLA's here", Location(folder), [advice])
    return {module: sorted(each, key=lambda snapshot: snapshot.order) for module, each in chosen.items()}


@dataclass
class Trace:
    """What one module's dumps say of some nodes."""

    histories: list[History]
    last_common_file: str | None
    """The last that has them all."""


def trace(folder: str, wanted: Sequence[str], choice: int | str | None) -> Trace:
    modules = snapshots(folder, choice)
    present = {module: _positions(files, wanted) for module, files in modules.items()}
    if len(found := [module for module, each in present.items() if all(each)]) > 1:
        notes = [f"choose with --module, among {', '.join(found)}"]
        raise Error(f"{len(found)} modules have {' and '.join(wanted)}", Location(folder), notes)
    if not found:
        raise _absence(folder, wanted, modules, present)
    files, positions = modules[found[0]], present[found[0]]
    common = set.intersection(*map(set, positions))
    histories = [_history(found[0], files, each[0], each[-1]) for each in positions]
    return Trace(histories, str(files[max(common)].path) if common else None)


def _positions(files: Sequence[Snapshot], wanted: Sequence[str]) -> list[list[int]]:
    """For each node, the files that have it. XLA keeps its name as long as it exists, so that is what is followed."""
    names = [re.escape(name.rpartition("/")[2].removeprefix("%")) for name in wanted]
    # The name comes first, since a search for a literal is many times as fast.
    definitions = [re.compile(rf"{name}(?<=[\s%]{name}) = ") for name in names]
    found: list[list[int]] = [[] for _ in wanted]
    for position, file in enumerate(files):
        text = read_text(file.path)
        for definition, positions in zip(definitions, found, strict=True):
            positions += [position] if definition.search(text) else []
    return found


def _history(module: str, files: Sequence[Snapshot], first: int, last: int) -> History:
    is_final = last == len(files) - 1
    return History(
        module=module,
        first_file=str(files[first].path),
        first_pass=files[first].after if first else None,
        pipeline=files[first].pipeline if first else None,
        is_original=not first,
        previous_file=str(files[first - 1].path) if first else None,
        last_file=str(files[last].path),
        removed_by=None if is_final else files[last + 1].after,
        is_final=is_final,
    )


def _absence(
    folder: str, wanted: Sequence[str], modules: Mapping[str, list[Snapshot]], present: Mapping[str, list[list[int]]]
) -> Error:
    missing = [name for at, name in enumerate(wanted) if not any(each[at] for each in present.values())]
    if not missing:
        return Error(f"no one module has both {' and '.join(wanted)}", Location(folder))
    return Error(no_such_node(load(next(iter(modules.values()))[-1].path), missing[0]).message, Location(folder))
