"""The forms of GELU, and products and convolutions that are fused with transposes or an activation."""

import math
from collections.abc import Callable, Sequence

from tensorglass.importers.onnx.contrib.definition import contrib, plus_bias
from tensorglass.importers.onnx.registry import standard
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import linalg, maths
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, select

_ACTIVATIONS: dict[str, tuple[int, Callable[..., Traced]]] = {
    "": (0, lambda x: x),
    "Relu": (0, lambda x: x.maximum(0)),
    "Tanh": (0, lambda x: x.apply("tanh")),
    "Sigmoid": (0, lambda x: x.apply("logistic")),
    "Softplus": (0, maths.softplus),
    "Softsign": (0, lambda x: x / (abs(x) + 1)),
    "LeakyRelu": (1, lambda x, alpha: standard("LeakyRelu")(x, alpha=alpha)),
    "Elu": (1, lambda x, alpha: standard("Elu")(x, alpha=alpha)),
    "ThresholdedRelu": (1, lambda x, alpha: select(x > alpha, x, 0)),
    "Selu": (2, lambda x, alpha, gamma: standard("Selu")(x, alpha=alpha, gamma=gamma)),
    "HardSigmoid": (2, lambda x, alpha, beta: (x * alpha + beta).maximum(0).minimum(1)),
    "Clip": (2, lambda x, low, high: x.maximum(low).minimum(high)),
}
"""The activations that can be fused, each with the number of its parameters."""


def _activated(x: Traced, activation: str, parameters: Sequence[float]) -> Traced:
    if activation not in _ACTIVATIONS:
        raise Error(f"the activation {activation} is not supported")
    count, function = _ACTIVATIONS[activation]
    if count and len(parameters) != count:
        raise Error(f"the activation {activation} needs {count} parameters, not {len(parameters)}")
    return function(x, *parameters[:count])


@contrib("Gelu")
def _gelu(x: Traced) -> Traced:
    return maths.gelu(x)


@contrib("BiasGelu")
def _bias_gelu(x: Traced, bias: Traced) -> Traced:
    return maths.gelu(plus_bias(x, bias))


@contrib("FastGelu")
def fast_gelu(x: Traced, bias: Traced | None) -> Traced:
    """The approximation of GELU by tanh."""
    wide = maths.wide_float(plus_bias(x, bias))
    inner = (wide + wide * wide * wide * 0.044715) * math.sqrt(2 / math.pi)
    return (wide * ((inner.apply("tanh") + 1) * 0.5)).to(x.dtype)


@contrib("QuickGelu")
def _quick_gelu(x: Traced, *, alpha: float = 1.702) -> Traced:
    wide = maths.wide_float(x)
    return (wide * maths.scaled(wide, alpha).apply("logistic")).to(x.dtype)


def _arranged(x: Traced, transposes_batch: int, transposes: int) -> Traced:
    """An operand of FusedMatMul, whose rows may lie along its first axis, and whose matrices may be transposed."""
    if transposes_batch:
        if x.rank < 3:
            raise Error("transBatchA and transBatchB need at least 3 axes")
        x = x.move(0, -2)
    return x.move(-1, -2) if transposes and x.rank > 1 else x


@contrib("FusedMatMul")
def _fused_matmul(
    a: Traced,
    b: Traced,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Traced:
    return maths.scaled(linalg.matmul(_arranged(a, transBatchA, transA), _arranged(b, transBatchB, transB)), alpha)


@contrib("FusedGemm")
def _fused_gemm(
    a: Traced,
    b: Traced,
    c: Traced | None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Traced:
    product = standard("Gemm")(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(product, activation, [each for each in (activation_alpha, second) if each is not None])


@contrib("FusedConv")
def _fused_conv(
    x: Traced,
    weights: Traced,
    bias: Traced | None,
    residual: Traced | None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> Traced:
    window = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations, "pads": pads}
    result = standard("Conv")(x, weights, bias, group=group, auto_pad=auto_pad, **window)
    if residual is not None:
        result += need_shape(residual, result.shape, "Z")
    return _activated(result, activation, activation_params)
