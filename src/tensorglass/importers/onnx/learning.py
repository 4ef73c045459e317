"""The optimisers of the training domain, and simple steps of classical machine learning."""

from collections.abc import Callable, Sequence

from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import indexing
from tensorglass.tracing.library.maths import wide_float
from tensorglass.tracing.tracer import Traced, select

_TRAINING = "ai.onnx.preview.training"


def _updated(
    update: Callable[..., Sequence[Traced]], inputs: Sequence[Traced], kinds: int, decay: float
) -> list[Traced]:
    """Inputs and outputs are ordered by kind: all weights, all gradients, and so on. `update` takes one of each."""
    rate, step, *tensors = inputs
    if not tensors or len(tensors) % kinds:
        raise Error(f"it needs {kinds} inputs for each tensor that it updates")
    count, results = len(tensors) // kinds, []
    for x, gradient, *state in (tensors[number::count] for number in range(count)):
        results.append(update(rate.to(x.dtype), step.to(x.dtype), x, gradient + wide_float(x) * decay, *state))
    return [tensor for kind in zip(*results, strict=True) for tensor in kind]


@op(f"{_TRAINING}.Adagrad")
def _adagrad(*inputs: Traced, decay_factor: float, epsilon: float, norm_coefficient: float) -> list[Traced]:
    def update(rate: Traced, step: Traced, x: Traced, gradient: Traced, squares: Traced) -> list[Traced]:
        squares += gradient * gradient
        return [x - rate / (1 + step * decay_factor) * gradient / (squares.apply("sqrt") + epsilon), squares]

    return _updated(update, inputs, 3, norm_coefficient)


@op(f"{_TRAINING}.Momentum")
def _momentum(*inputs: Traced, alpha: float, beta: float, mode: str, norm_coefficient: float) -> list[Traced]:
    def update(rate: Traced, step: Traced, x: Traced, gradient: Traced, velocity: Traced) -> list[Traced]:
        velocity = velocity * alpha + select(step > 0, gradient * beta, gradient)
        return [x - rate * (gradient + velocity * alpha if mode == "nesterov" else velocity), velocity]

    if mode not in ("standard", "nesterov"):
        raise Error(f"the mode must be standard or nesterov, not {mode}")
    return _updated(update, inputs, 3, norm_coefficient)


@op(f"{_TRAINING}.Adam")
def _adam(
    *inputs: Traced, alpha: float, beta: float, epsilon: float, norm_coefficient: float, norm_coefficient_post: float
) -> list[Traced]:
    def update(rate: Traced, step: Traced, x: Traced, gradient: Traced, mean: Traced, squares: Traced) -> list[Traced]:
        mean, squares = mean * alpha + gradient * (1 - alpha), squares * beta + gradient * gradient * (1 - beta)
        first, second = (1 - step.like(factor).apply("power", step) for factor in (alpha, beta))
        rate = select(step > 0, rate * second.apply("sqrt") / first, rate)
        return [(x - rate * mean / (squares.apply("sqrt") + epsilon)) * (1 - norm_coefficient_post), mean, squares]

    return _updated(update, inputs, 4, norm_coefficient)


@op("ai.onnx.ml.Binarizer")
def _binarise(x: Traced, *, threshold: float) -> Traced:
    return ((x if x.dtype.is_float else x.to(dtypes.f64)) > threshold).to(x.dtype)


@op("ai.onnx.ml.Scaler")
def _scale(x: Traced, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Traced:
    wide = x if x.dtype is dtypes.f64 else x.to(dtypes.f32)
    shift, factor = (x.tracer.constant(values, wide.dtype).stretch(x.shape) for values in (offset, scale))
    return ((wide - shift) * factor).to(dtypes.f32)


@op("ai.onnx.ml.ArrayFeatureExtractor")
def _extract_features(x: Traced, indices: Traced) -> Traced:
    rows = x.unsqueeze(0) if x.rank == 1 else x
    return indexing.take(rows, indices.reshape([indices.size]), -1, from_end=False)
