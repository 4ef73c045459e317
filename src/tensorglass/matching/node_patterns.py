"""Patterns on nodes: their ops, operands, attributes, constant values and users."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from tensorglass.formats.tg.spelling import name_text, string, value_text
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.nodes import Node
from tensorglass.matching.faults import Assessment, Captures, Fault, Place, closeness
from tensorglass.matching.hlo_values import interpreted
from tensorglass.matching.lists import ListPattern, item_text
from tensorglass.matching.patterns import (
    ANYTHING,
    MISSING,
    AllOf,
    Pattern,
    Precedence,
    Projection,
    Test,
    Users,
    as_pattern,
    has_solution,
    solve_any,
)
from tensorglass.matching.phrases import brief, shown, suggestion
from tensorglass.matching.type_patterns import require_count
from tensorglass.matching.value_patterns import constant_data, describe_data, is_everywhere, value
from tensorglass.primitives import OPS
from tensorglass.primitives.attributes import REQUIRED
from tensorglass.primitives.opaque import OPAQUE_OPS
from tensorglass.tracing import SURFACE

KNOWN_OPS = frozenset([*OPS, *OPAQUE_OPS, *SURFACE, "literal"])
COMPARISONS = {direction.lower(): direction for direction in ("EQ", "NE", "LT", "LE", "GT", "GE")}
"""The shorthands for `compare`, each with its direction."""
PASSED_BY_DEFAULT = ("bitcast", "convert", "copy", "reshape")
"""The ops that `through` looks past, unless it is given others."""


def _node_test(text: str, wanted: str, holds: Callable[[Node], object], found: Callable[[Node], str]) -> Test:
    """A test that fails on whatever is not a node, so that `holds` and `found` see only nodes."""

    def holds_of(subject: Any) -> object:
        return isinstance(subject, Node) and holds(subject)

    def found_in(subject: Any) -> str:
        return found(subject) if isinstance(subject, Node) else "what is not a node"

    return Test(text, "node", wanted, holds_of, found_in)


def named(name: str) -> Pattern:
    """Match a node by its name, with or without the `%`."""
    name = str(name).removeprefix("%")
    text = f"%{name_text(name)}"
    return _node_test(text, f"the name %{name}", lambda node: node.name == name, lambda _: "another")


def is_node(node: Node) -> Pattern:
    """Match this very node, by identity."""
    if not isinstance(node, Node):
        raise Error(f"is_node takes a node, not {type(node).__name__}")
    text = shown(node)
    return _node_test(f"<{text}>", f"the identity of {text}", lambda other: other is node, lambda _: "another")


# Ops, operands and attributes


def has_op(name: str) -> Pattern:
    """Match a node by its op alone."""
    text = name if name in KNOWN_OPS else f"op({string(name)})"
    return _HasOp(text, name)


class _HasOp(Test):
    """The test of an op. When it misses, it looks for that op behind a reshape or a convert, the commonest cause."""

    def __init__(self, text: str, name: str) -> None:
        def holds(subject: Any) -> bool:
            return getattr(subject, "op", None) == name

        def found(subject: Any) -> str:
            return getattr(subject, "op", "what is not a node")

        super().__init__(text, "node", f"the op {name}", holds, found)
        self.ops = frozenset([name])

    def behind(self, subject: Any) -> Node | None:
        """The node of the wanted op that `through` would reach from a subject of another op, if any."""
        if self.holds(subject) or getattr(subject, "op", "") not in PASSED_BY_DEFAULT:
            return None
        sources = _operand_chain(subject, lambda node: node.op in PASSED_BY_DEFAULT)
        return next(filter(self.holds, sources), None)

    def assess(self, subject: Any, captures: Captures, users: Users, place: Place | None) -> Assessment:
        if self.holds(subject):
            return Assessment(1, (), captures)
        source = self.behind(subject)
        if source is None:
            return Assessment(0, (Fault(self, subject, place),), captures)
        hint = f"behind it is the {source.op} {brief(source)}, which through(...) would reach"
        return Assessment(1, (Fault(self, subject, place, hint=hint),), captures)


def commutes(head: Pattern, attributes: Mapping[str, Pattern]) -> bool:
    """Whether every op that `head` matches is commutative. Pattern text then tries both orders by default."""
    if not head.ops:
        return False
    if head.ops == {"compare"}:
        return str(attributes.get("direction")) in ('"EQ"', '"NE"')
    primitives = [name.removeprefix("ops.") for name in head.ops]
    return all(name in OPS and OPS[name].commutative for name in primitives)


def can_swap(operands: Sequence[Pattern]) -> bool:
    """Whether a list of patterns can match exactly two operands, so that their order is a question."""
    return len(operands) >= 2 and sum(not operand.is_run for operand in operands) <= 2


class Application(AllOf):
    """`head(operands..., name=value...)`: the conjunction of an op, its attributes and its list of operands."""

    def __init__(
        self, head: Pattern, operands: Sequence[Pattern], attributes: Mapping[str, Pattern], either_order: bool
    ) -> None:
        self.head = head
        self.operands = operands
        self.attributes = attributes
        self.either_order = either_order
        parts = [head, *(attribute(name, wanted) for name, wanted in attributes.items())]
        if operands:
            operand_list = ListPattern(
                "", _operands, operands, noun="node", item="operand", item_noun="node", either_order=either_order
            )
            parts.append(operand_list)
        super().__init__(parts)
        self.noun = "node"
        self._attribute_texts = [f"{name_text(name)}={wanted}" for name, wanted in attributes.items()]
        self.text, self.precedence = self._spelling()

    def _spelling(self) -> tuple[str, Precedence]:
        head = self.head.text_at(Precedence.ATOM)
        if self.operands and self.head.text in ("parameter", "constant"):
            head = f'op("{self.head}")'  # the plain form would read back as a number or a value
        arguments = [*map(item_text, self.operands), *self._attribute_texts]
        text = f"{head}({', '.join(arguments)})"
        if len(self.operands) < 2 or self.either_order == commutes(self.head, self.attributes):
            return text, Precedence.ATOM
        keyword = "unordered" if self.either_order else "ordered"
        return f"{keyword} {text}", Precedence.PREFIXED

    def assess(self, subject: Any, captures: Captures, users: Users, place: Place | None) -> Assessment:
        assessment = super().assess(subject, captures, users, place)
        if assessment.faults and isinstance(self.head, _HasOp) and (source := self.head.behind(subject)):
            # A miss that `through` would mend is as near as the node that it would reach.
            return assessment._replace(score=super().assess(source, captures, users, None).score)
        return assessment

    def outline(self) -> tuple[str, Sequence[Pattern]]:
        labels = [self.head.text, *self._attribute_texts]
        if self.either_order:
            labels.append("in either order")
        return ", ".join(labels), self.operands


def _operands(subject: Any) -> Any:
    return subject.operands if isinstance(subject, Node) else MISSING


def applied(head: Pattern, operands: Sequence[Any], attributes: Mapping[str, Any], either_order: bool) -> Pattern:
    """Match a node that fits `head` and has these operands and attributes, which are coerced to patterns."""
    operand_patterns = list(map(as_pattern, operands))
    if either_order and not can_swap(operand_patterns):
        raise Error("only two operands can be taken in either order")
    if not (operand_patterns or attributes):
        return head
    attribute_patterns = {name: value(wanted) for name, wanted in attributes.items()}
    return Application(head, operand_patterns, attribute_patterns, either_order)


def op(name: str, /, *operands: Any, either_order: bool = False, **attributes: Any) -> Pattern:
    """Match a node of the named op, which tensorglass need not know. With no operands given, it may have any."""
    if not isinstance(name, str):
        raise Error(f"op takes a name, not {type(name).__name__}")
    for attribute_name in attributes:
        verify_attribute(name, attribute_name)
    return applied(has_op(name), operands, attributes, either_order)


def verify_attribute(op: str, name: str) -> None:
    """Refuse the misspelt name of an attribute.

    A dump may have any attribute, so a name counts as misspelt only if it is very like one of the op's own.
    """
    known = OPS[op].attributes if op in OPS else {}
    if name not in known and (advice := suggestion(name, known, 0.85)):
        raise Error(f"{op} has no attribute {name}{advice}")


def operands(*patterns: Any, either_order: bool = False) -> Pattern:
    """Match a node of any op by all of its operands."""
    return applied(ANYTHING, patterns, {}, either_order) if patterns else operand_count(0)


def operand(position: int, pattern: Any) -> Pattern:
    """Match a node by the operand at one position."""
    require_count(position, "the position of an operand")
    inner = as_pattern(pattern)

    def get(node: Any) -> Any:
        return node.operands[position] if isinstance(node, Node) and position < len(node.operands) else MISSING

    text = f"operand({position}, {inner})"
    return Projection(text, get, inner, step=f"operand {position}", noun="node", inner_noun="node")


def operand_count(count: int) -> Pattern:
    """Match a node with exactly this many operands."""
    require_count(count, "the number of operands")
    return _node_test(
        f"operand_count({count})",
        counted(count, "operand"),
        holds=lambda node: len(node.operands) == count,
        found=lambda node: str(len(node.operands)),
    )


def attribute(name: str, wanted: Any = ANYTHING) -> Pattern:
    """Match a node by one attribute. An attribute that the node leaves out has its default."""
    inner = value(wanted)

    def get(node: Any) -> Any:
        if not isinstance(node, Node):
            return MISSING
        if name in node.attributes:
            return interpreted(node.attributes[name])
        declared = OPS[node.op].attributes.get(name) if node.op in OPS else None
        if declared is None or declared.default is REQUIRED or declared.default is None:
            return MISSING
        return declared.default

    text = f"attribute({string(name)}, {inner})"
    return Projection(text, get, inner, step=f"the attribute {name}", noun="node", inner_noun="value")


# Constants


def _constant_test(name: str, description: str, has_shape: Callable[[Any], bool], number: float | None) -> Pattern:
    if not isinstance(number, int | float | None):
        raise Error(f"{name} takes a number, not {number!r}")

    def data_of(node: Node) -> Any:
        if node.operands:
            return None  # a broadcast of a scalar is not itself a scalar
        data = constant_data(node)
        return data if data is not None and has_shape(data) else None

    def holds(node: Node) -> bool:
        data = data_of(node)
        return data is not None and (number is None or is_everywhere(data, number))

    def found(node: Node) -> str:
        data = data_of(node)
        if data is not None:
            return describe_data(data)
        if node.op == "constant":
            return f"a constant of the type {node.type}"
        return f"the op {node.op}"

    if number is None:
        return _node_test(name, f"the form of {description}", holds, found)
    spelling = value_text(number)
    return _node_test(f"{name}({spelling})", f"the value {spelling}, as {description}", holds, found)


def scalar_constant(value: float | None = None) -> Pattern:
    """Match a constant of rank 0, with this value if one is given."""
    return _constant_test("scalar_constant", "a scalar constant", lambda data: not data.shape, value)


def effectively_scalar_constant(value: float | None = None) -> Pattern:
    """Match a constant of any rank that has one element, with this value if one is given."""
    description = "a constant of one element"
    return _constant_test("effectively_scalar_constant", description, lambda data: data.size == 1, value)


# Users


class _SingleUser(Pattern):
    """`one_use` or `one_user`. They differ on the `x` of `add(x, x)`, which has two uses by one user."""

    noun = "node"

    def __init__(self, what: str) -> None:
        self.text = f"one_{what}"
        self.wanted = f"exactly one {what}"
        self._allows_repeats = what == "user"

    def solve(self, subject: Any, captures: Captures, users: Users) -> Iterable[Captures]:
        if not isinstance(subject, Node):
            return ()
        # A constant may have very many users, so look no further than the answer needs.
        uses = iter(users(subject))
        first = next(uses, None)
        if first is None:
            return ()
        for user in uses:
            if user is not first or not self._allows_repeats:
                return ()
        return (captures,)

    def assess(self, subject: Any, captures: Captures, users: Users, place: Place | None) -> Assessment:
        if self.solve(subject, captures, users):
            return Assessment(1, (), captures)
        uses = []
        if isinstance(subject, Node):
            uses = list(islice(users(subject), _UseCount.MOST + 1))
        distinct_users = list(dict.fromkeys(uses))
        fault = Fault(_UseCount(self.wanted, uses), subject, place, distinct_users)
        return Assessment(0, (fault,), captures)

    def clauses(self) -> list[str]:
        return [self.wanted]


class _UseCount:
    """The expectation that a `_SingleUser` reports. It keeps the uses, which the subject alone does not tell."""

    MOST = 100

    def __init__(self, wanted: str, uses: Sequence[Node]) -> None:
        self.wanted = wanted
        self._uses = uses

    def found(self, subject: Any) -> str:
        if len(self._uses) > self.MOST:
            return f"over {self.MOST} uses"
        user_count = len(set(self._uses))
        if user_count == 1:
            return f"{len(self._uses)} uses by one user"
        return counted(user_count, "user")


def one_use() -> Pattern:
    """Match a node that is used exactly once."""
    return _SingleUser("use")


def one_user() -> Pattern:
    """Match a node with exactly one user, which may have it as several operands."""
    return _SingleUser("user")


# Looking through


def _operand_chain(node: Any, passes: Callable[[Node], object]) -> list[Any]:
    """A node, its first operand, and so on, up to and including the first that `passes` rejects."""
    chain = [node]
    while isinstance(node, Node) and node.operands and passes(node):
        node = node.operands[0]
        chain.append(node)
    return chain


class _Through(Pattern):
    """`through(inner, passed)`: a choice point with an alternative for each node along a chain of `passed` nodes."""

    noun = "node"

    def __init__(self, inner: Pattern, passed: Pattern, text: str) -> None:
        self.inner = inner
        self.passed = passed
        self.text = text
        self.parts = (inner, passed)
        self.names = inner.names
        if inner.ops is not None and passed.ops is not None:
            self.ops = inner.ops | passed.ops

    def _chain(self, subject: Any, users: Users) -> list[Any]:
        if self.passed.ops is not None and getattr(subject, "op", None) not in self.passed.ops:
            return [subject]
        return _operand_chain(subject, lambda node: has_solution(self.passed.solve(node, {}, users)))

    def solve(self, subject: Any, captures: Captures, users: Users) -> Iterable[Captures]:
        furthest_first = self._chain(subject, users)[::-1]
        return solve_any(lambda node: self.inner.solve(node, captures, users), furthest_first, may_capture=True)

    def assess(self, subject: Any, captures: Captures, users: Users, place: Place | None) -> Assessment:
        attempts: list[Assessment] = []
        for node in self._chain(subject, users):
            attempts.append(self.inner.assess(node, captures, users, place))
            place = ("operand 0", node, place)
        return max(attempts[::-1], key=closeness)  # the furthest wins a tie, as in `solve`

    def clauses(self) -> list[str]:
        return [f"a source, past any number of {self.passed}, being {self.inner.describe_as('node')}"]

    def outline(self) -> tuple[str, Sequence[Pattern]]:
        return f"through {self.passed}", [self.inner]


def through(pattern: Any, passed: Any = None) -> Pattern:
    """Look past any number of nodes that fit `passed`: by default reshapes, bitcasts, converts and copies.

    The furthest node is tried first.
    """
    inner = as_pattern(pattern)
    if passed is None:
        return _Through(inner, as_pattern(" | ".join(PASSED_BY_DEFAULT)), f"through({inner})")
    passed = as_pattern(passed)
    return _Through(inner, passed, f"through({inner}, {passed})")
