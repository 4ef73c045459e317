"""Fitting what a rule built into the place of the node that it replaces."""

import re
from collections.abc import Container, Sequence

from tensorglass.ir.attributes import Verbatim, frozen, references_in
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Names, Node, post_order
from tensorglass.ir.origins import as_part, as_value
from tensorglass.ir.types import compatible, without_default_layouts
from tensorglass.primitives.opaque import EFFECTS

_FLAG = "custom_call_has_side_effect"
OF_THE_RESULT = ("metadata", "sharding", "frontend_attributes")
"""HLO's attributes that describe a value rather than the op that makes it."""


def ordered_by_hand(function: Function) -> set[Node]:
    """The nodes at either end of HLO's control dependencies. Replacing one would lose the dependency."""
    later = [node for node in function.nodes if "control-predecessors" in node.attributes]
    texts = (x.text for node in later if isinstance(x := node.attributes["control-predecessors"], Verbatim))
    names = {name for text in texts for name in re.findall(r"[\w.-]+", text)}
    return {*later, *(node for node in function.nodes if node.name in names)} if later else set()


class Effects:
    """Which nodes do more than give a result, by themselves or in a function that they call."""

    def __init__(self, module: Module) -> None:
        self._functions: set[str] = set()
        if any(self.of(node) for function in module.functions.values() for node in function.nodes):
            for function in module.callees_first():
                self._functions.update([function.name] * any(map(self.of, function.nodes)))

    def of(self, node: Node) -> bool:
        if node.op in EFFECTS or (node.op == "custom-call" and Verbatim("true") == node.attributes.get(_FLAG)):
            return True
        return bool(self._functions) and not self._functions.isdisjoint(references_in(node.attributes))


def is_same(new: Node, old: Node) -> bool:
    """Whether a rule has only built again what was there."""
    pairs, seen = [(new, old)], set()
    while pairs:
        a, b = pair = pairs.pop()
        if a is b or pair in seen:
            continue
        if a.name or a.op != b.op or len(a.operands) != len(b.operands) or not compatible(a.type, b.type):
            return False
        if _meaning(a) != _meaning(b) or a.op == "parameter":
            return False
        seen.add(pair)
        pairs += zip(a.operands, b.operands, strict=True)
    return True


def _meaning(node: Node) -> object:
    return frozen({name: value for name, value in node.attributes.items() if name not in OF_THE_RESULT})


def fitted(replacement: Node, node: Node, existing: Container[Node], names: Names, rule: str) -> Node:
    """What a rule built, in the place of `node`.

    The new nodes get its location, and origins that lead back to it. The last also gets its name, layout and sharding.
    """
    takes_layout = replacement not in existing and replacement.op != "bitcast" and not replacement.type.parts
    if not takes_layout and without_default_layouts(replacement.type) != without_default_layouts(node.type):
        replacement = Node("copy", (replacement,), {}, node.type)
    new: dict[Node, Node] = {}
    for made in post_order([replacement], existing):
        inherited: Sequence[str]
        if made is replacement:
            inherited, type, name = OF_THE_RESULT, node.type, node.name
            origin = as_value(node.origin, rule)
        else:
            inherited, type, name = OF_THE_RESULT[:1], made.type, node.name and names.fresh(node.name)
            origin = as_part(node.origin, rule)
        described = {key: node.attributes[key] for key in inherited if key in node.attributes}
        attributes = {**made.attributes, **described} if described else made.attributes
        operands = tuple(new.get(operand, operand) for operand in made.operands)
        new[made] = Node(made.op, operands, attributes, type, name, node.location or made.location, origin)
    return new.get(replacement, replacement)
