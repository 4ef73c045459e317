"""`to_dot`: the flow of data through a function, with as much of the schedule graph as is asked for."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import IntEnum
from typing import Any

from tensorglass.compiler import NATIVE_BACKENDS, options_for
from tensorglass.explore.drawing.axes import axes_label
from tensorglass.explore.drawing.dot import (
    FAINT,
    INPUT_FILL,
    OP_FILL,
    OUTPUT_FILL,
    PALETTE,
    Dot,
    lines,
    render,
    text,
    wrapped,
)
from tensorglass.explore.drawing.folded import folded
from tensorglass.explore.drawing.transforms import transforms_of
from tensorglass.explore.lineage.lineage import Lineage
from tensorglass.explore.lineage.locating import locate
from tensorglass.explore.stats.costs import callees_of
from tensorglass.formats.tg.spelling import attribute_texts
from tensorglass.ir.attributes import Verbatim
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, post_order
from tensorglass.ir.printing import prints
from tensorglass.ir.specialisation import symbols_in
from tensorglass.ir.types import UNKNOWN, without_layouts
from tensorglass.matching.faults import brief
from tensorglass.matching.value_patterns import constant_data

Colours = Mapping[Any, Hashable] | Callable[[Node], Hashable]
_MOST_DRAWN = 120
_MOST_AROUND = 16
_MOST_EDGES = 300
_MOST_OPERANDS = 12
_COLOUR = re.compile(
    r"#[0-9a-fA-F]{6}|(?:light)?(?:green|blue|yellow|cyan|pink|gray|grey)|red|orange|purple|white|gold"
)


class Detail(IntEnum):
    COMPUTE = 0
    BASIC = 1
    EXPLICIT = 2
    VERBOSE = 3


DETAILS = [detail.name.lower() for detail in Detail]


def to_dot(
    module: Module,
    detail: str = "basic",
    *,
    around: Node | str | None = None,
    colors: Colours | None = None,
    transforms: str | None = None,
    backend: str = "cpu",
    threads: int | None = None,
) -> str:
    """A drawing of the entry, of what is `around` a node, or of the `transforms` of a kernel, in Graphviz's language.

    `detail` is "compute", "basic", "explicit" or "verbose". `colors` tints ops: it maps nodes or their
    names to colours such as "#ffcc00", or to any other values, of which equal ones get one colour.
    """
    if not isinstance(module, Module):
        raise Error(f"to_dot takes a module, not {type(module).__name__}; load and parse make one")
    if detail not in DETAILS:
        raise Error(f"there is no detail {detail!r}; there are {', '.join(DETAILS)}")
    if backend not in NATIVE_BACKENDS:
        raise Error(f"there are no kernels for the back end {backend!r}, only for {' and '.join(NATIVE_BACKENDS)}")
    lineage = Lineage(module, options_for(backend, threads=threads))
    if not (colors is None or callable(colors) or isinstance(colors, Mapping)):
        raise Error(f"colors must be a mapping or a function, not {type(colors).__name__}")
    if not (isinstance(around, Node | str | None) and isinstance(transforms, str | None)):
        raise Error("around takes a node or its name, and transforms the name of a kernel")
    if transforms and (around or colors):
        raise Error("transforms draws a schedule, so it takes neither around nor colors")
    if isinstance(colors, Mapping):
        colors = _by_node(colors, module)
    return transforms_of(lineage, transforms) if transforms else drawing(lineage, module, detail, around, colors)


def _by_node(colours: Mapping[Any, Hashable], module: Module) -> dict[Node, Hashable]:
    """Find the nodes that each key stands for. A name stands for those of that name in all functions."""
    named: defaultdict[str, list[Node]] = defaultdict(list)
    for function in module.functions.values():
        for node in function.nodes:
            named[node.name].append(node)
    found: dict[Node, Hashable] = {}
    for key, value in colours.items():
        if isinstance(key, Node):
            if key not in named[key.name]:
                raise Error(f"colors has {brief(key)}, which is not a node of this module", key.location)
            found[key] = value
        elif isinstance(key, str):
            nodes = (key and (named.get(key) or named.get(key.removeprefix("%")))) or [locate(module, key)[1]]
            for node in nodes:
                found.setdefault(node, value)
        else:
            raise Error(f"the keys of colors are nodes or their names, not {type(key).__name__}")
    return found


@prints("svg")
def to_svg(module: Module) -> str:
    svg = render(to_dot(module, "compute"), "svg").decode()
    return svg[svg.index("<svg") :]


def drawing(lineage: Lineage, module: Module, detail: str, around: Node | str | None, colours: Colours | None) -> str:
    """`module` is that of the lineage, or one of its stages."""
    level, tint = Detail[detail.upper()], _Tints(colours)
    function, centre = _centre(module, around)
    nodes = _neighbourhood(function, centre) if centre else _worth_showing(function, level)
    if not centre and (len(nodes) > _MOST_DRAWN or sum(len(x.operands) for x in nodes) > _MOST_EDGES):
        return str(folded(function, nodes, tint.of))
    place = f", around %{centre.name or function.names[centre]}" if centre else ""
    dot = Dot(f"@{function.name}{place}")
    _Flow(dot, function, nodes, level, tint, lineage, centre)
    if level is Detail.VERBOSE and not centre:
        _callees(dot, module, nodes, tint, lineage)
    if level > Detail.COMPUTE and lineage.obstacle:
        dot.node(lines(*wrapped(f"no schedules, since it was not compiled: {lineage.obstacle}")), "note", shape="note")
    return str(dot)


def _centre(module: Module, around: Node | str | None) -> tuple[Function, Node | None]:
    if not isinstance(around, Node):
        return (module.entry, None) if around is None else locate(module, around)
    for function in (function for function in module.functions.values() if around in function.nodes):
        return function, around
    raise Error(f"{brief(around)} is not a node of this module", around.location)


def _worth_showing(function: Function, level: Detail) -> Sequence[Node]:
    live = set(post_order([function.result, *function.parameters]))
    return [node for node in function.nodes if level is Detail.VERBOSE or node in live]


def _neighbourhood(function: Function, centre: Node) -> Sequence[Node]:
    """The nearest in either direction. It does not fan out from a node that very many share."""
    found = [centre]
    for node in found:
        for others in node.operands, function.users[node]:
            is_hub = node is not centre and (len(others) > _MOST_OPERANDS or _number(node) is not None)
            near = [] if is_hub else [x for x in dict.fromkeys(others) if x not in found][:_MOST_OPERANDS]
            found += near if node is centre else near[: max(0, _MOST_AROUND - len(found))]
    chosen = set(found)
    return [node for node in function.nodes if node in chosen]


def _number(node: Node) -> str | None:
    """The one number that a constant is, or repeats."""
    data = constant_data(node)
    return None if data is None or data.size != 1 else str(data.reshape(())[()]).lower()


class _Tints:
    def __init__(self, colours: Colours | None) -> None:
        self._colours = colours or {}
        self._palette: dict[Hashable, str] = {}

    def of(self, node: Node) -> str | None:
        given = self._colours
        value = given(node) if callable(given) else given.get(node)
        if value is None or value is False:
            return None
        if isinstance(value, str) and _COLOUR.fullmatch(value):
            return value
        return self._palette.setdefault(value, PALETTE[len(self._palette) % len(PALETTE)])


class _Flow:
    """Ops are filled boxes, and the values between them are outlines."""

    def __init__(
        self,
        dot: Dot,
        function: Function,
        nodes: Sequence[Node],
        level: Detail,
        tint: _Tints,
        lineage: Lineage,
        centre: Node | None = None,
    ) -> None:
        self.dot, self.function, self.level, self.tint = dot, function, level, tint
        self.lineage, self.centre, self.shown = lineage, centre, set(nodes)
        result = function.result
        self.packs = result.op == "tuple" and level is not Detail.VERBOSE and not centre and bool(result.operands)
        self.outputs = set(result.operands if self.packs else [result])
        self.values: dict[Node, str] = {}
        self.symbols: dict[str, str] = {}
        for node in nodes:
            if not (self._is_inline(node) or (self.packs and node is result)):
                self._draw(node)

    def _name(self, node: Node) -> str:
        return "%" + (node.name or self.function.names[node])

    def _is_inline(self, node: Node) -> bool:
        """Then it is written beside each op that uses it."""
        is_plain = self.level is not Detail.VERBOSE and node is not self.centre and node not in self.outputs
        return is_plain and _number(node) is not None

    def _draw(self, node: Node) -> None:
        op = self._op(node) if node.op != "parameter" else None
        value = self.values[node] = self._value(node)
        if op:
            self.dot.edge(op, value, weight=8)
        if hidden := len(set(self.function.users[node]) - self.shown) if self.centre else 0:
            self.dot.edge(value, self._more(f"{hidden} more user{'s' * (hidden > 1)}"), style="dotted")
        for symbol in dict.fromkeys(map(str, symbols_in(node.type))) if self._links_sizes(node) else ():
            if symbol not in self.symbols:
                label = lines(text(f"size {symbol}", 10, FAINT))
                self.symbols[symbol] = self.dot.node(label, "size", style="dashed,rounded")
            self.dot.edge(self.symbols[symbol], value, style="dotted", arrowhead="none")

    def _links_sizes(self, node: Node) -> bool:
        return self.level >= Detail.EXPLICIT and node.op == "parameter"

    def _op(self, node: Node) -> str:
        is_verbose = self.level is Detail.VERBOSE
        attributes = {
            k: v for k, v in node.attributes.items() if k != "value" and (is_verbose or not isinstance(v, Verbatim))
        }
        details = attribute_texts(attributes)[:8] if self.level >= Detail.EXPLICIT else []
        target = node.attributes.get("custom_call_target")
        heading = f"{node.op} {_number(node)}" if not node.operands and _number(node) else node.op
        label = lines(
            text(heading, bold=True),
            *(text(x, 8, FAINT) for x in details or filter(None, [target and getattr(target, "text", target)])),
        )
        style = {"penwidth": 2.5, "color": "#4f46e5"} if node is self.centre else {"color": "#a5b4fc"}
        op = self.dot.node(label, "op", style="filled,rounded", fillcolor=self.tint.of(node) or OP_FILL, **style)
        self._operands(node, op)
        return op

    def _operands(self, node: Node, op: str) -> None:
        drawn = [(at, x) for at, x in enumerate(node.operands) if x in self.values or self._is_inline(x)]
        drawn = drawn[: _MOST_OPERANDS * 2] if self.centre else drawn
        for position, operand in drawn:
            numbered = self.level >= Detail.EXPLICIT and len(node.operands) > 1
            label = {"label": lines(text(position, 8, FAINT))} if numbered else {}
            self.dot.edge(self.values.get(operand) or self._scalar(operand), op, **label)
        if hidden := len(node.operands) - len(drawn):
            self.dot.edge(self._more(f"{hidden} more operand{'s' * (hidden > 1)}"), op, style="dotted")

    def _scalar(self, node: Node) -> str:
        source = node
        while source.operands:
            source = source.operands[0]
        named = f"{self._name(source)} = " if self.level >= Detail.EXPLICIT and source in self.function.users else ""
        return self.dot.node(lines(text(f"{named}{_number(node)}", 10, FAINT)), "scalar", shape="plain")

    def _more(self, words: str) -> str:
        return self.dot.node(lines(text(words, 8, FAINT)), "more", shape="plain")

    def _value(self, node: Node) -> str:
        type = (
            self.lineage.type_of(node) if self.level is Detail.VERBOSE else without_layouts(self.lineage.type_of(node))
        )
        label = lines(text(self._name(node), 10), "" if type is UNKNOWN else text(type, 9, FAINT), self._axes(node))
        kind = "output" if node in self.outputs else "input" if node.op == "parameter" else "value"
        styles: dict[str, dict[str, object]] = {
            "input": {"style": "filled", "fillcolor": self.tint.of(node) or INPUT_FILL, "color": "#16a34a"},
            "output": {"style": "filled", "fillcolor": OUTPUT_FILL, "color": "#e11d48", "peripheries": 2},
            "value": {"color": "#d1d5db"},
            "dead": {"style": "dashed"},
        }
        kind = "dead" if kind == "value" and not self.function.users[node] else kind
        return self.dot.node(label, kind, **styles[kind] | ({"penwidth": 2.5} if node is self.centre else {}))

    def _axes(self, node: Node) -> str:
        if self.level is Detail.COMPUTE or self.lineage.obstacle:
            return ""
        return axes_label(node, self.lineage.type_of(node), self.lineage, self.level >= Detail.EXPLICIT) or ""


def _callees(dot: Dot, module: Module, nodes: Sequence[Node], tint: _Tints, lineage: Lineage) -> None:
    room = _MOST_DRAWN - len(nodes)
    for callee in dict.fromkeys(callee for node in nodes for callee in callees_of(node, module)):
        if callee is not module.entry and (room := room - len(callee.nodes)) >= 0:
            with dot.cluster(f"@{callee.name}"):
                _Flow(dot, callee, callee.nodes, Detail.VERBOSE, tint, lineage)
