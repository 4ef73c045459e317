"""`tensorglass diff`: the structural differences between two programs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from tensorglass.cli.console import FAILED, json_option, module_option, read_module, write_json
from tensorglass.explore.diff import differences
from tensorglass.formats.files import Choice
from tensorglass.ir.locations import printable
from tensorglass.ir.nodes import Node
from tensorglass.matching.phrases import shown

_COLOURS = {"  -": "red", "  +": "green"}


@click.command()
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@module_option
@click.option("--limit", type=click.IntRange(0), default=200, show_default=True, help="The most entries to list.")
@json_option
@click.pass_context
def diff(context: click.Context, before: str, after: str, module: Choice, limit: int, as_json: bool) -> None:
    """Compare two programs by structure. The exit status is 1 if they differ."""
    if before == after == "-":
        raise click.UsageError("only one of A and B can be standard input")
    found = differences.diff(read_module(before, module), read_module(after, module))
    counts = dict.fromkeys(("changed", "added", "removed"), 0) | Counter(difference.kind for difference in found)
    if as_json:
        write_json({"equal": not found, "counts": counts, "differences": list(map(_record, found[:limit]))})
    elif found:
        click.secho(f"--- {printable(before)}\n+++ {printable(after)}", bold=True)
        _write(found[:limit])
        summary = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        if len(found) > limit:
            summary += f"; the first {limit} are listed"
        click.echo(summary)
    context.exit(FAILED if found else 0)


def _write(found: Sequence[differences.Difference]) -> None:
    """Print differences. Nodes that were added or removed one after another share a heading."""
    heading = None
    for difference in found:
        if difference.kind == "changed" or difference.heading() != heading:
            heading = difference.heading()
            click.echo(heading)
        for line in difference.lines():
            click.secho(line, fg=_COLOURS[line[:3]])


def _record(difference: differences.Difference) -> dict[str, Any]:
    def side(node: Node | None) -> dict[str, Any] | None:
        if node is None:
            return None
        return {"node": node.name, "text": shown(node), "line": node.location and node.location.line}

    return {
        "kind": difference.kind,
        "function": difference.function,
        "description": difference.description,
        "before": side(difference.before),
        "after": side(difference.after),
    }
