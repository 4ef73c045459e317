"""Lambda lifting: text and the builder have nested scopes, and the IR does not.

Each branch, case or closure becomes a local function. Its free variables become the first parameters of that function,
and operands of the node that refers to it. So every pass sees flat functions, and the printer puts the nesting back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorglass.ir.attributes import Reference
from tensorglass.ir.limits import MOST_NESTING
from tensorglass.ir.locations import Location
from tensorglass.ir.nodes import Function, Names, Node, parameter
from tensorglass.ir.types import UNKNOWN, Type

NESTING_OPS = ("closure", "if", "match")
"""The ops whose functions are written in place, as nested scopes."""
ANY_CONSTRUCTOR = "_"
"""The wildcard case of a `match`."""
TOO_DEEP = f"branches, cases and closures can be nested only {MOST_NESTING} deep"


@dataclass(frozen=True)
class Body:
    """A scope before lifting. Unlike a `Function`, it may use nodes of the scopes around it."""

    parameters: Sequence[Node]
    nodes: Sequence[Node]
    """Its nodes in topological order, without the parameters."""
    result: Node
    location: Location | None = None
    returns: Type = UNKNOWN

    def captures(self) -> list[Node]:
        """The free variables: nodes of outer scopes, once for each use."""
        own = {*self.parameters, *self.nodes}
        used = [operand for node in self.nodes for operand in node.operands] + [self.result]
        return [node for node in used if node not in own]

    def function(
        self, name: str, captured: Sequence[Node] = (), *, is_local: bool = False, is_typed: bool = False
    ) -> Function:
        """The scope as a closed function, with a leading parameter for each `captured` node.

        Those parameters are left for inference to type, unless `is_typed`.
        """
        new: dict[Node, Node] = {}
        for number, node in enumerate(captured):
            type = node.type if is_typed else UNKNOWN
            new[node] = parameter(number, type, node.name, node.location)
        for number, node in enumerate(self.parameters, start=len(new)):
            new[node] = replace(node, attributes={"number": number})
        parameters = tuple(new.values())

        for node in self.nodes:
            new[node] = node.with_operands(new[operand] for operand in node.operands)
        nodes = tuple(new.values())
        return Function(name, parameters, nodes, new[self.result], {}, self.location, self.returns, is_local)


@dataclass
class Lifter:
    """A builder of `closure`, `if` and `match` nodes, which lifts their scopes and collects the local functions.

    Each is named after the `owner` function that it was written in, as in `main.then`.
    """

    names: Names
    functions: dict[str, Function] = field(default_factory=dict)

    def closure(self, owner: str, body: Body) -> Node:
        """A `closure` node, whose operands are what `body` captures."""
        captured, references = self._lift(owner, {"fn": body})
        return Node("closure", captured, {"function": references["fn"]}, location=body.location)

    def choice(self, owner: str, condition: Node, then: Body, otherwise: Body) -> Node:
        """An `if` node, whose operands are the condition and what either branch captures."""
        captured, references = self._lift(owner, {"then": then, "else": otherwise})
        return Node("if", (condition, *captured), references, location=then.location)

    def match(self, owner: str, subject: Node, cases: Mapping[str, Body]) -> Node:
        """A `match` node, with a case for each constructor's name."""
        captured, references = self._lift(owner, cases)
        return Node("match", (subject, *captured), {"cases": references})

    def _lift(self, owner: str, bodies: Mapping[str, Body]) -> tuple[tuple[Node, ...], dict[str, Reference]]:
        """Lift sibling scopes. Each takes what any of them captures, so that one list of operands serves all."""
        captured = tuple(dict.fromkeys(node for body in bodies.values() for node in body.captures()))
        references = {label: Reference(self.names.fresh(f"{owner}.{label}")) for label in bodies}
        for label, reference in references.items():
            self.functions[reference.name] = bodies[label].function(reference.name, captured, is_local=True)
        return captured, references
