"""From inferred functions to typed primitives, with a copy of each generic function for each way it is used."""

from collections import deque
from collections.abc import Hashable
from dataclasses import replace
from functools import cache

from tensorglass.infer.bodies import Body
from tensorglass.infer.inference import Inference, settle_literals
from tensorglass.infer.solver import Sizes
from tensorglass.infer.variables import Variable, follow, written_name
from tensorglass.ir import dtypes
from tensorglass.ir.attributes import Reference, renaming
from tensorglass.ir.errors import raise_all
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Names, Node
from tensorglass.ir.sizes import Atom, Symbol
from tensorglass.ir.specialisation import specialise_node, symbols_in
from tensorglass.ir.types import UNKNOWN, FunctionType, TensorType, Type, without_layouts
from tensorglass.tracing import SURFACE
from tensorglass.tracing.surface import literal
from tensorglass.tracing.templates import adopt_enclosed


def elaborate(module: Module) -> tuple[Module, set[str]]:
    """Also returns the names of the generic functions, which are kept as they were written."""
    return _Elaboration(Inference(module)).run()


class _Elaboration:
    def __init__(self, inference: Inference) -> None:
        self.inference, self.module, self.solver = inference, inference.module, inference.solver
        self.instances: dict[Hashable, str] = {}
        self.queue: deque[tuple[str, str, FunctionType | None, Sizes]] = deque()
        self.symbols_of = cache(self._symbols_of)

    def run(self) -> tuple[Module, set[str]]:
        inference, functions = self.inference, dict[str, Function]()
        generic = [name for name, x in self.module.functions.items() if inference.is_generic(name) and not x.is_local]
        roots = [name for name, x in self.module.functions.items() if not (x.is_local or name in generic)]
        kept = {x.name for x in self.module.callees_first(generic) if x.is_local or x.name in generic}
        self.names = Names().take([*roots, *kept, *self.module.kernels])
        self.queue += [(name, name, None, {}) for name in roots]
        while self.queue:
            name, source, type, sizes = self.queue.popleft()
            functions[name] = self._instance(name, self._solved_body(source, type, sizes))
        functions |= {name: inference.with_signature(name) for name in self.module.functions if name in kept}
        return adopt_enclosed(replace(self.module, functions=functions)), kept

    def _solved_body(self, source: str, type: FunctionType | None, sizes: Sizes) -> Body:
        solver, inference = self.solver, self.inference
        solver.cycle = inference.cycle_of[source]
        if type is None and len(solver.cycle) == 1:
            body, solver.pending = inference.bodies[source], dict.fromkeys(inference.unsolved[source])
        else:
            body, solver.pending = Body(self.module.functions[source], solver, sizes), {}
            body.need(body.type, type or solver.schemes[source].type, "its type")
            body.relate()
        self._settle_the_rest(body)
        raise_all(solver.errors)
        return body

    def _settle_the_rest(self, body: Body) -> None:
        """Choose what nothing decides, such as the type of the elements of a list that is always empty."""
        solver = self.solver
        settle_literals(solver, body.relations.values())
        while unknowns := list(body.unknowns()):
            settle_literals(solver, list(solver.pending))
            results = {unknown for relation in solver.pending for unknown in solver.unknowns(relation.result)}
            for unknown in sorted(unknowns, key=results.__contains__):
                if isinstance(unknown, Variable):
                    if isinstance(variable := follow(unknown)[0], Variable):
                        solver.unify(variable, TensorType(variable.default or dtypes.f32))
                elif solver.is_open(unknown):
                    solver.settle_size(unknown, Symbol(written_name(unknown)).size)
                solver.solve()

    def _instance(self, name: str, body: Body) -> Function:
        function, new, nodes = body.function, dict[Node, Node](), list[Node]()
        for node in function.nodes:
            made = self._nodes_for(node, tuple(new[operand] for operand in node.operands), body)
            new[node] = made[-1]
            nodes += made
        parameters, result = tuple(new[node] for node in function.parameters), new[function.result]
        return replace(function, name=name, parameters=parameters, nodes=tuple(nodes), result=result, returns=UNKNOWN)

    def _nodes_for(self, node: Node, operands: tuple[Node, ...], body: Body) -> list[Node]:
        type = self.solver.resolve(body.types[node])
        made = specialise_node(node, body.sizes)
        if node.op == "literal":
            constant = literal(node.attributes["value"], type)
            return [replace(constant, name=node.name, location=node.location, origin=node.origin)]
        if node.op in SURFACE:
            template = self.solver.templates.of(made, [operand.type for operand in operands])
            return template.copy(operands, node)
        uses = (body.relations[node].uses if node in body.relations else None) or {}

        def instance(reference: Reference) -> str:
            # There is no use of a kernel, or of a function that an unknown op refers to.
            return self._request(reference.name, *uses[reference.name]) if reference.name in uses else reference.name

        type = without_layouts(type) if node.type is UNKNOWN else type
        return [replace(node, operands=operands, attributes=renaming(made.attributes, instance), type=type)]

    def _request(self, source: str, type: Type, sizes: Sizes) -> str:
        """The name of the copy of a function for a type and for values of its sizes."""
        solver, function = self.solver, self.module.functions[source]
        type = without_layouts(solver.resolve(type))
        values = {symbol: solver.size(size) for symbol, size in sizes.items() if symbol in self.symbols_of(source)}
        values = {symbol: size for symbol, size in values.items() if size != symbol.size}
        if not (values or function.is_local or self.inference.is_generic(source)):
            return source
        if (key := (source, type, frozenset(values.items()))) not in self.instances:
            self.instances[key] = self.names.fresh(source)
            assert isinstance(type, FunctionType)
            self.queue.append((self.instances[key], source, type, values))
        return self.instances[key]

    def _symbols_of(self, name: str) -> set[Atom]:
        functions = list(self.module.callees_first([name]))
        written = (symbols_in(x.type, x.attributes) for function in functions for x in function.nodes)
        return set().union(*written, *(symbols_in(function.returns) for function in functions))
