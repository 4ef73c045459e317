"""Ops that use the standard's function body, but in f32, since in a narrower float each of its steps would round."""

from functools import partial
from typing import Any

from onnx import defs

from tensorglass.importers.context import Context
from tensorglass.importers.onnx.bodies import expand_body
from tensorglass.importers.onnx.registry import op, rounding_once
from tensorglass.tracing.library.maths import wide_float
from tensorglass.tracing.tracer import Traced

_ACTIVATIONS = ("Gelu", "GeGLU", "Swish", "SwiGLU", "HardSigmoid", "HardSwish", "Softsign", "ThresholdedRelu")
_OTHERS = ("Attention", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "RotaryEmbedding")


def _by_body(name: str, first: Traced, *others: Traced | None, version: int, outputs: int, **attributes: Any) -> Any:
    schema = defs.get_schema(name, version)
    results = expand_body(Context.of(first), schema, [wide_float(first), *others], attributes, outputs)
    return results[0] if schema.max_output == 1 else results


for _name in _ACTIVATIONS + _OTHERS:
    op(_name)(rounding_once(partial(_by_body, _name)))
