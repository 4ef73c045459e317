"""The activations that models are searched for. PyTorch decomposes the others."""

import math

from tensorglass.importers.aten.promotion import promoting, with_axis
from tensorglass.importers.aten.registry import op
from tensorglass.tracing.library import maths, reductions
from tensorglass.tracing.tracer import Traced, select

promoting("relu")(lambda x: x.maximum(0))
promoting("silu")(lambda x: x * x.apply("logistic"))
promoting("hardtanh")(lambda x, low, high: x.maximum(low).minimum(high))
promoting("leaky_relu")(lambda x, slope: select(x > 0, x, x * slope))


@promoting("gelu")
def _gelu(x: Traced, approximate: str) -> Traced:
    if approximate == "none":
        return maths.gelu(x)
    cubic = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (1 + cubic.apply("tanh"))


op("_softmax")(lambda x, axis, _: reductions.softmax(with_axis(x.widened()), [axis]))
op("_log_softmax")(lambda x, axis, _: reductions.log_softmax(with_axis(x.widened()), [axis]))
