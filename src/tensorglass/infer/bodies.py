"""One function while its types are being inferred."""

from collections.abc import Iterator
from dataclasses import replace

from tensorglass.infer.checker import verify_written
from tensorglass.infer.solver import Relation, Sizes, Solver
from tensorglass.infer.variables import FAILED, Unknown, Variable, follow
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.specialisation import specialise_type
from tensorglass.ir.types import UNKNOWN, FunctionType, Type, TypeVariable, map_leaves
from tensorglass.tracing.surface import default_dtype


class Body:
    """A type for each node, and the relations between them."""

    def __init__(self, function: Function, solver: Solver, sizes: Sizes) -> None:
        self.function, self.solver, self.sizes = function, solver, sizes
        self._written: dict[Type, Variable] = {}
        self.types = {node: self._variable(node.type, node) for node in function.nodes}
        self.type = FunctionType(tuple(self.types[node] for node in function.parameters), self.types[function.result])
        self.relations: dict[Node, Relation] = {}

    def _variable(self, written: Type, node: Node) -> Type:
        if written is UNKNOWN:
            return Variable()
        try:
            verify_written(written, self.solver.module)
        except Error as error:
            self.solver.errors.append(Error(f"type error: {error.message}", node.location))
            return FAILED
        return Variable(map_leaves(specialise_type(written, self.sizes), self._named), node)

    def _named(self, type: Type) -> Type:
        return self._written.setdefault(type, Variable()) if isinstance(type, TypeVariable) else type

    def relate(self) -> None:
        function = self.function
        if function.returns is not UNKNOWN:
            signature = Node("signature", name=f"@{function.name}", location=function.location)
            self.need(self.type.result, self._variable(function.returns, signature), "its result")
        for node in (node for node in function.nodes if node.op != "parameter"):
            if node.op == "literal" and not self._mark_literal(node):
                continue
            operands = tuple(self.types[operand] for operand in node.operands)
            self.relations[node] = Relation(node, operands, self.types[node], self.sizes)
            self.solver.add(self.relations[node])
            self.solver.solve()  # in the order of the text, so that an error is found where it was made

    def _mark_literal(self, node: Node) -> bool:
        number, type = node.attributes.get("value"), follow(self.types[node])[0]
        if node.operands or not isinstance(number, int | float):
            self.solver.errors.append(Error("type error: a literal is just one number", node.location))
            return False
        if isinstance(type, Variable):
            marked = Variable()
            marked.default = default_dtype(number)
            self.solver.unify(marked, type)
        return True

    def need(self, actual: Type, expected: Type, what: str) -> None:
        try:
            self.solver.need(actual, expected, f"@{self.function.name} needs {what}")
        except Error as error:
            self.solver.errors.append(Error(f"type error: {error.message}", self.function.location, error.notes))

    def unknowns(self) -> Iterator[Unknown]:
        """In the types of its nodes, and in the sizes that it gives to other functions."""
        for type in self.types.values():
            yield from self.solver.unknowns(type)
        for relation in self.relations.values():
            for type, sizes in (relation.uses or {}).values():
                yield from self.solver.unknowns(type)
                yield from (symbol for size in sizes.values() for symbol in self.solver.open_in(size))


def with_direct_calls(function: Function) -> Function:
    """A closure that is applied where it is made becomes a call, which may be generic and can be inlined."""
    if not any(node.op == "closure" for node in function.nodes):
        return function
    new: dict[Node, Node] = {}
    for node in function.nodes:
        new[node] = node.with_operands(new[operand] for operand in node.operands)
        match node.op, new[node].operands:
            case "apply", (Node("closure", captured, {"function": callee}) as closure, *arguments):
                if closure.type is UNKNOWN:
                    new[node] = replace(
                        node, op="call", operands=(*captured, *arguments), attributes={"to_apply": callee}
                    )
    used = {operand for node in new.values() for operand in node.operands} | {new[function.result]}
    nodes = tuple(x for x in new.values() if x.op != "closure" or x in used or x.type is not UNKNOWN)
    return replace(function, nodes=nodes, result=new[function.result])
