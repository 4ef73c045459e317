"""The kernels that a lazy tensor would run, for looking at."""

from collections import defaultdict
from dataclasses import dataclass, replace

from tensorglass.compiler import Compilation
from tensorglass.frontend.views import View, is_strided, stack_of, whole
from tensorglass.ir.loops import Kernel
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.primitives import OPS
from tensorglass.primitives.op import Category
from tensorglass.tracing import graph


@dataclass(frozen=True)
class Access:
    buffer: str
    views: tuple[View, ...]
    """From memory outwards: there are several only where a reshape cannot be written with strides."""

    def __str__(self) -> str:
        return f"%{self.buffer} through {' then '.join(map(repr, self.views))}"


@dataclass(frozen=True, repr=False)
class ScheduledKernel:
    name: str
    tree: Node
    """From its stores down to its loads."""
    loads: tuple[Access, ...]
    stores: tuple[Access, ...]
    loops: Kernel

    def __str__(self) -> str:
        return str(self.loops)

    def __repr__(self) -> str:
        return f"<ScheduledKernel @{self.name}: loads {len(self.loads)}, stores {len(self.stores)}>"


def scheduled_kernels(compilation: Compilation) -> list[ScheduledKernel]:
    fused, lowered = compilation.stage("fused"), compilation.stage("kernels")
    pairs = ((a, b) for a, b in zip(fused.entry.nodes, lowered.entry.nodes, strict=True) if a.op == "fusion")
    return [_describe(fusion, lowered.kernels[launch.attributes["kernel"].name], fused) for fusion, launch in pairs]


def _describe(fusion: Node, loops: Kernel, module: Module) -> ScheduledKernel:
    function = module.functions[fusion.attributes["calls"].name]
    chains = _chains(function, leaders={names[0] for names in fusion.attributes["nests"]})
    loads = {
        node.name: [
            Access(node.name, views) for views in dict.fromkeys(stack_of(node.tensor, x, module) for x in chains[node])
        ]
        for node in function.parameters
    }

    def with_loads(node: Node) -> Node:
        return (
            replace(node, op="load", name="", attributes={"accesses": tuple(loads[node.name])})
            if node.op == "parameter"
            else node
        )

    result = function.mapped(with_loads).result
    results = list(result.operands) if result.op == "tuple" else graph.unpack(result)
    stores = [Access(node.name, (whole(node.shape),)) for node in results]
    tree = graph.pack(
        [Node("store", (x,), {"accesses": (access,)}, x.type) for x, access in zip(results, stores, strict=True)]
    )
    return ScheduledKernel(function.name, tree, tuple(x for each in loads.values() for x in each), tuple(stores), loops)


def _chains(function: Function, leaders: set[str]) -> dict[Node, dict[tuple[Node, ...], None]]:
    """For each node, the sequences of views through which the loops of the kernel see it."""
    chains: defaultdict[Node, dict[tuple[Node, ...], None]] = defaultdict(dict)
    for node in reversed(function.nodes):
        own = [()] if node.name in leaders or not chains[node] else list(chains[node])
        for position, operand in enumerate(node.operands):
            if is_strided(node) and position == 0:
                chains[operand].update(dict.fromkeys((node, *chain) for chain in own))
            else:
                passes_on = OPS[node.op].category is Category.ELEMENTWISE and operand.shape == node.shape
                chains[operand].update(dict.fromkeys(own if passes_on else [()]))
    return chains
