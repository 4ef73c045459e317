"""Inferring the type of every function, callees first, and generalising over what stays unknown."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import count

from tensorglass.infer.bodies import FunctionBody, with_direct_calls
from tensorglass.infer.checker import definition_errors
from tensorglass.infer.solver import Constraint, Instantiator, Scheme, Solver
from tensorglass.infer.unification import Unknown, Variable, letter, representative
from tensorglass.ir import dtypes
from tensorglass.ir.errors import raise_all
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function
from tensorglass.ir.specialisation import symbols_in
from tensorglass.ir.types import TensorType, Type, map_leaves, types_in


class Inference:
    """The inferred types of a module. Constructing it runs the inference, and raises any type errors."""

    def __init__(self, module: Module) -> None:
        self.module = module.map_functions(with_direct_calls)
        self.solver = Solver(self.module)
        raise_all(definition_errors(module))
        self.bodies: dict[str, FunctionBody] = {}
        self.cycle_of: dict[str, set[str]] = {}
        """For each function, its strongly connected component in the call graph."""
        self.unsolved: dict[str, list[Constraint]] = {}
        """For each function, the constraints that its component left pending."""
        for functions in self.module.cycles():
            self._infer(functions)
        raise_all(self.solver.errors)

    def _infer(self, functions: Sequence[Function]) -> None:
        """Infer a group of mutually recursive functions together, and generalise each."""
        solver = self.solver
        bodies = {function.name: FunctionBody(function, solver, {}) for function in functions}
        solver.pending = {}
        solver.in_progress = {name: body.type for name, body in bodies.items()}
        for body in reversed(bodies.values()):
            body.constrain()
        if top_level := [body for body in bodies.values() if not body.function.is_local]:
            # No caller can decide the dtype of a literal that no parameter is connected to.
            parameters = [type for body in top_level for type in body.type.parameters]
            reachable = set(self._connected(parameters))
            default_literals(solver, [constraint for constraint in solver.pending if constraint not in reachable])
        for name, body in bodies.items():
            solver.schemes[name] = self._generalise(body)
            self.cycle_of[name] = set(bodies)
            self.unsolved[name] = list(solver.pending)
        self.bodies |= bodies
        solver.in_progress = {}

    def _generalise(self, body: FunctionBody) -> Scheme:
        """The scheme of a function. It is a copy, so that what is later bound in the body does not change it."""
        solver = self.solver
        symbols = (symbol for type in body.type.parameters for symbol in symbols_in(solver.resolve(type)))
        written_symbols = list(dict.fromkeys(symbol for symbol in symbols if not solver.is_open(symbol)))
        instantiator = Instantiator(solver, {})
        type = instantiator.signature(body.type)
        # Of constraints that say the same, keep the first. Otherwise calls inside calls would multiply them.
        connected = self._connected(body.type.parts)
        distinct = {self._key(constraint): constraint for constraint in reversed(connected)}
        constraints = [instantiator.constraint(constraint, None) for constraint in reversed(distinct.values())]
        return Scheme(type, constraints, written_symbols)

    def _key(self, constraint: Constraint) -> Hashable:
        types = tuple(map(self.solver.resolve, (*constraint.operands, constraint.result)))
        return constraint.node, types, tuple(constraint.sizes.items())

    def _connected(self, types: Iterable[Type]) -> list[Constraint]:
        """The pending constraints that share an unknown with some types, directly or through one another."""
        solver = self.solver

        def unknowns_in(types: Iterable[Type]) -> list[Unknown]:
            return [unknown for type in types for unknown in solver.unknowns(type)]

        unknowns_of: dict[Constraint, list[Unknown]] = {}
        constraints_on: defaultdict[Unknown, list[Constraint]] = defaultdict(list)
        for constraint in solver.pending:
            unknowns_of[constraint] = unknowns_in([*constraint.operands, constraint.result])
            for unknown in unknowns_of[constraint]:
                constraints_on[unknown].append(constraint)

        reached: set[Constraint] = set()
        frontier = unknowns_in(types)
        while frontier:
            for constraint in constraints_on.pop(frontier.pop(), ()):
                if constraint not in reached:
                    reached.add(constraint)
                    frontier += unknowns_of[constraint]
        return [constraint for constraint in solver.pending if constraint in reached]

    def is_generic(self, name: str) -> bool:
        """Whether the type of a function has unknowns for its callers to decide.

        The result of the entry does not count, since it has no caller.
        """
        type = self.solver.schemes[name].type
        parts = type.parameters if name == self.module.entry_name else type.parts
        return any(map(self.solver.has_unknowns, parts))

    def with_signature(self, name: str) -> Function:
        """A generic function as it was written, but annotated with the types of its parameters and its result."""
        solver = self.solver
        function = self.module.functions[name]
        if function.is_local:
            return function
        annotated = (*function.parameters, function.result)
        # Each unknown gets a letter that the annotations inside the function do not use.
        inner_nodes = set(function.nodes).difference(annotated)
        taken = {part for node in inner_nodes for part in types_in(node.type)}
        free_letters = (variable for variable in map(letter, count()) if variable not in taken)
        letters: defaultdict[object, Type] = defaultdict(lambda: next(free_letters))

        def annotation(type: Type) -> Type:
            resolved = solver.resolve(type, letters.__getitem__)
            # Text has no way to write an open size, so a tensor with one becomes a letter as a whole.
            return map_leaves(resolved, lambda leaf: letters[leaf] if solver.has_unknowns(leaf) else leaf)

        signature = solver.schemes[name].type
        annotations = dict(zip(annotated, map(annotation, signature.parts), strict=True))
        # `mapped` hands over copies of the nodes, in order, so their types are found by position.
        types = iter([annotations.get(node, node.type) for node in function.nodes])
        typed = function.mapped(lambda node: replace(node, type=next(types)))
        return replace(typed, returns=typed.result.type)


def default_literals(solver: Solver, constraints: Iterable[Constraint]) -> None:
    """Give each literal whose type is unknown its default dtype: floats first, since integers can follow them."""
    types = [constraint.result for constraint in constraints if constraint.node.op == "literal"]
    for dtype in dtypes.f32, dtypes.s32, dtypes.pred:
        for type in types:
            variable = representative(type)
            if isinstance(variable, Variable) and variable.default is dtype:
                solver.unify(variable, TensorType(dtype))
                solver.solve()
