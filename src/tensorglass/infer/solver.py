"""Solving relations: each says that a node's type follows from its operands' by the rule of its op.

A relation waits until enough is known. Those that a generic function leaves unsolved are copied
into each of its calls.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tensorglass.infer.checker import describe, verify_use
from tensorglass.infer.variables import FAILED, Clash, Unifier, Unknown, Variable, follow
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
_OPERANDS_SHOWN = 6


@dataclass(eq=False)
class Relation:
    node: Node
    operands: tuple[Type, ...]
    result: Type
    sizes: Sizes
    """What the symbols in the node stand for."""
    call: Node | None = None
    """The call that it was copied into, if it comes from a generic function."""
    uses: dict[str, tuple[FunctionType, Sizes]] | None = None
    """For each function that the node refers to: the type and the sizes that it is used at."""


@dataclass(frozen=True)
class Scheme:
    """The type of a function, with what must hold of the unknowns in it."""

    type: FunctionType
    relations: Sequence[Relation] = ()
    symbols: Sequence[Atom] = ()
    """The sizes that its parameters settle, anew at each call."""


class Copier:
    """Copies types and relations, with a fresh unknown for each of theirs."""

    def __init__(self, unifier: Unifier, sizes: Sizes) -> None:
        self.unifier, self.sizes = unifier, dict(sizes)
        self._variables: dict[Variable, Variable] = {}

    def type(self, type: Type) -> Type:
        type, origin = follow(type)
        if isinstance(type, Variable):
            fresh = self._variables.setdefault(type, Variable())
            fresh.default = type.default
            return fresh
        if isinstance(type, TensorType):
            self._open(self.unifier.unknowns(type))
            type = specialise_type(self.unifier.resolve(type), self.sizes)
        type = type.with_parts([self.type(part) for part in type.parts])
        return Variable(type, origin) if origin else type

    def signature(self, type: FunctionType) -> FunctionType:
        return FunctionType(tuple(map(self.type, type.parameters)), self.type(type.result))

    def relation(self, relation: Relation, call: Node | None) -> Relation:
        self._open(symbol for size in relation.sizes.values() for symbol in self.unifier.open_in(size))
        own = {symbol: substitute(self.unifier.size(size), self.sizes) for symbol, size in relation.sizes.items()}
        written = {symbol: size for symbol, size in self.sizes.items() if not self.unifier.is_open(symbol)}
        operands = tuple(map(self.type, relation.operands))
        return Relation(relation.node, operands, self.type(relation.result), written | own, call or relation.call)

    def _open(self, unknowns: Iterable[Unknown]) -> None:
        for symbol in unknowns:
            if isinstance(symbol, Atom) and symbol not in self.sizes:
                self.sizes[symbol] = self.unifier.fresh_size(symbol)


class Solver(Unifier):
    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module = module
        self.templates = Templates()
        self.errors: list[Error] = []
        self.schemes: dict[str, Scheme] = {}
        self.unfinished: dict[str, FunctionType] = {}
        """The functions that are being inferred. A recursive call must use one at its own type."""
        self.cycle: set[str] = set()
        """The functions that can reach the one at hand again, and so share its sizes."""
        self.pending: dict[Relation, None] = {}

    def add(self, relation: Relation) -> None:
        self.pending[relation] = None
        self.ready.append(relation)

    def solve(self) -> None:
        while self.ready:
            if (relation := self.ready.popleft()) in self.pending and self._is_ready(relation):
                del self.pending[relation]
                self._apply(relation)

    def use(self, function: Function, relation: Relation) -> FunctionType:
        """The type of a function at one use of it."""
        if function.name in self.unfinished:
            type, sizes = self.unfinished[function.name], relation.sizes
        else:
            scheme = self.schemes[function.name]
            is_anew = relation.node.op in ("call", "closure") and function.name not in self.cycle
            sizes = {**relation.sizes, **{symbol: self.fresh_size(symbol) for symbol in scheme.symbols if is_anew}}
            copier = Copier(self, sizes)
            type = copier.signature(scheme.type)
            for carried in scheme.relations:
                self.add(copier.relation(carried, None if function.is_local else relation.call or relation.node))
        relation.uses = {**(relation.uses or {}), function.name: (type, sizes)}
        return type

    def need(self, actual: Type, expected: Type, what: str) -> None:
        """`what` is such as "add needs its operand"."""
        try:
            self.unify(actual, expected)
        except Clash as clash:
            found, wanted, *sides = self.readable(actual, expected, *(type for type, _ in clash.sides))
            cause = f"{what} to be {wanted}, but it is {found}"
            if clash.is_infinite:
                cause = f"{what} to have an infinite type, in which {sides[0]} is {sides[1]}"
            each = zip(sides, clash.sides, strict=True)
            notes = [f"{type} comes from {describe(node)}" for type, (_, node) in each if node]
            raise Error(cause, notes=notes) from None

    # When a relation can be solved

    def _is_ready(self, relation: Relation) -> bool:
        """If it is not, it is left waiting for what it lacks."""
        if any(follow(type)[0] is FAILED for type in relation.operands):
            return True
        lacking = self._lacking(relation)
        for unknown in lacking:
            self.wait(unknown, relation)
        return not lacking

    def _lacking(self, relation: Relation) -> list[Unknown]:
        op, heads = relation.node.op, [follow(type)[0] for type in relation.operands]
        if op == "literal":
            return list(self.unknowns(relation.result))[:1]
        if op in OPS and OPS[op].category is Category.STRUCTURE:
            return [head for head in heads[: OPS[op].inspects] if isinstance(head, Variable)]
        if op in SURFACE and SURFACE[op].takes_tuples and heads and isinstance(heads[0], TupleType):
            return []
        if record := SURFACE.get(op) or OPS.get(op):
            self._share_dtype(heads[slice(*record.peers)], relation)
        open_sizes = [symbol for size in relation.sizes.values() for symbol in self.open_in(size)]
        return [*(unknown for type in relation.operands for unknown in self.unknowns(type)), *open_sizes]

    def _share_dtype(self, peers: Sequence[Type], relation: Relation) -> None:
        """Let the literals among some operands take the dtype of the others."""
        literals = [peer for peer in peers if isinstance(peer, Variable) and peer.default]
        if model := next((peer for peer in peers if isinstance(peer, TensorType)), None):
            for variable in literals:
                self.unify(variable, TensorType(model.dtype))
            return
        if relation.node.op == "ops.astype" and (
            target := dtypes.DTYPES.get(str(relation.node.attributes.get("dtype")))
        ):
            # It meets the dtype that it is turned into, unless that would have to cut off a fraction.
            for variable in (
                x for x in literals if target.kind in (Kind.INEXACT if x.default is dtypes.f32 else Kind.NUMBER)
            ):
                self.unify(variable, TensorType(target))
            return
        record, are_literals = SURFACE.get(relation.node.op), len(literals) == len(peers)
        for variable in literals if are_literals else ():
            variable.default = dtypes.f32 if record and record.needs_floats else variable.default
            self.unify(variable, peers[0])
        if peers and record and record.keeps_scalars and (are_literals or record.arity == 1):
            with suppress(Clash):  # the rule of the op will say so in better words
                self.unify(relation.result, peers[0])

    # Solving one

    def _apply(self, relation: Relation) -> None:
        node, types = relation.node, [self.resolve(type) for type in relation.operands]
        is_result_failed = node.op == "literal" and follow(relation.result)[0] is FAILED
        if is_result_failed or any(part is FAILED for type in types for part in types_in(type)):
            return self.fail(relation.result)
        try:
            self.need(relation.result, Variable(self._result(relation, types), node), f"{node.op} needs its type")
        except Error as error:
            notes = list(error.notes or self._origins(relation))
            if relation.call and relation.call.location:
                notes.append(f"in the call at {relation.call.location}")
            self.errors.append(Error(f"type error: {error.message}", node.location, notes))
            self.fail(relation.result)
        return None

    def _result(self, relation: Relation, types: Sequence[Type]) -> Type:
        node = specialise_node(relation.node, {symbol: self.size(size) for symbol, size in relation.sizes.items()})
        if node.op == "literal":
            return literal(node.attributes["value"], self.resolve(relation.result)).type
        if node.op in SURFACE:
            return self.templates.of(node, types).result.type
        declared = relation.result if node.op == "construct" else self._declared(relation)
        if node.op in OPS and OPS[node.op].category is Category.STRUCTURE:
            # The others stay variables, which know where their types came from.
            seen = OPS[node.op].inspects
            types = [*(follow(type)[0] for type in relation.operands[:seen]), *relation.operands[seen:]]
        typed = replace(node, operands=tuple(parameter(0, type) for type in types), type=declared)
        ctx = _Site(typed, self, relation) if node.op in OPS else None
        verify_use(typed, ctx)
        return ctx.op.infer(ctx) if ctx else declared

    def _declared(self, relation: Relation) -> Type:
        is_known = relation.node.type is not UNKNOWN and not list(self.unknowns(relation.result))
        return self.resolve(relation.result) if is_known else UNKNOWN

    def _origins(self, relation: Relation) -> list[str]:
        is_literal = relation.node.op == "literal"
        types = [relation.result] if is_literal else relation.operands[:_OPERANDS_SHOWN]
        each = zip(self.readable(*types), map(follow, types), strict=True)
        return list(dict.fromkeys(f"{type} comes from {describe(node)}" for type, (_, node) in each if node))


class _Site(OpContext):
    """Lets the type rule of an op unify where the checker would compare."""

    def __init__(self, node: Node, solver: Solver, relation: Relation) -> None:
        super().__init__(node, solver.module)
        self.solver, self.relation = solver, relation

    def need_type(self, actual: Type, expected: Type, what: str) -> None:
        self.solver.need(actual, expected, f"{self.op.name} needs {what}")

    def known(self, type: Type) -> Type:
        self.solver.solve()
        return self.solver.resolve(type)

    def type_of(self, function: Function) -> FunctionType:
        return self.solver.use(function, self.relation)

    def as_function(self, type: Type, count: int) -> FunctionType:
        function = FunctionType(tuple(Variable() for _ in range(count)), Variable())
        self.need_type(type, function, f"a function of {counted(count, 'parameter')}, and so its callee")
        return function

    def as_data(self, type: Type, definition: TypeDefinition) -> DataType:
        data = DataType(definition.name, tuple(Variable() for _ in definition.variables))
        self.need_type(type, data, "its type" if self.op.name == "construct" else "its subject")
        return data
