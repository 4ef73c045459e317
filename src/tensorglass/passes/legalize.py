"""Reducing a module to what the back ends run, without compound ops, known custom calls, async ops or tokens."""

from dataclasses import replace

from tensorglass.ir import dtypes
from tensorglass.ir.attributes import Reference, Verbatim
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, post_order
from tensorglass.ir.types import TensorType, TupleType, Type, compatible, map_leaves, tensors_in
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext
from tensorglass.tracing import graph
from tensorglass.tracing.templates import adopt_enclosed

_ANNOTATIONS = {"Sharding", "LayoutConstraint", "annotate_device_placement", "MoveToHost", "MoveToDevice"}
"""Custom calls that say where a value lives, and leave it as it is."""
_SYNCHRONOUS = {"copy": "copy", "async": "call", "call": "call", "fusion": "fusion"}
"""For each op that has a start and a done, what it comes to."""


def expand(module: Module) -> Module:
    return adopt_enclosed(module.map_functions(lambda function: _expand_function(function, module))).pruned()


def target_of(node: Node) -> str:
    """What a custom call calls."""
    target = node.attributes.get("custom_call_target", "")
    return (target.text if isinstance(target, Verbatim) else str(target)).strip('"')


def _expand_function(function: Function, module: Module) -> Function:
    known: set[Node] = set()

    def expanded(node: Node) -> Node:
        node = _without_tokens(node)
        try:
            new = _replacement(node, module)
        except Error as error:
            raise error.at(node.location) from None
        new = new if new is node else _in_place_of(node, new, known)
        known.update(post_order([new], known))
        return new

    mapped = function.mapped(expanded)
    if mapped is function:
        return function
    # Other unused nodes stay, so that one with effects is refused rather than dropped.
    kept = [node for node in mapped.nodes if _stem(node, "-start", "-update") not in _SYNCHRONOUS]
    return replace(mapped, nodes=tuple(post_order([*kept, mapped.result])))


def _in_place_of(node: Node, new: Node, known: set[Node]) -> Node:
    """With its name, its location, and its layout, on which a later bitcast may depend."""
    if not compatible(new.type, node.type):
        raise Error(f"{node.op} gives {new.type}, not {node.type}", node.location)
    named: dict[Node, Node] = {}
    for made in post_order([new], known):
        operands = tuple(named.get(operand, operand) for operand in made.operands)
        named[made] = replace(made, operands=operands, name=node.name, location=node.location)
    return replace(named.get(new) or Node("copy", (new,), name=node.name, location=node.location), type=node.type)


def _replacement(node: Node, module: Module) -> Node:
    if node.op in OPS:
        expansion = OPS[node.op].decompose
        return expansion(OpContext(node, module), *node.operands) if expansion else node
    if len(node.operands) != 1:
        return node
    if node.op == "custom-call" and target_of(node) in _ANNOTATIONS:
        return node.operands[0]
    if node.op == "custom-call" and target_of(node) == "TopK" and (results := list(tensors_in(node.type))):
        return graph.apply("topk", *node.operands, k=results[0].shape[-1] if results[0].shape else -1)
    return _synchronous(node, module) if _stem(node, "-done") in _SYNCHRONOUS else node


def _stem(node: Node, *endings: str) -> str | None:
    return next((node.op.removesuffix(ending) for ending in endings if node.op.endswith(ending)), None)


def _synchronous(done: Node, module: Module) -> Node:
    """The work of an asynchronous op is simply done where it is waited for."""
    start = done.operands[0]
    while _stem(start, "-update") and start.operands:
        start = start.operands[0]
    if not (op := _SYNCHRONOUS.get(_stem(start, "-start") or "")):
        return done
    if op == "copy":
        return start.operands[0] if len(start.operands) == 1 else done
    callee = start.attributes.get("calls") or start.attributes.get("to_apply")
    return (
        graph.apply("call", *start.operands, module=module, to_apply=callee) if isinstance(callee, Reference) else done
    )


def _without_tokens(node: Node) -> Node:
    def plain(type: Type) -> Type:
        return TupleType(()) if isinstance(type, TensorType) and type.dtype is dtypes.token else type

    has_token = any(tensor.dtype is dtypes.token for tensor in tensors_in(node.type))
    return replace(node, type=map_leaves(node.type, plain)) if has_token else node
