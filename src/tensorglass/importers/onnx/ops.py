"""Finding the expansion of an ONNX node, by the rules of its version: our own, or the standard's function body."""

import pkgutil
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np
from onnx import AttributeProto, defs, helper
from onnx.defs import OpSchema

from tensorglass.importers import onnx, walk
from tensorglass.importers.context import Context
from tensorglass.importers.dialects import OPSETS, Expansion
from tensorglass.importers.onnx import half_precision
from tensorglass.importers.onnx.bodies import expand_body, has_body
from tensorglass.importers.onnx.registry import DEFINITIONS, Definition
from tensorglass.ir.attributes import Reference, map_parts
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.weights import ARRAY
from tensorglass.tracing.tracer import Traced

OLDEST_OPSET = 7
"""An op of an earlier opset is run only if its version is still the current one in this."""
NEWEST_OPSET = 29
"""That our own definitions were written for. A later version of an op is run only if it has a function body."""
_OURS = ("metadata", "outputs", "captures", "opset", "stream")
_KINDS: dict[int, Any] = {AttributeProto.INT: int, AttributeProto.FLOAT: float | int, AttributeProto.STRING: str}
_KINDS |= {AttributeProto.GRAPH: Reference, AttributeProto.TENSOR: ARRAY}
_KINDS_OF_ITEMS = {AttributeProto.INTS: int, AttributeProto.FLOATS: float | int, AttributeProto.STRINGS: str}

for _family in pkgutil.iter_modules(onnx.__path__):
    import_module(f"{onnx.__name__}.{_family.name}")


def expansion_of(node: Node, module: Module) -> Expansion | None:
    domain, opsets = node.op.rpartition(".")[0], module.attributes.get(OPSETS)
    version = node.attributes.get("opset", opsets.get(domain) if isinstance(opsets, dict) else None)
    return _expansion(node.op, version if type(version) is int and 0 < version < 2**31 else NEWEST_OPSET)


@cache
def _expansion(op: str, opset: int) -> Expansion | None:
    domain, _, name = op.rpartition(".")
    try:
        schema = defs.get_schema(name, opset, "" if domain == "onnx" else domain)
    except (defs.SchemaError, TypeError):
        return None
    if domain == "onnx" and opset > defs.onnx_opset_version():
        raise Error(
            f"it is of opset {opset}, but the package onnx here knows only those up to {defs.onnx_opset_version()}"
        )
    if (
        domain == "onnx"
        and opset < OLDEST_OPSET
        and schema.since_version < defs.get_schema(name, OLDEST_OPSET).since_version
    ):
        raise Error(
            f"{op} is of opset {opset}, but the oldest that is supported is {OLDEST_OPSET}; "
            "upgrade the model with onnx.version_converter"
        )
    versions = [since for since in DEFINITIONS.get(op, ()) if since <= schema.since_version <= NEWEST_OPSET]
    return _Op(schema, DEFINITIONS[op][max(versions)] if versions else None) if versions or has_body(schema) else None


class _Op:
    def __init__(self, schema: OpSchema, definition: Definition | None) -> None:
        self.schema, self.definition, self.attributes = schema, definition, schema.attributes
        self.defaults = {
            name: map_parts(_plain(helper.get_attribute_value(attribute.default_value)), _plain)
            for name, attribute in self.attributes.items()
            if attribute.default_value.type
        }
        constraints = {x.type_param_str: x.allowed_type_strs for x in schema.type_constraints}
        self.formals = [
            (x.name, x.option, x.type_str, constraints.get(x.type_str, [x.type_str])) for x in schema.inputs
        ]

    def __call__(self, context: Context, node: Node, operands: list[Any]) -> Any:
        count, first_captured = node.attributes.get("outputs", 1), len(operands) - node.attributes.get("captures", 0)
        inputs, captured = operands[:first_captured], operands[first_captured:]
        attributes = self.defaults | {name: value for name, value in node.attributes.items() if name not in _OURS}
        self._verify_attributes(attributes)
        self._verify_inputs(inputs)

        def expand(inputs: Sequence[Any]) -> Any:
            if not self.definition:
                return expand_body(context, self.schema, inputs, attributes, count)
            as_argument = partial(_argument, context, half_precision.rounded(captured))
            arguments = {name: map_parts(value, as_argument) for name, value in attributes.items()}
            stream = node.attributes.get("stream")
            return self._call(self.definition, inputs, arguments, context=context, outputs=count, stream=stream)

        results = half_precision.expand_in_f32(self.schema, inputs, expand)
        if len(results) < count or any(result is None for result in results[:count]):
            raise Error(f"it cannot give {count} outputs")
        return results[0] if count == 1 else tuple(results[:count])

    def _call(self, definition: Definition, inputs: Sequence[Any], attributes: dict[str, Any], **offered: Any) -> Any:
        offered["version"] = self.schema.since_version
        attributes |= {name: value for name, value in offered.items() if name in definition.signature.parameters}
        try:
            definition.signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise Error(f"version {self.schema.since_version} is not supported in this form: {error}") from None
        result = definition.expand(*inputs, **attributes)
        return [result] if self.schema.max_output == 1 or isinstance(result, Traced) else result

    def _verify_attributes(self, attributes: dict[str, Any]) -> None:
        for name in (name for name, x in self.attributes.items() if x.required and name not in attributes):
            raise Error(f"it needs the attribute {name}")
        for name, value in attributes.items():
            if name not in self.attributes:
                raise Error(f"version {self.schema.since_version} has no attribute {name}")
            kind = int(self.attributes[name].type)  # type: ignore[call-overload]
            is_list = isinstance(value, tuple) and all(isinstance(x, _KINDS_OF_ITEMS.get(kind, ())) for x in value)
            if not (is_list if kind in _KINDS_OF_ITEMS else isinstance(value, _KINDS.get(kind, object))):
                raise Error(f"{name} must be of the kind {AttributeProto.AttributeType.Name(kind)}")

    def _verify_inputs(self, inputs: Sequence[Any]) -> None:
        if not self.schema.min_input <= len(inputs) <= self.schema.max_input:
            raise Error(f"that is too {'few' if len(inputs) < self.schema.min_input else 'many'} inputs")
        for position, value in enumerate(inputs):
            name, option, _, allowed = self.formals[min(position, len(self.formals) - 1)]
            if value is None and option != OpSchema.FormalParameterOption.Optional:
                raise Error(f"its input {name} cannot be left out")
            wanted = "seq(" if isinstance(value, tuple) else "tensor("
            if value is not None and not any(type.startswith(wanted) for type in allowed):
                raise Error(f"its input {name} cannot be a {'sequence' if isinstance(value, tuple) else 'tensor'}")


def _plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else tuple(value) if isinstance(value, list) else value


def _argument(context: Context, captured: Sequence[Any], value: Any) -> Any:
    """A subgraph becomes a Python function from its inputs to a tuple of its outputs."""
    if isinstance(value, Reference):
        subgraph = walk.function_of(context, value)
        return lambda *inputs: half_precision.rounded(walk.call(context, subgraph, [*inputs, *captured]))
    return float(np.float32(value)) if isinstance(value, float) else value
