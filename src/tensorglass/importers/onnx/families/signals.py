"""Fourier transforms and mel filters. A last axis holds a real part and, if it has size 2, an imaginary one."""

from tensorglass.importers.context import Context
from tensorglass.importers.onnx.arguments import numeric_dtype
from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing
from tensorglass.tracing.library.maths import wide_float
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, Tracer, select, stack


def _positive_size(value: Traced | None, default: Size, tracer: Tracer) -> Size:
    length = default if value is None else value.reshape(()).sizes()[0]
    if not tracer.assume.at_most(1, length):
        raise Error(f"a length or a step must be positive, not {length}")
    return length


def _from_parts(x: Traced) -> Traced:
    """The real or complex numbers whose parts lie along the last axis."""
    count = x.tracer.assume.exact(x.shape[-1]) if x.rank >= 2 else 0
    if count not in (1, 2):
        raise Error("it needs a signal, and a last axis of size 1 or 2")
    real, *imaginary = (indexing.at(wide_float(x), -1, part) for part in range(count))
    return real.apply("complex", *imaginary) if imaginary else real


def _to_parts(z: Traced) -> Traced:
    if z.dtype.is_float:
        return z.unsqueeze(-1)
    return stack([z.apply("real"), z.apply("imag")], -1)


def _fft(z: Traced, length: Size, onesided: int, inverse: int = 0) -> Traced:
    """The Fourier transform along the last axis, which is first cut or padded to fit `length`."""
    length = z.tracer.assume.exact(length)
    kind = "RFFT" if onesided else "FFT"
    if inverse:
        kind = f"I{kind}"
    if kind == "RFFT" and not z.dtype.is_float:
        raise Error("only a real signal has a one-sided spectrum")
    if z.dtype.is_float and kind != "RFFT":
        z = z.to(dtypes.complex_of(z.dtype))
    needed = length // 2 + 1 if kind == "IRFFT" else length
    if z.shape[-1] != needed:
        z = z.pad([*[(0, 0)] * (z.rank - 1), (0, needed - z.shape[-1])])
    return z.primitive("fft", fft_type=kind, fft_length=(length,))


@op("DFT")
def _dft(
    x: Traced, dft_length: Traced | None = None, axis: Traced | int | None = None, *, inverse: int, onesided: int
) -> Traced:
    if isinstance(axis, Traced):
        (axis,) = axis.reshape(()).integers()
    axis = x.axis(-2 if axis is None else axis)
    if axis == x.rank - 1:
        raise Error("the last axis holds the parts of each number, so it cannot be transformed")
    default_length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = _positive_size(dft_length, default_length, x.tracer)
    signal = _from_parts(x).move(axis, -1)
    transformed = _fft(signal, length, onesided, inverse).move(-1, axis)
    return _to_parts(transformed).to(x.dtype)


@op("STFT")
def _stft(
    x: Traced, frame_step: Traced, window: Traced | None = None, frame_length: Traced | None = None, *, onesided: int
) -> Traced:
    if x.rank == 2:  # as PyTorch exports a real signal
        x = x.unsqueeze(-1)
    if x.rank != 3:
        raise Error("the signal needs three axes")
    tracer = x.tracer
    step = _positive_size(frame_step, 1, tracer)
    default_length = x.shape[1] if window is None else window.size
    length = tracer.assume.exact(_positive_size(frame_length, default_length, tracer))
    if not tracer.assume.at_most(length, x.shape[1]):
        raise Error(f"the signal is shorter than a frame of {length}")
    frame_count = (x.shape[1] - length) // step + 1
    shape = frame_count, length
    # In f32, a faint bin may cancel to exactly 0, whose phase models then compute as NaN.
    signal = wide_float(x).to(dtypes.f64)
    times = tracer.iota(shape, 0) * step + tracer.iota(shape, 1)
    frames = indexing.gather(signal, [1], [times], 1)
    if window is not None:
        frames *= need_shape(window, [length], "the window").to(dtypes.f64).unsqueeze(1)
    return _to_parts(_fft(_from_parts(frames), length, onesided)).to(x.dtype)


@op("MelWeightMatrix")
def _mel_weights(
    bands: Traced, dft_length: Traced, rate: Traced, *edges: Traced, output_datatype: int, context: Context
) -> Traced:
    """A triangular filter for each band, as a matrix [frequency bin, band]."""
    count = _positive_size(bands, 1, context)
    length = _positive_size(dft_length, 1, context)
    # The mel scale is proportional to log(1 + hertz / 700), and its factor cancels.
    lowest, highest = ((edge.reshape(()).to(dtypes.f64) / 700).apply("log-plus-one") for edge in edges)
    pitches = lowest + context.iota([count + 2], 0, dtypes.f64) * ((highest - lowest) / (count + 2))
    hertz = pitches.apply("exponential-minus-one") * 700
    corners = (hertz * (length + 1) / rate.reshape(()).to(dtypes.f64)).apply("floor")
    left, peak, right = (corners.slice(0, start, start + count) for start in range(3))
    bins = context.iota([length // 2 + 1, count], 0, dtypes.f64)
    slopes = select(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return select(bins.equals(peak), 1, slopes.maximum(0)).to(numeric_dtype(output_datatype))
