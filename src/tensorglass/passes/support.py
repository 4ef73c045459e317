"""Refusing, by name, whatever can be read and checked but not yet run."""

from collections.abc import Iterator
from math import prod

from tensorglass.ir import dtypes
from tensorglass.ir.attributes import references_in
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Error, refuse_all
from tensorglass.ir.limits import MOST_ELEMENTS, MOST_NESTING, MOST_NODES, MOST_RANK
from tensorglass.ir.loops import Local, statements_in
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node, parameter
from tensorglass.ir.sizes import Dynamic, leaves
from tensorglass.ir.types import BufferType, tensors_in, types_in
from tensorglass.passes.legalize import target_of
from tensorglass.passes.options import Options
from tensorglass.passes.trace import Trace
from tensorglass.primitives import OPS
from tensorglass.primitives.structure import CALLEE, is_elided

RUNNABLE_DTYPES = tuple(dtype for dtype in dtypes.DTYPES.values() if dtype.kind in Kind.DATA)


def refuse_unsupported(module: Module, options: Options, trace: Trace) -> Module:
    if not trace.is_own_output(module):
        refuse_unrunnable(module)
    return module


def refuse_unrunnable(module: Module) -> None:
    """Raise one error that lists every obstacle. Unused nodes count, since they may have effects."""
    _refuse_excess(module)
    first_use: dict[str, Node] = {}
    reached = module.pruned()
    nodes = [node for function in reached.functions.values() for node in function.nodes]
    for kernel in reached.kernels.values():
        statements = list(statements_in(kernel.body))
        buffers = [*kernel.buffers, *(x.buffer for x in statements if isinstance(x, Local))]
        nodes += [parameter(0, buffer.type, location=kernel.location) for buffer in buffers]
        nodes += [x for x in statements if isinstance(x, Node) and x.op in OPS]
    for node in nodes:
        for obstacle in _obstacles(node):
            first_use.setdefault(obstacle, node)
    refuse_all(dict(sorted(first_use.items(), key=lambda item: item[1].op in OPS)))


def _refuse_excess(module: Module) -> None:
    """A few functions that each use the next twice can stand for more nodes than could ever be compiled."""
    counts, depths = dict[str, int](), dict[str, int]()
    for group in module.cycles([module.entry_name]):
        for function in group:
            count, depth = len(function.nodes), 0
            for node in function.nodes:
                for name in filter(counts.__contains__, references_in(node.attributes)):
                    count, depth = count + counts[name], max(depth, depths[name] + (node.op not in CALLEE))
            if count > MOST_NODES:
                raise Error(
                    f"@{function.name} has over {MOST_NODES:,} nodes, with all that it calls", function.location
                )
            if depth > MOST_NESTING:
                raise Error(f"loops and branches can be nested only {MOST_NESTING} deep", function.location)
            is_recursive = len(group) > 1 or function.name in function.references
            counts[function.name], depths[function.name] = (0, 0) if is_recursive else (count, depth)


def _obstacles(node: Node) -> Iterator[str]:
    if node.op not in OPS:
        yield f"the custom call {target_of(node)}" if node.op == "custom-call" else f"the op {node.op}"
    elif node.op == "constant" and is_elided(node.attributes["value"]):
        yield "a constant whose data was left out of the text"
    if any(isinstance(part, BufferType) for part in types_in(node.type)):
        yield "HLO's buffer types"
    for tensor in tensors_in(node.type):
        if tensor.dtype not in RUNNABLE_DTYPES:
            yield f"the dtype {tensor.dtype}"
        if tensor.rank > MOST_RANK:
            yield f"a tensor of more than {MOST_RANK} axes"
        elif prod(extent for extent in tensor.shape if isinstance(extent, int) and extent) > MOST_ELEMENTS:
            yield f"a tensor of more than 2^{MOST_ELEMENTS.bit_length() - 1} elements"
        if any(isinstance(leaf, Dynamic) for extent in tensor.shape for leaf in leaves(extent)):
            yield "HLO's dynamic dimensions"
