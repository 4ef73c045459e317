"""Write `ops.md` from the records of the ops. Run it with `make examples`."""

from itertools import groupby
from pathlib import Path

from tensorglass.ir.dtypes import DTYPES, Kind
from tensorglass.primitives import OPS
from tensorglass.primitives.attributes import REQUIRED

INTRODUCTION = """\
# Ops

The primitives, with the names and meanings that they have in HLO. They never broadcast implicitly.
An attribute in brackets may be left out. This page is written from the records of the ops.

Every op here runs on both back ends, on each dtype of the kinds in its row.
"""
KINDS = {
    Kind.PRED: "pred",
    Kind.SIGNED: "signed",
    Kind.UNSIGNED: "unsigned",
    Kind.FLOAT: "float",
    Kind.COMPLEX: "complex",
}


def dtype_lines():
    """The table of the dtypes of each kind."""
    yield from ["| Kind | Dtypes |", "|---|---|"]
    for kind, name in KINDS.items():
        yield f"| {name} | {', '.join(dtype.name for dtype in DTYPES.values() if dtype.kind is kind)} |"
    yield ""


def kinds_of(op):
    if op.kinds == Kind.DATA:
        return "all"
    return ", ".join(name for kind, name in KINDS.items() if kind in op.kinds)


def attributes_of(op):
    names = []
    for name, attribute in op.attributes.items():
        names.append(f"`{name}`" if attribute.default is REQUIRED else f"[`{name}`]")
    return ", ".join(names)


def row(op):
    operands = "any" if op.arity is None else op.arity
    return f"| `{op.name}` | {operands} | {kinds_of(op)} | {attributes_of(op)} | {op.doc} |"


def page():
    """The text of `ops.md`: a table for each category."""
    lines = [INTRODUCTION, *dtype_lines()]
    ordered = sorted(OPS.values(), key=lambda op: (op.category.value, op.name))
    for category, ops in groupby(ordered, lambda op: op.category):
        title = category.name.capitalize().replace("_", "-")
        lines += [f"## {title}\n", "| Op | Operands | Dtypes | Attributes | Result |", "|---|---|---|---|---|"]
        lines += [*map(row, ops), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("ops.md").write_text(page(), encoding="utf-8")
