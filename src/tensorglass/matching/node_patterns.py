"""Patterns on nodes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from tensorglass.formats.tg.spelling import name_text, string, value_text
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.nodes import Node
from tensorglass.matching.faults import Assessment, Captures, Fault, Place, brief, merit, shown, suggestion
from tensorglass.matching.hlo_values import interpreted
from tensorglass.matching.lists import Listed, items_text
from tensorglass.matching.patterns import (
    ANYTHING,
    MISSING,
    AllOf,
    Binding,
    Part,
    Pattern,
    Test,
    Users,
    as_pattern,
    solve_any,
)
from tensorglass.matching.type_patterns import need_count
from tensorglass.matching.value_patterns import constant_data, data_words, is_everywhere, value
from tensorglass.primitives import OPS
from tensorglass.primitives.attributes import REQUIRED
from tensorglass.primitives.opaque import OPAQUE_OPS
from tensorglass.tracing import SURFACE

KNOWN_OPS = frozenset([*OPS, *OPAQUE_OPS, *SURFACE, "literal"])
COMPARISONS = {direction.lower(): direction for direction in ("EQ", "NE", "LT", "LE", "GT", "GE")}
"""The shorthands for `compare`, each with its direction."""
PASSED_BY_DEFAULT = ("bitcast", "convert", "copy", "reshape")


def _node_test(text: str, wanted: str, holds: Callable[[Node], object], found: Callable[[Node], str]) -> Test:
    def found_in(subject: Any) -> str:
        return found(subject) if isinstance(subject, Node) else "what is not a node"

    return Test(text, "node", wanted, lambda x: isinstance(x, Node) and holds(x), found_in)


def named(name: str) -> Pattern:
    name = str(name).removeprefix("%")
    return _node_test(f"%{name_text(name)}", f"the name %{name}", lambda x: x.name == name, lambda x: "another")


def is_node(node: Node) -> Pattern:
    """This very node."""
    if not isinstance(node, Node):
        raise Error(f"is_node takes a node, not {type(node).__name__}")
    return _node_test(f"<{shown(node)}>", f"the identity of {shown(node)}", lambda x: x is node, lambda x: "another")


# Ops, operands and attributes


def has_op(name: str) -> Pattern:
    text = name if name in KNOWN_OPS else f"op({string(name)})"
    return _HasOp(text, name)


class _HasOp(Test):
    def __init__(self, text: str, name: str) -> None:
        def holds(subject: Any) -> bool:
            return getattr(subject, "op", None) == name

        super().__init__(text, "node", f"the op {name}", holds, lambda x: getattr(x, "op", "what is not a node"))
        self.ops = frozenset([name])

    def behind(self, subject: Any) -> Node | None:
        """A reshape or a convert in between is the commonest reason for a miss."""
        if self.holds(subject) or getattr(subject, "op", "") not in PASSED_BY_DEFAULT:
            return None
        return next(filter(self.holds, _chain(subject, lambda x: x.op in PASSED_BY_DEFAULT)), None)

    def assess(self, subject: Any, captures: Captures, users: Users, place: Place | None) -> Assessment:
        if self.holds(subject):
            return Assessment(1, (), captures)
        source = self.behind(subject)
        hint = f"behind it is the {source.op} {brief(source)}, which through(...) would reach" if source else ""
        return Assessment(bool(source), (Fault(self, subject, place, hint=hint),), captures)


def commutes(head: Pattern, attributes: Mapping[str, Pattern]) -> bool:
    """Whether text takes the operands in either order without being asked."""
    if head.ops == frozenset(["compare"]):
        return str(attributes.get("direction")) in ('"EQ"', '"NE"')
    primitives = [name.removeprefix("ops.") for name in head.ops or [""]]
    return all(name in OPS and OPS[name].commutative for name in primitives)


class Applied(AllOf):
    """`head(operands..., name=value...)`."""

    def __init__(
        self, head: Pattern, operands: Sequence[Pattern], attributes: Mapping[str, Pattern], either_order: bool
    ) -> None:
        self.head, self.operands, self.attributes, self.either_order = head, operands, attributes, either_order
        listed = Listed(
            "", _operands, operands, noun="node", item="operand", item_noun="node", either_order=either_order
        )
        super().__init__([head, *(attribute(*x) for x in attributes.items()), *[listed] * bool(operands)])
        self._settings = [f"{name_text(name)}={x}" for name, x in attributes.items()]
        is_usual = len(operands) < 2 or either_order == commutes(head, attributes)
        keyword = "" if is_usual else "unordered " if either_order else "ordered "
        is_special = operands and head.text in ("parameter", "constant")
        start = f'op("{head}")' if is_special else head.within(Binding.ATOM)
        self.text = f"{keyword}{start}({', '.join(items_text(operands) + self._settings)})"
        self.binding, self.noun = Binding.ATOM if is_usual else Binding.PREFIXED, "node"

    def assess(self, subject: Any, captures: Captures, users: Users, place: Place | None) -> Assessment:
        plain = super().assess(subject, captures, users, place)
        source = self.head.behind(subject) if plain.faults and isinstance(self.head, _HasOp) else None
        return plain._replace(score=super().assess(source, captures, users, None).score) if source else plain

    def outline(self) -> tuple[str, Sequence[Pattern]]:
        return ", ".join([self.head.text, *self._settings, *["in either order"] * self.either_order]), self.operands


def _operands(subject: Any) -> Any:
    return subject.operands if isinstance(subject, Node) else MISSING


def applied(head: Pattern, operands: Sequence[Any], attributes: Mapping[str, Any], either_order: bool) -> Pattern:
    parts = list(map(as_pattern, operands))
    if either_order and (len(parts) < 2 or sum(not part.is_run for part in parts) > 2):
        raise Error("only two operands can be taken in either order")
    if not (parts or attributes):
        return head
    return Applied(head, parts, {name: value(x) for name, x in attributes.items()}, either_order)


def op(name: str, /, *operands: Any, either_order: bool = False, **attributes: Any) -> Pattern:
    """A node of any op, even one that tensorglass does not know. With no operands given, it may have any."""
    if not isinstance(name, str):
        raise Error(f"op takes a name, not {type(name).__name__}")
    for attribute_name in attributes:
        verify_attribute(name, attribute_name)
    return applied(has_op(name), operands, attributes, either_order)


def verify_attribute(op: str, name: str) -> None:
    """Refuse a misspelt name. A dump may have any attribute, so it must be very like one of the op's own."""
    known = OPS[op].attributes if op in OPS else {}
    if name not in known and (advice := suggestion(name, known, 0.85)):
        raise Error(f"{op} has no attribute {name}{advice}")


def operands(*patterns: Any, either_order: bool = False) -> Pattern:
    """All the operands of a node of any op."""
    return applied(ANYTHING, patterns, {}, either_order) if patterns else operand_count(0)


def operand(position: int, pattern: Any) -> Pattern:
    need_count(position, "the position of an operand")
    inner = as_pattern(pattern)

    def get(node: Any) -> Any:
        return node.operands[position] if isinstance(node, Node) and position < len(node.operands) else MISSING

    return Part(f"operand({position}, {inner})", f"operand {position}", ("node", "node"), get, inner)


def operand_count(count: int) -> Pattern:
    need_count(count, "the number of operands")
    text, wanted = f"operand_count({count})", counted(count, "operand")
    return _node_test(text, wanted, lambda x: len(x.operands) == count, lambda x: str(len(x.operands)))


def attribute(name: str, wanted: Any = ANYTHING) -> Pattern:
    """One that is left out has its default."""
    inner = value(wanted)

    def get(node: Any) -> Any:
        if not isinstance(node, Node):
            return MISSING
        if name in node.attributes:
            return interpreted(node.attributes[name])
        known = OPS[node.op].attributes.get(name) if node.op in OPS else None
        return MISSING if known is None or known.default is REQUIRED or known.default is None else known.default

    return Part(f"attribute({string(name)}, {inner})", f"the attribute {name}", ("node", "value"), get, inner)


# Constants


def _constant_test(name: str, words: str, fits: Callable[[Any], bool], number: float | None) -> Pattern:
    if not isinstance(number, int | float | None):
        raise Error(f"{name} takes a number, not {number!r}")

    def data_of(node: Node) -> Any:
        data = constant_data(node) if not node.operands else None
        return data if data is not None and fits(data) else None

    def holds(node: Node) -> bool:
        return (data := data_of(node)) is not None and (number is None or is_everywhere(data, number))

    def found(node: Node) -> str:
        if (data := data_of(node)) is not None:
            return data_words(data)
        return f"a constant of the type {node.type}" if node.op == "constant" else f"the op {node.op}"

    if number is None:
        return _node_test(name, f"the form of {words}", holds, found)
    return _node_test(f"{name}({value_text(number)})", f"the value {value_text(number)}, as {words}", holds, found)


def scalar_constant(value: float | None = None) -> Pattern:
    return _constant_test("scalar_constant", "a scalar constant", lambda data: not data.shape, value)


def effectively_scalar_constant(value: float | None = None) -> Pattern:
    """Of any rank, but with one element."""
    return _constant_test("effectively_scalar_constant", "a constant of one element", lambda x: x.size == 1, value)


# Users


class _Alone(Pattern):
    noun = "node"

    def __init__(self, what: str) -> None:
        self.text, self.wanted, self._counts_uses = f"one_{what}", f"exactly one {what}", what == "use"

    def solve(self, subject: Any, captures: Captures, users: Users) -> Iterable[Captures]:
        """It looks no further than it must, since a constant may have very many users."""
        uses = iter(users(subject) if isinstance(subject, Node) else ())
        first = next(uses, None)
        return (captures,) if first and all(user is first and not self._counts_uses for user in uses) else ()

    def assess(self, subject: Any, captures: Captures, users: Users, place: Place | None) -> Assessment:
        if self.solve(subject, captures, users):
            return Assessment(1, (), captures)
        uses = list(islice(users(subject), _Uses.MOST + 1) if isinstance(subject, Node) else ())
        return Assessment(0, (Fault(_Uses(self.wanted, uses), subject, place, list(dict.fromkeys(uses))),), captures)

    def clauses(self) -> list[str]:
        return [self.wanted]


class _Uses:
    MOST = 100

    def __init__(self, wanted: str, uses: Sequence[Node]) -> None:
        self.wanted, self._uses = wanted, uses

    def found(self, subject: Any) -> str:
        if len(self._uses) > self.MOST:
            return f"over {self.MOST} uses"
        count = len(set(self._uses))
        return f"{len(self._uses)} uses by one user" if count == 1 else counted(count, "user")


def one_use() -> Pattern:
    return _Alone("use")


def one_user() -> Pattern:
    """That user may have it as several operands."""
    return _Alone("user")


# Looking through


def _chain(node: Any, passes: Callable[[Node], object]) -> list[Any]:
    chain = [node]
    while isinstance(chain[-1], Node) and chain[-1].operands and passes(chain[-1]):
        chain.append(chain[-1].operands[0])
    return chain


class _Through(Pattern):
    noun = "node"

    def __init__(self, inner: Pattern, passed: Pattern, text: str) -> None:
        self.inner, self.passed, self.text, self.parts, self.names = inner, passed, text, (inner, passed), inner.names
        self.ops = None if inner.ops is None or passed.ops is None else inner.ops | passed.ops

    def _chain(self, subject: Any, users: Users) -> list[Any]:
        if self.passed.ops is not None and getattr(subject, "op", None) not in self.passed.ops:
            return [subject]
        return _chain(subject, lambda node: any(True for _ in self.passed.solve(node, {}, users)))

    def solve(self, subject: Any, captures: Captures, users: Users) -> Iterable[Captures]:
        furthest_first = self._chain(subject, users)[::-1]
        return solve_any(lambda node: self.inner.solve(node, captures, users), furthest_first, may_differ=True)

    def assess(self, subject: Any, captures: Captures, users: Users, place: Place | None) -> Assessment:
        attempts: list[Assessment] = []
        for node in self._chain(subject, users):
            attempts.append(self.inner.assess(node, captures, users, place))
            place = "operand 0", node, place
        return max(attempts[::-1], key=merit)

    def clauses(self) -> list[str]:
        return [f"a source, past any number of {self.passed}, being {self.inner.words('node')}"]

    def outline(self) -> tuple[str, Sequence[Pattern]]:
        return f"through {self.passed}", [self.inner]


def through(pattern: Any, passed: Any = None) -> Pattern:
    """Look past any number of nodes that fit `passed`: by default reshapes, bitcasts, converts and copies.

    The furthest node is tried first.
    """
    inner, over = as_pattern(pattern), as_pattern(" | ".join(PASSED_BY_DEFAULT) if passed is None else passed)
    return _Through(inner, over, f"through({inner})" if passed is None else f"through({inner}, {over})")
