"""From ONNX's graphs to our functions. Each node stays itself, as `onnx.Softmax` or `com.example.Layer`.

A node with several outputs gives a tuple. A subgraph becomes a function, whose last parameters are
what it captures: the last `captures` operands of its node.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto
from onnx import helper as protos

from tensorglass.importers.dialects import OPSETS
from tensorglass.importers.metadata import layers_in, metadata
from tensorglass.importers.onnx.declarations import Declarations
from tensorglass.importers.onnx.tensors import STRING, Tensors
from tensorglass.importers.walk import DEFINITION
from tensorglass.ir import dtypes
from tensorglass.ir.attributes import Enclosed
from tensorglass.ir.dtypes import Array
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Names, Node, parameter
from tensorglass.ir.types import UNKNOWN, TensorType, TupleType, Type
from tensorglass.ir.weights import ARRAY, StoredArray
from tensorglass.tracing.templates import adopt_enclosed

_PLAIN_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}
_DEEPEST = 32


def domain_name(domain: str) -> str:
    return "onnx" if domain in ("", "ai.onnx") else domain


def opsets_of(proto: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in proto.opset_import}


@dataclass(frozen=True)
class Reader:
    file: str = ""
    tensors: Tensors = field(default_factory=Tensors)
    declarations: Declarations = field(default_factory=Declarations)
    functions: Mapping[tuple[str, str, str], FunctionProto] = field(default_factory=dict)
    opsets: Mapping[str, int] = field(default_factory=dict)
    """Those of the module."""
    own_opsets: Mapping[str, int] = field(default_factory=dict)
    """Those of the function that is being read. A node says its own where they differ."""
    given: Mapping[str, AttributeProto] = field(default_factory=dict)
    """The attributes of that function."""
    callers: tuple[str, ...] = ()
    streams: Iterator[int] = field(default_factory=itertools.count)

    def function(self, proto: FunctionProto, given: Sequence[AttributeProto], count: int, caller: str = "") -> Enclosed:
        """A copy for one node, which has these attributes and `count` operands."""
        if len(self.callers) > _DEEPEST:
            raise Error(f"the function {proto.name} calls itself, or calls are nested more than {_DEEPEST} deep")
        attributes = {attribute.name: attribute for attribute in (*proto.attribute_proto, *given)}
        inner = replace(self, own_opsets=opsets_of(proto), given=attributes, callers=(*self.callers, caller))
        body = _Body(inner)
        for name in proto.input[:count]:
            body.add_parameter(name, UNKNOWN)
        body.values.update({name: body.omitted() for name in proto.input[count:]})
        body.add_nodes(proto.node)
        return body.enclosed(proto.name, proto.output)


def read_model(model: ModelProto, file: str, tensors: Tensors) -> Module:
    functions = {(x.domain, x.name, x.overload): x for x in model.functions}
    reader, graph = Reader(file, tensors, functions=functions, opsets=opsets_of(model)), model.graph
    body = _Body(reader)
    defaults = {tensor.name: tensor for tensor in graph.initializer}
    for value in sorted(graph.input, key=lambda value: value.name in defaults):
        body.add_parameter(value.name, reader.declarations.type_of(value), defaults.get(value.name))
    body.add_graph(graph)
    if next(reader.streams):
        name, seed = Names().take(body.values).fresh("random_seed"), {"number": len(body.parameters), "is_seed": True}
        body.parameters.append(Node("parameter", (), seed, TensorType(dtypes.s64), name, body.place))
    results = [body.value(output.name) for output in graph.output]
    entry = body.function("main", results[0] if len(results) == 1 else body.add("tuple", *results))
    return adopt_enclosed(
        Module(graph.name or "main", {"main": entry}, "main", attributes={OPSETS: dict(reader.opsets)})
    )


class _Body:
    """The nodes of one function while they are being made."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.declared = reader, dict[str, Any]()
        self.place = Location(reader.file) if reader.file else None
        self.values: dict[str, Node] = {}
        self.parameters: list[Node] = []
        self.nodes: list[Node] = []

    def add(self, op: str, *operands: Node, type: Type = UNKNOWN, name: str = "", **attributes: Any) -> Node:
        if op == "tuple" and all(operand.type is not UNKNOWN for operand in operands):
            type = TupleType(tuple(operand.type for operand in operands))
        self.nodes.append(Node(op, operands, attributes, type, name, self.place))
        return self.nodes[-1]

    def omitted(self) -> Node:
        return self.add("omitted", type=TupleType(()))

    def define(self, name: str, node: Node) -> None:
        if name in self.values:
            raise Error(f"the value {name} is defined twice", node.location)
        self.values[name] = node

    def value(self, name: str) -> Node:
        if name and name not in self.values:
            raise Error(f"the value {name} is used, but nothing defines it")
        return self.values[name] if name else self.omitted()

    def add_parameter(self, name: str, type: Type, default: TensorProto | None = None) -> None:
        node = parameter(len(self.parameters), type, name, self.place)
        if default and default.data_type != TensorProto.STRING:
            data = self.reader.tensors.array(default)
            node = replace(node, attributes={**node.attributes, "default": data})
            node = replace(node, type=_type_of(data)) if type is UNKNOWN else node
        self.parameters.append(node)
        self.define(name, node)

    def add_graph(self, graph: GraphProto) -> None:
        self.declared.update({value.name: value for value in (*graph.value_info, *graph.output)})
        inputs = {value.name for value in graph.input}
        for tensor in (*graph.initializer, *graph.sparse_initializer):
            name = tensor.name if isinstance(tensor, TensorProto) else tensor.values.name
            if name not in inputs:
                self.define(name, self._constant(name, self._attribute_value(tensor)))
        self.add_nodes(graph.node)

    def add_nodes(self, nodes: Sequence[NodeProto]) -> None:
        outer = self.place
        for proto in _in_order(nodes):
            path = "/".join(filter(None, [*self.reader.callers, proto.name or next(iter(proto.output), "")]))
            self.place = outer and outer._replace(name=path)
            try:
                self._add_node(proto)
            except Error as error:
                raise error.at(self.place) from None
        self.place = outer

    def function(self, name: str, result: Node) -> Function:
        return Function(name, tuple(self.parameters), (*self.parameters, *self.nodes), result, location=self.place)

    def enclosed(self, name: str, outputs: Sequence[str]) -> Enclosed:
        return Enclosed(name, self.function(name, self.add("tuple", *map(self.value, outputs))))

    def _constant(self, name: str, value: Any) -> Node:
        if isinstance(value, ARRAY):
            return self.add("constant", type=_type_of(value), name=name, value=value)
        return self.add("onnx.Constant", type=TensorType(STRING), name=name, value_strings=value)

    def _add_node(self, proto: NodeProto) -> None:
        reader, domain = self.reader, domain_name(proto.domain)
        op, given = f"{domain}.{proto.op_type}", list(self._resolved(proto.attribute))
        inputs, outputs = _without_last_blanks(proto.input), _without_last_blanks(proto.output)
        captures = sorted({name for attribute in given for name in _free_names(attribute)})
        passed = _arguments_of_subgraph(op, len(inputs), {**reader.opsets, **reader.own_opsets}.get(domain))
        values = {x.name: _without_initialised_inputs(protos.get_attribute_value(x), passed) for x in given}
        attributes = {name: self._attribute_value(value, captures, name) for name, value in values.items()}
        if op == "onnx.Constant" and len(outputs) == len(attributes) == 1:
            ((kind, value),) = attributes.items()
            data = np.array(value, _PLAIN_CONSTANTS[kind]) if kind in _PLAIN_CONSTANTS else value
            self.define(outputs[0], self._constant(outputs[0], data))
            return
        if function := reader.functions.get((proto.domain, proto.op_type, proto.overload)):
            attributes[DEFINITION] = reader.function(function, given, len(inputs), proto.name or proto.op_type)
            captures = []
        if reader.own_opsets.get(domain, reader.opsets.get(domain)) != reader.opsets.get(domain):
            attributes["opset"] = reader.own_opsets[domain]
        attributes |= {"stream": next(reader.streams)} if op.startswith(("onnx.Random", "onnx.Bernoulli")) else {}
        attributes |= {"captures": len(captures)} if captures else {}
        attributes |= {"outputs": len(outputs)} if len(outputs) != 1 else {}
        operands = tuple(map(self.value, [*inputs, *captures]))
        self._add_results(Node(op, operands, attributes | self._metadata(proto), location=self.place), proto, outputs)

    def _add_results(self, node: Node, proto: NodeProto, outputs: Sequence[str]) -> None:
        """The sizes that a model declares inside it are worth symbols only where nothing else can tell them."""
        is_opaque = not node.op.startswith("onnx.") and DEFINITION not in node.attributes
        declared = (self.declared.get(name) for name in outputs)
        types = [self.reader.declarations.type_of(value, is_opaque) if value else UNKNOWN for value in declared]
        if len(outputs) == 1:
            self.nodes.append(replace(node, type=types[0], name=outputs[0]))
            self.define(outputs[0], self.nodes[-1])
            return
        whole = replace(node, type=UNKNOWN if UNKNOWN in types else TupleType(tuple(types)), name=proto.name)
        self.nodes.append(whole)
        for index, (name, type) in enumerate(zip(outputs, types, strict=True)):
            if name:
                self.define(name, self.add("get-tuple-element", whole, type=type, name=name, index=index))

    def _metadata(self, proto: NodeProto) -> dict[str, Any]:
        """PyTorch's exporter also notes the modules around each node, and its source line."""
        notes = {entry.key: entry.value for entry in proto.metadata_props}
        scopes = re.findall(r"'([^']+)'", notes.get("pkg.torch.onnx.name_scopes", "").replace("'',", ""))[:-1]
        layers = layers_in(scopes[-1]) if scopes else []
        lines = re.findall(r'File "(.*)", line (\d{1,9})', notes.get("pkg.torch.onnx.stack_trace", ""))
        file, line = next((x for x in reversed(lines) if "/torch/nn/" not in x[0]), ("", 0))
        path = "/".join(filter(None, [*self.reader.callers, *layers, proto.name]))
        return metadata(path, file, int(line)) if self.reader.file else {}

    def _resolved(self, attributes: Sequence[AttributeProto]) -> Iterator[AttributeProto]:
        for attribute in attributes:
            if not attribute.type:
                raise Error(f"the attribute {attribute.name} has no type")
            if not attribute.ref_attr_name:
                yield attribute
            elif source := self.reader.given.get(attribute.ref_attr_name):
                (renamed := AttributeProto()).CopyFrom(source)
                renamed.name = attribute.name
                yield renamed

    def _attribute_value(self, value: Any, captures: Sequence[str] = (), name: str = "") -> Any:
        match value:
            case list():
                return tuple(self._attribute_value(item, captures, name) for item in value)
            case TensorProto() if value.data_type == TensorProto.STRING:
                return self._attribute_value(list(value.string_data))
            case TensorProto() | SparseTensorProto():
                return self.reader.tensors.array(value)
            case GraphProto():
                return self._subgraph(name, value, captures)
            case bytes():
                return value.decode(errors="backslashreplace")
            case float():
                return float(str(np.float32(value)))  # the short spelling of the same f32
        return value if isinstance(value, int) else " ".join(str(value).split())

    def _subgraph(self, name: str, graph: GraphProto, captures: Sequence[str]) -> Enclosed:
        body = _Body(self.reader)
        for value in graph.input:
            body.add_parameter(value.name, UNKNOWN)
        hidden = _defined_names(graph)  # the other branch captures it, but this one has its own
        for captured in captures:
            body.add_parameter(f"{captured}.outside" if captured in hidden else captured, self.value(captured).type)
        body.add_graph(graph)
        return body.enclosed(name, [output.name for output in graph.output])


def _type_of(data: Array | StoredArray) -> TensorType:
    return TensorType(dtypes.FROM_NUMPY[data.dtype], data.shape)


def _arguments_of_subgraph(op: str, inputs: int, opset: int | None) -> int:
    """How many values a node with so many inputs passes to its subgraph."""
    counts = {"onnx.If": 0, "onnx.Loop": max(inputs, 2), "onnx.Scan": inputs - 1 if opset == 8 else inputs}
    return counts.get(op, inputs)


def _without_initialised_inputs(value: Any, passed: int) -> Any:
    """Up to IR version 3, a subgraph had to list its initialisers as inputs, although its node does not pass them."""
    if not isinstance(value, GraphProto) or len(value.input) <= passed:
        return value
    initialised = {tensor.name for tensor in value.initializer}
    graph = GraphProto()
    graph.CopyFrom(value)
    del graph.input[:]
    graph.input.extend(each for each in value.input if each.name not in initialised)
    return graph


def _without_last_blanks(names: Sequence[str]) -> Sequence[str]:
    return names[: max((position + 1 for position, name in enumerate(names) if name), default=0)]


def _defined_names(graph: GraphProto) -> set[str]:
    tensors = (*graph.input, *graph.initializer, *(tensor.values for tensor in graph.sparse_initializer))
    return {"", *(tensor.name for tensor in tensors), *(name for node in graph.node for name in node.output)}


def _free_names(attribute: AttributeProto) -> Iterator[str]:
    for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
        used = {name for node in graph.node for name in _used_names(node)} | {output.name for output in graph.output}
        yield from used - _defined_names(graph)


def _used_names(node: NodeProto) -> list[str]:
    return [*node.input, *(name for attribute in node.attribute for name in _free_names(attribute))]


def _in_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """The standard asks for each after its inputs, but tools that edit models often forget."""
    maker = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    needs = {at: [maker[name] for name in _used_names(node) if name in maker] for at, node in enumerate(nodes)}
    if all(earlier < position for position, others in needs.items() for earlier in others):
        return nodes
    try:
        return [nodes[position] for position in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        raise Error(f"the value {nodes[error.args[1][0]].output[0]} depends on itself") from None
