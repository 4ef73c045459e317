"""`tensorglass grep`."""

import os
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import click

from tensorglass.cli.console import ERROR, FAILED, complain, json_option, module_option, read_modules, write_json
from tensorglass.compiler import STAGES, Compilation
from tensorglass.explore.stages import shown_stage
from tensorglass.formats.files import Choice, NotAProgram, choose
from tensorglass.formats.hlo.source_map import SourceMap
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import printable
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import UNKNOWN
from tensorglass.matching.faults import brief
from tensorglass.matching.matches import Match, find
from tensorglass.matching.nearest import GROUPS_SHOWN, Misses, MissGroup
from tensorglass.matching.parser import parse
from tensorglass.passes.rewrite import with_foreign_types

_OPERANDS_SHOWN = 8


@click.command()
@click.argument("pattern")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@module_option
@click.option(
    "--stage", type=click.Choice(STAGES[:-1]), default="input", help="By default, each program as it was read."
)
@click.option("--why", is_flag=True, help="Explain the nearest misses.")
@click.option("--count", is_flag=True, help="Print only the number of matches.")
@json_option
@click.pass_context
def grep(
    context: click.Context,
    pattern: str,
    files: tuple[str, ...],
    module: Choice,
    stage: str,
    why: bool,
    count: bool,
    as_json: bool,
) -> None:
    """Find the nodes that match a pattern, such as 'add(dot($a, $b), broadcast(_))'.

    It searches every computation of every module, and all the programs in a folder.
    """
    parsed, errors = parse(pattern), list[Error]()
    misses, records, counts = Misses(parsed), [], dict[str, int]()
    for name, found in _modules(files, module, stage, errors):
        matches, origins = find(parsed, found), SourceMap(found)
        counts[name] = counts.get(name, 0) + len(matches)
        if why:
            misses.search(found, matches)
        if as_json and not count:
            records += [_record(match, name, found, origins) for match in matches]
        elif matches and not count:
            click.echo("\n".join(_line(match, name, origins) for match in matches))
    if as_json:
        nearest = [_miss_record(group) for group in misses.ranked()[:GROUPS_SHOWN]]
        write_json({"counts": counts} | ({} if count else {"matches": records}) | ({"misses": nearest} if why else {}))
    else:
        is_one = len(files) == 1 and not os.path.isdir(files[0])
        for name, number in counts.items() if count else ():
            click.echo(number if is_one else f"{printable(name)}:{number}")
        if why and counts:
            click.echo("\n" * (any(counts.values()) and not count) + str(misses), err=count)
    context.exit(ERROR if errors else 0 if any(counts.values()) else FAILED)


def _modules(paths: Sequence[str], choice: Choice, stage: str, errors: list[Error]) -> Iterator[tuple[str, Module]]:
    """One that cannot be read is reported, and does not stop the search."""

    def report(error: Error) -> None:
        complain(error)
        errors.append(error)

    for file, is_named in _files(paths):
        try:
            found, name = read_modules(file)
            modules = [x.module for x in found] if choice is None else [choose(found, choice, name)]
        except Error as error:
            if is_named or not isinstance(error, NotAProgram):
                report(error)
            continue
        for module in modules:
            try:
                if isinstance(module, Error):
                    raise module
                yield name, shown_stage(Compilation(with_foreign_types(module)), stage)
            except Error as error:
                report(error)


def _files(paths: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Each, and whether the user named it."""
    for path in paths:
        if not os.path.isdir(path):
            yield path, True
        for folder, folders, names in os.walk(path):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            inside = (os.path.join(folder, name) for name in sorted(names))
            yield from ((file, False) for file in inside if os.path.isfile(file))


_type_text = lru_cache(4096)(lambda type: "" if type is UNKNOWN else f": {str(type)[:200]}")


def _node_text(node: Node) -> str:
    inside = [brief(operand) for operand in node.operands[:_OPERANDS_SHOWN]] + ["..."] * (
        len(node.operands) > _OPERANDS_SHOWN
    )
    if node.op == "parameter" or (node.op == "constant" and getattr(node.attributes["value"], "size", 0) == 1):
        inside = [str(node.attributes["number" if node.op == "parameter" else "value"])]
    return f"{brief(node)}{_type_text(node.type)} = {node.op}({', '.join(inside)})"


def _line(match: Match, file: str, origins: SourceMap) -> str:
    node, origin = match.node, origins.of(match.node)
    place = f"{node.location.without_column()}:" if node.location else f"{file}:"
    captures = "".join([f"  ${name}={brief(value)}" for name, value in match.captures.items()])
    pieces = place, " " + _node_text(node), captures, f"  from {origin}" if origin else ""
    if not sys.stdout.isatty():
        return printable("".join(pieces))
    return "".join(
        click.style(printable(x), fg=y) for x, y in zip(pieces, ("magenta", None, "green", "cyan"), strict=True)
    )


def _record(match: Match, file: str, module: Module, origins: SourceMap) -> dict[str, Any]:
    node, origin = match.node, origins.of(match.node)
    return {
        "file": file,
        "line": (node.location.line or None) if node.location else None,
        "module": module.name,
        "function": match.function and match.function.name,
        "node": node.name,
        "op": node.op,
        "type": None if node.type is UNKNOWN else str(node.type),
        "captures": {name: brief(value) for name, value in match.captures.items()},
        "source": origin and str(origin),
    }


def _miss_record(group: MissGroup) -> dict[str, Any]:
    place = group.node.location
    where = {"file": place and place.file, "line": place and place.line, "node": group.node.name}
    return {"reason": group.reason, "count": group.count, **where, "explanation": str(group.explanation)}
