"""Constraint generation: a type variable and a constraint for each node of one function."""

from collections.abc import Iterator
from dataclasses import replace

from tensorglass.infer.checker import verify_annotation
from tensorglass.infer.solver import Constraint, Sizes, Solver
from tensorglass.infer.unification import FAILED, Unknown, Variable, representative
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.specialisation import specialise_type
from tensorglass.ir.types import UNKNOWN, FunctionType, Type, TypeVariable, map_leaves
from tensorglass.tracing.surface import default_dtype


class FunctionBody:
    """A function under inference: the type of each node, and the constraints between those types."""

    def __init__(self, function: Function, solver: Solver, sizes: Sizes) -> None:
        self.function = function
        self.solver = solver
        self.sizes = sizes
        self._type_variables: dict[Type, Variable] = {}
        """The unknown for each type variable that the function writes, such as the `a` of `List[a]`."""
        self.types = {node: self._from_annotation(node.type, node) for node in function.nodes}
        parameters = tuple(self.types[node] for node in function.parameters)
        self.type = FunctionType(parameters, self.types[function.result])
        self.constraints: dict[Node, Constraint] = {}

    def _from_annotation(self, annotation: Type, node: Node) -> Type:
        """A variable for the type of a node, which is bound to its annotation if it has one."""
        if annotation is UNKNOWN:
            return Variable()
        try:
            verify_annotation(annotation, self.solver.module)
        except Error as error:
            self.solver.errors.append(Error(f"type error: {error.message}", node.location))
            return FAILED
        specialised = specialise_type(annotation, self.sizes)
        return Variable(map_leaves(specialised, self._as_unknown), source=node)

    def _as_unknown(self, type: Type) -> Type:
        if isinstance(type, TypeVariable):
            return self._type_variables.setdefault(type, Variable())
        return type

    def constrain(self) -> None:
        """Add the constraint of each node, and solve as far as possible."""
        function = self.function
        if function.returns is not UNKNOWN:
            signature = Node("signature", name=f"@{function.name}", location=function.location)
            self.need(self.type.result, self._from_annotation(function.returns, signature), "its result")
        for node in function.nodes:
            if node.op == "parameter":
                continue
            if node.op == "literal" and not self._mark_literal(node):
                continue
            operands = tuple(self.types[operand] for operand in node.operands)
            constraint = Constraint(node, operands, self.types[node], self.sizes)
            self.constraints[node] = constraint
            self.solver.add(constraint)
            self.solver.solve()  # in the order of the text, so that an error is found where it was made

    def _mark_literal(self, node: Node) -> bool:
        """Give the type of a literal its default dtype. A malformed literal is reported, and gives False."""
        number = node.attributes.get("value")
        if node.operands or not isinstance(number, int | float):
            self.solver.errors.append(Error("type error: a literal is just one number", node.location))
            return False
        type = representative(self.types[node])
        if isinstance(type, Variable):
            marked = Variable()
            marked.default = default_dtype(number)
            self.solver.unify(marked, type)
        return True

    def need(self, actual: Type, expected: Type, what: str) -> None:
        """Unify two types, or report an error at the function."""
        try:
            self.solver.need(actual, expected, f"@{self.function.name} needs {what}")
        except Error as error:
            self.solver.errors.append(Error(f"type error: {error.message}", self.function.location, error.notes))

    def unknowns(self) -> Iterator[Unknown]:
        """The unknowns in the types of its nodes, and in the types and sizes that it uses other functions at."""
        for type in self.types.values():
            yield from self.solver.unknowns(type)
        for constraint in self.constraints.values():
            for type, sizes in (constraint.uses or {}).values():
                yield from self.solver.unknowns(type)
                for size in sizes.values():
                    yield from self.solver.open_sizes_in(size)


def with_direct_calls(function: Function) -> Function:
    """Turn `apply(closure(@f, captured...), arguments...)` into `call(@f, captured..., arguments...)`.

    Unlike a closure, a call may be generic and can be inlined. A closure with a written type is left alone.
    """
    if not any(node.op == "closure" for node in function.nodes):
        return function
    rewritten: dict[Node, Node] = {}
    for node in function.nodes:
        copy = node.with_operands(rewritten[operand] for operand in node.operands)
        match copy.op, copy.operands:
            case "apply", (Node("closure", captured, {"function": callee}) as closure, *arguments):
                if closure.type is UNKNOWN:
                    operands = (*captured, *arguments)
                    copy = replace(node, op="call", operands=operands, attributes={"to_apply": callee})
        rewritten[node] = copy
    result = rewritten[function.result]
    used = {operand for node in rewritten.values() for operand in node.operands} | {result}

    def is_dead_closure(node: Node) -> bool:
        return node.op == "closure" and node.type is UNKNOWN and node not in used

    nodes = tuple(node for node in rewritten.values() if not is_dead_closure(node))
    return replace(function, nodes=nodes, result=result)
