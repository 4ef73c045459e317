"""One numbered tree printer, for graphs, kernels, scalar expressions and patterns."""

import sys
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, TextIO

from tensorglass.formats.tg.spelling import attribute_texts, name_text, value_text
from tensorglass.frontend.operands import Operand
from tensorglass.frontend.scheduled import ScheduledKernel
from tensorglass.ir import sizes
from tensorglass.ir.attributes import Verbatim
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import printable
from tensorglass.ir.loops import Barrier, Block, Clamped, For, If, Kernel, Local, Prefetch, Shuffle, Store, nodes_in
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import UNKNOWN
from tensorglass.matching.patterns import Pattern

_DEEPEST = 24
"""Below this a subtree starts again at the margin, or else indentation would grow with the square of a chain."""
_MOST_VALUES_SHOWN = 8


def print_tree(item: Any, file: TextIO | None = None) -> None:
    """Print a module, a function, a node, a kernel, a pattern, a `Tensor` or a builder's value as a tree.

    Each line has a number. What is shared is printed once, and after that referred to by its number.
    """
    (file or sys.stdout).write(tree_text(item))


class _TreeLine(NamedTuple):
    branch: str
    item: Any
    label: str | None
    """None if the line only refers to the one where the item is printed."""


def tree_text(item: Any) -> str:
    """The text that `print_tree` prints."""
    if isinstance(item, Operand):
        item = item.node
    elif isinstance(item, ScheduledKernel):
        item = item.tree
    lines = _lines_of(item)
    number_of = {id(line.item): number for number, line in enumerate(lines) if line.label is not None}
    width = len(str(len(lines) - 1))
    texts = (line.branch + (line.label or f"see {number_of[id(line.item)]}") for line in lines)
    return "".join(f"{number:>{width}} {printable(text)}\n" for number, text in enumerate(texts))


def _lines_of(root: Any) -> list[_TreeLine]:
    """The lines of a depth-first walk, with those of each subtree that was too deep after them."""
    lines: list[_TreeLine] = []
    printed: set[int] = set()
    roots = deque([root])
    while roots:
        stack = [(roots.popleft(), "", "", 0)]
        while stack:
            item, branch, indent, depth = stack.pop()
            if id(item) in printed:
                if depth:
                    lines.append(_TreeLine(branch, item, None))
                continue
            label, children = _label_and_children(item)
            if depth == _DEEPEST and children:
                roots.append(item)
                lines.append(_TreeLine(branch, item, None))
                continue
            printed.add(id(item))
            lines.append(_TreeLine(branch, item, label))
            for position, child in enumerate(reversed(children)):
                fork, stem = ("├─ ", "│  ") if position else ("└─ ", "   ")
                stack.append((child, indent + fork, indent + stem, depth + 1))
    return lines


def _label_and_children(item: Any) -> tuple[str, Sequence[Any]]:
    match item:
        case Module():
            items: dict[str, Any] = {**item.functions, **item.kernels}
            return f"module {name_text(item.name)}", [items[name] for name in sorted(items)]
        case Function():
            return f"def @{name_text(item.name)}: {item.type}", [item.result]
        case Node():
            return _node_label(item), item.operands
        case Kernel():
            return str(item).partition("\n")[0].removesuffix(" {"), _effects(item.body)
        case For(variable, extent, mode, body):
            return f"for {variable} in {mode}({_index_text(extent)})", [*nodes_in(extent), *_effects(body)]
        case If(condition, body):
            return "if", [condition, *_effects(body)]
        case Store(buffer, index, value):
            return f"store %{name_text(buffer.name)}[{_index_text(index)}]", [*nodes_in(index), value]
        case Prefetch(buffer, index):
            return f"prefetch %{name_text(buffer.name)}[{_index_text(index)}]", ()
        case Local(buffer, space):
            return f"{space} %{name_text(buffer.name)}: {buffer.type}", ()
        case Barrier():
            return "barrier", ()
        case Shuffle(target, source, distance):
            return f"shuffle %{name_text(target.name)} = %{name_text(source.name)}, {distance}", ()
        case Pattern():
            return item.outline()
    raise Error(f"print_tree cannot print a {type(item).__name__}")


def _effects(block: Block) -> list[Any]:
    """The statements of a block that are not values. A value appears under the statement that uses it."""
    return [statement for statement in block if not isinstance(statement, Node)]


def _node_label(node: Node) -> str:
    attributes = {name: value for name, value in node.attributes.items() if not isinstance(value, Verbatim)}
    if "index" in attributes and node.op in ("load", "index"):
        buffer = f"%{name_text(attributes['buffer'].name)}" if node.op == "load" else ""
        details = [f"{buffer}[{_index_text(attributes['index'])}]"]
        if attributes.get("masked"):
            details.append("masked")
    elif "accesses" in attributes and node.op in ("load", "store"):
        details = [", and ".join(map(str, attributes["accesses"]))]
    elif list(attributes) in (["value"], ["number"]):
        details = [_short(*attributes.values())]
    else:
        details = attribute_texts(attributes)
    name = f"%{name_text(node.name)} = " if node.name else ""
    type = "" if node.type is UNKNOWN else f" : {node.type}"
    return name + " ".join([node.op, *details]) + type


def _short(value: Any) -> str:
    if isinstance(value, int | float):
        return value_text(value)
    is_small = getattr(value, "size", _MOST_VALUES_SHOWN + 1) <= _MOST_VALUES_SHOWN
    return " ".join(str(value).split()) if is_small else "..."


def _index_text(index: Size) -> str:
    """An index, in which each value is written as its position among the children that follow."""
    nodes = nodes_in(index)
    numbered: dict[sizes.Atom, Size] = {}
    for atom in sizes.leaves(index):
        if isinstance(atom, Clamped):
            placeholder = Node("", name=str(nodes.index(atom.node)))
            numbered[atom] = Clamped(placeholder, atom.highest).size
    return str(sizes.substitute(index, numbered))
