"""`diff`: a structural diff of two modules, which reports nodes as added, removed or changed."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.explore.diff.fingerprints import (
    Fingerprints,
    Numbering,
    anonymous_lines,
    control_predecessors,
    meaningful_attributes,
    without_callee_names,
)
from tensorglass.explore.diff.pairing import Pairing, Side
from tensorglass.formats.hlo.order import ORDER
from tensorglass.ir.attributes import frozen
from tensorglass.ir.dtypes import Array
from tensorglass.ir.locations import printable
from tensorglass.ir.loops import Kernel
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.matching.phrases import brief, shown
from tensorglass.passes.rewrite import typed_if_possible

_DESCRIPTIVE_ATTRIBUTES = {ORDER, "stack_frames", "entry_computation_layout"}
_CONTEXT = 40
"""The characters that are shown before the place where two long values begin to differ."""
_MOST_OPERANDS_SHOWN = 4


@dataclass(frozen=True)
class Difference:
    """One entry of a diff: a node that was added, removed or changed, or a change to a function or module."""

    kind: str
    """One of "changed", "added" and "removed"."""
    function: str | None
    """The function's name in the second module, or None for the module as a whole."""
    before: Node | None
    after: Node | None
    description: str = ""

    def __str__(self) -> str:
        return "\n".join([self.heading(), *self.lines()])

    def heading(self) -> str:
        """The line that says what happened, and in which function."""
        place = f" in @{self.function}" if self.function else ""
        description = f": {self.description}" if self.description else ""
        return printable(f"{self.kind}{place}{description}")

    def lines(self) -> Iterator[str]:
        """The old node after a `-` and the new one after a `+`, where they exist."""
        for sign, node in ("-", self.before), ("+", self.after):
            if node:
                line = f"  # line {node.location.line}" if node.location and node.location.line else ""
                yield printable(f"  {sign} {shown(node)}{line}")


def diff(before: Module, after: Module) -> list[Difference]:
    """The differences in structure between two modules.

    Names, metadata and the order of independent nodes make no difference, nor do functions that nothing uses.
    A change gives one entry where it was made, and none for what follows from it.
    """
    old, new = typed_if_possible(before), typed_if_possible(after)
    found = list(_Comparison(old.with_weights_read(), new.with_weights_read()).differences())
    if old is before and new is after:
        return found
    return _once_for_each_place(found)


def _once_for_each_place(differences: list[Difference]) -> list[Difference]:
    """Drop the repeats that come of copying a generic function for each type at which it is used."""
    first_function: dict[Hashable, str | None] = {}

    def is_first(difference: Difference) -> bool:
        nodes = difference.before, difference.after
        if not any(node and node.location for node in nodes):
            return True
        place = tuple(node and (node.name, node.op, node.location) for node in nodes)
        return first_function.setdefault(place, difference.function) == difference.function

    return list(filter(is_first, differences))


class _Comparison:
    """A walk over two modules, from their entries to the callees of each pair of nodes."""

    def __init__(self, before: Module, after: Module) -> None:
        numbering = Numbering()
        self.old = Fingerprints(before, numbering)
        self.new = Fingerprints(after, numbering)
        self._worklist = [(before.entry_name, after.entry_name)]
        self._seen = set(self._worklist)

    def differences(self) -> Iterator[Difference]:
        old, new = self.old.module, self.new.module
        for change in _attribute_changes(_settings_of(old), _settings_of(new)):
            yield Difference("changed", None, None, None, change)
        # Equal numbers prove nothing of the callee of a recursive call.
        is_recursive = self.old.is_recursive or self.new.is_recursive
        for old_name, new_name in self._worklist:  # which grows meanwhile
            is_same = self.old.functions.get(old_name) == self.new.functions.get(new_name)
            if old_name in old.functions and new_name in new.functions:
                if not is_same or is_recursive:
                    yield from self._in_functions(old.functions[old_name], new.functions[new_name])
            elif not is_same:
                change = _kernel_change(old.kernels.get(old_name), new.kernels.get(new_name))
                yield Difference("changed", new_name, None, None, change)

    def _in_functions(self, before: Function, after: Function) -> Iterator[Difference]:
        pairing = Pairing(Side(before, self.old), Side(after, self.new))
        old_names = {node.name: node for node in before.nodes}
        new_names = {node.name: node for node in after.nodes}
        for change in _attribute_changes(before.attributes, after.attributes):
            yield Difference("changed", after.name, None, None, change)
        for old in pairing.before.unpaired():
            yield Difference("removed", after.name, old, None)
        for new in after.nodes:
            if new not in pairing.after.partner:
                yield Difference("added", after.name, None, new)
                continue
            old = pairing.after.partner[new]
            self._follow_callees(old, new)
            if pairing.before.value_numbers[old] == pairing.after.value_numbers[new]:
                continue
            changes = self._own_changes(old, new) + _operand_changes(old, new, pairing)
            expected = {pairing.before.partner.get(node) for node in control_predecessors(old, old_names)}
            if expected != set(control_predecessors(new, new_names)):
                changes.append("its control predecessors differ")
            if changes:
                yield Difference("changed", after.name, old, new, "; ".join(changes))
        if _is_rewired(before.result, after.result, pairing):
            yield Difference("changed", after.name, before.result, after.result, "the result is another node")

    def _follow_callees(self, old: Node, new: Node) -> None:
        for pair in zip(self.old.head(old).callees, self.new.head(new).callees, strict=False):
            if pair not in self._seen:
                self._seen.add(pair)
                self._worklist.append(pair)

    def _own_changes(self, old: Node, new: Node) -> list[str]:
        """The changes to a node's op, attributes and type."""
        changes = []
        if old.op != new.op:
            changes.append(f"op: {old.op} -> {new.op}")
        elif self.old.head(old).number != self.new.head(new).number:
            changes += _attribute_changes(meaningful_attributes(old), meaningful_attributes(new))
        if self.old.type(old.type) != self.new.type(new.type) and not self._inherits_type(old, new):
            changes.append(f"type: {shown(old.type)} -> {shown(new.type)}")
        return changes

    def _inherits_type(self, old: Node, new: Node) -> bool:
        """Whether a node's type differs only because that of an operand, an argument or a callee's result does."""
        if old.op == "parameter" and old not in self.old.module.entry.parameters:
            return True
        if old.op == new.op and old.op in ("call", "fusion", "conditional"):
            return True
        old_types = [self.old.type(operand.type) for operand in old.operands]
        new_types = [self.new.type(operand.type) for operand in new.operands]
        return old_types != new_types


def _settings_of(module: Module) -> dict[str, Any]:
    attributes = {name: value for name, value in module.attributes.items() if name not in _DESCRIPTIVE_ATTRIBUTES}
    types = {f"type {name}": str(definition) for name, definition in module.types.items()}
    return attributes | types


def _operand_changes(old: Node, new: Node, pairing: Pairing) -> list[str]:
    olds, news = old.operands, new.operands
    if len(olds) != len(news):  # an operand that was added or removed has an entry of its own
        olds = tuple(operand for operand in olds if operand in pairing.before.partner)
        news = tuple(operand for operand in news if operand in pairing.after.partner)
    if len(olds) != len(news):
        return [f"operands: {len(old.operands)} -> {len(new.operands)}"]
    rewired = [at for at in range(len(olds)) if _is_rewired(olds[at], news[at], pairing)]
    return [f"operand {at}: {brief(olds[at])} -> {brief(news[at])}" for at in rewired[:_MOST_OPERANDS_SHOWN]]


def _is_rewired(old: Node, new: Node, pairing: Pairing) -> bool:
    """Whether a use of `old` has become one of a different value, which both sides have."""
    before, after = pairing.before, pairing.after
    if old not in before.partner or new not in after.partner:
        return False  # that node has an entry of its own
    return before.partner[old] is not new and before.value_numbers[old] != after.value_numbers[new]


def _attribute_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        if frozen(without_callee_names(before)) != frozen(without_callee_names(after)):
            yield f"{name}: {_value_change(before, after)}"


def _value_change(old: Any, new: Any) -> str:
    """`old -> new`. Of long values, it shows only the place where they begin to differ."""
    are_arrays = isinstance(old, np.ndarray) and isinstance(new, np.ndarray)
    if are_arrays and old.size > 1 and (old.shape, old.dtype) == (new.shape, new.dtype):
        return _array_change(old, new)
    before, after = _spelled(old), _spelled(new)
    if before == after:
        return "it differs in a part that is not shown"
    at = _common_prefix_length(before, after)
    return f"{_excerpt(before, at)} -> {_excerpt(after, at)}"


def _array_change(old: Array, new: Array) -> str:
    """The first element that differs, and how many more do. Bytes are compared, so a NaN equals itself."""
    old_bytes = np.frombuffer(old.tobytes(), np.uint8).reshape(old.size, -1)
    new_bytes = np.frombuffer(new.tobytes(), np.uint8).reshape(new.size, -1)
    places = np.flatnonzero((old_bytes != new_bytes).any(axis=1))
    index = tuple(map(int, np.unravel_index(places[0], old.shape)))
    first = f"{old[index]!s} -> {new[index]!s} at {list(index)}"
    if len(places) == 1:
        return first
    return f"{first}, and {len(places) - 1:,} more of its {old.size:,} elements"


def _excerpt(text: str, at: int) -> str:
    end = at + 2 * _CONTEXT
    if len(text) > end:
        text = text[:end] + "..."
    if at > 2 * _CONTEXT:
        text = "..." + text[at - _CONTEXT :]
    return text


def _spelled(value: Any) -> str:
    """A value on one line. An array is written without its type, whose change is reported apart."""
    if isinstance(value, np.ndarray):
        return " ".join(str(value).split())
    return "none" if value is None else brief(value)


def _common_prefix_length(old: Sequence[str], new: Sequence[str]) -> int:
    for position, (before, after) in enumerate(zip(old, new, strict=False)):
        if before != after:
            return position
    return min(len(old), len(new))


def _kernel_change(old: Kernel | None, new: Kernel | None) -> str:
    if old is None or new is None:
        return "it is a kernel in only one of the two"
    at = _common_prefix_length(anonymous_lines(old), anonymous_lines(new))
    before, after = ([*str(kernel).split("\n"), "nothing"][at].strip() for kernel in (old, new))
    return f"the first line of the kernel that differs: {before} -> {after}"
