"""The simple preprocessing ops of the domain ai.onnx.ml."""

from collections.abc import Sequence

from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes
from tensorglass.tracing.library import indexing
from tensorglass.tracing.tracer import Traced


@op("ai.onnx.ml.Binarizer")
def _binarise(x: Traced, *, threshold: float) -> Traced:
    floats = x if x.dtype.is_float else x.to(dtypes.f64)
    return (floats > threshold).to(x.dtype)


@op("ai.onnx.ml.Scaler")
def _scale(x: Traced, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Traced:
    wide = x if x.dtype is dtypes.f64 else x.to(dtypes.f32)
    shift, factor = (x.tracer.constant(values, wide.dtype).stretch(x.shape) for values in (offset, scale))
    return ((wide - shift) * factor).to(dtypes.f32)


@op("ai.onnx.ml.ArrayFeatureExtractor")
def _extract_features(x: Traced, indices: Traced) -> Traced:
    rows = x.unsqueeze(0) if x.rank == 1 else x
    return indexing.take(rows, indices.reshape([indices.size]), -1, from_end=False)
