"""Lowering a scheduled algorithm to a loop kernel.

Each loop of a nest becomes the following, of which most loops need only the `for`:

    pack the loads that are staged before this loop
    initialise accumulators, if a level starts here
    for ...:
        prefetch
        the next loop, or else the update of the accumulators or the stores
    add the accumulators to the level outside, or else run the epilogue
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise

from tensorglass.ir.loops import Block, For, If, Kernel, Local, Mode, Statement, Store, Substitution
from tensorglass.ir.nests import Axis, Sweep
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import Atom, Size, Symbol, estimate, leaves, minimum, substitute
from tensorglass.kernels.gpu.barriers import with_barriers
from tensorglass.kernels.gpu.cooperation import SharedTile, ThreadAccumulators
from tensorglass.kernels.lower.accumulators import Accumulators
from tensorglass.kernels.lower.fetching import packing_loops, prefetches
from tensorglass.kernels.lower.placement import place_nodes
from tensorglass.kernels.lower.tails import LoopContext
from tensorglass.kernels.lower.tiles import Tile, rolled
from tensorglass.kernels.schedule.scheduler import instruction_count, is_contiguous_across
from tensorglass.kernels.schedule.schedules import KernelSchedule, Loop, NestSchedule, TailLimit, iterations
from tensorglass.kernels.schedule.steps import Accumulate, PrefetchLoad, StageLoad, Tensorize, narrow_factors
from tensorglass.primitives.elementwise.dot_products import dot_words, pack_word
from tensorglass.primitives.scalar import Scalar, index_scalar, multiply_add

_MOST_UNROLLED_WORK = 160
"""In instructions. An epilogue that would take more runs in a loop, from a spilled copy of the accumulators."""
_WIDE_VECTORS = (8, 16, 32, 64)
_Point = Mapping[Atom, Size]


def lower(schedule: KernelSchedule) -> Kernel:
    """Build the loops of every nest, hoist what is invariant, and insert the barriers that a GPU needs."""
    algorithm = schedule.algorithm
    body = _body(schedule)
    if schedule.thin:
        body = _where("EQ", schedule.thin_rows, _body(schedule.thin)) + _where("NE", schedule.thin_rows, body)
    return with_barriers(Kernel(algorithm.name, algorithm.inputs, algorithm.outputs, body))


def _where(direction: str, rows: Size, body: Block) -> Block:
    """A body under a comparison of the number of rows with 1."""
    condition = index_scalar(rows).compare(direction, 1).node
    return *post_order([condition]), If(condition, body)


def _body(schedule: KernelSchedule) -> Block:
    algorithm = schedule.algorithm
    rows = schedule.rows
    outer: dict[Atom, Size] = {}
    if rows and algorithm.row:
        outer[algorithm.row.symbol] = rows.indices[algorithm.row.symbol.size]
    around = {loop.axis.symbol for loop in rows.loops} if rows else set()
    if algorithm.sweep:
        around.add(algorithm.sweep.variable)
    blocks = [_NestLowering(nest, outer).block(frozenset(around)) for nest in schedule.nests]
    if sweep := algorithm.sweep:
        swept = slice(sweep.nests.start, sweep.nests.stop)
        blocks[swept] = [_sweep_loop(sweep, tuple(chain(*blocks[swept])), outer)]
    body: Block = (*map(Local, algorithm.temporaries), *chain(*blocks))
    if rows:
        body = LoopContext(rows.limits).around(rows.loops, body)
    return place_nodes(body)


def _sweep_loop(sweep: Sweep, body: Block, outer: Mapping[Atom, Size]) -> Block:
    if sweep.condition:
        body = (If(Substitution(outer).node(sweep.condition), body),)
    assert sweep.variable.extent is not None
    return (For(sweep.variable, sweep.variable.extent, Mode.SERIAL, body),)


class _AxesToLoops(Substitution):
    """Rewrites the nodes of a nest, which are in terms of its axes, in terms of its loop variables."""

    def __init__(self, schedule: NestSchedule, outer: Mapping[Atom, Size], nodes: Mapping[Node, Node]) -> None:
        super().__init__(outer, nodes)
        self._indices = schedule.indices

    def index(self, index: Size) -> Size:
        return super().index(self._indices[index])


class _NestLowering:
    """Lowers one nest. `outer` gives the row in terms of the loops over rows, if the kernel has those."""

    def __init__(self, schedule: NestSchedule, outer: Mapping[Atom, Size]) -> None:
        self.schedule = schedule
        self.outer = outer
        self.loops = schedule.loops
        self.fold = schedule.nest.fold
        self.stages = {step: self._tile_for(step) for step in schedule.steps if isinstance(step, StageLoad)}
        self.packed_loads = {step: tile.load()[0] for step, tile in self.stages.items()}
        self.levels = self._accumulator_levels()
        tensorized = (schedule.loop(step.loop) for step in schedule.steps if isinstance(step, Tensorize))
        self.tensorized = next((loop.axis.symbol for loop in tensorized), None)
        """The variable of the loop that becomes a dot-product instruction, if one does."""
        self.clamped = self._clamped_tail()

    def _clamped_tail(self) -> TailLimit | None:
        """A tail of a register tile's rows whose length only a call can tell.

        A test before each row would slow the micro-kernel down, and a copy of it for each length would be much code.
        So it always computes a whole tile, in which the last row is repeated, and only the epilogue ends early.
        """
        if not self.levels or not (level := self.levels[max(self.levels)]).in_registers or self.schedule.threads:
            return None
        unrolled = (loop.axis.symbol for loop in level.free if loop.mode is Mode.UNROLLED)
        rows: dict[Size, Symbol] = {symbol.size: symbol for symbol in unrolled}
        staged = self.schedule.variables(*(self.schedule.stageable[stage.load] for stage in self.stages))
        around = {loop.axis.symbol for loop in self.loops[: max(self.levels)]}
        for limit in self.schedule.limits:
            row = rows.get(limit.inner)
            is_only_limit = sum(row in other.variables for other in self.schedule.limits) == 1
            is_symbolic = not isinstance(limit.extent % limit.factor, int)
            if row and is_symbolic and is_only_limit and row not in staged and leaves(limit.outer) <= around:
                return limit.substituted(self.outer)
        return None

    def block(self, around: frozenset[Atom]) -> Block:
        """The loops of the nest. `around` has the variables of those that it shares with other nests."""
        limits = tuple(limit.substituted(self.outer) for limit in self.schedule.limits)
        return self._lower_from(0, LoopContext(limits, around, outer=self.outer, unpeeled=self.clamped))

    def _position_of(self, step: StageLoad | PrefetchLoad | Accumulate) -> int:
        return self.schedule.position[step.before]

    def _tile_for(self, stage: StageLoad) -> Tile:
        load = self.schedule.stageable[stage.load]
        position = self._position_of(stage)
        variables = self.schedule.variables(load)
        loops = [loop for loop in self.loops[position:] if loop.axis.symbol in variables]
        name = f"{stage.load}.staged"
        if self.schedule.is_around_threads(position):
            return SharedTile(name, self.schedule, load, loops)
        return Tile(name, [load.dtype], loops)

    def _accumulator_levels(self) -> dict[int, Accumulators]:
        """The levels of accumulators, by the position of the loop that each is initialised before."""
        if not self.fold:
            return {}
        reduced = [position for position, loop in enumerate(self.loops) if loop.is_reduced]
        threads = [position for position, loop in enumerate(self.loops) if loop.mode is Mode.THREAD]
        first = reduced[0]
        is_across_threads = first in threads
        if is_across_threads:
            starts = {threads[0]}
            if reduced[-1] > threads[-1]:
                starts.add(threads[-1] + 1)  # each thread first sums its own terms
        elif self.loops[first].mode is Mode.PARALLEL:
            starts = {0}  # nothing may come between parallel loops
        else:
            starts = {first}
        starts.update(self._position_of(step) for step in self.schedule.steps if isinstance(step, Accumulate))

        levels = {}
        for start, end in pairwise([*sorted(starts), len(self.loops)]):
            kind = ThreadAccumulators if is_across_threads and start <= first else Accumulators
            levels[start] = kind(self.fold, self.loops[start:], self.loops[start:end])
        return levels

    def _substitution(self, accumulated: Sequence[Node], position: int, at: _Point | None = None) -> Substitution:
        """Rewrites nodes for code before the loop at `position`, which sees what was packed there or further out."""
        nodes = {
            self.schedule.stageable[stage.load]: packed
            for stage, packed in self.packed_loads.items()
            if self._position_of(stage) <= position
        }
        if self.fold and accumulated:
            nodes.update(zip(self.fold.totals, accumulated, strict=True))
        return _AxesToLoops(self.schedule, {**self.outer, **(at or {})}, nodes)

    def _lower_from(self, position: int, context: LoopContext) -> Block:
        """Lower everything from one loop inwards."""

        def build(context: LoopContext) -> Block:
            if position == len(self.loops):
                return self._update() if self.fold else self._stores()
            hints = self._prefetches(position)
            if self.loops[position].axis.symbol == self.tensorized:
                loop = self._lower_from(position + 1, context)  # whose update does all its iterations
            else:
                whole = self._for_whole_tile(position, context)
                loop = whole.loop(self.loops[position], lambda inner: hints + self._lower_from(position + 1, inner))
            return self._packing(position, context) + self._with_accumulators(position, context, loop)

        return context.with_tails(self.loops[position:], build)

    def _for_whole_tile(self, position: int, context: LoopContext) -> LoopContext:
        """The context without the clamped tail, for the accumulators and the loops of the register tile."""
        if not self.clamped or position < max(self.levels):
            return context
        return replace(context, limits=tuple(limit for limit in context.limits if limit != self.clamped))

    def _prefetches(self, position: int) -> Block:
        """The prefetches at the top of a loop. They all go into the innermost serial loop."""
        serial = [at for at, loop in enumerate(self.loops) if loop.mode is Mode.SERIAL]
        if not serial or position != serial[-1]:
            return ()
        hints = []
        for step in self.schedule.steps:
            if isinstance(step, PrefetchLoad) and self._position_of(step) <= position:
                hints += prefetches(self.schedule, self.schedule.loads[step.load], self._position_of(step))
        values = dict(self.outer)
        values.update({loop.axis.symbol: 0 for loop in self.loops[position + 1 :]})
        return tuple(replace(hint, index=substitute(hint.index, values)) for hint in hints)

    def _packing(self, position: int, context: LoopContext) -> Block:
        block: Block = ()
        for stage, tile in self.stages.items():
            if self._position_of(stage) == position:
                block += tile.declare() + self._pack(self.schedule.stageable[stage.load], tile, context)
        return block

    def _pack(self, load: Node, tile: Tile, context: LoopContext) -> Block:
        def value_at(point: Mapping[Atom, Size]) -> Node:
            return _AxesToLoops(self.schedule, {**self.outer, **point}, {}).node(load)

        if isinstance(tile, SharedTile):
            return tile.fill(context, value_at)
        loops, point = packing_loops(self.schedule, load, tile.loops)
        return context.around(loops, tile.store([value_at(point)], point))

    def _with_accumulators(self, position: int, context: LoopContext, loop: Block) -> Block:
        """Surround a loop with the level of accumulators that starts before it, if one does."""
        if position not in self.levels:
            return loop
        assert self.fold
        level = self.levels[position]
        outer_levels = [outer for start, outer in self.levels.items() if start < position]
        # The initial value must count once, so accumulators that get combined start from the identity.
        identity = self.fold.identity if outer_levels or level.partial else None
        whole = self._for_whole_tile(position, context)
        first = [identity] if identity else self._initial(self._clamping() if whole is not context else {})
        block = level.start(whole, first) + loop + level.finish(whole)

        results = level.result()
        if outer_levels:
            parent = outer_levels[-1]
            added = parent.store([level.combine(*parent.load(), *results)])
            return block + context.around(level.free, added)
        if identity:
            results = [level.combine(*self._initial({}), *results)]
        return block + self._epilogue(context, level, results)

    def _initial(self, at: _Point) -> list[Node]:
        assert self.fold
        return [_AxesToLoops(self.schedule, {**self.outer, **at}, {}).node(node) for node in self.fold.initial]

    def _clamping(self) -> _Point:
        """The row of a register tile, held at the last one that exists."""
        if not self.clamped:
            return {}
        (row,) = leaves(self.clamped.inner)
        last = self.clamped.extent - 1 - self.clamped.outer * self.clamped.factor
        return {row: minimum(row.size, last)}

    def _update(self) -> Block:
        """Fold one term into the innermost accumulators, with a fused multiply-add where that is allowed."""
        assert self.fold
        innermost = self.levels[max(self.levels)]
        substitution = self._substitution(innermost.load(), len(self.loops), self._clamping())
        if self.tensorized:
            return innermost.store([self._dot_words(self.tensorized, substitution)])
        updated = [substitution.node(node) for node in self.fold.updated]
        if self.fold.identity and updated[0].op == "add" and updated[0].dtype.is_float:
            accumulator, term = updated[0].operands
            if term.op == "multiply":
                a, b = term.operands
                updated = [multiply_add(Scalar(a), Scalar(b), Scalar(accumulator)).node]
        return innermost.store(updated)

    def _dot_words(self, variable: Symbol, substitution: Substitution) -> Node:
        """The accumulator after all the iterations of the tensorized loop."""
        count = estimate(variable.extent or 0)
        factors = narrow_factors(self.schedule.nest, count)
        assert self.fold and factors
        iterations = [Substitution({variable: number}) for number in range(count)]

        def word(factor: Node) -> list[Scalar]:
            in_loops = substitution.node(factor)
            return [pack_word([Scalar(iteration.node(in_loops)) for iteration in iterations])]

        total = Scalar(substitution.node(self.fold.totals[0]))
        left, right = word(factors.left), word(factors.right)
        return dot_words(left, right, total, factors.lhs, factors.rhs, factors.saturates).node

    def _epilogue(self, context: LoopContext, level: Accumulators, results: Sequence[Node]) -> Block:
        """Compute and store what follows from the finished reduction."""
        if not level.in_registers:
            return context.around(rolled(level.free), self._stores(results))
        copies = iterations([loop for loop in level.free if loop.mode is Mode.UNROLLED])
        work = instruction_count(self.schedule.nest.final)
        if copies == 1 or copies * work <= _MOST_UNROLLED_WORK:
            return context.around(level.free, self._stores(results))
        spilled = Tile("spilled", [node.dtype for node in results], level.free)
        whole = self._for_whole_tile(max(self.levels), context) if level is self.levels[max(self.levels)] else context
        spill = spilled.declare() + whole.around(level.free, spilled.store(results))
        loops, at = self._with_wider_vectors(context, level.free)
        return spill + context.around(rolled(loops), self._stores(spilled.load(at), at))

    def _with_wider_vectors(self, context: LoopContext, loops: Sequence[Loop]) -> tuple[Sequence[Loop], _Point]:
        """Join the vectors of a tile's row into one, if they lie side by side, and give the old variables' values.

        A long epilogue is a chain of dependent instructions. The chains of several registers then overlap.
        """
        if len(loops) < 2 or (loops[-2].mode, loops[-1].mode) != (Mode.UNROLLED, Mode.VECTOR):
            return loops, {}
        if any(self.schedule.stageable[stage.load] in self.schedule.nest.final for stage in self.stages):
            return loops, {}  # a staged copy is laid out by the old loops
        outer, inner = loops[-2].axis, loops[-1].axis
        lanes = estimate(outer.extent * inner.extent)
        has_tail = any({outer.symbol, inner.symbol} & limit.variables for limit in context.limits)
        indices = (self.schedule.indices[index] for index in self.schedule.nest.epilogue_indices())
        if has_tail or lanes not in _WIDE_VECTORS or not all(is_contiguous_across(i, outer, inner) for i in indices):
            return loops, {}
        lane = Symbol(inner.name, lanes)
        return [*loops[:-2], Loop(Axis(lane, inner.role), Mode.VECTOR)], {outer.symbol: 0, inner.symbol: lane.size}

    def _stores(self, results: Sequence[Node] = (), at: _Point | None = None) -> Block:
        """The writes of the nest at one point. All their values are computed before the first store."""
        position = min(self.levels, default=len(self.loops))
        substitution = self._substitution(results, position, at)
        writes = self.schedule.nest.writes
        block: list[Statement] = [substitution.node(root) for write in writes for root in write.roots]
        for write in writes:
            store = Store(write.buffer, substitution.index(write.index), substitution.node(write.value))
            if write.guard:
                block.append(If(substitution.node(write.guard), (store,)))
            else:
                block.append(store)
        return tuple(block)
