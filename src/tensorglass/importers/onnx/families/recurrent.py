"""RNN, GRU and LSTM. Each direction is one native loop, and the products with the input are hoisted out of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tensorglass.importers.onnx.arguments import sequence_lengths
from tensorglass.importers.onnx.registry import op, rounding_once
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing, linalg
from tensorglass.tracing.library.control_flow import repeat
from tensorglass.tracing.library.maths import softplus
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, select, stack

Activation = Callable[[Traced], Traced]

_ACTIVATIONS: dict[str, tuple[Callable[..., Traced], dict[str, float]]] = {
    "relu": (lambda x: x.maximum(0), {}),
    "tanh": (lambda x: x.apply("tanh"), {}),
    "sigmoid": (lambda x: x.apply("logistic"), {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1, "beta": 0}),
    "leakyrelu": (lambda x, alpha: select(x >= 0, x, alpha * x), {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: select(x >= alpha, x, 0), {"alpha": 1}),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).apply("tanh"), {"alpha": 1, "beta": 1}),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).maximum(0).minimum(1), {"alpha": 0.2, "beta": 0.5}),
    "elu": (lambda x, alpha: select(x >= 0, x, alpha * x.apply("exponential-minus-one")), {"alpha": 1}),
    "softsign": (lambda x: x / (abs(x) + 1), {}),
    "softplus": (softplus, {}),
}
"""The activations by name, each with the defaults of its parameters."""
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
"""For each value of `direction`, whether each of its passes runs backwards in time."""


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """The named activations. Each that has an alpha or a beta takes the next unused one."""
    unused = {"alpha": iter(alphas), "beta": iter(betas)}
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise Error(f"there is no activation {name}")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = {key: next(unused[key], default) for key, default in defaults.items()}
        functions.append(partial(function, **parameters))
    return functions


@dataclass(frozen=True)
class _Cell:
    """The recurrent weights and the activations of one direction. Gates lie along the first axis of each tensor."""

    weights: Traced
    bias: Traced
    activations: Sequence[Activation]
    clip: float | None
    direction: int

    def recurrence(self, hidden: Traced, gate: int) -> Traced:
        """The hidden state's contribution to a gate."""
        return linalg.matmul(hidden, indexing.at(self.weights, 0, gate)) + indexing.at(self.bias, 0, gate)

    def activate(self, number: int, x: Traced) -> Traced:
        if self.clip is not None:
            x = x.maximum(-self.clip).minimum(self.clip)
        return self.activations[number](x)


Step = Callable[..., Sequence[Traced]]
"""From a cell, the input's contribution to each gate, and the states, to the next states with the hidden one first."""


def _run_direction(
    step: Step, cell: _Cell, inputs: Traced, states: Sequence[Traced], lengths: Traced | None, is_reversed: bool
) -> Sequence[Traced]:
    """The hidden state at each time, and then the final states. `inputs` is [time, batch, gate, unit]."""
    tracer = inputs.tracer
    duration, _, gates, _ = inputs.shape

    # The inputs and the weights are carried unchanged, so that the loop does not compute them again.
    def advance(iteration: Traced, inputs: Traced, weights: Traced, history: Traced, *old: Traced) -> list[Traced]:
        time = iteration.like(duration - 1) - iteration if is_reversed else iteration
        now = indexing.dynamic_index(inputs, time)
        gate_inputs = [indexing.at(now, 1, gate) for gate in range(tracer.assume.exact(gates))]
        new = step(replace(cell, weights=weights), gate_inputs, *old)
        output = new[0]
        if lengths is not None:  # past its end, a sequence gives zeros and keeps its states
            output = select(time < lengths, output, 0)
            new = [select(time < lengths, after, before) for after, before in zip(new, old, strict=True)]
        return [inputs, weights, indexing.dynamic_update(history, output, time), *new]

    history = tracer.full([duration, *states[0].shape], 0, inputs.dtype)
    if not tracer.assume.equal(duration, 0):
        _, _, history, *states = repeat(tracer, duration, [inputs, cell.weights, history, *states], advance)
    if lengths is not None:
        states = [select(lengths > 0, state, 0) for state in states]
    return [history, *states]


def _layer(
    step: Step,
    gates: int,
    default_activations: Sequence[str],
    x: Traced,
    weights: Traced,
    recurrent: Traced,
    bias: Traced | None,
    lengths: Traced | None,
    *initial: Traced | None,
    direction: str,
    layout: int = 0,
    hidden_size: int | None = None,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Traced]:
    """Check the inputs of a recurrent op, run `step` in each direction, and stack the results."""
    if direction not in _DIRECTIONS or layout not in (0, 1) or x.rank != 3 or recurrent.rank != 3:
        raise Error("it needs a known direction and layout, and an input and weights with three axes")
    x = x.move(layout, 0)
    duration, batch, features = x.shape
    directions = len(_DIRECTIONS[direction])
    units = recurrent.shape[2] if hidden_size is None else hidden_size
    per_direction = len(default_activations)
    functions = _activations(activations or [*default_activations] * directions, activation_alpha, activation_beta)
    if len(functions) < directions * per_direction:
        raise Error(f"it needs {directions * per_direction} activations")

    weights = need_shape(weights, [directions, gates * units, features], "W")
    recurrent = need_shape(recurrent, [directions, gates * units, units], "R")
    recurrent = recurrent.reshape([directions, gates, units, units])
    bias = _or_zeros(bias, x, [directions, 2 * gates * units], "B").reshape([directions, 2, gates, units])
    if lengths is not None:
        lengths = sequence_lengths(lengths, batch, duration).unsqueeze(1)
    state_shape = [batch, directions, units] if layout else [directions, batch, units]
    states = [_or_zeros(state, x, state_shape, "an initial state") for state in initial]

    results = []
    for number, is_reversed in enumerate(_DIRECTIONS[direction]):
        own_weights, own_recurrent, own_bias = (indexing.at(each, 0, number) for each in (weights, recurrent, bias))
        products = linalg.matmul(x, own_weights.move(0, 1)).reshape([duration, batch, gates, units])
        inputs = products + indexing.at(own_bias, 0, 0)
        own_functions = functions[number * per_direction :]
        cell = _Cell(own_recurrent.move(1, 2), indexing.at(own_bias, 0, 1), own_functions, clip, number)
        own_states = [indexing.at(state, layout, number) for state in states]
        results.append(_run_direction(step, cell, inputs, own_states, lengths, is_reversed))
    histories, *finals = zip(*results, strict=True)
    return [stack(histories, 1).move(2 * layout, 0), *(stack(final, layout) for final in finals)]


def _or_zeros(given: Traced | None, like: Traced, shape: Sequence[Size], name: str) -> Traced:
    if given is None:
        return like.tracer.full(shape, 0, like.dtype)
    return need_shape(given, shape, name)


def _padded(inputs: Sequence[Any], count: int) -> list[Any]:
    """The inputs, with None for each that is omitted at the end."""
    return [*inputs, *[None] * (count - len(inputs))]


@op("RNN", since=7)
@rounding_once
def _rnn(*inputs: Traced | None, **attributes: Any) -> list[Traced]:
    def step(cell: _Cell, gate_inputs: Sequence[Traced], hidden: Traced) -> list[Traced]:
        return [cell.activate(0, gate_inputs[0] + cell.recurrence(hidden, 0))]

    return _layer(step, 1, ["Tanh"], *_padded(inputs, 6), **attributes)


@op("GRU", since=7)
@rounding_once
def _gru(*inputs: Traced | None, linear_before_reset: int, **attributes: Any) -> list[Traced]:
    def step(cell: _Cell, gate_inputs: Sequence[Traced], hidden: Traced) -> list[Traced]:
        update, reset = (cell.activate(0, gate_inputs[gate] + cell.recurrence(hidden, gate)) for gate in range(2))
        recalled = cell.recurrence(hidden if linear_before_reset else reset * hidden, 2)
        if linear_before_reset:
            recalled = reset * recalled
        candidate = cell.activate(1, gate_inputs[2] + recalled)
        return [(1 - update) * candidate + update * hidden]

    return _layer(step, 3, ["Sigmoid", "Tanh"], *_padded(inputs, 6), **attributes)


@op("LSTM", since=7)
@rounding_once
def _lstm(
    *inputs: Traced | None, input_forget: int, read_hidden: Activation = lambda x: x, **attributes: Any
) -> list[Traced]:
    """`read_hidden` is no attribute. With it, a quantised LSTM rounds the hidden state that its products read."""
    *others, peepholes = _padded(inputs, 8)

    def step(cell: _Cell, gate_inputs: Sequence[Traced], hidden: Traced, memory: Traced) -> list[Traced]:
        hidden = read_hidden(hidden)

        def gate(number: int, seen: Traced) -> Traced:
            total = gate_inputs[number] + cell.recurrence(hidden, number)
            if peepholes is not None:
                directions = others[1].shape[0]
                units = hidden.shape[1]
                own = indexing.at(need_shape(peepholes, [directions, 3 * units], "P"), 0, cell.direction)
                total += seen * own.slice(0, number * units, (number + 1) * units)
            return cell.activate(0, total)

        # ONNX orders the gates as input, output, forget and cell.
        input_gate = gate(0, memory)
        forget_gate = 1 - input_gate if input_forget else gate(2, memory)
        candidate = cell.activate(1, gate_inputs[3] + cell.recurrence(hidden, 3))
        memory = forget_gate * memory + input_gate * candidate
        output_gate = gate(1, memory)
        return [output_gate * cell.activations[2](memory), memory]

    return _layer(step, 4, ["Sigmoid", "Tanh", "Tanh"], *others, **attributes)
