"""`stats`: what a program is made of, what it costs, and what is live at its peak."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from numbers import Integral
from operator import itemgetter
from typing import Any

from tensorglass.codegen.assembly import Assembly
from tensorglass.explore.measures import Ruler
from tensorglass.explore.stats import memory
from tensorglass.explore.stats.costs import Costs, callees_of, collective_kind, runs_callees, trip_count
from tensorglass.explore.stats.memory import Allocation
from tensorglass.formats.hlo.source_map import SourceMap
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.specialisation import symbols_in
from tensorglass.ir.types import Type, is_generic, without_layouts
from tensorglass.ir.units import in_bytes, in_flops
from tensorglass.passes.legalize import target_of
from tensorglass.passes.rewrite import typed
from tensorglass.runtime.devices import DeviceProgram
from tensorglass.runtime.native import NativeProgram
from tensorglass.runtime.programs import Program
from tensorglass.runtime.versions import VersionedProgram

Record = dict[str, Any]


@dataclass(frozen=True)
class Stats:
    """The members are the keys of `stats --json`. Each list has its largest first."""

    nodes: int
    functions: int
    ops: dict[str, int]
    flops: int
    flops_are_exact: bool
    bytes_moved: int
    parameter_bytes: int
    parameters: list[Record]
    constant_bytes: int
    collectives: list[Record]
    heaviest_nodes: list[Record]
    heaviest_sources: list[Record]
    peak_bytes: int
    peak_is_exact: bool
    peak_node: str | None
    live_at_peak: list[Record]
    peak_by_source: list[Record]
    sizes: dict[str, int]
    unknown: dict[str, int]
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        arithmetic = in_flops(self.flops) + " (estimate)" * (not self.flops_are_exact)
        if self.unknown:
            arithmetic = f"at least {in_flops(self.flops)}" if self.flops else "unknown"
        weights = f", and {in_bytes(self.constant_bytes)} of constants"
        return "\n".join(
            [
                f"{self.nodes:,} node{'s' * (self.nodes != 1)} in {counted(self.functions, 'function')}",
                f"arithmetic: {arithmetic}",
                f"bytes moved: {in_bytes(self.bytes_moved)} (estimate)",
                f"parameters: {in_bytes(self.parameter_bytes)}"
                + weights * (self.constant_bytes > self.parameter_bytes),
                f"peak memory: {in_bytes(self.peak_bytes)} ({'exact' if self.peak_is_exact else 'estimate'})",
            ]
        )


def stats(subject: Module | Program, *, sizes: Mapping[str, int] | None = None, top: int = 10) -> Stats:
    """For a module the peak of memory is an estimate, and for a native program it is exact.

    A symbolic size that is not in `sizes` is 16. Lists are cut to their `top` entries.
    """
    for name, number in {**(sizes or {}), "top": top}.items():
        if not (isinstance(number, Integral) and number >= 0):
            raise Error(f"{name} must be a whole number that is not negative, not {number!r}")
    sizes = {name: int(number) for name, number in (sizes or {}).items()}
    subject = subject.inner if isinstance(subject, DeviceProgram) else subject
    if isinstance(subject, VersionedProgram):
        known = {symbol: Ruler(sizes).size(symbol.size) for symbol in subject.signature.symbols}
        subject, sizes = subject.compile(known), {x: n for x, n in sizes.items() if x not in map(str, known)}
    if isinstance(subject, NativeProgram):
        return Survey(subject.details.fused, sizes, subject.details.assembly, subject.threads).stats(top)
    if isinstance(subject, Program):
        raise Error("stats takes a module, or a native program whose parameters have types and that is one region")
    checked = typed(subject)
    if any(is_generic(node.type) for node in checked.entry.parameters):
        raise Error(f"@{checked.entry_name} is generic, so its parameters need types here", checked.entry.location)
    # Checking keeps each generic function beside its copies, and it must not be counted as well.
    return Survey(checked if checked is subject else checked.pruned(), sizes).stats(top)


class Survey:
    def __init__(
        self, module: Module, sizes: Mapping[str, int] | None, assembly: Assembly[Any] | None = None, threads: int = 1
    ) -> None:
        self.module, self.ruler, self.origins = module, Ruler(sizes), SourceMap(module)
        self.costs, self._is_compiled = Costs(module, self.ruler), assembly is not None
        given = {symbol for node in module.entry.parameters for symbol in symbols_in(node.type)}
        self.is_exact = bool(assembly and assembly.module.entry in assembly.plans and given >= {*assembly.symbols})
        self.timeline = (
            memory.exact(assembly, self.ruler, threads)
            if assembly and self.is_exact
            else memory.estimated(module, self.ruler)
        )
        self._own: dict[Function, list[tuple[Node, int, int]]] = {}
        self._calls: dict[Function, list[tuple[Function, int]]] = {}
        self._totals: dict[Function, int] = {}
        self._doubts = Counter[str]()
        self.rows = self._rows()
        """Each node that is not inside a kernel, with how often it runs, and its FLOPs and bytes over all runs."""
        for name in self.ruler.given.keys() - self.ruler.used.keys():
            known = [f"its sizes are {', '.join(sorted(self.ruler.used))}"] if self.ruler.used else []
            raise Error(f"the program has no size {name}", module.entry.location, known)

    def _rows(self) -> list[tuple[Node, int, int, int]]:
        order = self._programs()
        for function in order:
            own = self._own[function] = [(x, self.costs.flops(x), self.costs.bytes_moved(x)) for x in function.nodes]
            self._calls[function] = [call for x in function.nodes if runs_callees(x) for call in self._called_by(x)]
            called = sum(self._totals.get(callee, 0) * times for callee, times in self._calls[function])
            self._totals[function] = sum(flops for _, flops, _ in own) + called
        runs, rows = Counter({self.module.entry: 1}), []
        for function in reversed(order):
            count = runs[function]
            for callee, times in self._calls[function]:
                runs[callee] += count * times
            rows += [(x, count, flops * count, moved * count) for x, flops, moved in self._own[function] if count]
        return rows

    def _programs(self) -> list[Function]:
        """The functions that run as programs, callees first."""

        def callees(function: Function) -> Iterator[Function]:
            return (x for node in function.nodes if runs_callees(node) for x in callees_of(node, self.module))

        order, seen, stack = [], {self.module.entry}, [(self.module.entry, callees(self.module.entry))]
        while stack:
            if callee := next((x for x in stack[-1][1] if x not in seen), None):
                seen.add(callee)
                stack.append((callee, callees(callee)))
            else:
                order.append(stack.pop()[0])
        return order

    def _called_by(self, node: Node) -> list[tuple[Function, int]]:
        callees = callees_of(node, self.module)
        if any(callee not in self._totals for callee in callees):
            self._doubts["A recursive function counts once"] += 1
        if node.op == "while":
            if (trips := trip_count(node, self.module)) is None:
                self._doubts["A loop whose trip count is not known counts once"] += 1
                return [(callee, 1) for callee in callees]
            body = getattr(node.attributes.get("body"), "name", "")
            return [(callee, trips + (callee.name != body)) for callee in callees]  # the last test fails
        if node.op in ("onnx.Loop", "onnx.Scan"):
            self._doubts["A loop whose trip count is not known counts once"] += 1
        if node.op == "closure":
            self._doubts["A closure counts once, where it is made"] += 1
        if len(callees) > 1:
            self._doubts["A conditional counts as its costliest branch"] += 1
        return [(max(callees, key=lambda callee: self._totals.get(callee, 0)), 1)] if callees else []

    def source_of(self, node: Node) -> str | None:
        """The line of the user's program, or else that of the file which was read."""
        inside = [x.result for x in callees_of(node, self.module)] if node.op == "fusion" else []
        place = next(filter(None, map(self.origins.of, [node, *inside])), node.location)
        return place.without_column() if place else None

    def stats(self, top: int) -> Stats:
        ops = Counter(node.op for function in self.module.functions.values() for node in function.nodes)
        step, live = self.timeline.peak()
        parameters = {node: self.ruler.bytes(node.type) for node in self.module.entry.parameters}
        largest = nlargest(top, parameters, key=parameters.__getitem__)
        peak_node = self.timeline.steps[step]
        unknown = Counter(f"custom-call {target_of(x)}" if x.op == "custom-call" else x.op for x in self.costs.unknown)
        return Stats(
            nodes=ops.total(),
            functions=len(self.module.functions),
            ops=dict(ops.most_common()),
            flops=sum(row[2] for row in self.rows),
            flops_are_exact=not (unknown or self._doubts),
            bytes_moved=sum(row[3] for row in self.rows),
            parameter_bytes=sum(parameters.values()),
            parameters=[self._buffer(node, node.type, parameters[node]) for node in largest],
            constant_bytes=sum(self.ruler.bytes(row[0].type) for row in self.rows if row[0].op == "constant"),
            collectives=self._collectives(),
            heaviest_nodes=[self._work(*row) for row in _heaviest(self.rows, top)],
            heaviest_sources=self._sources(top),
            peak_bytes=sum(allocation.bytes for allocation in live),
            peak_is_exact=self.is_exact,
            peak_node=(peak_node.name or None) if peak_node else None,
            live_at_peak=[self._buffer(x.node, x.type, x.bytes) | {"role": x.role} for x in live[:top]],
            peak_by_source=self._by_source(live)[:top],
            sizes=self.ruler.used,
            unknown=dict(unknown.most_common()),
            notes=self._notes(len(live), unknown),
        )

    def _by_source(self, live: Sequence[Allocation]) -> list[Record]:
        """A peak is mostly made of many small buffers, such as one for each layer. Inputs have no line of their own."""
        groups: dict[tuple[str, str | None], list[int]] = {}
        for x in live:
            source = self.source_of(x.node) if x.node and x.role != "input" else None
            groups.setdefault((x.role, source), []).append(x.bytes)
        records = [
            {"role": role, "source": source, "buffers": len(x), "bytes": sum(x)} for (role, source), x in groups.items()
        ]
        return sorted(records, key=itemgetter("bytes"), reverse=True)

    def _buffer(self, node: Node | None, type: Type | None, size: int) -> Record:
        op = node and ("fusion" if node.op == "launch" and self._is_fusion(node) else node.op)
        place = {"node": (node and node.name) or None, "op": op, "source": node and self.source_of(node)}
        return {
            **place,
            "argument": node and _argument(node),
            "type": type and str(without_layouts(type)),
            "bytes": size,
        }

    def _is_fusion(self, launch: Node) -> bool:
        """The plan of memory has launches where the other lists have the fusions that they were made from."""
        return self._is_compiled and launch.attributes["kernel"].name not in self.module.kernels

    def _work(self, node: Node, runs: int, flops: int, moved: int) -> Record:
        return {
            "node": node.name or None,
            "op": node.op,
            "source": self.source_of(node),
            "runs": runs,
            "flops": flops,
            "flops_are_known": node not in self.costs.unknown,
            "bytes": moved,
        }

    def _sources(self, top: int) -> list[Record]:
        totals: defaultdict[str | None, list[int]] = defaultdict(lambda: [0, 0, 0])
        for node, _, flops, moved in (row for row in self.rows if row[2] or row[3]):
            total = totals[self.source_of(node)]
            total[:] = total[0] + 1, total[1] + flops, total[2] + moved
        rows = _heaviest([(source, *total) for source, total in totals.items()], top)
        return [dict(zip(("source", "nodes", "flops", "bytes"), row, strict=True)) for row in rows]

    def _collectives(self) -> list[Record]:
        totals: dict[str, Record] = {}
        for node, runs, _, _ in self.rows:
            if kind := collective_kind(node):
                total = totals.setdefault(kind, {"op": kind, "nodes": 0, "runs": 0, "bytes": 0})
                sent = runs * sum(self.ruler.bytes(operand.type) for operand in node.operands)
                total.update(nodes=total["nodes"] + 1, runs=total["runs"] + runs, bytes=total["bytes"] + sent)
        return sorted(totals.values(), key=lambda total: -total["bytes"])

    def _notes(self, live: int, unknown: Counter[str]) -> list[str]:
        notes = [f"{doubt} ({counted(count, 'place')})." for doubt, count in self._doubts.items()]
        if idle := len(self.module.functions) - len(self._reached()):
            notes.append(f"The entry does not reach {counted(idle, 'function')}, of which only the ops are counted.")
        if self.ruler.used:
            notes.append(f"Sizes are taken to be {', '.join(f'{x}: {y}' for x, y in self.ruler.used.items())}.")
        if unknown:
            listed = ", ".join(f"{name} ({count})" for name, count in unknown.most_common(8))
            notes.append(
                f"The arithmetic of these is unknown, and is left out: {listed}{', ...' * (len(unknown) > 8)}."
            )
        notes.append("Bytes moved are an estimate: each operand read once and each result written once, with no cache.")
        return [*notes, *self._notes_on_the_peak(counted(live, "buffer"))]

    def _reached(self) -> set[str]:
        """Faster than `Module.pruned`, since most nodes of a dump share their attributes."""
        found, waiting, seen = {self.module.entry_name}, [self.module.entry], set[int]()
        for function in waiting:
            fresh = {id(x.attributes): x for x in function.nodes if id(x.attributes) not in seen}
            seen.update(fresh)
            for callee in (x for node in fresh.values() for x in callees_of(node, self.module)):
                if callee.name not in found:
                    found.add(callee.name)
                    waiting.append(callee)
        return found

    def _notes_on_the_peak(self, buffers: str) -> Iterator[str]:
        if self.is_exact:
            yield f"The peak is exact: all that one call holds, in {buffers}."
            return
        unknown = "padding, workspaces or memory spaces, nor of fusion that is yet to be done"
        yield f"The peak is an estimate: {buffers}, if the nodes run in their listed order. " + (
            "Recursion, closures, data and library steps allocate as they run, so no plan gives it."
            if self._is_compiled
            else f"It knows nothing of {unknown}."
        )
        if not self.timeline.is_whole:
            yield "The peak leaves out what is inside calls that are recursive, or too many or too deep to follow."
        if self.module.types:
            yield "A value of a data type counts only as the tensors that are seen to be put into it."


def _argument(node: Node) -> str | None:
    """JAX notes on a parameter which part of which Python argument it is."""
    metadata = getattr(node.attributes.get("metadata"), "text", "") if node.op == "parameter" else ""
    found = re.search(r'\bop_name="((?:[^"\\]|\\.)+)"', metadata)
    return re.sub(r"\\(.)", r"\1", found[1]) if found else None


def _heaviest(rows: Iterable[Any], top: int) -> Sequence[Any]:
    """Rows end in FLOPs and bytes. On most machines a byte takes about as long as ten operations."""
    return nlargest(top, (row for row in rows if row[-2] or row[-1]), key=lambda row: row[-2] + 10 * row[-1])
