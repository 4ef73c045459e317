"""If, Loop and Scan. Where shapes differ between branches or rounds, it is compiled for the way that it goes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tensorglass.importers.context import Context
from tensorglass.importers.onnx.movement import sequence_lengths
from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library.control_flow import State, VaryingShapes, branch, loop, probe, repeat
from tensorglass.tracing.library.indexing import dynamic_index, dynamic_update
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, stack

Subgraph = Callable[..., Sequence[Any]]
_MOST_UNROLLED = 256


@op("If")
def _if(condition: Traced, *, then_branch: Subgraph, else_branch: Subgraph) -> State:
    if (condition := condition.reshape(())).known() is None:
        with suppress(Error):  # what is wrong with one branch matters only if it is taken
            return branch(condition, then_branch, else_branch)
        if condition.tracer.is_only_typing:
            with suppress(Error):
                else_branch()
    return then_branch() if condition.numbers()[0] else else_branch()


@op("Loop")
def _loop(
    limit: Traced | None = None, holds: Traced | None = None, *carried: Any, body: Subgraph, context: Context
) -> State:
    rounds = _Rounds(context, limit, holds, carried, body)
    try:
        return rounds.in_a_loop()
    except VaryingShapes:
        return rounds.unrolled()


class _Rounds:
    def __init__(
        self, context: Context, limit: Traced | None, holds: Traced | None, carried: State, body: Subgraph
    ) -> None:
        self.context, self.carried, self.body, self.is_conditional = context, carried, body, holds is not None
        self.limit = None if limit is None else limit.reshape(())
        self.holds = context.constant(True) if holds is None else holds.reshape(())

    def round(self, number: Traced, carried: State) -> tuple[Traced, State, State]:
        """Whether to go on, the new state, and what it adds to each scan output."""
        true = self.context.constant(True)
        holds, *results = self.body(number, true, *carried)
        if len(results) < len(carried):
            raise Error("its body has too few outputs")
        return holds.reshape(()) if self.is_conditional else true, results[: len(carried)], results[len(carried) :]

    def in_a_loop(self) -> State:
        context, zero = self.context, self.context.number(0)
        holds, _, parts = probe(context, [zero, *self.carried], lambda number, *state: self.round(number, state))
        count, _, *final = loop(context, [zero, self.holds, *self.carried], self._goes_on, self._next)
        if not parts:
            return final
        if self.limit is not None and holds.known() and self.holds.known():
            count = self.limit.maximum(0)
        # Otherwise the loop runs twice, since its length must be known before there is room for its outputs.
        return _scanned(context, count.sizes()[0], self.carried, lambda number, state: self.round(number, state)[1:])

    def _goes_on(self, number: Traced, holds: Traced, *_: Any) -> Traced:
        return holds if self.limit is None else holds & (number < self.limit)

    def _next(self, number: Traced, _: Traced, *carried: Any) -> State:
        holds, following = self.round(number, carried)[:2]
        return [number + 1, holds, *following]

    def unrolled(self) -> State:
        limit = None if self.limit is None else self.limit.integers()[0]
        holds, carried, rounds = self.holds, self.carried, list[State]()
        while (limit is None or len(rounds) < limit) and holds.numbers()[0]:
            if len(rounds) == _MOST_UNROLLED:
                raise Error(f"its shapes change as it goes round, so it is limited to {_MOST_UNROLLED} rounds")
            holds, carried, parts = self.round(self.context.number(len(rounds)), carried)
            rounds.append(parts)
        if not rounds:
            return [*carried, *(x.stretch([0, *x.shape]) for x in self.round(self.context.number(0), carried)[2])]
        return [*carried, *(stack(parts, 0) for parts in zip(*rounds, strict=True))]


def _scanned(context: Context, count: Size, initial: State, round: Callable[..., Sequence[State]]) -> State:
    """The last state, and the parts that the rounds give, each stacked. `round` takes its number and the state."""
    _, parts = probe(context, [context.number(0), *initial], lambda number, *state: round(number, state))
    if count == 0:
        return [*initial, *(context.full([0, *part.shape], 0, part.dtype) for part in parts)]

    def fill(number: Traced, *state: Any) -> State:
        following, parts = round(number, state[: len(initial)])
        return [*following, *(dynamic_update(*pair, number) for pair in zip(state[len(initial) :], parts, strict=True))]

    if parts and not context.assume.at_most(1, count):
        return _scanned(context, 0, initial, round)
    return repeat(context, count, [*initial, *(context.full([count, *x.shape], 0, x.dtype) for x in parts)], fill)


@op("Scan", since=9)
def _scan(
    *inputs: Traced,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> State:
    if not 0 < num_scan_inputs <= len(inputs):
        raise Error(f"it cannot scan {num_scan_inputs} of them")
    initial, scanned, context = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:], Context.of(inputs[0])
    each = zip(scanned, _or_zeros(scan_input_axes, scanned), _or_zeros(scan_input_directions, scanned), strict=True)
    scanned = tuple(_turned(x.move(axis, 0), direction) for x, axis, direction in each)
    count = scanned[0].shape[0]
    if not all(context.assume.equal(x.shape[0], count, guess=True) for x in scanned):
        raise Error("the inputs that it scans differ in length")

    def round(number: Traced, state: State) -> Sequence[State]:
        results = body(*state, *(dynamic_index(x, number) for x in scanned))
        return results[: len(initial)], results[len(initial) :]

    results = _scanned(context, count, initial, round)
    outputs = results[len(initial) :]
    each = zip(outputs, _or_zeros(scan_output_axes, outputs), _or_zeros(scan_output_directions, outputs), strict=True)
    return [*results[: len(initial)], *(_turned(x, direction).move(0, axis) for x, axis, direction in each)]


@op("Scan", since=8)
def _batched_scan(
    lengths: Traced | None, *inputs: Traced, body: Subgraph, num_scan_inputs: int, directions: Sequence[int] = ()
) -> State:
    """The first version, in which every tensor has a batch axis, and each sample has a length of its own."""
    if not 0 < num_scan_inputs <= len(inputs):
        raise Error(f"it cannot scan {num_scan_inputs} of them")
    initial, scanned, context = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:], Context.of(inputs[0])
    if scanned[0].rank < 2:
        raise Error("the inputs that it scans need axes for the batch and the sequence")
    batch, longest = scanned[0].shape[:2]
    initial = tuple(need_shape(x, [batch, *x.shape[1:]], "each initial state") for x in initial)
    scanned = tuple(need_shape(x, [batch, longest, *x.shape[2:]], "each input that it scans") for x in scanned)
    limits = (
        context.full([batch], longest, dtypes.s64) if lengths is None else sequence_lengths(lengths, batch, longest)
    )
    directions = _or_zeros(directions, scanned)

    def scan_sample(sample: Traced, _: State) -> Sequence[State]:
        states, sequences = ([dynamic_index(x, sample) for x in tensors] for tensors in (initial, scanned))
        return (), _scan_prefix(body, states, sequences, directions, dynamic_index(limits, sample))

    return _scanned(context, batch, (), scan_sample)


def _scan_prefix(
    body: Subgraph, initial: State, sequences: Sequence[Traced], directions: Sequence[int], length: Traced
) -> State:
    """Scan the first `length` elements of some sequences. The scan outputs are padded with zeros."""
    context, count = length.tracer, len(initial)

    def round(number: Traced, *state: Any) -> Sequence[Any]:
        places = [length - 1 - number if is_backwards else number for is_backwards in directions]
        return body(*state, *map(dynamic_index, sequences, places))

    def advance(number: Traced, *state: Any) -> State:
        results = round(number, *state[:count])
        filled = [
            dynamic_update(whole, part, number) for whole, part in zip(state[count:], results[count:], strict=True)
        ]
        return [number + 1, *results[:count], *filled]

    start = [context.number(0), *initial]
    parts = probe(context, start, round)[count:]
    zeros = [context.full([sequences[0].shape[0], *part.shape], 0, part.dtype) for part in parts]
    return loop(context, [*start, *zeros], lambda number, *_: number < length, advance)[1:]


def _or_zeros(values: Sequence[int], tensors: Sequence[Traced]) -> Sequence[int]:
    if values and len(values) != len(tensors):
        raise Error(f"{list(values)} does not have an entry for each of {len(tensors)} tensors")
    return values or [0] * len(tensors)


def _turned(x: Traced, is_backwards: int) -> Traced:
    return x.flip(0) if is_backwards else x
