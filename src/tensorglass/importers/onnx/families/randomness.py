"""Counter-based random numbers: each is a hash of the seed, its node's stream and its own position."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorglass.importers.context import Context
from tensorglass.importers.onnx.registry import op
from tensorglass.importers.onnx.tensors import dtype_of
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size, product
from tensorglass.tracing.size_oracle import Undecided
from tensorglass.tracing.tracer import Traced

_U64 = dtypes.unsigned(64)
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
"""The constants of the generator SplitMix64."""


def _mix(x: Traced) -> Traced:
    """SplitMix64's finaliser, in which each bit of the input affects every bit of the result."""
    for shift, factor in (30, _FIRST), (27, _SECOND), (31, 1):
        x = (x ^ x.apply("shift-right-logical", shift)) * factor
    return x


def _uniform_pair(context: Context, shape: Sequence[Size], stream: int | None, seed: float | None) -> list[Traced]:
    """Two independent tensors of f64, uniform strictly between 0 and 1: the halves of 64 random bits."""
    seed_parameters = [node for node in context.module.entry.parameters if node.attributes.get("is_seed")]
    if stream is None or (seed is None and not seed_parameters) or context.is_sealed:
        raise Error("random numbers need the model's seed, and cannot be drawn inside a loop")
    if seed is None:
        key = context.wrap(seed_parameters[0])
    else:
        seed_bits = int.from_bytes(struct.pack(">d", seed))
        key = context.constant(seed_bits, _U64)
    start = _mix(_mix(key.to(_U64)) + stream)
    positions = context.iota([product(shape)], dtype=_U64).reshape(shape)
    bits = _mix(start + positions * _STEP)
    halves = bits.apply("shift-right-logical", 32), bits & (2**32 - 1)
    return [(half.to(dtypes.f64) + 0.5) / 2**32 for half in halves]


def _uniform(context: Context, shape: Sequence[Size], *, low: float, high: float, **source: Any) -> Traced:
    return low + _uniform_pair(context, shape, **source)[0] * (high - low)


def _normal(context: Context, shape: Sequence[Size], *, mean: float, scale: float, **source: Any) -> Traced:
    """Normal numbers, by the Box-Muller transform."""
    first, second = _uniform_pair(context, shape, **source)
    radius = (first.apply("log") * -2).apply("sqrt")
    angle = second * math.tau
    return mean + radius * angle.apply("cosine") * scale


def _draw(
    distribution: Callable[..., Traced],
    like: Traced | None = None,
    *,
    shape: Sequence[Size] = (),
    dtype: int | None = None,
    seed: float | None = None,
    stream: int | None = None,
    context: Context,
    **parameters: float,
) -> Traced:
    """Draw from a distribution, in the given shape and dtype or else in those of `like`."""
    if like is not None:
        shape = like.shape
    numbers = distribution(context, shape, stream=stream, seed=seed, **parameters)
    if like is not None and dtype is None:
        return numbers.to(like.dtype)
    return numbers.to(dtype_of(dtype or 0))


op("RandomUniform", "RandomUniformLike")(partial(_draw, _uniform))
op("RandomNormal", "RandomNormalLike")(partial(_draw, _normal))


@op("Bernoulli")
def _bernoulli(x: Traced, *, dtype: int | None = None, seed: float | None = None, stream: int | None = None) -> Traced:
    uniform = _uniform_pair(Context.of(x), x.shape, stream, seed)[0]
    return (uniform < x.to(dtypes.f64)).to(dtype_of(dtype) if dtype else x.dtype)


@op("Dropout", since=7)
def _dropout(
    x: Traced, ratio: Traced | float | None = None, is_training: Traced | None = None, *, seed: int = 0, version: int
) -> list[Traced]:
    complaint = "onnx.Dropout in training needs random numbers, and is not supported"
    mask_dtype = dtypes.pred if version >= 10 else x.dtype
    results = [x, x.tracer.full(x.shape, 1, mask_dtype)]
    if is_training is None:
        return results
    keeps_all = ~is_training
    if isinstance(ratio, Traced):
        keeps_all |= ratio.equals(0)
    known = keeps_all.known()
    if known is not None and not known.all():
        raise Undecided(complaint)  # so that the rest of the model can still be typed and shown
    return [x.tracer.require(result, keeps_all, complaint) for result in results]
