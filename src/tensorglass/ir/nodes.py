"""Graphs: immutable nodes, and functions that put them in order."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tensorglass.ir.attributes import references_in
from tensorglass.ir.caching import cached_property
from tensorglass.ir.dtypes import DType
from tensorglass.ir.locations import Location
from tensorglass.ir.origins import Origin
from tensorglass.ir.printing import printed
from tensorglass.ir.sizes import Shape
from tensorglass.ir.types import UNKNOWN, FunctionType, TensorType, Type


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One op applied to operands. Nodes compare by identity."""

    op: str
    operands: tuple[Node, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Never changed once the node exists: nodes with equal attributes may share one mapping."""
    type: Type = UNKNOWN
    name: str = ""
    location: Location | None = None
    origin: Origin | None = None
    """Where it came from. Only nodes inside the compiler have one."""

    def __str__(self) -> str:
        return printed("node", self)

    def __repr__(self) -> str:
        return f"<Node {self}>"

    @property
    def tensor(self) -> TensorType:
        """The type of a node that is known to be a tensor."""
        assert isinstance(self.type, TensorType), f"{self} is not a tensor"
        return self.type

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    def with_operands(self, operands: Iterable[Node]) -> Node:
        """The same node on other operands. It is this very node if none differs."""
        operands = tuple(operands)
        if operands == self.operands:
            return self
        return Node(self.op, operands, self.attributes, self.type, self.name, self.location, self.origin)


@dataclass(frozen=True, eq=False)
class Function:
    """A sequence of nodes in which each comes after its operands."""

    name: str
    parameters: tuple[Node, ...]
    nodes: tuple[Node, ...]
    """All of them, the parameters included."""
    result: Node
    attributes: Mapping[str, Any] = field(default_factory=dict)
    location: Location | None = None
    returns: Type = UNKNOWN
    """The result type as it was written, for `check` to verify."""
    is_local: bool = False
    """Whether it was written inside another: as a branch, a case or a closure."""

    def __str__(self) -> str:
        return printed("function", self)

    def __repr__(self) -> str:
        return f"<Function @{self.name} of {len(self.nodes)} nodes>"

    @property
    def type(self) -> FunctionType:
        result = self.returns if self.result.type is UNKNOWN else self.result.type
        return FunctionType(tuple(node.type for node in self.parameters), result)

    @property
    def body(self) -> Let | Node:
        """The function as nested lets, one for each node that was given a name, around its result."""
        body: Let | Node = self.result
        for node in reversed(self.nodes):
            if node.op != "parameter" and node.name and not node.name.isdigit():
                body = Let(node.name, node, body)
        return body

    @cached_property
    def references(self) -> Sequence[str]:
        """The names of the functions and kernels that it refers to."""
        return list(dict.fromkeys(name for node in self.nodes for name in references_in(node.attributes)))

    @cached_property
    def users(self) -> Mapping[Node, Sequence[Node]]:
        """For each node, those that have it as an operand: once for each such operand."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.operands:
                users[operand].append(node)
        return users

    @cached_property
    def names(self) -> Mapping[Node, str]:
        """A distinct name for each node, which is its own unless an earlier node has that."""
        names = Names(reserved={node.name for node in self.nodes})
        return {node: names.fresh(node.name) for node in dict.fromkeys(self.parameters + self.nodes)}

    def mapped(self, change: Callable[[Node], Node]) -> Function:
        """Put each node's `change` in its place. It is given the node with its operands already changed."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = change(node.with_operands(new[operand] for operand in node.operands))
        if all(before is after for before, after in new.items()):
            return self
        parameters = tuple(new[node] for node in self.parameters)
        return replace(self, parameters=parameters, nodes=tuple(new.values()), result=new[self.result])

    def rebuilt(self, change: Callable[[Node], Node]) -> Function:
        """Like `mapped`, but a node may become an earlier one or several, and what dies is dropped."""
        mapped = self.mapped(change)
        return self.with_body(mapped.parameters, mapped.result, mapped.nodes)

    def with_body(self, parameters: Sequence[Node], result: Node, order: Iterable[Node] = ()) -> Function:
        """A function like this one that has only what `result` needs, as far as possible in `order`."""
        needed = set(post_order([result]))
        nodes = post_order([*parameters, *(node for node in order if node in needed), result])
        return replace(self, parameters=tuple(parameters), nodes=tuple(nodes), result=result, returns=UNKNOWN)


@dataclass(frozen=True, eq=False)
class Let:
    name: str
    value: Node
    body: Let | Node
    """The next let, or the result."""

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return f"<Let {self}>"


class Names:
    """Hands out distinct names, also from those of `outer`. Those that it makes up avoid `reserved`."""

    def __init__(self, reserved: Container[str] = (), outer: Names | None = None) -> None:
        self._reserved, self._outer = reserved, outer
        self._taken: set[str] = set()
        self._next_number: dict[str, int] = dict(outer._next_number) if outer else {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken or (self._outer is not None and name in self._outer)

    def take(self, names: Iterable[str]) -> Names:
        self._taken.update(names)
        return self

    def fresh(self, wish: str) -> str:
        name = wish
        while not name or name in self or (name != wish and name in self._reserved):
            number = self._next_number.get(wish, 1 if wish else 0)
            self._next_number[wish] = number + 1
            name = f"{wish}_{number}" if wish else str(number)
        self._taken.add(name)
        return name


def parameter(number: int, type: Type, name: str = "", location: Location | None = None) -> Node:
    return Node("parameter", (), {"number": number}, type, name, location)


def post_order(roots: Iterable[Node], known: Container[Node] = ()) -> Iterator[Node]:
    """The roots and all that they depend on, operands first, leaving out what is `known`."""
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        node, operands = stack[-1]
        for operand in operands:
            if operand not in seen and operand not in known:
                seen.add(operand)
                stack.append((operand, iter(operand.operands)))
                break
        else:
            stack.pop()
            if node is not None:
                yield node
