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
from tensorglass.importers.onnx.reading import Reader
from tensorglass.importers.onnx.tensors import number_of
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Function
from tensorglass.ir.weights import ARRAY
from tensorglass.tracing.tracer import Traced


def has_body(schema: OpSchema) -> bool:
    takes_graphs = any(attribute.type == OpSchema.AttrType.GRAPH for attribute in schema.attributes.values())
    return (schema.has_function or schema.has_context_dependent_function) and not takes_graphs  # type: ignore[attr-defined]


def expand_body(
    context: Context, schema: OpSchema, inputs: Sequence[Traced | None], attributes: Mapping[str, Any], outputs: int
) -> Sequence[Any]:
    names = ["" if x is None else f"input{number}" for number, x in enumerate(inputs)]
    node = helper.make_node(schema.name, names, [f"output{n}" for n in range(outputs)], domain=schema.domain)
    for name, value in attributes.items():
        kind: Any = int(schema.attributes[name].type)  # type: ignore[call-overload]
        value = numpy_helper.from_array(np.asarray(value)) if isinstance(value, ARRAY) else value
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    types = tuple(_type_proto(x).SerializeToString() for x in inputs)
    results: Sequence[Any] = walk.call(context, _body(schema, node.SerializeToString(), types), inputs, is_hidden=True)
    return results


def _type_proto(value: Traced | None) -> TypeProto:
    if value is None:
        return TypeProto()
    if not isinstance(value, Traced):
        raise Error("it needs tensors")
    return helper.make_tensor_type_proto(
        number_of(value.dtype), [n if isinstance(n, int) else str(n) for n in value.shape]
    )


@lru_cache(256)
def _body(schema: Any, node: bytes, types: tuple[bytes, ...]) -> Function:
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
    body, use = FunctionProto.FromString(text), NodeProto.FromString(node)
    del body.output[len(use.output) :]  # it names them all, but computes only those that the node has
    function: Function = Reader().function(body, use.attribute, len(types)).function
    return function
