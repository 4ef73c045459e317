"""Appending to a donated input without copying it, as a decoder does to its cache of keys and values.

    def @main(%past: f32[n, 8], %new: f32[1, 8]) {      def @main(%past: f32[capacity, 8], %new, %length: pred[n, 0]) {
      %all = concatenate(%past, %new)                     %buffer = dynamic-update-slice(%past, %new, n, 0)
      %y = f(%all)                                        %y = f(slice(%buffer, [0:n + 1, 0:8]))
      return (%y, %all)                                   return (%y, %buffer)

This changes how the entry is called. `Trace.growths` says how, and `runtime/growth.py` hides it from the caller.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from tensorglass.ir import dtypes
from tensorglass.ir.growth import GrowingInput, Growth
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Names, Node, parameter, post_order
from tensorglass.ir.origins import as_part
from tensorglass.ir.sizes import Size, Symbol
from tensorglass.ir.specialisation import symbols_in
from tensorglass.ir.types import TensorType, is_plain, tensors_in
from tensorglass.passes.options import Options
from tensorglass.passes.trace import Trace
from tensorglass.primitives import OPS
from tensorglass.primitives.op import Category
from tensorglass.tracing import graph

_PASS = "grow_in_place"


class _Append(NamedTuple):
    """A result that is a donated parameter with more elements after it."""

    input: GrowingInput
    steps: Sequence[Node]
    """The `concatenate`, and then any scatters into it. The last is the result."""


def grow_in_place(module: Module, options: Options, trace: Trace) -> Module:
    """Turn each donated input that is extended and returned into a buffer with room, which is updated in place."""
    if not (options.donate and options.backend == "cpu" and _is_one_routine(module)):
        return module
    entry = module.entry
    appends = list(_appends(entry))
    if not appends:
        return module
    trace.growths = _grouped(appends, module)
    grown = _with_buffers(entry, appends, trace.growths)
    return replace(module, functions={**module.functions, entry.name: grown})


def _is_one_routine(module: Module) -> bool:
    """Whether the module runs without the driver, which would copy each buffer."""
    nodes = (node for function in module.functions.values() for node in function.nodes)
    is_native = all(is_plain(node.type) and OPS[node.op].category is not Category.LIBRARY for node in nodes)
    return is_native and not module.recursive_names()


def _appends(entry: Function) -> Iterator[_Append]:
    """The results that can grow in place. If several extend one parameter, only the first does."""
    taken: set[Node] = set()
    for position, result in _results(entry.result):
        steps = [result]
        while steps[0].op == "scatter" and isinstance(steps[0].type, TensorType):
            steps.insert(0, steps[0].operands[0])
        joined, *scatters = steps
        if joined.op != "concatenate":
            continue
        past = joined.operands[0]
        if past.op != "parameter" or not past.attributes.get("donated") or past in taken:
            continue
        (axis,) = joined.attributes["dimensions"]
        # With windows of one position, those that a scatter would have dropped land in the spare room.
        if all(axis in scatter.attributes.get("inserted_window_dims", ()) for scatter in scatters):
            taken.add(past)
            yield _Append(GrowingInput(past.name, entry.parameters.index(past), axis, position), steps)


def _results(node: Node, first: int = 0) -> Iterator[tuple[int, Node]]:
    """The nodes in nested tuples, each with the position of its first tensor among all of theirs."""
    if node.op != "tuple":
        yield first, node
        return
    for element in node.operands:
        yield from _results(element, first)
        first += len(list(tensors_in(element.type)))


def _with_results(node: Node, replacements: Mapping[int, Node], first: int = 0) -> Node:
    """Nested tuples with some nodes replaced, which are given by their positions in `_results`."""
    if node.op != "tuple":
        return replacements.get(first, node) if isinstance(node.type, TensorType) else node
    elements = []
    for element in node.operands:
        elements.append(_with_results(element, replacements, first))
        first += len(list(tensors_in(element.type)))
    return replace(node, operands=tuple(elements), type=graph.apply("tuple", *elements).type)


def _grouped(appends: Sequence[_Append], module: Module) -> list[Growth]:
    """Inputs of equal lengths share a capacity, so that the layers of a model still share their kernels."""
    groups: dict[tuple[Size, Size], list[GrowingInput]] = {}
    for input, (joined, *_) in appends:
        lengths = joined.operands[0].shape[input.axis], joined.shape[input.axis]
        groups.setdefault(lengths, []).append(input)
    nodes = (node for function in module.functions.values() for node in function.nodes)
    names = Names().take(str(symbol) for node in nodes for symbol in symbols_in(node.type, node.attributes))
    return [Growth(inputs, *lengths, Symbol(names.fresh("capacity"))) for lengths, inputs in groups.items()]


def _with_buffers(entry: Function, appends: Sequence[_Append], growths: Sequence[Growth]) -> Function:
    """The entry, taking and returning buffers. Whatever else used their contents now reads slices of them."""
    capacities = {input: growth.capacity.size for growth in growths for input in growth.inputs}
    pasts = {entry.parameters[append.input.parameter]: append.input for append in appends}
    steps = {step: append.input for append in appends for step in append.steps}
    buffers: dict[Node, Node] = {}
    new: dict[Node, Node] = {}
    # The appends come first, so that all that they do not depend on reads the buffers that they give.
    for node in post_order([*(append.steps[0] for append in appends), *entry.nodes]):
        operands = [new[operand] for operand in node.operands]
        if node in pasts:
            shape = list(node.shape)
            shape[pasts[node].axis] = capacities[pasts[node]]
            buffers[node] = replace(node, type=TensorType(node.dtype, tuple(shape)))
            new[node] = _filled_part(buffers[node], node)
        elif node in steps and node.op == "concatenate":
            past = node.operands[0]
            axis = steps[node].axis
            buffers[node] = _appended(buffers[past], past.shape[axis], operands[1:], axis, node)
            new[node] = _filled_part(buffers[node], node)
            new[past] = _filled_part(buffers[node], past)  # a later read of the old buffer would force a copy
        elif node in steps:
            target = buffers[node.operands[0]]
            buffers[node] = replace(node, operands=(target, *operands[1:]), type=target.type)
            new[node] = _filled_part(buffers[node], node)
        else:
            new[node] = node.with_operands(operands)

    successors = new | buffers
    parameters = [successors[node] for node in entry.parameters]
    numbers = count(len(parameters))
    for growth in growths:
        if growth.has_witness:
            parameters.append(parameter(next(numbers), TensorType(dtypes.pred, (growth.before, 0)), "length"))
    result = _with_results(new[entry.result], {input.result: buffers[steps[-1]] for input, steps in appends})
    return entry.with_body(parameters, result, (successors[node] for node in entry.nodes))


def _appended(buffer: Node, length: Size, parts: Sequence[Node], axis: int, joined: Node) -> Node:
    """A buffer with some parts written after its first `length` positions, in the place of the node `joined`."""
    for part in parts:
        starts = [graph.size(length if each == axis else 0) for each in range(part.tensor.rank)]
        buffer = graph.apply("dynamic-update-slice", buffer, part, *starts)
        length += part.shape[axis]
    return replace(buffer, name=joined.name, location=joined.location, origin=joined.origin)


def _filled_part(buffer: Node, value: Node) -> Node:
    """The slice of a buffer that holds what the node `value` did."""
    part = graph.apply("slice", buffer, slice=tuple((0, extent, 1) for extent in value.shape))
    return replace(part, name=f"{value.name}.slice", location=value.location, origin=as_part(value.origin, _PASS))
