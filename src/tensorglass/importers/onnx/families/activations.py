"""Activations whose function body is missing from some version, or loses accuracy."""

from tensorglass.importers.onnx.registry import op, rounding_once
from tensorglass.ir import dtypes
from tensorglass.tracing.library.maths import softplus, wide_float
from tensorglass.tracing.tracer import Traced, select

op("Relu", since=6)(lambda x: x.maximum(0))
op("PRelu", since=7)(lambda x, slope: select(x < 0, x * slope, x))
op("Softplus")(softplus)
op("Mish")(rounding_once(lambda x: x * softplus(x).apply("tanh")))


@op("LeakyRelu", since=6)
@rounding_once
def _leaky_relu(x: Traced, *, alpha: float) -> Traced:
    return select(x < 0, wide_float(x) * alpha, x)


@op("Elu", "Selu", since=6)
@rounding_once
def _exponential_linear(x: Traced, *, alpha: float, gamma: float = 1) -> Traced:
    result = select(x < 0, x.apply("exponential-minus-one") * alpha, x)
    return result if gamma == 1 else result * gamma


@op("Celu")
@rounding_once
def _continuous_exponential_linear(x: Traced, *, alpha: float) -> Traced:
    return select(x < 0, (x / alpha).apply("exponential-minus-one") * alpha, x)


@op("Shrink")
def _shrink(x: Traced, *, bias: float, lambd: float) -> Traced:
    """Shrink, in floats. The standard's body converts the attributes to the dtype, which may be an integer."""
    wide = x.widened() if x.dtype.is_float else x.to(dtypes.f64)
    return select(wide < -lambd, wide + bias, select(wide > lambd, wide - bias, 0)).to(x.dtype)
