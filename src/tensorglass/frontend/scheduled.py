"""Descriptions of the kernels that a lazy tensor would run: their loads, their stores and their loops."""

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
    """A load or a store: a buffer, and the strided views through which a kernel indexes it."""

    buffer: str
    views: tuple[View, ...]
    """From memory outwards: there are several only where a reshape cannot be written with strides."""

    def __str__(self) -> str:
        return f"%{self.buffer} through {' then '.join(map(repr, self.views))}"


@dataclass(frozen=True, repr=False)
class ScheduledKernel:
    """One kernel of a lazy tensor, both as an expression tree and as loops."""

    name: str
    tree: Node
    """Its expression, from its stores down to its loads."""
    loads: tuple[Access, ...]
    stores: tuple[Access, ...]
    loops: Kernel

    def __str__(self) -> str:
        return str(self.loops)

    def __repr__(self) -> str:
        return f"<ScheduledKernel @{self.name}: loads {len(self.loads)}, stores {len(self.stores)}>"


def scheduled_kernels(compilation: Compilation) -> list[ScheduledKernel]:
    """The kernels of a program's entry, in the order of their launches."""
    fused = compilation.stage("fused")
    lowered = compilation.stage("kernels")
    return [
        _describe(node, lowered.kernels[launch.attributes["kernel"].name], fused)
        for node, launch in zip(fused.entry.nodes, lowered.entry.nodes, strict=True)
        if node.op == "fusion"
    ]


def _describe(fusion: Node, loops: Kernel, module: Module) -> ScheduledKernel:
    """Describe a fusion as an expression tree, with its parameters as loads and its results under stores."""
    function = module.functions[fusion.attributes["calls"].name]
    chains = _view_chains(function, leaders={names[0] for names in fusion.attributes["nests"]})
    loads_of: dict[str, tuple[Access, ...]] = {}
    for node in function.parameters:
        stacks = dict.fromkeys(stack_of(node.tensor, chain, module) for chain in chains[node])
        loads_of[node.name] = tuple(Access(node.name, views) for views in stacks)

    def as_load(node: Node) -> Node:
        if node.op != "parameter":
            return node
        return replace(node, op="load", name="", attributes={"accesses": loads_of[node.name]})

    result = function.mapped(as_load).result
    results = list(result.operands) if result.op == "tuple" else graph.unpack(result)
    stores = tuple(Access(node.name, (whole(node.shape),)) for node in results)
    store_nodes = [
        Node("store", (node,), {"accesses": (access,)}, node.type) for node, access in zip(results, stores, strict=True)
    ]
    loads = tuple(access for accesses in loads_of.values() for access in accesses)
    return ScheduledKernel(function.name, graph.pack(store_nodes), loads, stores, loops)


def _view_chains(function: Function, leaders: set[str]) -> dict[Node, dict[tuple[Node, ...], None]]:
    """For each node, the chains of view ops between it and the kernel's loops, as an ordered set.

    `leaders` names the first node of each loop nest, which the loops index directly.
    """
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
