"""Finding the expansion of an ATen node, and choosing which ops PyTorch should decompose for us."""

import pkgutil
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._ops import OpOverload

from tensorglass.importers.aten import families
from tensorglass.importers.aten.families import branches
from tensorglass.importers.aten.mutation import ExactViewWrites
from tensorglass.importers.aten.randomness import is_drawn
from tensorglass.importers.aten.range_checks import with_range_checks
from tensorglass.importers.aten.reading import ONLY_PLACE
from tensorglass.importers.aten.registry import DECOMPOSITIONS, DEFINITIONS, Definition
from tensorglass.importers.aten.storage import ORDER
from tensorglass.importers.context import Context
from tensorglass.importers.dialects import Expansion
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import UNKNOWN, TensorType, Type
from tensorglass.tracing.tracer import Traced

for _family in pkgutil.iter_modules(families.__path__):
    import_module(f"{families.__name__}.{_family.name}")


def _definition(name: str, overload: str) -> Definition | None:
    return DEFINITIONS.get(f"{name}.{overload}") or DEFINITIONS.get(name)


def _is_ours(target: Any) -> bool:
    return bool(_definition(target._schema.name, target._overloadname)) or is_drawn(target)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, for whatever we have not defined. Of two, the one that leads to the core ops is taken."""
    table = {**decomposition_table, **core_aten_decompositions()}
    functional = {op: x for op, x in table.items() if isinstance(op, OpOverload) and not op._schema.is_mutable}
    return with_range_checks({op: x for op, x in functional.items() if not _is_ours(op)} | DECOMPOSITIONS)


def decomposed(program: Any) -> Any:
    """An exported program with no mutation left, and only the ops that we define or cannot decompose."""
    with ExactViewWrites():
        return program.run_decompositions(decompositions())


def expansion_of(node: Node, module: Module) -> Expansion | None:
    if node.op == branches.COND:
        return branches.expand
    namespace, _, name = node.op.partition(".")
    overload = str(node.attributes.get("overload", "default"))
    definition = _definition(f"{namespace}::{name}", overload)
    target = definition and getattr(getattr(getattr(torch.ops, namespace), name), overload, None)
    return partial(_expand, definition, target._schema) if definition and target else None


def _expand(definition: Definition, schema: Any, context: Context, node: Node, operands: list[Any]) -> Any:
    if node.type is UNKNOWN:
        raise Error("it needs its type to be written")
    positional, named, remaining = [], {}, iter(operands)
    for argument in (argument for argument in schema.arguments if argument.name not in ONLY_PLACE):
        value = node.attributes[argument.name] if argument.name in node.attributes else next(remaining, None)
        value = _argument(argument, argument.default_value if value is None else value)
        if argument.kwarg_only:
            named[argument.name] = value
        else:
            positional.append(value)
    named.pop("dtype", None)  # `result` has it
    offered = {"context": context, "result": node.type, ORDER: node.attributes.get(ORDER)}
    named |= {name: value for name, value in offered.items() if name in definition.signature.parameters}
    try:
        definition.signature.bind(*positional, **named)
    except TypeError as error:
        raise Error(f"this overload is not supported: {error}") from None
    return _as_declared(definition.expand(*positional, **named), node.type)


def _argument(argument: Any, value: Any) -> Any:
    """A number that depends on data is an operand, but definitions take it as they take any other."""
    kind = str(argument.type)
    if value is None and "Optional" not in kind:
        raise Error(f"it needs the argument {argument.name}")
    if isinstance(value, list | tuple):
        return tuple(_argument(argument, part) if part is not None else None for part in value)
    if not isinstance(value, Traced) or "Tensor" in kind or "number" in kind:
        return value
    return value.sizes()[0] if "int" in kind else value.numbers()[0]


def _as_declared(value: Any, type: Type) -> Any:
    """Symbolic sizes stay as we found them, since PyTorch has its own names for those that depend on data."""
    if not isinstance(type, TensorType):
        return tuple(map(_as_declared, value, type.parts)) if type.parts else ()
    if value is None:
        return None
    value = value.reshape(()) if value.shape == (1,) and not type.rank else value
    pairs = zip(value.shape, type.shape, strict=False)
    if value.rank != type.rank or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise Error(f"it gives the shape {list(value.shape)}, but its type is written as {type}")
    return value.to(type.dtype)
