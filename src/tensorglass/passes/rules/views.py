"""Looking through chains of views, for rules that change what a product reads."""

from collections.abc import Callable
from functools import reduce

from tensorglass.ir import dtypes
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType

REARRANGING = ("reshape", "transpose")
_LONGEST_CHAIN = 24


def viewed(x: Node, view: Node) -> Node:
    """The same view of another tensor, which may have another dtype."""
    return Node(view.op, (x,), view.attributes, TensorType(x.dtype, view.shape))


def _chain(node: Node) -> list[Node]:
    """A node, the views that it is made by, and last their source."""
    chain = [node]
    while chain[-1].op in (*REARRANGING, "broadcast", "slice"):
        chain += chain[-1].operands
    return chain


def source_of(node: Node) -> Node:
    """The tensor that a chain of reshapes, transposes, broadcasts and slices starts from."""
    return _chain(node)[-1]


def under_views(node: Node, change: Callable[[Node], Node]) -> Node:
    """The same views, of what `change` makes of their source. That may have another dtype, but no other shape."""
    *views, source = _chain(node)
    changed = change(source)
    return node if changed is source else reduce(viewed, reversed(views), changed)


def before_widening(node: Node) -> Node:
    """The f16 or bf16 tensor that a node converts to f32, or else the node itself."""
    is_widening = node.op == "convert" and node.operands[0].dtype in (dtypes.f16, dtypes.bf16)
    return node.operands[0] if is_widening and node.dtype is dtypes.f32 else node


def is_stored(node: Node) -> bool:
    """Whether a tensor is a constant, or follows from constants in a few steps."""
    level = [node]
    for _ in range(_LONGEST_CHAIN):
        if any(not each.operands and each.op not in ("constant", "iota") for each in level):
            return False
        level = list({operand for each in level for operand in each.operands})
    return not level
