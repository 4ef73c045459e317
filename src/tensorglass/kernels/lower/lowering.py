"""From a scheduled algorithm to a loop kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from tensorglass.ir.loops import Block, If, Kernel, Local, Mode, Store, Substitution
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom, Size, estimate, substitute
from tensorglass.kernels.gpu.barriers import synchronised
from tensorglass.kernels.gpu.cooperation import SharedTile, ThreadTotals
from tensorglass.kernels.lower.accumulators import Tile, Totals, rolled
from tensorglass.kernels.lower.fetching import copying_loops, prefetches
from tensorglass.kernels.lower.placement import place_nodes
from tensorglass.kernels.lower.tails import Context
from tensorglass.kernels.schedule.schedules import KernelSchedule, Schedule
from tensorglass.kernels.schedule.steps import Accumulate, Prefetch, Stage
from tensorglass.primitives import OPS
from tensorglass.primitives.scalar import Scalar, multiply_add

_MOST_UNROLLED_WORK = 160
"""In instructions. An epilogue that would take more runs in a loop, from a copy of the totals."""


def lower(schedule: KernelSchedule) -> Kernel:
    algorithm, rows = schedule.algorithm, schedule.rows
    outer: dict[Atom, Size] = {}
    if rows and algorithm.row:
        outer[algorithm.row.symbol] = rows.indices[algorithm.row.symbol.size]
    body: Block = tuple(map(Local, algorithm.temporaries))
    for nest in schedule.nests:
        body += _NestLowering(nest, outer).block()
    whole = Context(rows.limits).around(rows.loops, body) if rows else body
    return synchronised(Kernel(algorithm.name, algorithm.inputs, algorithm.outputs, place_nodes(whole)))


class _InLoops(Substitution):
    """Restates the nodes of a nest in terms of its loops."""

    def __init__(self, schedule: Schedule, outer: Mapping[Atom, Size], nodes: Mapping[Node, Node]) -> None:
        super().__init__(outer, nodes)
        self._indices = schedule.indices

    def index(self, index: Size) -> Size:
        return super().index(self._indices[index])


class _NestLowering:
    def __init__(self, schedule: Schedule, outer: Mapping[Atom, Size]) -> None:
        self.schedule, self.outer = schedule, outer
        self.loops, self.fold = schedule.loops, schedule.nest.fold
        self.stages = {step: self._tile_for(step) for step in schedule.steps if isinstance(step, Stage)}
        self.staged = {schedule.loads[step.load]: tile.load()[0] for step, tile in self.stages.items()}
        self.levels = self._levels()

    def block(self) -> Block:
        return self._from(0, Context(self.schedule.limits))

    def _tile_for(self, stage: Stage) -> Tile:
        node = self.schedule.loads[stage.load]
        variables = self.schedule.variables(node)
        position, name = self.schedule.position[stage.before], f"{stage.load}.staged"
        loops = [x for x in self.loops[position:] if x.axis.symbol in variables]
        if self.schedule.is_around_threads(position):
            return SharedTile(name, self.schedule, node, loops)
        return Tile(name, [node.dtype], loops)

    def _levels(self) -> dict[int, Totals]:
        """The totals of the fold, by the position of the loop that they are started before."""
        if not self.fold:
            return {}
        first = next(position for position, loop in enumerate(self.loops) if loop.is_reduced)
        starts = {0 if self.loops[first].mode is Mode.PARALLEL else first}
        threads = [position for position, loop in enumerate(self.loops) if loop.mode is Mode.THREAD]
        if first in threads:  # each thread first sums its own terms
            starts = {threads[0], *[threads[-1] + 1] * any(x.is_reduced for x in self.loops[threads[-1] + 1 :])}
        starts.update(self.schedule.position[x.before] for x in self.schedule.steps if isinstance(x, Accumulate))
        spans = zip(sorted(starts), [*sorted(starts)[1:], None], strict=True)
        return {
            start: (ThreadTotals if first in threads and start <= first else Totals)(
                self.fold, self.loops[start:], self.loops[start:end]
            )
            for start, end in spans
        }

    def _restating(self, totals: Sequence[Node], depth: int) -> Substitution:
        """For code before the loop at `depth`, which sees only what was staged there or further out."""
        seen = [self.schedule.loads[x.load] for x in self.stages if self.schedule.position[x.before] <= depth]
        values = dict(zip(self.fold.totals, totals, strict=True)) if self.fold and totals else {}
        return _InLoops(self.schedule, self.outer, {**{load: self.staged[load] for load in seen}, **values})

    def _from(self, position: int, context: Context) -> Block:
        """Everything from one loop inwards."""

        def version(context: Context) -> Block:
            if position == len(self.loops):
                return self._update() if self.fold else self._writes()
            hints = self._hints(position)
            loop = context.loop(self.loops[position], lambda inner: hints + self._from(position + 1, inner))
            return self._staging(position, context) + self._with_totals(position, context, loop)

        return context.versions(self.loops[position:], version)

    def _hints(self, position: int) -> Block:
        """They go into the innermost serial loop."""
        if position != max((at for at, loop in enumerate(self.loops) if loop.mode is Mode.SERIAL), default=None):
            return ()
        steps = (
            (self.schedule.loads[x.load], self.schedule.position[x.before])
            for x in self.schedule.steps
            if isinstance(x, Prefetch)
        )
        hints = (x for load, before in steps if before <= position for x in prefetches(self.schedule, load, before))
        known: dict[Atom, Size] = {loop.axis.symbol: 0 for loop in self.loops[position + 1 :]}
        return tuple(replace(x, index=substitute(x.index, {**self.outer, **known})) for x in hints)

    def _staging(self, position: int, context: Context) -> Block:
        block: Block = ()
        for stage, tile in self.stages.items():
            if self.schedule.position[stage.before] == position:
                block += tile.declare() + self._copy(self.schedule.loads[stage.load], tile, context)
        return block

    def _copy(self, load: Node, tile: Tile, context: Context) -> Block:
        def value_at(point: Mapping[Atom, Size]) -> Node:
            return _InLoops(self.schedule, {**self.outer, **point}, {}).node(load)

        if isinstance(tile, SharedTile):
            return tile.fill(context, value_at)
        loops, point = copying_loops(self.schedule, load, tile.loops)
        return context.around(loops, tile.store([value_at(point)], point))

    def _with_totals(self, position: int, context: Context, loop: Block) -> Block:
        if position not in self.levels:
            return loop
        assert self.fold
        totals, outer = self.levels[position], [x for start, x in self.levels.items() if start < position]
        initial = [_InLoops(self.schedule, self.outer, {}).node(node) for node in self.fold.initial]
        from_identity = self.fold.identity if outer or totals.partial else None
        block = totals.start(context, [from_identity] if from_identity else initial) + loop + totals.finish(context)
        if outer:
            added = outer[-1].store([totals.combine(*outer[-1].load(), *totals.result())])
            return block + context.around(totals.free, added)
        results = [totals.combine(*initial, *totals.result())] if from_identity else totals.result()
        return block + self._epilogue(context, totals, results)

    def _update(self) -> Block:
        assert self.fold
        totals = self.levels[max(self.levels)]
        updated = list(map(self._restating(totals.load(), len(self.loops)).node, self.fold.updated))
        if self.fold.identity and updated[0].op == "add" and updated[0].dtype.is_float:
            total, term = updated[0].operands
            if term.op == "multiply":
                updated = [multiply_add(*map(Scalar, (*term.operands, total))).node]
        return totals.store(updated)

    def _epilogue(self, context: Context, totals: Totals, results: Sequence[Node]) -> Block:
        copies = prod(estimate(loop.axis.extent) for loop in totals.free if loop.mode is Mode.UNROLLED)
        work = sum(OPS[node.op].weight if node.op in OPS else 1 for node in self.schedule.nest.final)
        if not totals.in_registers:
            return context.around(rolled(totals.free), self._writes(results))
        if copies == 1 or copies * work <= _MOST_UNROLLED_WORK:
            return context.around(totals.free, self._writes(results))
        spilled = Tile("spilled", [node.dtype for node in results], totals.free)
        block = spilled.declare() + context.around(totals.free, spilled.store(results))
        return block + context.around(rolled(totals.free), self._writes(spilled.load()))

    def _writes(self, totals: Sequence[Node] = ()) -> Block:
        restate, writes = self._restating(totals, min(self.levels, default=len(self.loops))), self.schedule.nest.writes
        block: Block = tuple(restate.node(root) for write in writes for root in write.roots)
        for write in writes:
            store = Store(write.buffer, restate.index(write.index), restate.node(write.value))
            block += (If(restate.node(write.guard), (store,)) if write.guard else store,)
        return block
