"""`match` and `find`: trying a pattern on one subject or on a whole module. A match and a miss are both values."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from textwrap import indent
from typing import Any, Literal

from tensorglass.ir.caching import cached_property
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import printable
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.matching.faults import Assessment, Fault
from tensorglass.matching.patterns import Pattern, Test, Users, as_pattern
from tensorglass.matching.phrases import brief


@dataclass(slots=True)
class Match:
    """A successful match. `match["a"]` is what `$a` captured."""

    node: Any
    """What was matched."""
    captures: Mapping[str, Any]
    function: Function | None = None

    def __getitem__(self, name: str) -> Any:
        return self.captures[name]

    def __contains__(self, name: str) -> bool:
        return name in self.captures

    def __str__(self) -> str:
        bindings = [f"${name}={brief(value)}" for name, value in self.captures.items()]
        return " ".join([brief(self.node), *bindings])

    def __repr__(self) -> str:
        return f"<Match {self}>"


@dataclass(frozen=True)
class Miss:
    """A failed match, which is false. `str()` explains it. The reasons are only worked out when asked for."""

    pattern: Pattern
    node: Any
    _users: Users

    def __bool__(self) -> Literal[False]:
        return False

    @cached_property
    def _assessment(self) -> Assessment:
        if self.node is None:
            present = Test("", "", f"a {self.pattern.noun or 'node'}", bool, str)
            return Assessment(0, (Fault(present, None, None),), {})
        return self.pattern.assess(self.node, {}, self._users, None)

    @property
    def reason(self) -> str:
        """What differs in the alternative that came closest, on one line."""
        return printable("; ".join(fault.reason for fault in self._assessment.nearest()))

    def __str__(self) -> str:
        heading = printable(f"{brief(self.node)} does not match {self.pattern}:")
        return f"{heading}\n{indent(str(self._assessment), '  ')}"

    def __repr__(self) -> str:
        return f"<Miss: {self.reason}>"


def functions_of(target: Any) -> list[Function]:
    """The functions that a search of a module or of one function covers."""
    if isinstance(target, Module):
        return list(target.functions.values())
    if isinstance(target, Function):
        return [target]
    raise Error(f"expected a module or a function, not {type(target).__name__}; load and parse make one")


def users_in(function: Function) -> Users:
    """The lookup of users in one function. Its index is built only if a pattern asks."""
    return lambda node: function.users[node]


def users_within(within: Module | Function | None) -> Users:
    """The lookup of users for a node whose function is not known. It raises if `within` lacks the node."""

    def users(node: Node) -> Iterable[Node]:
        if within:
            for function in functions_of(within):
                if node in function.users:
                    return function.users[node]
        raise Error(f"the users of {brief(node)} are not known: give its module or function as within=", node.location)

    return users


def match(
    pattern: Pattern | str, subject: Any, within: Module | Function | None = None, *, capture: bool = True
) -> Match | Miss:
    """Try a pattern on a node, a type or a layout, or on the result of a function or a module.

    `within` is where to look for users, if the pattern asks about them. Without `capture`, the match
    keeps no captures, though a name that is used twice must still agree.
    """
    if isinstance(subject, Module | Function):
        within = subject
        function = subject.entry if isinstance(subject, Module) else subject
        subject = function.result
    pattern = as_pattern(pattern)
    users = users_within(within)
    if subject is not None:
        with _deep_patterns_refused():
            for captures in pattern.solve(subject, {}, users):
                return Match(subject, captures if capture else {})
    return Miss(pattern, subject, users)


def find(pattern: Pattern | str, target: Module | Function) -> list[Match]:
    """The first match at each node that fits, in the order of the functions and of their nodes."""
    pattern = as_pattern(pattern)
    solve = pattern.solve
    matches = []
    with _deep_patterns_refused():
        for function in functions_of(target):
            users = users_in(function)
            for node in candidates(pattern, function):
                for captures in solve(node, {}, users):
                    matches.append(Match(node, captures, function))
                    break
    return matches


def candidates(pattern: Pattern, function: Function) -> Iterable[Node]:
    """The nodes whose op does not rule out a match."""
    ops = pattern.ops
    if ops is None:
        return function.nodes
    return [node for node in function.nodes if node.op in ops]


@contextmanager
def _deep_patterns_refused() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise Error("this pattern is nested too deeply") from None
