"""Holding f16 values in f32 between the ops of a model, as ONNX Runtime does on CPUs.

An op on f16 is expanded in f32. Each of its results is then a `convert` back to f16, so the model's nodes keep their
types, and an output of the model rounds. That `convert` is listed in `Context.unrounded`, and the next op reads its
operand instead. Any other f16 tensor, such as a weight, stays f16 and is widened where it is used.

Values do round where ONNX Runtime stores them as f16: on their way into or out of a subgraph or a sequence. So a loop
gives the same bits whether it is native or unrolled.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from onnx.defs import OpSchema

from tensorglass.importers.context import Context
from tensorglass.ir import dtypes
from tensorglass.tracing.tracer import Traced

Expand = Callable[[Sequence[Any]], Sequence[Any]]
"""From the operands of one node to its results."""

_CASTS = {"Cast", "CastLike"}
"""Ops that round to their target only once, since they read the value that is held in f32."""
_READ_THE_FORMAT = {"BitCast", "IsInf", "DequantizeLinear"}
"""Ops that depend on the bits, the range or the dtype of an operand, and so must see it as f16."""
_MOVES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat", "Split"}
_MOVES |= {"Slice", "Gather", "GatherElements", "GatherND", "TensorScatter", "Where"}
"""Ops that only move elements. What is already f16, such as a table of embeddings, gains nothing from being widened."""


def expand_in_f32(schema: OpSchema, operands: Sequence[Any], expand: Expand) -> Sequence[Any]:
    """The results of an op, with its arithmetic on f16 done in f32."""
    if _has_subgraph_or_sequence(schema) or schema.name in _READ_THE_FORMAT:
        return expand(rounded(operands))
    if not any(map(_is_half, operands)):
        return expand(operands)
    if schema.name in _CASTS:
        return _cast(operands, expand)
    if schema.name in _MOVES and not any(map(_is_unrounded, operands)):
        return expand(operands)

    typed_operands = [
        (_type_variable(schema.inputs, position), operand)
        for position, operand in enumerate(operands)
        if operand is not None
    ]
    half_variables = {variable for variable, operand in typed_operands if _is_half(operand)}
    other_variables = {variable for variable, operand in typed_operands if not _is_half(operand)}
    if half_variables & other_variables:
        return expand(rounded(operands))  # the dtypes do not match, and widening would hide that from the op
    if _outputs_that_may_be_half(schema) - half_variables - other_variables:
        return expand(rounded(operands))  # as in EyeLike, only the op can tell whether a result is f16

    results = list(expand(widened_operands(operands)))
    for position, result in enumerate(results):
        if result is not None and _type_variable(schema.outputs, position) in half_variables:
            results[position] = _unrounded(result)
    return results


def _cast(operands: Sequence[Any], expand: Expand) -> Sequence[Any]:
    source, *others = operands
    if not _is_unrounded(source):
        return expand(operands)
    (result,) = expand([_widened(source), *others])
    return [source if _is_half(result) else result]  # a cast from f16 to f16 is an identity


def widened_operands(operands: Sequence[Any]) -> list[Any]:
    """The operands, with each f16 tensor as the f32 value that is held for it."""
    return [_widened(x) if _is_half(x) else x for x in operands]


def typed_like(result: Traced, operand: Any) -> Traced:
    """A result that was computed in f32, as an f16 tensor that is held in f32 if the operand is f16."""
    return _unrounded(result) if _is_half(operand) and result.dtype is dtypes.f32 else result


def rounded(value: Any) -> Any:
    """A tensor, or a sequence of values, with whatever is held in f32 rounded to f16."""
    if isinstance(value, tuple | list):
        return tuple(map(rounded, value))
    return _widened(value).to(dtypes.f16) if _is_unrounded(value) else value


def _unrounded(wide: Traced) -> Traced:
    """An f16 tensor whose users will read the f32 value behind it."""
    half = wide.to(dtypes.f16)
    if half.node is not wide.node:
        Context.of(half).unrounded.add(half.node)
    return half


def _widened(half: Traced) -> Traced:
    if _is_unrounded(half):
        return Traced(half.node.operands[0], half.tracer)
    return half.to(dtypes.f32)


def _is_half(value: Any) -> bool:
    return isinstance(value, Traced) and value.dtype is dtypes.f16


def _is_unrounded(value: Any) -> bool:
    return isinstance(value, Traced) and value.node in Context.of(value).unrounded


def _type_variable(formals: Sequence[OpSchema.FormalParameter], position: int) -> str:
    """The name of the type of an input or an output, such as "T". The last formal may stand for any number."""
    return formals[min(position, len(formals) - 1)].type_str


@cache
def _outputs_that_may_be_half(schema: OpSchema) -> frozenset[str]:
    """The type variables of the outputs that may be f16."""
    allowing = {x.type_param_str for x in schema.type_constraints if "tensor(float16)" in x.allowed_type_strs}
    return frozenset(output.type_str for output in schema.outputs if output.type_str in allowing)


@cache
def _has_subgraph_or_sequence(schema: OpSchema) -> bool:
    has_subgraph = any(attribute.type == OpSchema.AttrType.GRAPH for attribute in schema.attributes.values())
    only_sequences = [all(x.startswith("seq(") for x in each.allowed_type_strs) for each in schema.type_constraints]
    return has_subgraph or any(only_sequences)
