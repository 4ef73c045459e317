"""Ops on tensors of 8 bits. Products are summed exactly; the others dequantise, compute in f32 and quantise."""

from collections.abc import Sequence

from tensorglass.importers.onnx.arguments import scalar
from tensorglass.importers.onnx.contrib.attention_core import need_rank
from tensorglass.importers.onnx.contrib.definition import contrib, plus_bias
from tensorglass.importers.onnx.families.convolution import window_of
from tensorglass.importers.onnx.registry import standard
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import reductions, windows
from tensorglass.tracing.library.maths import scaled
from tensorglass.tracing.tracer import Traced, concatenate, select


@contrib("QuantizeLinear")
def _quantise(x: Traced, scale: Traced, zero: Traced | None, *, axis: int = 1) -> Traced:
    result: Traced = standard("QuantizeLinear")(x, scale, zero, axis=axis)
    return result


@contrib("DequantizeLinear", typed_like=1)
def _dequantise(x: Traced, scale: Traced, zero: Traced | None, *, axis: int = 1) -> Traced:
    result: Traced = standard("DequantizeLinear")(x, scale, zero, axis=axis)
    return result


def dequantised(x: Traced, scale: Traced, zero: Traced | None) -> Traced:
    """The values of a tensor that has one scale and one zero point."""
    return _dequantise(x, scalar(scale, "a scale"), None if zero is None else scalar(zero, "a zero point"))


def _quantised_like(like: Traced, x: Traced, scale: Traced, zero: Traced | None) -> Traced:
    """Quantise with one scale and one zero point, without which the result has the dtype of `like`."""
    return _quantise(x, scalar(scale, "a scale"), like.like(0) if zero is None else scalar(zero, "a zero point"))


# Products


@contrib("MatMulIntegerToFloat", typed_like=2)
def integer_matmul_to_float(
    a: Traced,
    b: Traced,
    a_scale: Traced,
    b_scale: Traced,
    a_zero: Traced | None,
    b_zero: Traced | None,
    bias: Traced | None,
) -> Traced:
    """The exact product of two quantised tensors, times their scales and plus a bias."""
    total = standard("MatMulInteger")(a, b, None if a_zero is None else scalar(a_zero, "A's zero point"), b_zero)
    factor = (a_scale * b_scale).stretch(total.shape)
    return plus_bias(total.to(factor.dtype) * factor, bias)


@contrib("DynamicQuantizeMatMul")
def _dynamic_matmul(a: Traced, b: Traced, b_scale: Traced, b_zero: Traced | None, bias: Traced | None) -> Traced:
    codes, a_scale, a_zero = standard("DynamicQuantizeLinear")(a)
    return integer_matmul_to_float(codes, b, a_scale, b_scale, a_zero, b_zero, bias)


@contrib("QGemm", typed_like=1)
def _gemm(
    a: Traced,
    a_scale: Traced,
    a_zero: Traced,
    b: Traced,
    b_scale: Traced,
    b_zero: Traced,
    c: Traced | None,
    y_scale: Traced | None,
    y_zero: Traced | None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Traced:
    need_rank(a, 2, "A")
    need_rank(b, 2, "B")
    a = a.move(0, 1) if transA else a
    b = b.move(0, 1) if transB else b
    total = plus_bias(standard("MatMulInteger")(a, b, scalar(a_zero, "A's zero point"), b_zero), c)
    factor = scaled(scalar(a_scale, "A's scale"), alpha) * b_scale
    if y_scale is None:
        return total.to(factor.dtype) * factor.stretch(total.shape)
    factor /= scalar(y_scale, "Y's scale")
    return _quantised_like(a, total.to(factor.dtype) * factor.stretch(total.shape), factor.like(1), y_zero)


def _rounded_to_8_bits(x: Traced) -> Traced:
    return dequantised(*standard("DynamicQuantizeLinear")(x))


def _lstm_weights(codes: Traced, scale: Traced, zero: Traced) -> Traced:
    """Weights as LSTM takes them, from transposed ones with a scale for each direction, or for each column of each."""
    need_rank(codes, 3, "the weights")
    scale, zero = (each.unsqueeze(1, 2) if each.rank == 1 else each.unsqueeze(1) for each in (scale, zero))
    steps = codes.to(dtypes.f32) - zero.to(dtypes.f32).stretch(codes.shape)
    return (steps * scale.stretch(codes.shape)).move(1, 2)


@contrib("DynamicQuantizeLSTM")
def _dynamic_lstm(
    x: Traced,
    w: Traced,
    r: Traced,
    bias: Traced | None,
    sequence_lens: Traced | None,
    initial_h: Traced | None,
    initial_c: Traced | None,
    peepholes: Traced | None,
    w_scale: Traced,
    w_zero: Traced,
    r_scale: Traced,
    r_zero: Traced,
    *,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Traced]:
    """An LSTM that quantises its whole input by its range, and at each step the hidden state by its own."""
    if sequence_lens is not None:  # the ranges would depend on what ONNX Runtime leaves in the rows that have ended
        raise Error("the input sequence_lens is not supported")
    weights = _lstm_weights(w, w_scale, w_zero), _lstm_weights(r, r_scale, r_zero)
    results: list[Traced] = standard("LSTM")(
        *(_rounded_to_8_bits(x), *weights, bias, None, initial_h, initial_c, peepholes),
        read_hidden=_rounded_to_8_bits,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
        clip=clip,
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
    )
    return results


# Elementwise ops and movement


@contrib("QLinearAdd")
def _add(
    a: Traced,
    a_scale: Traced,
    a_zero: Traced | None,
    b: Traced,
    b_scale: Traced,
    b_zero: Traced | None,
    scale: Traced,
    zero: Traced | None,
) -> Traced:
    return _quantised_like(a, dequantised(a, a_scale, a_zero) + dequantised(b, b_scale, b_zero), scale, zero)


@contrib("QLinearMul")
def _multiply(
    a: Traced,
    a_scale: Traced,
    a_zero: Traced | None,
    b: Traced,
    b_scale: Traced,
    b_zero: Traced | None,
    scale: Traced,
    zero: Traced | None,
) -> Traced:
    return _quantised_like(a, dequantised(a, a_scale, a_zero) * dequantised(b, b_scale, b_zero), scale, zero)


@contrib("QLinearSigmoid")
def _sigmoid(x: Traced, x_scale: Traced, x_zero: Traced | None, scale: Traced, zero: Traced | None) -> Traced:
    return _quantised_like(x, dequantised(x, x_scale, x_zero).apply("logistic"), scale, zero)


@contrib("QLinearLeakyRelu")
def _leaky_relu(
    x: Traced, x_scale: Traced, x_zero: Traced | None, scale: Traced, zero: Traced | None, *, alpha: float = 0.01
) -> Traced:
    return _quantised_like(x, standard("LeakyRelu")(dequantised(x, x_scale, x_zero), alpha=alpha), scale, zero)


@contrib("QLinearWhere")
def _where(
    condition: Traced,
    x: Traced,
    x_scale: Traced,
    x_zero: Traced,
    y: Traced,
    y_scale: Traced,
    y_zero: Traced,
    scale: Traced,
    zero: Traced,
) -> Traced:
    chosen = select(condition, dequantised(x, x_scale, x_zero), dequantised(y, y_scale, y_zero))
    return _quantised_like(x, chosen, scale, zero)


@contrib("QLinearConcat")
def _concatenate(scale: Traced, zero: Traced, *inputs: Traced, axis: int) -> Traced:
    if not inputs or len(inputs) % 3:
        raise Error("it needs a tensor, a scale and a zero point for each part")
    parts = [dequantised(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return _quantised_like(zero, concatenate(parts, axis), scale, zero)


# Reductions


@contrib("QLinearSoftmax")
def _softmax(
    x: Traced, x_scale: Traced, x_zero: Traced | None, scale: Traced, zero: Traced, *, opset: int, axis: int = -1
) -> Traced:
    """`opset` is that of the Softmax that was quantised, which before 13 took all the axes from `axis` on."""
    axes = [axis] if opset >= 13 else range(x.axis(axis), x.rank)
    probabilities = reductions.softmax(dequantised(x, x_scale, x_zero), axes)
    levels = (1 / scalar(scale, "a scale")).apply("floor")  # ONNX Runtime takes a whole number of steps from 0 to 1
    return _quantised_like(x, probabilities * levels, levels.like(1), zero)


@contrib("QLinearAveragePool")
def _average_pool(
    x: Traced,
    x_scale: Traced,
    x_zero: Traced | None,
    scale: Traced,
    zero: Traced | None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Traced:
    channel_axis = -1 if channels_last else 1
    image = dequantised(x, x_scale, x_zero).move(channel_axis, 1)
    window = window_of(windows.spatial_shape(image), kernel_shape, strides, pads=pads, auto_pad=auto_pad)
    if ceil_mode:  # unlike in AveragePool, what a last window overhangs then counts as padding
        window = window.rounding_up()
    means = windows.average_pool(image, window, counts_padding=bool(count_include_pad))
    return _quantised_like(x, means.move(1, channel_axis), scale, zero)


@contrib("QLinearGlobalAveragePool")
def _global_average_pool(
    x: Traced, x_scale: Traced, x_zero: Traced, scale: Traced, zero: Traced, *, channels_last: int = 0
) -> Traced:
    channel_axis = -1 if channels_last else 1
    means = standard("GlobalAveragePool")(dequantised(x, x_scale, x_zero).move(channel_axis, 1))
    return _quantised_like(x, means.move(1, channel_axis), scale, zero)
