"""Following nodes through the compiler. Passes keep names, so it is enough that no two nodes share one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from tensorglass.compiler import Compilation
from tensorglass.formats.hlo.source_map import SourceMap
from tensorglass.formats.tg.spelling import name_text
from tensorglass.ir.caching import cached_property
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Names, Node
from tensorglass.kernels.schedule.schedules import KernelSchedule
from tensorglass.passes.control_flow import control_functions
from tensorglass.passes.fusion.outline import Decision
from tensorglass.passes.merges import Merge
from tensorglass.passes.rewrite import typed

MOST_COMPILED = 100_000
"""In nodes. A view should not take minutes."""


def locate(module: Module, wanted: str) -> tuple[Function, Node]:
    """By its name, which may follow that of a function and a slash. The entry is searched first."""
    for name, within in (wanted, ""), wanted.partition("/")[::-2]:
        name, within = name.removeprefix("%"), within.removeprefix("@")
        if not name:
            continue
        functions = [x for x in (module.entry, *module.functions.values()) if within in ("", x.name)]
        for function in functions:
            for node in function.nodes:
                if node.name == name or (name[0] == '"' and name_text(node.name) == name):
                    return function, node
        for function in functions if name.isdecimal() else ():  # the number that it is printed with
            for node, printed in function.names.items():
                if printed == name:
                    return function, node
    for function in module.functions.values():  # what a model calls a node, or a layer, which ends in its last
        named = [x for x in function.nodes if x.location and x.location.name == wanted and x.op != "get-tuple-element"]
        if wanted and named:
            return function, named[-1]
    raise no_such_node(module, wanted)


def no_such_node(module: Module, wanted: str) -> Error:
    start = wanted.removeprefix("%")[:2]
    names = [node.name for function in module.functions.values() for node in function.nodes if node.name[:2] == start]
    alike = get_close_matches(wanted.removeprefix("%"), names[:20_000], 1)
    return Error(f"there is no node {wanted}" + (f"; is it %{alike[0]}?" if alike else ""), _file_of(module))


def _file_of(module: Module) -> Location | None:
    return module.entry.location and Location(module.entry.location.file)


def _side_by_side(module: Module, renamed: Module) -> Iterator[tuple[Node, Node]]:
    for a, b in zip(module.functions.values(), renamed.functions.values(), strict=True):
        yield from zip(a.nodes, b.nodes, strict=True)


@dataclass(eq=False)
class Placement:
    """One fusion, which is one launch of a kernel."""

    fusion: Node
    function: Function
    kernel: str
    """Equal fusions share the kernel of the first."""
    caller: Function
    stored: set[str] = field(default_factory=set)
    names: dict[str, str] = field(default_factory=dict)
    """For the name of each node in the function, the one that it had before fusion."""
    decisions: list[Decision] = field(default_factory=list)


class Lineage:
    def __init__(self, module: Module, threads: int | None = None, backend: str = "cpu") -> None:
        self.backend = backend
        self.module, self.threads, self.origins = module, threads, SourceMap(module)
        self._copies: list[Merge] = []

    @cached_property
    def compilation(self) -> Compilation:
        checked = typed(self._renamed)
        distinct = self._distinct(checked)
        renamed = ((old.name, new.name) for old, new in _side_by_side(checked, distinct) if old.name)
        self._copies = [
            Merge(old, new, "it has a copy for each type that it is used at") for old, new in renamed if old != new
        ]
        return Compilation(distinct, self.backend, threads=self.threads)

    @cached_property
    def obstacle(self) -> str | None:
        """Why it was not compiled."""
        if (count := sum(len(function.nodes) for function in self.module.functions.values())) > MOST_COMPILED:
            return f"it has {count:,} nodes, and views compile at most {MOST_COMPILED:,}"
        try:
            _ = self.compilation.kernels
        except Error as error:
            return error.message
        return None

    @cached_property
    def _renamed(self) -> Module:
        return self._distinct(self.module)

    @cached_property
    def names(self) -> dict[Node, str]:
        """The name that each node of the input has in the compiler."""
        return {old: new.name for old, new in _side_by_side(self.module, self._renamed)}

    def _distinct(self, module: Module) -> Module:
        fresh = Names({node.name for function in module.functions.values() for node in function.nodes}).fresh

        def rename(node: Node) -> Node:
            name = fresh(node.name or node.op.removeprefix("ops."))
            return node if name == node.name else replace(node, name=name)

        entry = module.entry.mapped(rename)
        return module.map_functions(lambda function: entry if function is module.entry else function.mapped(rename))

    def source_of(self, node: Node) -> Location | None:
        return self.origins.of(node) or node.location

    # What the passes did

    @cached_property
    def _successors(self) -> dict[str, list[tuple[str, str]]]:
        found: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for merge in (*self.compilation.merges, *self._copies):
            found[merge.name].setdefault(merge.into, merge.reason)
        for step in self.compilation.rewrites:
            if step.after.name != step.before.name:
                found[step.before.name].setdefault(step.after.name, f"the rule {step.rule.name} fired")
        return {name: list(into.items()) for name, into in found.items()}

    def became(self, name: str) -> Iterator[tuple[str, str, str]]:
        """Each step from one name to another, with its reason. A function that is called twice may lead to two."""
        names = [name]
        for current in names:
            for into, reason in self._successors.get(current, ()):
                if into not in names:
                    names.append(into)
                    yield current, into, reason

    def aliases(self, name: str) -> list[str]:
        return [name, *(into for _, into, _ in self.became(name))]

    @cached_property
    def rules(self) -> dict[str, list[str]]:
        """For each name, the rules that replaced or built a node of that name."""
        found: defaultdict[str, list[str]] = defaultdict(list)
        for step in self.compilation.rewrites:
            for name in {step.before.name, *(node.name for node in step.built)}:
                found[name].append(step.rule.name)
        return {name: list(dict.fromkeys(rules)) for name, rules in found.items()}

    # Where nodes ended

    @cached_property
    def placements(self) -> list[Placement]:
        compilation, found = self.compilation, {}
        for function in control_functions(compilation.fused):
            before = compilation.simplified.functions.get(function.name)
            earlier = {name: node.name for node, name in before.names.items()} if before else {}
            launches = (x for x in compilation.kernels.functions[function.name].nodes if x.op == "launch")
            kernels = {node.name: node.attributes["kernel"].name for node in launches}
            for node in (node for node in function.nodes if node.op == "fusion"):
                callee = compilation.fused.functions[node.attributes["calls"].name]
                names = {x.name: earlier.get(x.name, x.name) for x in callee.nodes if x.name and x.op != "parameter"}
                results = callee.result.operands if callee.result.op == "tuple" else [callee.result]
                found[callee.name] = Placement(
                    node, callee, kernels[node.name], function, {x.name for x in results}, names
                )
        for decision in compilation.decisions:
            if decision.kernel in found:
                found[decision.kernel].decisions.append(decision)
        return list(found.values())

    @cached_property
    def _by_name(self) -> dict[str, list[Placement]]:
        found: defaultdict[str, list[Placement]] = defaultdict(list)
        for placement in self.placements:
            for name in {*placement.names, *placement.names.values(), placement.function.name}:
                found[name].append(placement)
        return found

    def placements_of(self, name: str) -> Sequence[Placement]:
        return list(dict.fromkeys(x for alias in self.aliases(name) for x in self._by_name.get(alias, ())))

    def schedule_of(self, placement: Placement) -> KernelSchedule:
        return self.compilation.schedules[placement.kernel]

    def find(self, wanted: str) -> tuple[Function, Node, str]:
        """A node of the input, or else a node or kernel that the compiler made. Also its name in the compiler."""
        try:
            function, node = locate(self.module, wanted)
        except Error as error:
            for stage in () if self.obstacle else ("checked", "simplified", "fused"):
                try:
                    function, node = locate(getattr(self.compilation, stage), wanted)
                except Error:
                    continue
                return function, node, node.name
            for placement in () if self.obstacle else self.placements:
                if placement.function.name == wanted.removeprefix("@"):
                    return placement.caller, placement.fusion, placement.function.name
            raise error from None
        return function, node, node.name if self.obstacle else self.names[node]
