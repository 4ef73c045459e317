"""Softmax and the normalisations along rows. Importers make them, and `passes/rules/recognise.py` finds them."""

from typing import Any

from tensorglass.ir.dtypes import Kind
from tensorglass.ir.types import Type
from tensorglass.primitives.attributes import AXES, Attribute, Form
from tensorglass.primitives.context import OpContext
from tensorglass.tracing.composites.definition import WRITTEN, composite
from tensorglass.tracing.library import normalisation, reductions
from tensorglass.tracing.tracer import Traced


def _type_of_operand(ctx: OpContext) -> Type:
    (x,) = ctx.tensors
    ctx.need_kind(x, Kind.FLOAT)
    ctx.need_axes(ctx["dimensions"], x.rank, "dimensions")
    if ctx["written"]:
        ctx.need_signature(ctx["written"], [x], x)
    return x


def _along_rows(**attributes: Attribute) -> dict[str, Any]:
    """The fields of a composite that works on each row of one tensor, and keeps its type."""
    attributes = {"dimensions": AXES, **attributes, **WRITTEN}
    return {"arity": 1, "kinds": Kind.FLOAT, "infer": _type_of_operand, "attributes": attributes}


_NORMALISING = _along_rows(epsilon=Attribute(Form.NUMBER))


@composite("softmax", "exp(x) divided by its sum over the dimensions.", **_along_rows())
def _softmax(ctx: OpContext, x: Traced) -> Traced:
    return reductions.softmax(x, ctx["dimensions"])


@composite("log-softmax", "The logarithm of softmax, without underflow.", **_along_rows())
def _log_softmax(ctx: OpContext, x: Traced) -> Traced:
    return reductions.log_softmax(x, ctx["dimensions"])


@composite("layer-norm", "(x - mean) / sqrt(variance + epsilon) over the dimensions, with no scale.", **_NORMALISING)
def _layer_norm(ctx: OpContext, x: Traced) -> Traced:
    return normalisation.standardize(x, ctx["dimensions"], ctx["epsilon"])


@composite("rms-norm", "x / sqrt(mean(x * x) + epsilon) over the dimensions, with no scale.", **_NORMALISING)
def _rms_norm(ctx: OpContext, x: Traced) -> Traced:
    return normalisation.rms_normalize(x, ctx["dimensions"], ctx["epsilon"])
