"""Building a module from Python, one statement at a time."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tensorglass.formats.tg import syntax
from tensorglass.formats.tg.parser import parse_type
from tensorglass.frontend.operands import caller, is_number, mistake, to_array, to_dtype
from tensorglass.frontend.values import Constructor, Global, OpenBlock, OpenChoice, Value
from tensorglass.ir.attributes import Reference
from tensorglass.ir.errors import Error
from tensorglass.ir.limits import MOST_NESTING
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Names, Node, parameter
from tensorglass.ir.scopes import ANY_CONSTRUCTOR, TOO_DEEP, Body, Lifter
from tensorglass.ir.types import UNKNOWN, DataType, TensorType, Type, TypeDefinition, add_definition
from tensorglass.tracing import graph

_MAIN = syntax.DEFAULT_NAME


class Builder:
    """Builds a module. Outside any `function` block it builds the function `main`.

    A type is text such as "f32[n, 3]", or a NumPy dtype for a scalar. Any may be left out, for `check` to infer.
    """

    def __init__(self) -> None:
        self._scope = self._main = OpenBlock(_MAIN, "function @main", None, caller())
        self._lifter = Lifter(Names())
        self._functions: dict[str, Function] = {}
        self._types: dict[str, TypeDefinition] = {}

    # Values

    def parameter(self, name: str, type: Any = None) -> Value:
        """The next parameter of the function that is being built."""
        if not self._scope.what.startswith("function"):
            raise mistake(f"a {self._scope.what} has no parameters")
        return self._parameter(_name(name), _type(type))

    def constant(self, value: Any, dtype: Any = None) -> Value:
        """A constant. A number without a dtype is a literal, which takes the dtype of what it meets."""
        return Value(self, self._scope, self._node_of(value if dtype is None else to_array(value, dtype)))

    def let(self, name: str, value: Any, type: Any = None) -> Value:
        """Give a value a name, and perhaps a type that it must have."""
        node = self._node_of(value)
        nodes = self._scope.nodes
        wanted = _type(type)
        # The latest node is renamed in place. Any other may have users already, so it is copied.
        is_new = nodes and nodes[-1] is node and not node.name and node is not self._scope.result
        has_other_type = node.type is not UNKNOWN and wanted not in (UNKNOWN, node.type)
        if not is_new or has_other_type:
            node = self._add(Node("copy", (node,)))
        nodes[-1] = replace(node, name=_name(name), type=node.type if wanted is UNKNOWN else wanted)
        if isinstance(value, Value) and value.node is node:
            value._node = nodes[-1]
        return Value(self, self._scope, nodes[-1])

    def tuple(self, *elements: Any) -> Value:
        """A tuple, which an index takes apart. A Python tuple is also accepted wherever a value is."""
        return self._make("tuple", elements, {})

    def ret(self, *values: Any) -> None:
        """Set the result of the function, the branch or the case that is being built. Several make a tuple."""
        if self._scope.result:
            raise mistake(f"the {self._scope.what} already has its result")
        self._scope.need_finished()
        self._scope.result = self._node_of(values[0] if len(values) == 1 else values)

    # Functions

    def declare(self, name: str) -> Global:
        """Forward-declare a global function, for mutual recursion."""
        return Global(self, _name(name))

    @contextmanager
    def function(self, name: str | Global | None = None, returns: Any = None) -> Iterator[Any]:
        """Open a function: with a name a global one, which can call itself, and without a closure."""
        if name is None:
            closure = Value(self, self._scope)
            with self._inner("function", _type(returns)) as bodies:
                yield closure
            closure._node = self._add(self._lifter.closure(self._scope.owner, bodies[0]))
            return
        function = name if isinstance(name, Global) else self.declare(name)
        if function.name in self._functions or function.name in self._lifter.functions:
            raise mistake(f"{function} is defined twice")
        self._lifter.names.take([function.name])
        with self._enter(OpenBlock(function.name, f"function {function}", None, caller(), _type(returns))) as bodies:
            yield function
        self._functions[function.name] = bodies[0].function(function.name)

    # Branches

    @contextmanager
    def if_(self, condition: Any) -> Iterator[Value]:
        """Open the branch for when a condition holds. An `else_` block must follow.

        The value is that of the branch taken, and is the result if nothing follows.
        """
        choice = Value(self, self._scope)
        subject = self._node_of(condition)
        with self._inner("branch") as bodies:
            yield choice
        self._scope.unfinished = OpenChoice(choice, subject, {"then": bodies[0]})

    @contextmanager
    def else_(self) -> Iterator[Value]:
        """The branch for when the condition of the `if_` block just before is false."""
        unfinished = self._scope.unfinished
        if not unfinished or not unfinished.is_if:
            raise mistake("else_ must come straight after an if_ block")
        choice, condition, branches = unfinished
        self._scope.unfinished = None
        with self._inner("branch") as bodies:
            yield choice
        choice._node = self._add(self._lifter.choice(self._scope.owner, condition, branches["then"], bodies[0]))

    # Algebraic data

    def data(self, head: str, /, **constructors: Sequence[Any]) -> list[Constructor]:
        """Define a type, as in `Nil, Cons = data("List['a]", Nil=[], Cons=["'a", "List['a]"])`."""
        type = _type(head)
        are_capitalised = all(re.fullmatch(syntax.CAPITALISED, name) for name in constructors)
        if not (isinstance(type, DataType) and constructors and are_capitalised):
            raise mistake("a data type needs constructors, and it and they start with capital letters")
        listed = {name: x if isinstance(x, list | tuple) else [x] for name, x in constructors.items()}
        add_definition(self._types, type, {name: tuple(map(_type, x)) for name, x in listed.items()}, caller())
        return [Constructor(self, name, len(fields)) for name, fields in listed.items()]

    @contextmanager
    def match(self, subject: Any) -> Iterator[Value]:
        """Open a match on a value of a data type, which holds only `case` blocks.

        The value is that of the case taken, and is the result if nothing follows.
        """
        scope = self._scope
        value = Value(self, scope)
        node = self._node_of(subject)
        cases: dict[str, Body] = {}
        scope.need_finished()
        scope.unfinished = OpenChoice(value, node, cases)
        try:
            yield value
        finally:
            scope.unfinished = None
        if not cases:
            raise mistake("a match needs cases")
        value._node = self._add(self._lifter.match(scope.owner, node, cases))

    @contextmanager
    def case(self, constructor: Constructor | None = None) -> Iterator[Sequence[Value]]:
        """Open the case for a constructor, and give its fields. Without one, it is the case for all that remain."""
        unfinished = self._scope.unfinished
        if not unfinished or unfinished.is_if:
            raise mistake("a case must be inside a match block")
        if not isinstance(constructor, Constructor | None):
            raise mistake(f"a case takes a constructor, not {constructor!r}")
        name, arity = (constructor.name, constructor.arity) if constructor else (ANY_CONSTRUCTOR, 0)
        if name in unfinished.branches or ANY_CONSTRUCTOR in unfinished.branches:
            raise mistake(f"the case {name} can never be reached")
        with self._enter(OpenBlock(self._scope.owner, "case", self._scope, caller())) as bodies:
            yield [self._parameter("", UNKNOWN) for _ in range(arity)]
        unfinished.branches[name] = bodies[0]

    # The result

    def build(self, entry: str | Global | None = None) -> Module:
        """The module so far, not yet checked. Its entry is by default `main`, or else the last function defined."""
        if self._scope is not self._main:
            raise mistake(f"the {self._scope.what} is still open")
        functions = dict(self._functions)
        if self._main.result or self._main.nodes or self._main.parameters or not functions:
            if _MAIN in functions:
                raise mistake("@main is defined twice: in a block, and outside all blocks")
            functions[_MAIN] = self._main.body().function(_MAIN)
        name = getattr(entry, "name", entry) or (_MAIN if _MAIN in functions else list(functions)[-1])
        if name not in functions:
            raise mistake(f"@{name} is not defined")
        return Module(_MAIN, functions | self._lifter.functions, str(name), types=dict(self._types))

    @contextmanager
    def _enter(self, scope: OpenBlock) -> Iterator[list[Body]]:
        """Build inside a block. The list that this yields gets the block's body when it ends."""
        if scope.depth > MOST_NESTING:
            raise mistake(TOO_DEEP)
        outer = self._scope
        self._scope = scope
        bodies: list[Body] = []
        try:
            yield bodies
            bodies.append(scope.body())
        finally:
            self._scope = outer

    def _inner(self, what: str, returns: Type = UNKNOWN) -> Any:
        """Like `_enter`, for a closure or a branch that is nested in the current block."""
        self._scope.need_finished()
        return self._enter(OpenBlock(self._scope.owner, what, self._scope, caller(), returns))

    def _parameter(self, name: str, type: Type) -> Value:
        parameters = self._scope.parameters
        if name and any(other.name == name for other in parameters):
            raise mistake(f"there is already a parameter %{name}")
        parameters.append(parameter(len(parameters), type, name, caller()))
        return Value(self, self._scope, parameters[-1])

    def _add(self, node: Node) -> Node:
        self._scope.need_finished()
        self._scope.nodes.append(node if node.location else replace(node, location=caller()))
        return self._scope.nodes[-1]

    def _make(self, op: str, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Value:
        node = Node(op, tuple(map(self._node_of, operands)), attributes, location=caller())
        return Value(self, self._scope, self._add(node))

    def _node_of(self, value: Any) -> Node:
        """The node for anything that may be an operand. One that is not yet a `Value` is added to the block."""
        if isinstance(value, Value):
            if not self._scope.sees(value._scope):
                raise mistake(f"this value belongs to the {value._scope.what} at {value._scope.location}, not here")
            return value.node
        if is_number(value):
            return self._add(Node("literal", (), {"value": value}))
        if isinstance(value, Global):
            return self._add(Node("closure", (), {"function": Reference(value.name)}))
        if isinstance(value, Constructor):
            return value().node
        if isinstance(value, tuple):
            return self.tuple(*value).node
        return self._add(graph.constant(to_array(value)))


def _name(name: Any) -> str:
    if not (isinstance(name, str) and name):
        raise mistake(f"a name is text that is not empty, not {name!r}")
    return name


def _type(type: Any) -> Type:
    if type is None or isinstance(type, Type):
        return type or UNKNOWN
    try:
        return parse_type(type) if isinstance(type, str) else TensorType(to_dtype(type))
    except Error as error:
        raise mistake(f"{type!r} is not a type: {error.message}") from None
