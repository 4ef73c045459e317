"""The constraint solver. Each constraint says that a node's type follows from its operands' by the rule of its op.

A type rule is a function of known types, so a constraint is suspended until enough of them are known.
Those that a generic function leaves unsolved are part of its type scheme, and are instantiated at each call.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tensorglass.infer.checker import describe, verify_use
from tensorglass.infer.unification import FAILED, UnificationError, Unifier, Unknown, Variable, follow, representative
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, parameter
from tensorglass.ir.sizes import Atom, Size, substitute
from tensorglass.ir.specialisation import specialise_node, specialise_type
from tensorglass.ir.types import UNKNOWN, DataType, FunctionType, TensorType, TupleType, Type, TypeDefinition, types_in
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.op import Category
from tensorglass.tracing import SURFACE
from tensorglass.tracing.surface import literal
from tensorglass.tracing.templates import Templates

Sizes = Mapping[Atom, Size]
"""A substitution for symbolic sizes."""

_OPERANDS_SHOWN = 6


@dataclass(eq=False)
class Constraint:
    """The requirement that `result` is what the type rule of a node's op gives for `operands`."""

    node: Node
    operands: tuple[Type, ...]
    result: Type
    sizes: Sizes
    """What the symbols in the node stand for."""
    call: Node | None = None
    """The call that it was instantiated at, if it comes from a generic function."""
    uses: dict[str, tuple[FunctionType, Sizes]] | None = None
    """For each function that the node refers to: the type and the sizes that it is used at."""


@dataclass(frozen=True)
class Scheme:
    """The generalised type of a function. Its unknowns are quantified, subject to its constraints."""

    type: FunctionType
    constraints: Sequence[Constraint] = ()
    symbols: Sequence[Atom] = ()
    """The symbolic sizes in its parameters, which each call binds anew."""


class Instantiator:
    """Copies types and constraints, replacing each unknown with a fresh one, and always with the same one."""

    def __init__(self, unifier: Unifier, sizes: Sizes) -> None:
        self.unifier = unifier
        self.sizes = dict(sizes)
        self._variables: dict[Variable, Variable] = {}

    def type(self, type: Type) -> Type:
        """A copy of a type, which still knows the node that it was learnt from."""
        type, source = follow(type)
        if isinstance(type, Variable):
            fresh = self._variables.setdefault(type, Variable())
            fresh.default = type.default
            return fresh
        if isinstance(type, TensorType):
            self._freshen_sizes(self.unifier.unknowns(type))
            type = specialise_type(self.unifier.resolve(type), self.sizes)
        type = type.with_parts([self.type(part) for part in type.parts])
        return Variable(type, source) if source else type

    def signature(self, type: FunctionType) -> FunctionType:
        """A copy of the type of a function."""
        return FunctionType(tuple(map(self.type, type.parameters)), self.type(type.result))

    def constraint(self, constraint: Constraint, call: Node | None) -> Constraint:
        """A copy of a constraint, whose errors will mention `call`."""
        unifier = self.unifier
        for size in constraint.sizes.values():
            self._freshen_sizes(unifier.open_sizes_in(size))
        sizes = {symbol: size for symbol, size in self.sizes.items() if not unifier.is_open(symbol)}
        for symbol, size in constraint.sizes.items():
            sizes[symbol] = substitute(unifier.resolve_size(size), self.sizes)
        operands = tuple(map(self.type, constraint.operands))
        result = self.type(constraint.result)
        return Constraint(constraint.node, operands, result, sizes, call or constraint.call)

    def _freshen_sizes(self, unknowns: Iterable[Unknown]) -> None:
        for symbol in unknowns:
            if isinstance(symbol, Atom) and symbol not in self.sizes:
                self.sizes[symbol] = self.unifier.fresh_size(symbol)


class Solver(Unifier):
    """A worklist solver for the constraints of one module. It collects type errors, and goes on past them."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module = module
        self.templates = Templates()
        self.errors: list[Error] = []
        self.schemes: dict[str, Scheme] = {}
        self.in_progress: dict[str, FunctionType] = {}
        """The functions that are being inferred. Recursion is monomorphic: a call uses one at its own type."""
        self.cycle: set[str] = set()
        """The functions that are mutually recursive with the one at hand, and so share its sizes."""
        self.pending: dict[Constraint, None] = {}
        """The unsolved constraints, as an ordered set."""

    def add(self, constraint: Constraint) -> None:
        """Queue a constraint for the next `solve`."""
        self.pending[constraint] = None
        self.ready.append(constraint)

    def solve(self) -> None:
        """Apply constraints until each that is left waits for an unknown."""
        while self.ready:
            constraint = self.ready.popleft()
            if constraint not in self.pending:
                continue  # woken again after it was solved
            blockers = self._blockers(constraint)
            for unknown in blockers:
                self.wait(unknown, constraint)
            if not blockers:
                del self.pending[constraint]
                self._apply(constraint)

    def instantiate(self, function: Function, user: Constraint) -> FunctionType:
        """The type of a function at one use, with the constraints of its scheme queued. `user` records the use."""
        sizes = dict(user.sizes)
        if function.name in self.in_progress:
            type = self.in_progress[function.name]
        else:
            scheme = self.schemes[function.name]
            if user.node.op in ("call", "closure") and function.name not in self.cycle:
                sizes |= {symbol: self.fresh_size(symbol) for symbol in scheme.symbols}
            instantiator = Instantiator(self, sizes)
            type = instantiator.signature(scheme.type)
            call = None if function.is_local else (user.call or user.node)
            for constraint in scheme.constraints:
                self.add(instantiator.constraint(constraint, call))
        user.uses = {**(user.uses or {}), function.name: (type, sizes)}
        return type

    def need(self, actual: Type, expected: Type, what: str) -> None:
        """Unify two types, or raise an `Error` that starts with `what`, such as "add needs its operand"."""
        try:
            self.unify(actual, expected)
        except UnificationError as error:
            (left, left_source), (right, right_source) = error.sides
            found, wanted, left, right = self.readable(actual, expected, left, right)
            if error.is_infinite:
                cause = f"{what} to have an infinite type, in which {left} is {right}"
            else:
                cause = f"{what} to be {wanted}, but it is {found}"
            raise Error(cause, notes=_source_notes([left, right], [left_source, right_source])) from None

    # When a constraint can be applied

    def _blockers(self, constraint: Constraint) -> list[Unknown]:
        """The unknowns that a constraint must wait for, once its literals have learnt what they can."""
        op = constraint.node.op
        operands = [representative(type) for type in constraint.operands]
        if any(type is FAILED for type in operands):
            return []
        if op == "literal":
            return list(self.unknowns(constraint.result))[:1]
        if _is_structural(op):
            return [type for type in operands[: OPS[op].inspects] if isinstance(type, Variable)]
        if op in SURFACE and SURFACE[op].takes_tuples and operands and isinstance(operands[0], TupleType):
            return []
        if record := SURFACE.get(op) or OPS.get(op):
            self._promote_literals(operands[slice(*record.peers)], constraint)
        blockers = [unknown for type in constraint.operands for unknown in self.unknowns(type)]
        for size in constraint.sizes.values():
            blockers += self.open_sizes_in(size)
        return blockers

    def _promote_literals(self, peers: Sequence[Type], constraint: Constraint) -> None:
        """Give the literals among some operands the dtype of the others, as NumPy does with Python's scalars."""
        node = constraint.node
        literals = [peer for peer in peers if isinstance(peer, Variable) and peer.default]
        if tensor := next((peer for peer in peers if isinstance(peer, TensorType)), None):
            for variable in literals:
                self.unify(variable, TensorType(tensor.dtype))
            return

        target = dtypes.DTYPES.get(str(node.attributes.get("dtype"))) if node.op == "ops.astype" else None
        if target:
            # A literal takes the dtype that it is cast to, unless that would have to cut off a fraction.
            for variable in literals:
                allowed = Kind.INEXACT if variable.default is dtypes.f32 else Kind.NUMBER
                if target.kind in allowed:
                    self.unify(variable, TensorType(target))
            return

        # No dtype is known yet. Tie the types together, so that a later use decides them all.
        record = SURFACE.get(node.op)
        are_all_literals = len(literals) == len(peers)
        if are_all_literals:
            for variable in literals:
                if record and record.needs_floats:
                    variable.default = dtypes.f32
                self.unify(variable, peers[0])
        if peers and record and record.keeps_scalars and (are_all_literals or record.arity == 1):
            with suppress(UnificationError):  # the rule of the op will say so in better words
                self.unify(constraint.result, peers[0])

    # Applying one constraint

    def _apply(self, constraint: Constraint) -> None:
        node = constraint.node
        operands = [self.resolve(type) for type in constraint.operands]
        is_failed_literal = node.op == "literal" and representative(constraint.result) is FAILED
        if is_failed_literal or any(part is FAILED for type in operands for part in types_in(type)):
            self.fail(constraint.result)
            return
        try:
            inferred = self._result_type(constraint, operands)
            self.need(constraint.result, Variable(inferred, source=node), f"{node.op} needs its type")
        except Error as error:
            notes = list(error.notes or self._operand_notes(constraint))
            if constraint.call and constraint.call.location:
                notes.append(f"in the call at {constraint.call.location}")
            self.errors.append(Error(f"type error: {error.message}", node.location, notes))
            self.fail(constraint.result)

    def _result_type(self, constraint: Constraint, operands: Sequence[Type]) -> Type:
        """Run the type rule of the op, on a stand-in for the node whose operands have these types."""
        sizes = {symbol: self.resolve_size(size) for symbol, size in constraint.sizes.items()}
        node = specialise_node(constraint.node, sizes)
        if node.op == "literal":
            return literal(node.attributes["value"], self.resolve(constraint.result)).type
        if node.op in SURFACE:
            return self.templates.of(node, operands).result.type
        declared = constraint.result if node.op == "construct" else self._declared_type(constraint)
        if _is_structural(node.op):
            # The operands that it only passes on stay variables, which know where their types came from.
            inspected = OPS[node.op].inspects
            operands = [*map(representative, constraint.operands[:inspected]), *constraint.operands[inspected:]]
        stand_in = replace(node, operands=tuple(parameter(0, type) for type in operands), type=declared)
        ctx = _UnifyingContext(stand_in, self, constraint) if node.op in OPS else None
        verify_use(stand_in, ctx)
        return ctx.op.infer(ctx) if ctx else declared

    def _declared_type(self, constraint: Constraint) -> Type:
        """The type that is written on the node, if there is one and all of it is known."""
        if constraint.node.type is UNKNOWN or self.has_unknowns(constraint.result):
            return UNKNOWN
        return self.resolve(constraint.result)

    def _operand_notes(self, constraint: Constraint) -> list[str]:
        types = constraint.operands[:_OPERANDS_SHOWN]
        if constraint.node.op == "literal":
            types = (constraint.result,)
        readable = self.readable(*types)
        sources = [source for _, source in map(follow, types)]
        return list(dict.fromkeys(_source_notes(readable, sources)))


def _is_structural(op: str) -> bool:
    """Whether an op only passes values around, as `tuple` and `call` do, so that its rule can work on unknowns."""
    return op in OPS and OPS[op].category is Category.STRUCTURE


def _source_notes(types: Sequence[Type], sources: Sequence[Node | None]) -> list[str]:
    return [f"{type} comes from {describe(node)}" for type, node in zip(types, sources, strict=True) if node]


class _UnifyingContext(OpContext):
    """The context in which the type rule of an op unifies where the checker would compare."""

    def __init__(self, node: Node, solver: Solver, constraint: Constraint) -> None:
        super().__init__(node, solver.module)
        self.solver = solver
        self.constraint = constraint

    def need_type(self, actual: Type, expected: Type, what: str) -> None:
        self.solver.need(actual, expected, f"{self.op.name} needs {what}")

    def known(self, type: Type) -> Type:
        self.solver.solve()
        return self.solver.resolve(type)

    def type_of(self, function: Function) -> FunctionType:
        return self.solver.instantiate(function, self.constraint)

    def as_function(self, type: Type, count: int) -> FunctionType:
        function = FunctionType(tuple(Variable() for _ in range(count)), Variable())
        self.need_type(type, function, f"a function of {counted(count, 'parameter')}, and so its callee")
        return function

    def as_data(self, type: Type, definition: TypeDefinition) -> DataType:
        data = DataType(definition.name, tuple(Variable() for _ in definition.variables))
        self.need_type(type, data, "its type" if self.op.name == "construct" else "its subject")
        return data
