"""Verifying each node against the type rule of its op. A node without a type gets the one that the rule gives."""

from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches

from tensorglass.infer.precision import converted, in_one_precision, may_mix_precisions
from tensorglass.ir import sizes
from tensorglass.ir.attributes import references_in
from tensorglass.ir.errors import Error, counted, raise_all
from tensorglass.ir.loops import Kernel, statements_in
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, post_order
from tensorglass.ir.types import (
    UNKNOWN,
    DataType,
    TensorType,
    Type,
    TypeDefinition,
    TypeVariable,
    compatible,
    tensors_in,
    types_in,
    without_layouts,
)
from tensorglass.primitives import OPS
from tensorglass.primitives.attributes import Form
from tensorglass.primitives.context import Condition, OpContext
from tensorglass.tracing import SURFACE
from tensorglass.tracing.surface import PREFIX

_OPERANDS_SHOWN = 6


def verify(module: Module, generic: Container[str] = ()) -> tuple[Module, list[Condition]]:
    """The typed module, and what could not be proved of its sizes. Generic functions are passed over."""
    functions = dict(module.functions)
    checker = _Checker(replace(module, functions=functions))
    checker.errors += definition_errors(module)
    for kernel in module.kernels.values():
        checker.kernel(kernel)
    for function in (function for function in module.callees_first() if function.name not in generic):
        functions[function.name] = checker.function(function)
    raise_all(checker.errors)
    return checker.module, checker.conditions + requirements_of(checker.module)


def with_requirements(module: Module, conditions: Iterable[Condition]) -> Module:
    pairs = tuple(dict.fromkeys((condition.low, condition.high) for condition in conditions))
    return replace(module, attributes={**module.attributes, "requires": pairs}) if pairs else module


def requirements_of(module: Module) -> list[Condition]:
    """The attribute `requires` holds pairs of sizes, of which the first must not exceed the second."""
    pairs, entry = module.attributes.get("requires", ()), module.entry
    if not Form.PAIRS.admits(pairs):
        raise Error(f"the attribute requires must be {Form.PAIRS.value}", entry.location)
    whole = Node(f"@{entry.name}", location=entry.location)
    return [Condition(low, high, f"{low} to be at most {high}", whole) for low, high in pairs]


class _Checker:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.conditions: list[Condition] = []
        self.errors: list[Error] = []
        self._untyped: set[str] = set()
        """The functions whose result an error has left without a type."""
        self._has_converted = False

    def function(self, function: Function) -> Function:
        typed = function.mapped(self.node)
        typed = replace(typed, nodes=tuple(post_order(typed.nodes))) if self._has_converted else typed
        result, returns = typed.result, function.returns
        if result.type is UNKNOWN:
            self._untyped.add(function.name)
        elif returns is not UNKNOWN and not compatible(returns, result.type):
            cause = f"type error: @{function.name} is declared to return {returns}"
            self.errors.append(Error(cause, function.location, [_note(result)]))
        return typed

    def kernel(self, kernel: Kernel) -> None:
        for node in (statement for statement in statements_in(kernel.body) if isinstance(statement, Node)):
            if node.op == "constant" or (node.op in OPS and OPS[node.op].native):
                self.node(node)
            elif node.op not in ("load", "index") or "index" not in node.attributes:
                self.errors.append(Error(f"a kernel has only elementwise ops, and not {node.op}", node.location))

    def node(self, node: Node) -> Node:
        if self.errors and self._follows_from_error(node):
            return node
        try:
            return self._typed(node)
        except Error as error:
            if may_mix_precisions(self.module) and (mended := self._in_one_precision(node)):
                return mended
            notes = [_note(operand) for operand in dict.fromkeys(node.operands[:_OPERANDS_SHOWN])]
            if "needs equal shapes" in error.message and PREFIX + node.op in SURFACE:
                notes.append(f"primitives do not broadcast, but {PREFIX}{node.op} does")
            self.errors.append(Error(f"type error: {error.message}", node.location, notes))
            return node

    def _in_one_precision(self, node: Node) -> Node | None:
        for attempt in in_one_precision(node):
            with suppress(Error):
                typed, self._has_converted = self._typed(attempt), True
                return converted(typed, node.dtype) if isinstance(node.type, TensorType) else typed
        return None

    def _follows_from_error(self, node: Node) -> bool:
        lacks_operand = any(operand.type is UNKNOWN for operand in node.operands)
        return lacks_operand or not self._untyped.isdisjoint(references_in(node.attributes))

    def _typed(self, node: Node) -> Node:
        ctx = OpContext(node, self.module) if node.op in OPS else None
        verify_use(node, ctx)
        if not ctx:
            return node  # an opaque node is taken at its word
        inferred = ctx.op.infer(ctx)
        if node.type is UNKNOWN:
            ctx.need(inferred is not UNKNOWN, "its type to be written, since it is recursive")
            node = replace(node, type=without_layouts(inferred))
        else:
            ctx.need_type(node.type, inferred, "its type")
            for extent in (extent for tensor in tensors_in(node.type) for extent in tensor.shape):
                if not sizes.at_most(0, extent):
                    ctx.need_at_most(0, extent, f"sizes that are not negative, but has {extent}")
        self.conditions += [replace(condition, node=node) for condition in ctx.conditions]
        return node


def verify_use(node: Node, ctx: OpContext | None) -> None:
    """What must hold of a node before its type rule is asked. An op that we do not know has no context."""
    if ctx:
        ctx.verify_use()
    elif node.type is UNKNOWN or node.op.startswith(PREFIX):
        spellings = (node.op, PREFIX + node.op)
        alike = [name for spelling in spellings for name in get_close_matches(spelling, [*OPS, *SURFACE], 1, 0.8)]
        advice = f"; is it {alike[0]}?" if alike else ", so its type must be written"
        raise Error(f"{node.op} is not an op that tensorglass knows{advice}")


def verify_written(type: Type, module: Module) -> None:
    for part in types_in(type) if type.parts or isinstance(type, DataType) else ():
        if isinstance(part, DataType) and part.name not in module.types:
            raise Error(f"the type {part.name} is not defined")
        if isinstance(part, DataType) and len(part.arguments) != (count := len(module.types[part.name].variables)):
            raise Error(f"{part.name} takes {counted(count, 'type')} in brackets, but has {len(part.arguments)}")


def definition_errors(module: Module) -> list[Error]:
    errors = []
    for definition in module.types.values():
        try:
            _verify_definition(definition, module)
        except Error as error:
            errors.append(Error(f"type error: {error.message}", definition.location))
    return errors


def _verify_definition(definition: TypeDefinition, module: Module) -> None:
    for field in (field for fields in definition.constructors.values() for field in fields):
        verify_written(field, module)
        for part in types_in(field):
            if isinstance(part, TypeVariable) and part not in definition.variables:
                raise Error(f"{part} is not among the variables of {definition.name}")


def describe(node: Node) -> str:
    """For notes: how a user knows a node, and where it is."""
    is_named = node.name and not (node.origin and node.name.isdigit())  # the compiler numbers those without a name
    name = node.name if node.op == "signature" else f"%{node.name}" if is_named else node.op
    return f"{name}, at {node.location}" if node.location else name


def _note(node: Node) -> str:
    return f"{without_layouts(node.type)} comes from {describe(node)}"
