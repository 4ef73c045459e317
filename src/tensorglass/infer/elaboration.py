"""Elaboration: from inferred functions to monomorphic ones, made of typed primitives.

Monomorphisation starts from the functions that are not generic. Each use of a generic function requests
an instance, which is inferred again at the type and the sizes of that use, and may request others in turn.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tensorglass.infer.bodies import FunctionBody
from tensorglass.infer.inference import Inference, default_literals
from tensorglass.infer.solver import Sizes
from tensorglass.infer.unification import Unknown, Variable, representative, written_name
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
    """The monomorphised module, and the names of the generic functions, which it keeps as they were written."""
    return _Elaboration(Inference(module)).run()


class _Instance(NamedTuple):
    """A function to emit: its name, the function that it is made from, and what it is specialised to."""

    name: str
    source: str
    type: FunctionType | None
    """None for a function that is not generic, and so is emitted at its own type."""
    sizes: Sizes


class _Elaboration:
    """The worklist of instances, and the name of each that has been requested."""

    def __init__(self, inference: Inference) -> None:
        self.inference = inference
        self.module = inference.module
        self.solver = inference.solver
        self.names = Names()
        self.instance_names: dict[Hashable, str] = {}
        self.queue: deque[_Instance] = deque()
        self.symbols_of = cache(self._symbols_of)

    def run(self) -> tuple[Module, set[str]]:
        module = self.module
        top_level = [name for name, function in module.functions.items() if not function.is_local]
        generic = [name for name in top_level if self.inference.is_generic(name)]
        roots = [name for name in top_level if name not in generic]
        # A generic function stays in the module, and so must the local functions that it refers to.
        reached = module.callees_first(generic)
        kept = {function.name for function in reached if function.is_local or function.name in generic}
        self.names.take([*roots, *kept, *module.kernels])

        functions: dict[str, Function] = {}
        self.queue += [_Instance(name, name, None, {}) for name in roots]
        while self.queue:
            instance = self.queue.popleft()
            functions[instance.name] = self._emit_function(instance.name, self._solved_body(instance))
        functions |= {name: self.inference.with_signature(name) for name in module.functions if name in kept}
        return adopt_enclosed(replace(module, functions=functions)), kept

    def _solved_body(self, instance: _Instance) -> FunctionBody:
        """The body of an instance, with no unknown left in it."""
        solver = self.solver
        source = instance.source
        solver.cycle = self.inference.cycle_of[source]
        if instance.type is None and len(solver.cycle) == 1:
            # The first inference was at this very type, so go on from where it stopped.
            body = self.inference.bodies[source]
            solver.pending = dict.fromkeys(self.inference.unsolved[source])
        else:
            body = FunctionBody(self.module.functions[source], solver, instance.sizes)
            solver.pending = {}
            body.need(body.type, instance.type or solver.schemes[source].type, "its type")
            body.constrain()
        self._default_unknowns(body)
        raise_all(solver.errors)
        return body

    def _default_unknowns(self, body: FunctionBody) -> None:
        """Choose what nothing decides, such as the type of the elements of a list that is always empty."""
        solver = self.solver
        default_literals(solver, body.constraints.values())
        while unknowns := list(body.unknowns()):
            default_literals(solver, list(solver.pending))
            # The results of pending constraints come last, since choosing the others may yet decide them.
            results = {unknown for constraint in solver.pending for unknown in solver.unknowns(constraint.result)}
            for unknown in sorted(unknowns, key=results.__contains__):
                self._default(unknown)
                solver.solve()

    def _default(self, unknown: Unknown) -> None:
        """Bind a variable to a scalar, or an open size to the symbol that it was made from, unless it is bound."""
        if isinstance(unknown, Variable):
            variable = representative(unknown)
            if isinstance(variable, Variable):
                self.solver.unify(variable, TensorType(variable.default or dtypes.f32))
        elif self.solver.is_open(unknown):
            self.solver.bind_size(unknown, Symbol(written_name(unknown)).size)

    def _emit_function(self, name: str, body: FunctionBody) -> Function:
        function = body.function
        values: dict[Node, Node] = {}
        nodes: list[Node] = []
        for node in function.nodes:
            operands = tuple(values[operand] for operand in node.operands)
            expansion = self._emit_node(node, operands, body)
            values[node] = expansion[-1]
            nodes += expansion
        parameters = tuple(values[node] for node in function.parameters)
        result = values[function.result]
        return replace(function, name=name, parameters=parameters, nodes=tuple(nodes), result=result, returns=UNKNOWN)

    def _emit_node(self, node: Node, operands: tuple[Node, ...], body: FunctionBody) -> list[Node]:
        """The typed primitives that stand for a node. The last one is its value."""
        type = self.solver.resolve(body.types[node])
        specialised = specialise_node(node, body.sizes)
        if node.op == "literal":
            constant = literal(node.attributes["value"], type)
            return [replace(constant, name=node.name, location=node.location, origin=node.origin)]
        if node.op in SURFACE:
            template = self.solver.templates.of(specialised, [operand.type for operand in operands])
            return template.copy(operands, node)

        constraint = body.constraints.get(node)
        uses = constraint.uses if constraint else None

        def instance_name(reference: Reference) -> str:
            if not uses or reference.name not in uses:
                return reference.name  # a kernel, or a function that an unknown op refers to
            used_type, used_sizes = uses[reference.name]
            return self._request(reference.name, used_type, used_sizes)

        attributes = renaming(specialised.attributes, instance_name)
        if node.type is UNKNOWN:
            type = without_layouts(type)
        return [replace(node, operands=operands, attributes=attributes, type=type)]

    def _request(self, source: str, type: Type, sizes: Sizes) -> str:
        """The name of the instance of a function at a type and at values of its sizes. A new one is queued."""
        solver = self.solver
        type = without_layouts(solver.resolve(type))
        # Only the sizes that it mentions, and that the use changes, tell one instance from another.
        values = {}
        for symbol, size in sizes.items():
            if symbol in self.symbols_of(source):
                value = solver.resolve_size(size)
                if value != symbol.size:
                    values[symbol] = value
        if not (values or self.module.functions[source].is_local or self.inference.is_generic(source)):
            return source
        key = (source, type, frozenset(values.items()))
        if key not in self.instance_names:
            assert isinstance(type, FunctionType)
            self.instance_names[key] = self.names.fresh(source)
            self.queue.append(_Instance(self.instance_names[key], source, type, values))
        return self.instance_names[key]

    def _symbols_of(self, name: str) -> set[Atom]:
        """The symbolic sizes that are written in a function, or in any that it calls."""
        symbols: set[Atom] = set()
        for function in self.module.callees_first([name]):
            symbols.update(symbols_in(function.returns))
            for node in function.nodes:
                symbols.update(symbols_in(node.type, node.attributes))
        return symbols
