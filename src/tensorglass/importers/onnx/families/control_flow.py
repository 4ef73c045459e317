"""If, Loop and Scan, as native control flow where their shapes allow it.

Otherwise the program is specialised: an If for the branch that is taken, and a Loop by unrolling it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from tensorglass.importers.context import Context
from tensorglass.importers.onnx.arguments import sequence_lengths
from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library.control_flow import State, VaryingShapes, branch, loop, probe, repeat
from tensorglass.tracing.library.indexing import dynamic_index, dynamic_update
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, Tracer, stack

Subgraph = Callable[..., Sequence[Any]]
"""A Python function from the inputs of a subgraph to a tuple of its outputs."""
ScanStep = Callable[[Traced, State], tuple[State, State]]
"""From the iteration number and the state, to the next state and one slice of each scan output."""
_MAX_UNROLLED = 256


@op("If")
def _if(condition: Traced, *, then_branch: Subgraph, else_branch: Subgraph) -> State:
    condition = condition.reshape(())
    if condition.known() is None:
        with suppress(Error):  # what is wrong with one branch matters only if it is taken
            return branch(condition, then_branch, else_branch)
        if condition.tracer.is_only_typing:  # the nodes of the else branch need types too
            with suppress(Error):
                else_branch()
    return then_branch() if condition.numbers()[0] else else_branch()


@op("Loop")
def _loop(
    limit: Traced | None = None, condition: Traced | None = None, *initial: Any, body: Subgraph, context: Context
) -> State:
    onnx_loop = _OnnxLoop(context, limit, condition, initial, body)
    try:
        return onnx_loop.native()
    except VaryingShapes:
        return onnx_loop.unrolled()


class _OnnxLoop:
    """A Loop node, whose results are its final state and then its scan outputs.

    Both the limit on the trip count and the condition are optional. Without a condition, the body's is ignored.
    """

    def __init__(
        self, context: Context, limit: Traced | None, condition: Traced | None, initial: State, body: Subgraph
    ) -> None:
        self.context = context
        self.initial = initial
        self.body = body
        self.has_condition = condition is not None
        self.limit = None if limit is None else limit.reshape(())
        self.condition = context.constant(True) if condition is None else condition.reshape(())

    def iterate(self, iteration: Traced, *state: Any) -> tuple[Traced, State, State]:
        """Trace the body once, for whether to go on, the next state, and one slice of each scan output."""
        true = self.context.constant(True)
        condition, *results = self.body(iteration, true, *state)
        if len(results) < len(state):
            raise Error("its body has too few outputs")
        goes_on = condition.reshape(()) if self.has_condition else true
        return goes_on, results[: len(state)], results[len(state) :]

    def native(self) -> State:
        """The results by a `while` primitive, which needs the shapes of the state to be loop-invariant."""

        def test(iteration: Traced, goes_on: Traced, *_: Any) -> Traced:
            return goes_on if self.limit is None else goes_on & (iteration < self.limit)

        def advance(iteration: Traced, _goes_on: Traced, *state: Any) -> State:
            goes_on, following, _ = self.iterate(iteration, *state)
            return [iteration + 1, goes_on, *following]

        def scan_step(iteration: Traced, state: State) -> tuple[State, State]:
            _, following, slices = self.iterate(iteration, *state)
            return following, slices

        zero = self.context.number(0)
        goes_on, _, slices = probe(self.context, [zero, *self.initial], self.iterate)
        trip_count, _, *final = loop(self.context, [zero, self.condition, *self.initial], test, advance)
        if not slices:
            return final
        # Scan outputs need the trip count before they can be allocated. Unless that is the limit, the loop runs twice.
        if self.limit is not None and goes_on.known() and self.condition.known():
            trip_count = self.limit.maximum(0)
        return _scan_loop(self.context, trip_count.sizes()[0], self.initial, scan_step)

    def unrolled(self) -> State:
        """The results by a copy of the body for each iteration."""
        limit = None if self.limit is None else self.limit.integers()[0]
        goes_on = self.condition
        state = self.initial
        iterations: list[State] = []
        while (limit is None or len(iterations) < limit) and goes_on.numbers()[0]:
            if len(iterations) == _MAX_UNROLLED:
                raise Error(f"its shapes change as it goes round, so it is limited to {_MAX_UNROLLED} rounds")
            goes_on, state, slices = self.iterate(self.context.number(len(iterations)), *state)
            iterations.append(slices)
        if iterations:
            scan_outputs = [stack(parts, 0) for parts in zip(*iterations, strict=True)]
        else:
            _, _, slices = self.iterate(self.context.number(0), *state)  # only for the types of the empty outputs
            scan_outputs = [part.stretch([0, *part.shape]) for part in slices]
        return [*state, *scan_outputs]


def _scan_loop(context: Context, trip_count: Size, initial: State, step: ScanStep) -> State:
    """A loop that returns its final state, and then the slices of each scan output stacked along a new first axis."""
    state_count = len(initial)

    def advance(iteration: Traced, *carried: Any) -> State:
        following, slices = step(iteration, carried[:state_count])
        return [*following, *_write_slices(carried[state_count:], slices, iteration)]

    _, slices = probe(context, [context.number(0), *initial], lambda iteration, *state: step(iteration, state))
    if trip_count == 0 or (slices and not context.assume.at_most(1, trip_count)):
        return [*initial, *_zeroed_outputs(context, 0, slices)]
    return repeat(context, trip_count, [*initial, *_zeroed_outputs(context, trip_count, slices)], advance)


def _zeroed_outputs(tracer: Tracer, length: Size, slices: State) -> list[Traced]:
    return [tracer.full([length, *part.shape], 0, part.dtype) for part in slices]


def _write_slices(outputs: State, slices: State, iteration: Traced) -> list[Traced]:
    return [dynamic_update(output, part, iteration) for output, part in zip(outputs, slices, strict=True)]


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
    initial, sequences = _split_scan_inputs(inputs, num_scan_inputs)
    context = Context.of(inputs[0])
    sequences = [
        _in_direction(sequence.move(axis, 0), direction)
        for sequence, axis, direction in _with_layouts(sequences, scan_input_axes, scan_input_directions)
    ]
    length = sequences[0].shape[0]
    if not all(context.assume.equal(sequence.shape[0], length, guess=True) for sequence in sequences):
        raise Error("the inputs that it scans differ in length")
    state_count = len(initial)

    def step(iteration: Traced, state: State) -> tuple[State, State]:
        elements = [dynamic_index(sequence, iteration) for sequence in sequences]
        results = body(*state, *elements)
        return results[:state_count], results[state_count:]

    results = _scan_loop(context, length, initial, step)
    outputs = [
        _in_direction(output, direction).move(0, axis)
        for output, axis, direction in _with_layouts(results[state_count:], scan_output_axes, scan_output_directions)
    ]
    return [*results[:state_count], *outputs]


@op("Scan", since=8)
def _batched_scan(
    lengths: Traced | None, *inputs: Traced, body: Subgraph, num_scan_inputs: int, directions: Sequence[int] = ()
) -> State:
    """Scan as it was in opset 8, where every tensor has a batch axis and each sample has a length of its own."""
    initial, sequences = _split_scan_inputs(inputs, num_scan_inputs)
    context = Context.of(inputs[0])
    if sequences[0].rank < 2:
        raise Error("the inputs that it scans need axes for the batch and the sequence")
    batch, longest = sequences[0].shape[:2]
    initial = [need_shape(x, [batch, *x.shape[1:]], "each initial state") for x in initial]
    sequences = [need_shape(x, [batch, longest, *x.shape[2:]], "each input that it scans") for x in sequences]
    if lengths is None:
        limits = context.full([batch], longest, dtypes.s64)
    else:
        limits = sequence_lengths(lengths, batch, longest)
    directions = _or_zeros(directions, sequences)

    def scan_sample(sample: Traced, _: State) -> tuple[State, State]:
        own_initial = [dynamic_index(state, sample) for state in initial]
        own_sequences = [dynamic_index(sequence, sample) for sequence in sequences]
        return (), _scan_prefix(body, own_initial, own_sequences, directions, dynamic_index(limits, sample))

    return _scan_loop(context, batch, (), scan_sample)


def _scan_prefix(
    body: Subgraph, initial: State, sequences: Sequence[Traced], directions: Sequence[int], length: Traced
) -> State:
    """Scan the first `length` elements of some sequences. The scan outputs are padded with zeros."""
    tracer = length.tracer
    state_count = len(initial)

    def step(iteration: Traced, *state: Any) -> Sequence[Any]:
        positions = [length - 1 - iteration if is_reversed else iteration for is_reversed in directions]
        return body(*state, *map(dynamic_index, sequences, positions))

    def advance(iteration: Traced, *carried: Any) -> State:
        results = step(iteration, *carried[:state_count])
        outputs = _write_slices(carried[state_count:], results[state_count:], iteration)
        return [iteration + 1, *results[:state_count], *outputs]

    start = [tracer.number(0), *initial]
    slices = probe(tracer, start, step)[state_count:]
    zeros = _zeroed_outputs(tracer, sequences[0].shape[0], slices)
    _, *results = loop(tracer, [*start, *zeros], lambda iteration, *_: iteration < length, advance)
    return results


def _split_scan_inputs(inputs: Sequence[Traced], scanned_count: int) -> tuple[Sequence[Traced], Sequence[Traced]]:
    """The initial state, and the sequences to scan."""
    if not 0 < scanned_count <= len(inputs):
        raise Error(f"it cannot scan {scanned_count} of them")
    return inputs[:-scanned_count], inputs[-scanned_count:]


def _with_layouts(
    tensors: Sequence[Traced], axes: Sequence[int], directions: Sequence[int]
) -> Iterator[tuple[Traced, int, int]]:
    """Each tensor with the axis and the direction of its scan."""
    return zip(tensors, _or_zeros(axes, tensors), _or_zeros(directions, tensors), strict=True)


def _or_zeros(values: Sequence[int], tensors: Sequence[Traced]) -> Sequence[int]:
    if values and len(values) != len(tensors):
        raise Error(f"{list(values)} does not have an entry for each of {len(tensors)} tensors")
    return values or [0] * len(tensors)


def _in_direction(x: Traced, is_reversed: int) -> Traced:
    return x.flip(0) if is_reversed else x
