"""`tensorglass check`: type checking, which goes on past files that fail."""

from collections.abc import Sequence
from typing import Any

import click

from tensorglass.cli.console import (
    ERROR,
    FAILED,
    complain,
    json_option,
    module_option,
    read_chosen_modules,
    write_json,
)
from tensorglass.formats.files import Choice
from tensorglass.infer.check import check as check_module
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import printable
from tensorglass.ir.modules import Module


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@module_option
@json_option
@click.pass_context
def check(context: click.Context, files: tuple[str, ...], module: Choice, as_json: bool) -> None:
    """Infer and verify the types of each module."""
    worst = 0
    records = []
    for file in files:
        modules = _modules_in(file, module)
        for number, found in enumerate(modules):
            position = number if len(modules) > 1 else None
            status, error = _outcome(found)
            worst = max(worst, status)
            if as_json:
                errors = [_record(each) for each in (error, *error.others)] if error else []
                records.append({"file": file, "module": position, "ok": not error, "errors": errors})
            elif error:
                complain(error)
            else:
                which = "" if position is None else f" (module {position})"
                click.echo(f"{printable(file)}: ok{which}")
    if as_json:
        write_json(records)
    context.exit(worst)


def _modules_in(file: str, choice: Choice) -> Sequence[Module | Error]:
    """The modules to check, with an error in the place of whatever cannot be read."""
    try:
        return read_chosen_modules(file, choice)[0]
    except Error as error:
        return [error]


def _outcome(module: Module | Error) -> tuple[int, Error | None]:
    """The exit status for one module, and its error if it has one."""
    if isinstance(module, Error):
        return ERROR, module
    try:
        check_module(module)
    except Error as error:
        return FAILED, error
    return 0, None


def _record(error: Error) -> dict[str, Any]:
    line, column = (error.location.line, error.location.column) if error.location else (0, 0)
    return {
        "message": error.message,
        "line": line or None,
        "column": column or None,
        "notes": list(error.notes),
    }
