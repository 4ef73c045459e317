"""Defining a contrib op. The package onnx has no schema for it, so the signature of its definition serves as one.

Positional parameters are the inputs, and those of the type `Traced | None` may be left out. Keyword-only parameters
are the attributes, with their types and defaults. A definition sees f16 only in a cache, and all else is held in f32.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np

from tensorglass.importers.context import Context
from tensorglass.importers.onnx import half_precision
from tensorglass.importers.onnx.registry import BOOKKEEPING, Expand
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Node
from tensorglass.tracing.tracer import Traced

DOMAIN = "com.microsoft"
_KIND_NAMES = {int: "INT", float: "FLOAT", str: "STRING"}


@dataclass(frozen=True)
class ContribOp:
    """The expansion of a contrib op, which first checks each node against the signature of the definition."""

    expand: Callable[..., Any]
    typed_like: int
    """The position of the input whose dtype the float results have."""
    statistics: Sequence[int]
    """The positions of the outputs that are f32 even so."""
    only: Mapping[str, Any]
    """The attributes of which just one value is supported, and which the definition does not get."""
    refused_inputs: Sequence[str]
    """The names of the op's last inputs, which are not supported."""
    caches: Sequence[int]
    """The positions of the inputs that stay f16, since the op only adds to them and returns them."""

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.expand).parameters.values())

    def __call__(self, context: Context, node: Node, operands: list[Any]) -> Any:
        attributes = self._checked_attributes(node.attributes)
        inputs = self._checked_inputs(operands)
        held = half_precision.widened_operands(inputs)
        for position in self.caches:
            held[position] = half_precision.rounded(inputs[position])
        results = self.expand(*held, **attributes)
        results = [results] if isinstance(results, Traced) else list(results)
        output_count = node.attributes.get("outputs", 1)
        if len(results) < output_count:
            raise Error(f"it cannot give {output_count} outputs")
        for position, result in enumerate(results):
            if position not in self.statistics:
                results[position] = half_precision.typed_like(result, inputs[self.typed_like])
        return results[0] if output_count == 1 else tuple(results[:output_count])

    def _checked_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        formals = {each.name: each for each in self._parameters if each.kind is each.KEYWORD_ONLY}
        attributes = {}
        for name, value in given.items():
            if name in formals:
                attributes[name] = _checked_value(name, value, formals[name].annotation)
            elif name in self.only:
                if value != self.only[name]:
                    raise Error(f"the attribute {name} is supported only as {self.only[name]}, not {value}")
            elif name not in BOOKKEEPING:
                raise Error(f"the attribute {name} is not supported")
        for name, formal in formals.items():
            if formal.default is formal.empty and name not in attributes:
                raise Error(f"it needs the attribute {name}")
        return attributes

    def _checked_inputs(self, operands: Sequence[Any]) -> list[Any]:
        """The inputs, with None for each that is left out at the end."""
        formals = [each for each in self._parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        variadic = [each for each in self._parameters if each.kind is each.VAR_POSITIONAL]
        surplus = operands[len(formals) :]
        formals += variadic * len(surplus)
        if len(operands) > len(formals) + len(self.refused_inputs):
            raise Error("that is too many inputs")
        for name, value in zip(self.refused_inputs, surplus, strict=False):
            if value is not None:
                raise Error(f"the input {name} is not supported")
        inputs = [*operands, *[None] * len(formals)][: len(formals)]
        for formal, value in zip(formals, inputs, strict=True):
            if not isinstance(value, formal.annotation):
                raise Error(f"its input {formal.name} cannot be {'left out' if value is None else 'a sequence'}")
        return inputs


def _checked_value(name: str, value: Any, annotation: Any) -> Any:
    """The value of an attribute, which must be of the kind that its parameter is annotated with."""
    if isinstance(annotation, UnionType):
        annotation, _ = get_args(annotation)
    is_list = get_origin(annotation) is Sequence
    kind = get_args(annotation)[0] if is_list else annotation
    items = value if isinstance(value, tuple) else (value,)
    allowed = (float, int) if kind is float else kind
    if is_list != isinstance(value, tuple) or not all(isinstance(item, allowed) for item in items):
        raise Error(f"{name} must be of the kind {_KIND_NAMES[kind]}{'S' if is_list else ''}")
    if kind is float:
        items = tuple(float(np.float32(item)) for item in items)  # the reader kept the short spelling of each f32
    return items if is_list else items[0]


CONTRIB_OPS: dict[str, ContribOp] = {}
"""The contrib ops, by their full names."""


def contrib(
    name: str,
    *,
    typed_like: int = 0,
    statistics: Sequence[int] = (),
    only: Mapping[str, Any] | None = None,
    refused_inputs: Sequence[str] = (),
    caches: Sequence[int] = (),
) -> Callable[[Expand], Expand]:
    """Register a definition, with the fields of `ContribOp`. A name without a dot is in ONNX Runtime's domain."""

    def define(expand: Expand) -> Expand:
        full_name = name if "." in name else f"{DOMAIN}.{name}"
        assert full_name not in CONTRIB_OPS, f"{name} is defined twice"
        CONTRIB_OPS[full_name] = ContribOp(expand, typed_like, statistics, only or {}, refused_inputs, caches)
        return expand

    return define


def plus_bias(x: Traced, bias: Traced | None) -> Traced:
    """`x` plus an optional bias that broadcasts to it."""
    return x if bias is None else x + bias.stretch(x.shape)
