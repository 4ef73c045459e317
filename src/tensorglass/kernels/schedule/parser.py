"""Steps from what a user gives: a name and arguments, or the text that `show --stage kernels` prints."""

import json
import re
from dataclasses import fields
from numbers import Integral
from typing import Any

from tensorglass.ir.errors import Error
from tensorglass.kernels.schedule.schedules import PLAIN_NEST, PLAIN_ROWS, Step
from tensorglass.kernels.schedule.steps import (
    Accumulate,
    Bind,
    Merge,
    Parallelize,
    Prefetch,
    Reorder,
    Split,
    Stage,
    Unroll,
    Vectorize,
)

_KINDS = {
    x.__name__.lower(): x
    for x in (Split, Merge, Reorder, Vectorize, Unroll, Parallelize, Bind, Stage, Prefetch, Accumulate)
}
_STRING = r'"(?:[^"\\]|\\.)*"'
_ITEM = re.compile(rf'(;)|({PLAIN_NEST}|{PLAIN_ROWS})|(\w+)\s*\(((?:{_STRING}|[^()";])*)\)|([^\s;]+)')
_ARGUMENT = re.compile(rf'%?({_STRING})|([^\s,"]+)')


def make_step(name: str, *arguments: Any) -> Step:
    kind: Any = _KINDS[name]
    given: list[Any] = [int(x) if isinstance(x, Integral) and not isinstance(x, bool) else x for x in arguments]
    roles = ["loop"] * max(1, len(given)) if kind is Reorder else [field.name for field in fields(kind)]
    if list(map(type, given)) != [int if role == "factor" else str for role in roles]:
        takes = "the names of loops" if kind is Reorder else " and ".join(roles)
        raise Error(f"{name} takes {takes}, but is given {', '.join(map(repr, arguments)) or 'nothing'}")
    step: Step = kind(tuple(given)) if kind is Reorder else kind(*given)
    return step


def read_sections(text: str) -> list[list[Step | str]]:
    """What lies between the semicolons: steps, and the phrases that stand for no steps."""
    sections: list[list[Step | str]] = [[]]
    for end, phrase, name, inside, other in _ITEM.findall(text):
        if end:
            sections.append([])
        elif other or not (phrase or name in _KINDS):
            raise Error(f"{other or name} is not a step; there are {', '.join(_KINDS)}")
        else:
            sections[-1].append(phrase or make_step(name, *_arguments(name, inside)))
    return sections


def _arguments(name: str, text: str) -> list[str | int]:
    words = [_unquoted(quoted) if quoted else bare.removeprefix("%") for quoted, bare in _ARGUMENT.findall(text)]
    # Only a split takes a number. Elsewhere digits are a name, as that of the load %3.
    return [int(word) if name == "split" and re.fullmatch(r"-?\d{1,18}", word) else word for word in words]


def _unquoted(quoted: str) -> str:
    try:
        return str(json.loads(quoted))
    except ValueError:
        raise Error(f"{quoted} is not a valid string") from None
