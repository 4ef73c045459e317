"""What a builder hands out: values, global functions, and the constructors of data types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from tensorglass.frontend.operands import mistake
from tensorglass.frontend.operators import Operators
from tensorglass.ir.attributes import Reference
from tensorglass.ir.locations import Location
from tensorglass.ir.nodes import Node
from tensorglass.ir.scopes import Body
from tensorglass.ir.types import UNKNOWN, Type

if TYPE_CHECKING:
    from tensorglass.frontend.builder import Builder


class OpenChoice(NamedTuple):
    """An `if` or a `match` that has not yet had all its branches."""

    value: Value
    subject: Node
    branches: dict[str, Body]

    @property
    def is_if(self) -> bool:
        return "then" in self.branches


@dataclass(eq=False)
class OpenBlock:
    """A function, a branch or a case while it is being built."""

    owner: str
    """The global function that it is part of."""
    what: str
    """How errors name it: "function @main", "function" for a closure, "branch" or "case"."""
    outer: OpenBlock | None
    """The enclosing block, whose values it may use. A global function has none."""
    location: Location | None
    returns: Type = UNKNOWN
    parameters: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    result: Node | None = None
    unfinished: OpenChoice | None = None

    @property
    def depth(self) -> int:
        return self.outer.depth + 1 if self.outer else 0

    def sees(self, other: OpenBlock) -> bool:
        """Whether the values of another block can be used in this one."""
        return other is self or (self.outer is not None and self.outer.sees(other))

    def need_finished(self) -> None:
        """Refuse a statement in the middle of an `if` or a `match`."""
        if self.unfinished:
            raise mistake("after if_ must come else_, and inside match only case")

    def body(self) -> Body:
        """The finished block. Without a `ret`, its result is the `if` or the `match` that it ends in."""
        self.need_finished()
        result = self.result
        if result is None and self.nodes and self.nodes[-1].op in ("if", "match"):
            result = self.nodes[-1]
        if result is None:
            raise mistake(f"the {self.what} has no result; ret gives it one").at(self.location)
        return Body(self.parameters, self.nodes, result, self.location, self.returns)


class Value(Operators):
    """A value in a program that is being built. It has operators, and one that is a function can be called."""

    def __init__(self, builder: Builder, scope: OpenBlock, node: Node | None = None) -> None:
        self._builder, self._scope, self._node = builder, scope, node

    @property
    def node(self) -> Node:
        if self._node is None:
            raise mistake("this value is used before its block has ended; only a named function can call itself")
        return self._node

    def __str__(self) -> str:
        return str(self.node)

    def __repr__(self) -> str:
        return f"<Value {self._node or 'unfinished'}>"

    def __call__(self, *arguments: Any) -> Value:
        return self._builder._make("apply", [self, *arguments], {})

    def __bool__(self) -> NoReturn:
        raise mistake("a value is not known while the program is built; if_ branches on it")

    def __iter__(self) -> NoReturn:
        raise mistake("a value has no length while the program is built; take its parts as value[0], value[1]")

    def _apply(self, op: str, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        return self._builder._make(op, operands, attributes)

    def _outranks(self) -> bool:
        return True


@dataclass(frozen=True)
class Global:
    """A function of the module. Call it, or pass it as a value."""

    _builder: Builder
    name: str

    def __repr__(self) -> str:
        return f"@{self.name}"

    def __call__(self, *arguments: Any) -> Value:
        return self._builder._make("call", arguments, {"to_apply": Reference(self.name)})


@dataclass(frozen=True)
class Constructor:
    """A constructor of a data type. Call it with its fields."""

    _builder: Builder
    name: str
    arity: int

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *fields: Any) -> Value:
        return self._builder._make("construct", fields, {"constructor": self.name})
