"""Finding the expansion of an ONNX node, by the rules of its version: our own, or the standard's function body."""

import pkgutil
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, defs, helper
from onnx.defs import OpSchema

from tensorglass.importers import walk
from tensorglass.importers.context import Context
from tensorglass.importers.dialects import OPSETS, Expansion
from tensorglass.importers.onnx import families, half_precision
from tensorglass.importers.onnx.bodies import expand_body, has_body
from tensorglass.importers.onnx.contrib import CONTRIB_OPS
from tensorglass.importers.onnx.registry import BOOKKEEPING, DEFINITIONS, OnnxDefinition
from tensorglass.ir.attributes import Reference, map_parts
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.weights import ARRAY
from tensorglass.tracing.tracer import Traced

OLDEST_OPSET = 7
"""An op of an earlier opset is run only if its version is still current in this one."""
NEWEST_OPSET = 29
"""The opset that our definitions were written for. A later version of an op is run only if it has a function body."""
_ATTRIBUTE_TYPES: dict[int, Any] = {
    AttributeProto.INT: int,
    AttributeProto.FLOAT: float | int,
    AttributeProto.STRING: str,
    AttributeProto.GRAPH: Reference,
    AttributeProto.TENSOR: ARRAY,
}
_LIST_ITEM_TYPES: dict[int, Any] = {
    AttributeProto.INTS: int,
    AttributeProto.FLOATS: float | int,
    AttributeProto.STRINGS: str,
}

# Importing a family registers its definitions.
for _family in pkgutil.iter_modules(families.__path__):
    import_module(f"{families.__name__}.{_family.name}")


def expansion_of(node: Node, module: Module) -> Expansion | None:
    """The function that expands an ONNX node into primitives, or None if its op is not supported."""
    if node.op in CONTRIB_OPS:
        return CONTRIB_OPS[node.op]
    domain, _, _ = node.op.rpartition(".")
    opsets = module.attributes.get(OPSETS)
    module_opset = opsets.get(domain) if isinstance(opsets, dict) else None
    opset = node.attributes.get("opset", module_opset)
    if type(opset) is not int or not 0 < opset < 2**31:
        opset = NEWEST_OPSET
    return _expansion(node.op, opset)


@cache
def _expansion(op: str, opset: int) -> Expansion | None:
    domain, _, name = op.rpartition(".")
    try:
        schema = defs.get_schema(name, opset, "" if domain == "onnx" else domain)
    except (defs.SchemaError, TypeError):
        return None
    if domain == "onnx":
        _check_opset(op, schema, opset)
    versions = [since for since in DEFINITIONS.get(op, ()) if since <= schema.since_version <= NEWEST_OPSET]
    if versions:
        return _OpExpansion(schema, DEFINITIONS[op][max(versions)])
    if has_body(schema):
        return _OpExpansion(schema, None)
    return None


def _check_opset(op: str, schema: OpSchema, opset: int) -> None:
    newest_known = defs.onnx_opset_version()
    if opset > newest_known:
        raise Error(f"it is of opset {opset}, but the package onnx here knows only those up to {newest_known}")
    if opset < OLDEST_OPSET and schema.since_version < defs.get_schema(schema.name, OLDEST_OPSET).since_version:
        raise Error(
            f"{op} is of opset {opset}, but the oldest that is supported is {OLDEST_OPSET}; "
            "upgrade the model with onnx.version_converter"
        )


class _FormalInput(NamedTuple):
    """What a schema allows for one input."""

    name: str
    is_optional: bool
    allowed_types: Sequence[str]


class _OpExpansion:
    """Expands the nodes of one version of an op, after checking each against the schema.

    Without a definition of ours, the standard's function body is used.
    """

    def __init__(self, schema: OpSchema, definition: OnnxDefinition | None) -> None:
        self.schema = schema
        self.definition = definition
        self.attributes = schema.attributes
        self.defaults = {
            name: _decoded(helper.get_attribute_value(attribute.default_value))
            for name, attribute in self.attributes.items()
            if attribute.default_value.type
        }
        self.formals = _formal_inputs(schema)

    def __call__(self, context: Context, node: Node, operands: list[Any]) -> Any:
        output_count = node.attributes.get("outputs", 1)
        input_count = len(operands) - node.attributes.get("captures", 0)
        inputs, captured = operands[:input_count], operands[input_count:]
        given = {name: value for name, value in node.attributes.items() if name not in BOOKKEEPING}
        attributes = self.defaults | given
        self._verify_attributes(attributes)
        self._verify_inputs(inputs)

        def expand(inputs: Sequence[Any]) -> Any:
            if not self.definition:
                return expand_body(context, self.schema, inputs, attributes, output_count)
            as_argument = partial(_argument, context, half_precision.rounded(captured))
            arguments = {name: map_parts(value, as_argument) for name, value in attributes.items()}
            offered = {
                "context": context,
                "outputs": output_count,
                "stream": node.attributes.get("stream"),
                "version": self.schema.since_version,
            }
            wanted = self.definition.signature.parameters
            arguments |= {name: value for name, value in offered.items() if name in wanted}
            return self._call(self.definition, inputs, arguments)

        results = half_precision.expand_in_f32(self.schema, inputs, expand)[:output_count]
        if len(results) < output_count or any(result is None for result in results):
            raise Error(f"it cannot give {output_count} outputs")
        return results[0] if output_count == 1 else tuple(results)

    def _call(self, definition: OnnxDefinition, inputs: Sequence[Any], arguments: dict[str, Any]) -> Any:
        """The results of a definition, always as a sequence."""
        try:
            definition.signature.bind(*inputs, **arguments)
        except TypeError as error:
            raise Error(f"version {self.schema.since_version} is not supported in this form: {error}") from None
        result = definition.expand(*inputs, **arguments)
        if self.schema.max_output == 1 or isinstance(result, Traced):
            return [result]
        return result

    def _verify_attributes(self, attributes: dict[str, Any]) -> None:
        for name, formal in self.attributes.items():
            if formal.required and name not in attributes:
                raise Error(f"it needs the attribute {name}")
        for name, value in attributes.items():
            if name not in self.attributes:
                raise Error(f"version {self.schema.since_version} has no attribute {name}")
            kind = int(self.attributes[name].type)  # type: ignore[call-overload]
            if not _is_of_kind(value, kind):
                raise Error(f"{name} must be of the kind {AttributeProto.AttributeType.Name(kind)}")

    def _verify_inputs(self, inputs: Sequence[Any]) -> None:
        if len(inputs) < self.schema.min_input:
            raise Error("that is too few inputs")
        if len(inputs) > self.schema.max_input:
            raise Error("that is too many inputs")
        for position, value in enumerate(inputs):
            formal = self.formals[min(position, len(self.formals) - 1)]  # the last may be variadic
            if value is None:
                if not formal.is_optional:
                    raise Error(f"its input {formal.name} cannot be left out")
                continue
            kind, prefix = ("sequence", "seq(") if isinstance(value, tuple) else ("tensor", "tensor(")
            if not any(type.startswith(prefix) for type in formal.allowed_types):
                raise Error(f"its input {formal.name} cannot be a {kind}")


def _formal_inputs(schema: OpSchema) -> list[_FormalInput]:
    constraints = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    formals = []
    for formal in schema.inputs:
        is_optional = formal.option == OpSchema.FormalParameterOption.Optional
        allowed_types = constraints.get(formal.type_str, [formal.type_str])
        formals.append(_FormalInput(formal.name, is_optional, allowed_types))
    return formals


def _is_of_kind(value: Any, kind: int) -> bool:
    if kind in _LIST_ITEM_TYPES:
        return isinstance(value, tuple) and all(isinstance(item, _LIST_ITEM_TYPES[kind]) for item in value)
    return isinstance(value, _ATTRIBUTE_TYPES.get(kind, object))


def _decoded(default: Any) -> Any:
    """A schema's default as the reader would give it: with text for bytes, and a tuple for a list."""
    if isinstance(default, list):
        return tuple(map(_decoded, default))
    return default.decode() if isinstance(default, bytes) else default


def _argument(context: Context, captured: Sequence[Any], value: Any) -> Any:
    """An attribute as a definition takes it. A subgraph is a Python function that returns a tuple of its outputs."""
    if isinstance(value, Reference):
        subgraph = walk.function_of(context, value)
        return lambda *inputs: half_precision.rounded(walk.call(context, subgraph, [*inputs, *captured]))
    if isinstance(value, float):
        return float(np.float32(value))  # the exact f32, of which the reader kept the short spelling
    return value
