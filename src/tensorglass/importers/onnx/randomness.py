"""Random numbers. Each is a hash of a seed, the number of its node and its own position, so none waits for another."""

import math
import struct
from collections.abc import Sequence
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


def _mixed(x: Traced) -> Traced:
    for shift, factor in (30, _FIRST), (27, _SECOND), (31, 1):
        x = (x ^ x.apply("shift-right-logical", shift)) * factor
    return x


def _halves(context: Context, shape: Sequence[Size], stream: int | None, seed: float | None) -> list[Traced]:
    """Two tensors of f64 between 0 and 1, and never at either end."""
    given = [node for node in context.module.entry.parameters if node.attributes.get("is_seed")]
    if stream is None or (seed is None and not given) or context.is_sealed:
        raise Error("random numbers need the model's seed, and cannot be drawn inside a loop")
    key = context.wrap(given[0]) if seed is None else context.constant(int.from_bytes(struct.pack(">d", seed)), _U64)
    start = _mixed(_mixed(key.to(_U64)) + stream)
    bits = _mixed(start + context.iota([product(shape)], dtype=_U64).reshape(shape) * _STEP)
    return [(half.to(dtypes.f64) + 0.5) / 2**32 for half in (bits.apply("shift-right-logical", 32), bits & 2**32 - 1)]


def _uniform(context: Context, shape: Sequence[Size], *, low: float, high: float, **source: Any) -> Traced:
    return low + _halves(context, shape, **source)[0] * (high - low)


def _normal(context: Context, shape: Sequence[Size], *, mean: float, scale: float, **source: Any) -> Traced:
    """By Box and Muller's transform."""
    radius, angle = _halves(context, shape, **source)
    return mean + (radius.apply("log") * -2).apply("sqrt") * (angle * math.tau).apply("cosine") * scale


def _define(name: str, draw: Any) -> None:
    @op(name, f"{name}Like")
    def expand(
        like: Traced | None = None,
        *,
        shape: Sequence[int] = (),
        dtype: int | None = None,
        seed: float | None = None,
        stream: int | None = None,
        context: Context,
        **distribution: float,
    ) -> Traced:
        numbers: Traced = draw(context, shape if like is None else like.shape, stream=stream, seed=seed, **distribution)
        return numbers.to(like.dtype if like is not None and dtype is None else dtype_of(dtype or 0))


_define("RandomUniform", _uniform)
_define("RandomNormal", _normal)


@op("Bernoulli")
def _bernoulli(x: Traced, *, dtype: int | None = None, seed: float | None = None, stream: int | None = None) -> Traced:
    uniform = _halves(Context.of(x), x.shape, stream, seed)[0]
    return (uniform < x.to(dtypes.f64)).to(dtype_of(dtype) if dtype else x.dtype)


@op("Dropout", since=7)
def _dropout(
    x: Traced, ratio: Traced | float | None = None, is_training: Traced | None = None, *, seed: int = 0, version: int
) -> list[Traced]:
    complaint = "onnx.Dropout in training needs random numbers, and is not supported"
    results = [x, x.tracer.full(x.shape, 1, dtypes.pred if version >= 10 else x.dtype)]
    if is_training is None:
        return results
    keeps_all = ~is_training | ratio.equals(0) if isinstance(ratio, Traced) else ~is_training
    if (known := keeps_all.known()) is not None and not known.all():
        raise Undecided(complaint)  # so that the rest of the model can still be typed and shown
    return [x.tracer.require(result, keeps_all, complaint) for result in results]
