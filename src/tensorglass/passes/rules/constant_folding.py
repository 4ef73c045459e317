"""Constant folding: rules that compute at compile time what does not depend on the inputs."""

import numpy as np

from tensorglass.interpreter.graphs import Interpreter
from tensorglass.ir.attributes import parts_of
from tensorglass.ir.dtypes import Array, Kind
from tensorglass.ir.errors import Refusal
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Polynomial, estimate
from tensorglass.ir.types import TensorType
from tensorglass.matching.node_patterns import op
from tensorglass.matching.patterns import satisfies
from tensorglass.matching.rules import Label, rule
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.op import Category
from tensorglass.primitives.structure import is_elided
from tensorglass.tracing import graph

_MOST_WORK = 1 << 16
"""More is left to a kernel, which runs once when the program is loaded. So weights stay out of the cache."""
_FEWEST_WEIGHTS = 256
_MOST_MOVED = 2048


def has_data(node: Node) -> bool:
    """Whether a node is a constant array of numbers, whose data was not left out of the text."""
    return node.op == "constant" and isinstance(node.attributes["value"], np.ndarray) and node.dtype.kind in Kind.DATA


def uniform_value(node: Node) -> Array | None:
    """The value of a splat, which is a scalar constant or a broadcast of one. None for any other node."""
    source = _before_broadcast(node)
    return source.attributes["value"] if has_data(source) and not source.shape else None


def _before_broadcast(node: Node) -> Node:
    return node.operands[0] if node.op == "broadcast" else node


def _is_known(node: Node) -> bool:
    return has_data(_before_broadcast(node)) and not any(isinstance(extent, Polynomial) for extent in node.shape)


def _has_known_operands(node: Node) -> bool:
    is_evaluable = node.op in OPS and OPS[node.op].category not in (Category.STRUCTURE, Category.COMPOSITE)
    if not (is_evaluable and isinstance(node.type, TensorType)):
        return False
    return bool(node.operands) and all(map(_is_known, node.operands))


def _stored_size(node: Node) -> int:
    return estimate(_before_broadcast(node).tensor.size)


def _moves_weights(node: Node) -> bool:
    source = node.operands[0]
    is_move = node.op in ("reshape", "transpose", "bitcast-convert") and has_data(source)
    return is_move and sum(extent != 1 for extent in source.shape) > 1 and _stored_size(source) > _MOST_MOVED


def _widens_weights(node: Node) -> bool:
    source = node.operands[0]
    is_widening = node.op == "convert" and source.dtype.bytes < node.dtype.bytes and source.dtype.bits <= 16
    return is_widening and len(source.shape) > 1 and _stored_size(source) >= _FEWEST_WEIGHTS


@rule(satisfies(_has_known_operands, "computed from constants alone"), Label.ROUNDING)
def fold_constants(node: Node, module: Module) -> Node | Refusal:
    """`op(constant, ...) -> constant`, by the interpreter, unless that is slow or the result is larger."""
    if _moves_weights(node):
        return Refusal("a view of weights costs nothing, and a copy would take memory in each program of a model")
    if any(isinstance(part, Polynomial) for part in parts_of((node.shape, dict(node.attributes)))):
        return Refusal("it depends on a symbolic size")
    if estimate(node.tensor.size) > sum(map(_stored_size, node.operands)):
        return Refusal("the result would take more memory than the operands")
    if node.op == "assume-bounded":
        return Refusal("a kernel needs its promise")
    if _widens_weights(node):
        return Refusal("narrow weights stay narrow, since a product can widen them in registers")
    if node.op == "broadcast" and not node.operands[0].shape:
        return Refusal("a repeated scalar is already the simplest form")
    if estimate(OPS[node.op].cost(OpContext(node, module))) > _MOST_WORK:
        return Refusal("it is too much work for the interpreter")
    interpreter = Interpreter(module)

    def value_of(known: Node) -> Array:
        return np.asarray(interpreter.evaluate(known, *map(value_of, known.operands)))

    return graph.constant(value_of(node))


@rule(op("constant") & satisfies(has_data, "an array with its data"), Label.EXACT)
def repeat_uniform_constant(node: Node) -> Node | Refusal:
    """`constant([c, c, ...]) -> broadcast(c)`, so that its consumers read no memory for it."""
    value = node.attributes["value"]
    if not value.ndim or not value.size:
        return Refusal("it is a scalar or empty")
    bits = np.ascontiguousarray(value).view(np.uint8).reshape(value.size, -1)
    # The first few elements settle it for most weights, without reading the rest.
    if (bits[0] != bits[:64]).any() or (bits != bits[0]).any():
        return Refusal("its elements differ")
    return graph.broadcast(graph.constant(value.reshape(-1)[0]), node.shape)


@rule("get-tuple-element($whole=constant)", Label.EXACT)
def take_from_constant_tuple(node: Node, whole: Node) -> Node | Refusal:
    """`get-tuple-element(constant((a, b)), index=0) -> constant(a)`."""
    if is_elided(whole.attributes["value"]):
        return Refusal("its data was left out of the text")
    return Node("constant", (), {"value": whole.attributes["value"][node.attributes["index"]]}, node.type)


def _may_have_effects(node: Node) -> bool:
    return node.op in ("call", "fusion", "conditional", "while", "add-dependency")


def _is_empty(node: Node) -> bool:
    is_empty = isinstance(node.type, TensorType) and 0 in node.type.shape
    return is_empty and node.op in OPS and not _may_have_effects(node)


@rule(satisfies(_is_empty, "an empty tensor, of an op without effects"), Label.EXACT)
def forget_how_empty_was_made(node: Node) -> Node | Refusal:
    """`op(...) -> broadcast(0)`, where the result has no elements."""
    if node.op == "broadcast" and node.operands[0].op == "constant" and not node.operands[0].shape:
        return Refusal("it already needs no work")
    return graph.broadcast(graph.constant(0, node.dtype), node.shape)


RULES = (forget_how_empty_was_made, fold_constants, repeat_uniform_constant, take_from_constant_tuple)
