"""`why`: where a node came from, what became of it, and why two were or were not fused.

What a dump shows of XLA's work is kept apart from what tensorglass's own compiler decided.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorglass.explore.lineage import Lineage, Placement, locate
from tensorglass.explore.measures import Ruler
from tensorglass.explore.stats.costs import PASSES_ON, callees_of
from tensorglass.formats.hlo.source_map import scope_of
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.matching.faults import shown
from tensorglass.passes.control_flow import control_functions
from tensorglass.passes.fusion.outline import Decision

_NEEDS_NO_KERNEL = {
    "parameter": "it is a parameter",
    "constant": "it is a constant",
    "launch": "it launches a kernel that was written by hand",
    **dict.fromkeys(("tuple", "get-tuple-element", "closure", "construct"), "it only passes values on"),
    **dict.fromkeys(
        ("call", "apply", "while", "conditional", "match"), "it runs functions that have their own kernels"
    ),
}


@dataclass
class Ours:
    """What tensorglass did with one node."""

    rules: list[str]
    became: list[dict[str, str]]
    kernels: list[dict[str, object]]
    fate: str


@dataclass
class Story:
    node: str
    function: str
    text: str
    location: str | None
    source: str | None
    scope: str | None
    dump_fusion: str | None
    """The outermost fusion that it is in, or that it is, in the program as it was read."""
    tensorglass: Ours | None = None


@dataclass
class Verdict:
    """On two nodes."""

    fused_in_dump: bool | None
    """None if the program has no fusions of its own."""
    bytes_in_dump: int | None = None
    """What the one hands straight to the other there, if they are apart."""
    fused: bool | None = None
    """By tensorglass, or None if it did not compile the program."""
    kernels: list[str] = field(default_factory=list)
    reason: str | None = None
    bytes: int | None = None
    """All the traffic that `tensors` cause."""
    tensors: list[dict[str, Any]] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)


def _fusions_in(module: Module) -> dict[str, tuple[Function, Node]]:
    """For the name of each fused function, the node that calls it and where that is."""
    fusions = (
        (function, node) for function in module.functions.values() for node in function.nodes if node.op == "fusion"
    )
    return {callee.name: pair for pair in fusions for callee in callees_of(pair[1], module)}


def _outermost(module: Module, function: Function, node: Node) -> Node:
    """The node itself if no fusion holds it. On a TPU, fusions hold others."""
    callers = _fusions_in(module)
    while function.name in callers:
        function, node = callers.pop(function.name)
    return node


def story(lineage: Lineage, wanted: str, with_ours: bool = True) -> Story:
    function, node, name = lineage.find(wanted) if with_ours else (*locate(lineage.module, wanted), "")
    is_given = function is lineage.module.functions.get(function.name)
    outer, source = _outermost(lineage.module, function, node), lineage.source_of(node)
    return Story(
        node=node.name or name or function.names[node],
        function=function.name,
        text=shown(node),
        location=node.location and str(node.location),
        source=source.without_column() if source else None,
        scope="/".join(scope_of(node)) or None,
        dump_fusion=outer.name if outer.op == "fusion" and is_given else None,
        tensorglass=ours(lineage, name) if with_ours and not lineage.obstacle else None,
    )


def ours(lineage: Lineage, name: str) -> Ours:
    aliases, placements = lineage.aliases(name), lineage.placements_of(name)
    rules = list(dict.fromkeys(rule for alias in aliases for rule in lineage.rules.get(alias, ())))
    became = [{"node": old, "into": new, "reason": reason} for old, new, reason in lineage.became(name)]
    by_kernel: defaultdict[str, list[Placement]] = defaultdict(list)
    for placement in placements:
        by_kernel[placement.kernel].append(placement)
    kernels: list[dict[str, object]] = [
        {
            "kernel": kernel,
            "launches": len(each),
            "stored": any(_stores(placement, aliases) for placement in each),
            "schedule": str(lineage.schedule_of(each[0])),
        }
        for kernel, each in by_kernel.items()
    ]
    return Ours(rules, became, kernels, "it is computed in a kernel" if kernels else _fate(lineage, aliases))


def _stores(placement: Placement, aliases: Sequence[str]) -> bool:
    stored = {placement.function.name, *placement.stored, *map(placement.names.get, placement.stored)}
    return not stored.isdisjoint(aliases)


def _fate(lineage: Lineage, aliases: Sequence[str]) -> str:
    simplified = lineage.compilation.simplified
    control = {function.name for function in control_functions(simplified)}
    for function in simplified.functions.values():
        for node in (node for node in function.nodes if node.name in aliases):
            if function.name not in control:
                return f"it is in @{function.name}, which runs inside each kernel that uses it"
            if node.op == "constant" and not _is_constant_as_given(lineage, aliases[0]):
                return "it was folded to a constant"
            return _NEEDS_NO_KERNEL.get(node.op, f"a library runs each {node.op}")
    return "nothing needs it once calls are inlined, constants are folded and the rules have fired"


def _is_constant_as_given(lineage: Lineage, name: str) -> bool:
    return all(node.op in ("constant", "literal") for node, given in lineage.names.items() if given == name)


def verdict(lineage: Lineage, first: str, second: str, ruler: Ruler, with_ours: bool = True) -> Verdict:
    found = [lineage.find(x) if with_ours else (*locate(lineage.module, x), "") for x in (first, second)]
    if found[0][1] is found[1][1]:
        raise Error(f"{first} and {second} are the same node")
    result = _in_the_dump(lineage.module, [(function, node) for function, node, _ in found], ruler)
    if with_ours and not lineage.obstacle:
        _add_ours(result, lineage, [name for _, _, name in found], ruler)
    result.sizes = ruler.used
    return result


def _in_the_dump(module: Module, pair: Sequence[tuple[Function, Node]], ruler: Ruler) -> Verdict:
    if not (_fusions_in(module) and all(function is module.functions.get(function.name) for function, _ in pair)):
        return Verdict(None)
    a, b = (_outermost(module, *each) for each in pair)
    handed = [*_handed(a, b), *_handed(b, a)]
    return Verdict(a is b, sum(ruler.bytes(node.type) for node in handed) if handed else None)


def _handed(producer: Node, consumer: Node) -> Iterator[Node]:
    """The operands that are the very memory which the producer writes."""
    for operand in dict.fromkeys(consumer.operands):
        source = operand
        while source is not producer and source.op in PASSES_ON and len(source.operands) == 1:
            source = source.operands[0]
        if source is producer and producer.op not in ("parameter", "constant"):
            yield operand


def _add_ours(result: Verdict, lineage: Lineage, names: Sequence[str], ruler: Ruler) -> None:
    here, there = map(lineage.placements_of, names)
    shared = [placement for placement in here if placement in there]
    result.fused, result.kernels = bool(shared), list(dict.fromkeys(x.kernel for x in shared or (*here, *there)))
    if shared:
        return
    wanted = {alias for name in names for alias in lineage.aliases(name)}
    if not (path := _path(lineage, here, there, wanted) or _path(lineage, there, here, wanted)):
        result.reason = _why_unrelated(lineage, names)
        return
    between = f"they are {len(path)} kernels apart. Between the first two, " * (len(path) > 1)
    result.reason = f"{between}{path[0].decision.refusal}"
    costs = [cost for crossing in path for cost in crossing.costs(ruler)]
    result.tensors = [{"node": name, "read": read, "written": written} for name, read, written in costs]
    result.bytes = sum(read + written for _, read, written in costs)


def _why_unrelated(lineage: Lineage, names: Sequence[str]) -> str:
    for name in names:
        if not lineage.placements_of(name):
            return f"%{name} is in no kernel, since {_fate(lineage, lineage.aliases(name))}"
    here, there = ([x.caller.name for x in lineage.placements_of(name)] for name in names)
    if set(here).isdisjoint(there):
        return f"one is in @{here[0]} and the other in @{there[0]}, and no kernel spans a loop, a branch or a call"
    return "no chain of kernels leads from one to the other, and only a kernel and its reader are ever joined"


@dataclass
class _Crossing:
    """From one kernel to another that reads it."""

    maker: Placement
    reader: Placement
    decision: Decision

    def costs(self, ruler: Ruler) -> Iterator[tuple[str, int, int]]:
        """For each tensor between them, the bytes read and written. One that others need is written anyway."""
        caller = self.reader.caller
        for node in dict.fromkeys(self.reader.fusion.operands):
            if node.name in self.maker.stored:
                is_only_for_this = node is not caller.result and set(caller.users[node]) == {self.reader.fusion}
                yield node.name, ruler.bytes(node.type), ruler.bytes(node.type) * is_only_for_this


def _path(
    lineage: Lineage, sources: Sequence[Placement], targets: Sequence[Placement], wanted: set[str]
) -> list[_Crossing]:
    """The fewest refused edges that lead from some kernels to others. Edges at the nodes in question come first."""
    makers = {(placement.caller, name): placement for placement in lineage.placements for name in placement.stored}
    onwards: dict[Placement, _Crossing | None] = dict.fromkeys(targets)
    queue = list(targets)
    for reader in queue:
        refused = [decision for decision in reader.decisions if decision.refusal is not None]
        for decision in sorted(refused, key=lambda x: -len(wanted & {x.producer.name, x.consumer.name})):
            if (maker := makers.get((reader.caller, decision.producer.name))) and maker not in onwards:
                onwards[maker] = crossing = _Crossing(maker, reader, decision)
                queue.append(maker)
                if maker in sources:
                    path = [crossing]
                    while following := onwards[path[-1].reader]:
                        path.append(following)
                    return path
    return []
