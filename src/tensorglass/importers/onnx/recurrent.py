"""Recurrent layers. Each direction is one native loop, before which the products with the input are made at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tensorglass.importers.onnx.movement import sequence_lengths
from tensorglass.importers.onnx.registry import op, rounding_once
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing, linalg
from tensorglass.tracing.library.control_flow import repeat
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
    "softplus": (lambda x: x.maximum(0) + (-abs(x)).apply("exponential").apply("log-plus-one"), {}),
}
"""Each with the defaults of its parameters."""
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
"""Whether each goes backwards."""


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Those that have a parameter take the next of its values."""
    values, made = {"alpha": iter(alphas), "beta": iter(betas)}, list[Activation]()
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise Error(f"there is no activation {name}")
        function, defaults = _ACTIVATIONS[name.lower()]
        made.append(partial(function, **{key: next(values[key], default) for key, default in defaults.items()}))
    return made


@dataclass(frozen=True)
class _Cell:
    """What one direction has for each step. The gates lie along the first axis of each tensor."""

    weights: Traced
    bias: Traced
    activations: Sequence[Activation]
    clip: float | None
    direction: int

    def recurrence(self, hidden: Traced, gate: int) -> Traced:
        return linalg.matmul(hidden, indexing.at(self.weights, 0, gate)) + indexing.at(self.bias, 0, gate)

    def activate(self, number: int, x: Traced) -> Traced:
        return self.activations[number](x if self.clip is None else x.maximum(-self.clip).minimum(self.clip))


Step = Callable[..., Sequence[Traced]]
"""From a cell, what the input adds to each gate, and the states, to the next states. The hidden one is first."""


def _run(
    step: Step, cell: _Cell, inputs: Traced, states: Sequence[Traced], lengths: Traced | None, is_reversed: bool
) -> Sequence[Traced]:
    """The hidden state at each time, and then the last states. The inputs are by time, batch, gate and unit."""
    tracer, (duration, _, gates, _) = inputs.tracer, inputs.shape

    # What is computed before the loop goes round it unchanged, so that it is not computed in it.
    def advance(number: Traced, inputs: Traced, weights: Traced, history: Traced, *old: Traced) -> list[Traced]:
        time = number.like(duration - 1) - number if is_reversed else number
        now = indexing.dynamic_index(inputs, time)
        new = step(
            replace(cell, weights=weights), [indexing.at(now, 1, n) for n in range(tracer.assume.exact(gates))], *old
        )
        shown = new[0]
        if lengths is not None:
            shown = select(time < lengths, shown, 0)
            new = [select(time < lengths, *pair) for pair in zip(new, old, strict=True)]
        return [inputs, weights, indexing.dynamic_update(history, shown, time), *new]

    history = tracer.full([duration, *states[0].shape], 0, inputs.dtype)
    if not tracer.assume.equal(duration, 0):
        _, _, history, *states = repeat(tracer, duration, [inputs, cell.weights, history, *states], advance)
    return [history, *(state if lengths is None else select(lengths > 0, state, 0) for state in states)]


def _layer(
    step: Step,
    gates: int,
    usual: Sequence[str],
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
    if direction not in _DIRECTIONS or layout not in (0, 1) or x.rank != 3 or recurrent.rank != 3:
        raise Error("it needs a known direction and layout, and an input and weights with three axes")
    x, count = x.move(layout, 0), len(_DIRECTIONS[direction])
    (duration, batch, features), units = x.shape, recurrent.shape[2] if hidden_size is None else hidden_size
    functions = _activations(activations or [*usual] * count, activation_alpha, activation_beta)
    if len(functions) < count * len(usual):
        raise Error(f"it needs {count * len(usual)} activations")
    weights = need_shape(weights, [count, gates * units, features], "W")
    recurrent = need_shape(recurrent, [count, gates * units, units], "R").reshape([count, gates, units, units])
    bias = _or_zeros(bias, x, [count, 2 * gates * units], "B").reshape([count, 2, gates, units])
    lengths = None if lengths is None else sequence_lengths(lengths, batch, duration).unsqueeze(1)
    shape = [batch, count, units] if layout else [count, batch, units]
    states = [_or_zeros(state, x, shape, "an initial state") for state in initial]
    results = []
    for number, is_reversed in enumerate(_DIRECTIONS[direction]):
        own, own_recurrent, own_bias = (indexing.at(each, 0, number) for each in (weights, recurrent, bias))
        inputs = linalg.matmul(x, own.move(0, 1)).reshape([duration, batch, gates, units]) + indexing.at(own_bias, 0, 0)
        cell = _Cell(
            own_recurrent.move(1, 2), indexing.at(own_bias, 0, 1), functions[number * len(usual) :], clip, number
        )
        results.append(_run(step, cell, inputs, [indexing.at(s, layout, number) for s in states], lengths, is_reversed))
    histories, *finals = zip(*results, strict=True)
    return [stack(histories, 1).move(2 * layout, 0), *(stack(final, layout) for final in finals)]


def _or_zeros(given: Traced | None, like: Traced, shape: Sequence[Size], name: str) -> Traced:
    return like.tracer.full(shape, 0, like.dtype) if given is None else need_shape(given, shape, name)


def _padded(inputs: Sequence[Any], count: int) -> list[Any]:
    return [*inputs, *[None] * (count - len(inputs))]


@op("RNN", since=7)
@rounding_once
def _rnn(*inputs: Traced | None, **attributes: Any) -> list[Traced]:
    def step(cell: _Cell, given: Sequence[Traced], hidden: Traced) -> list[Traced]:
        return [cell.activate(0, given[0] + cell.recurrence(hidden, 0))]

    return _layer(step, 1, ["Tanh"], *_padded(inputs, 6), **attributes)


@op("GRU", since=7)
@rounding_once
def _gru(*inputs: Traced | None, linear_before_reset: int, **attributes: Any) -> list[Traced]:
    def step(cell: _Cell, given: Sequence[Traced], hidden: Traced) -> list[Traced]:
        update, reset = (cell.activate(0, given[gate] + cell.recurrence(hidden, gate)) for gate in range(2))
        recalled = reset * cell.recurrence(hidden, 2) if linear_before_reset else cell.recurrence(reset * hidden, 2)
        return [(1 - update) * cell.activate(1, given[2] + recalled) + update * hidden]

    return _layer(step, 3, ["Sigmoid", "Tanh"], *_padded(inputs, 6), **attributes)


@op("LSTM", since=7)
@rounding_once
def _lstm(*inputs: Traced | None, input_forget: int, **attributes: Any) -> list[Traced]:
    *others, peepholes = _padded(inputs, 8)

    def step(cell: _Cell, given: Sequence[Traced], hidden: Traced, memory: Traced) -> list[Traced]:
        def gate(number: int, seen: Traced) -> Traced:
            total = given[number] + cell.recurrence(hidden, number)
            if peepholes is not None:
                count, units = others[1].shape[0], hidden.shape[1]
                own = indexing.at(need_shape(peepholes, [count, 3 * units], "P"), 0, cell.direction)
                total += seen * own.slice(0, number * units, (number + 1) * units)
            return cell.activate(0, total)

        admit = gate(0, memory)
        retain = 1 - admit if input_forget else gate(2, memory)
        memory = retain * memory + admit * cell.activate(1, given[3] + cell.recurrence(hidden, 3))
        return [gate(1, memory) * cell.activations[2](memory), memory]

    return _layer(step, 4, ["Sigmoid", "Tanh", "Tanh"], *others, **attributes)
