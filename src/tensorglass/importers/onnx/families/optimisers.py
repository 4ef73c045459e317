"""The optimisers of ONNX's training domain."""

from collections.abc import Callable, Sequence

from tensorglass.importers.onnx.registry import op
from tensorglass.ir.errors import Error
from tensorglass.tracing.library.maths import wide_float
from tensorglass.tracing.tracer import Traced, select

_TRAINING = "ai.onnx.preview.training"


def _update_each(
    update: Callable[..., Sequence[Traced]], inputs: Sequence[Traced], kinds: int, decay: float
) -> list[Traced]:
    """Apply `update` to each weight, with its gradient after weight decay and its optimiser state.

    Inputs and outputs are ordered by kind: all weights, then all gradients, and so on.
    """
    rate, step, *tensors = inputs
    if not tensors or len(tensors) % kinds:
        raise Error(f"it needs {kinds} inputs for each tensor that it updates")
    count = len(tensors) // kinds
    results = []
    for number in range(count):
        x, gradient, *state = tensors[number::count]
        decayed = gradient + wide_float(x) * decay
        results.append(update(rate.to(x.dtype), step.to(x.dtype), x, decayed, *state))
    return [tensor for kind in zip(*results, strict=True) for tensor in kind]


@op(f"{_TRAINING}.Adagrad")
def _adagrad(*inputs: Traced, decay_factor: float, epsilon: float, norm_coefficient: float) -> list[Traced]:
    def update(rate: Traced, step: Traced, x: Traced, gradient: Traced, squares: Traced) -> list[Traced]:
        squares += gradient * gradient
        rate = rate / (1 + step * decay_factor)
        return [x - rate * gradient / (squares.apply("sqrt") + epsilon), squares]

    return _update_each(update, inputs, 3, norm_coefficient)


@op(f"{_TRAINING}.Momentum")
def _momentum(*inputs: Traced, alpha: float, beta: float, mode: str, norm_coefficient: float) -> list[Traced]:
    def update(rate: Traced, step: Traced, x: Traced, gradient: Traced, velocity: Traced) -> list[Traced]:
        velocity = velocity * alpha + select(step > 0, gradient * beta, gradient)
        direction = gradient + velocity * alpha if mode == "nesterov" else velocity
        return [x - rate * direction, velocity]

    if mode not in ("standard", "nesterov"):
        raise Error(f"the mode must be standard or nesterov, not {mode}")
    return _update_each(update, inputs, 3, norm_coefficient)


@op(f"{_TRAINING}.Adam")
def _adam(
    *inputs: Traced, alpha: float, beta: float, epsilon: float, norm_coefficient: float, norm_coefficient_post: float
) -> list[Traced]:
    def update(rate: Traced, step: Traced, x: Traced, gradient: Traced, mean: Traced, squares: Traced) -> list[Traced]:
        mean = mean * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        mean_correction = 1 - step.like(alpha).apply("power", step)
        squares_correction = 1 - step.like(beta).apply("power", step)
        rate = select(step > 0, rate * squares_correction.apply("sqrt") / mean_correction, rate)
        updated = x - rate * mean / (squares.apply("sqrt") + epsilon)
        return [updated * (1 - norm_coefficient_post), mean, squares]

    return _update_each(update, inputs, 4, norm_coefficient)
