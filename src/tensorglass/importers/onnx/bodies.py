"""The function bodies by which the standard defines many ops in terms of others."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from onnx import FunctionProto, NodeProto, TypeProto, helper, numpy_helper
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceError

from tensorglass.importers import walk
from tensorglass.importers.context import Context
from tensorglass.importers.onnx.reading import OnnxReader
from tensorglass.importers.onnx.tensors import number_of
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Function
from tensorglass.ir.weights import ARRAY
from tensorglass.tracing.tracer import Traced


def has_body(schema: OpSchema) -> bool:
    """Whether the standard gives a function body for an op, and the op takes no subgraph."""
    takes_graphs = any(attribute.type == OpSchema.AttrType.GRAPH for attribute in schema.attributes.values())
    has_function = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    return has_function and not takes_graphs


def expand_body(
    context: Context, schema: OpSchema, inputs: Sequence[Traced | None], attributes: Mapping[str, Any], outputs: int
) -> Sequence[Any]:
    """Trace the function body of an op. It may depend on the node and its types, so those are rebuilt as messages."""
    input_names = ["" if x is None else f"input{number}" for number, x in enumerate(inputs)]
    output_names = [f"output{number}" for number in range(outputs)]
    node = helper.make_node(schema.name, input_names, output_names, domain=schema.domain)
    for name, value in attributes.items():
        kind: Any = int(schema.attributes[name].type)  # type: ignore[call-overload]
        if isinstance(value, ARRAY):
            value = numpy_helper.from_array(np.asarray(value))
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    types = tuple(_type_proto(x).SerializeToString() for x in inputs)
    body = _body(schema, node.SerializeToString(), types)
    results: Sequence[Any] = walk.call(context, body, inputs, is_hidden=True)
    return results


def _type_proto(value: Traced | None) -> TypeProto:
    if value is None:
        return TypeProto()
    if not isinstance(value, Traced):
        raise Error("it needs tensors")
    shape = [extent if isinstance(extent, int) else str(extent) for extent in value.shape]
    return helper.make_tensor_type_proto(number_of(value.dtype), shape)


@lru_cache(256)
def _body(schema: Any, node: bytes, types: tuple[bytes, ...]) -> Function:
    """The function body for a serialised node and the serialised types of its inputs."""
    try:
        if schema.has_context_dependent_function:
            version = min(schema.context_dependent_function_opset_versions)
            text = schema.get_context_dependent_function_with_opset_version(version, node, list(types))
        else:
            text = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    except (InferenceError, RuntimeError, ValueError, IndexError) as error:
        raise Error(str(error)) from None
    if not text:
        raise Error("the standard does not define it for these inputs and attributes")
    body = FunctionProto.FromString(text)
    call = NodeProto.FromString(node)
    del body.output[len(call.output) :]  # it names them all, but computes only those that the node has
    function: Function = OnnxReader().instantiate(body, call.attribute, len(types)).function
    return function
