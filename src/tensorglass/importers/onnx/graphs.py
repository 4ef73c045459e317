"""Analyses and repairs of ONNX's graph messages: free variables, node order and the inputs of subgraphs."""

from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, GraphProto, NodeProto

from tensorglass.ir.errors import Error


def defined_names(graph: GraphProto) -> set[str]:
    """The names that a graph binds itself, with the empty name of an omitted value."""
    sparse = [tensor.values for tensor in graph.sparse_initializer]
    given = {value.name for value in (*graph.input, *graph.initializer, *sparse)}
    computed = {name for node in graph.node for name in node.output}
    return given | computed | {""}


def free_names(attribute: AttributeProto) -> Iterator[str]:
    """The names that the subgraphs of an attribute capture from the scopes around them."""
    graphs = [attribute.g] if attribute.HasField("g") else attribute.graphs
    for graph in graphs:
        used = {name for node in graph.node for name in _used_names(node)}
        returned = {output.name for output in graph.output}
        yield from (used | returned) - defined_names(graph)


def _used_names(node: NodeProto) -> list[str]:
    captured = [name for attribute in node.attribute for name in free_names(attribute)]
    return [*node.input, *captured]


def topological_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """The nodes with each after its inputs. The standard demands that order, but model editors often break it."""
    producer = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    predecessors = {
        position: [producer[name] for name in _used_names(node) if name in producer]
        for position, node in enumerate(nodes)
    }
    if all(earlier < position for position, others in predecessors.items() for earlier in others):
        return nodes
    try:
        return [nodes[position] for position in TopologicalSorter(predecessors).static_order()]
    except CycleError as error:
        _, cycle = error.args
        raise Error(f"the value {nodes[cycle[0]].output[0]} depends on itself") from None


def without_trailing_blanks(names: Sequence[str]) -> Sequence[str]:
    """A node's inputs or outputs, up to the last that is not omitted."""
    count = len(names)
    while count and not names[count - 1]:
        count -= 1
    return names[:count]


def subgraph_argument_count(op: str, input_count: int, opset: int | None) -> int:
    """How many values a node passes to its subgraph."""
    if op == "onnx.If":
        return 0
    if op == "onnx.Loop":
        return max(input_count, 2)  # the iteration number and the condition, even if the node omits both
    if op == "onnx.Scan" and opset == 8:
        return input_count - 1  # all but the sequence lengths
    return input_count


def without_initialised_inputs(graph: GraphProto, argument_count: int) -> GraphProto:
    """A subgraph with only the inputs that its node passes. Up to IR version 3, initialisers were inputs too."""
    if len(graph.input) <= argument_count:
        return graph
    initialised = {tensor.name for tensor in graph.initializer}
    repaired = GraphProto()
    repaired.CopyFrom(graph)
    del repaired.input[:]
    repaired.input.extend(value for value in graph.input if value.name not in initialised)
    return repaired
