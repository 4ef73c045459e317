"""`diff`: what differs in structure between two modules."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.explore.diff.fingerprints import Fingerprints, Numbering, anonymous_lines, meaningful, predecessors
from tensorglass.explore.diff.pairing import Pairing, Side
from tensorglass.formats.hlo.order import ORDER
from tensorglass.ir.attributes import Reference, frozen, map_parts
from tensorglass.ir.locations import printable
from tensorglass.ir.loops import Kernel
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.matching.faults import brief, shown
from tensorglass.passes.rewrite import typed_if_possible

_ONLY_DESCRIBE = {ORDER, "stack_frames", "entry_computation_layout"}
_CONTEXT = 40
"""In characters, on each side of where two long values begin to differ."""


@dataclass(frozen=True)
class Difference:
    kind: str
    """One of "changed", "added" and "removed"."""
    function: str | None
    """Its name in the second module, or None for the module as a whole."""
    before: Node | None
    after: Node | None
    description: str = ""

    def __str__(self) -> str:
        return "\n".join([self.heading(), *self.lines()])

    def heading(self) -> str:
        place = f" in @{self.function}" if self.function else ""
        return printable(f"{self.kind}{place}" + (f": {self.description}" if self.description else ""))

    def lines(self) -> Iterator[str]:
        for sign, node in ("-", self.before), ("+", self.after):
            if node:
                line = f"  # line {node.location.line}" if node.location and node.location.line else ""
                yield printable(f"  {sign} {shown(node)}{line}")


def diff(before: Module, after: Module) -> list[Difference]:
    """Names, metadata and the order of independent nodes make no difference, nor do functions that nothing uses.

    A change gives one entry where it was made, and none for what follows from it.
    """
    modules = typed_if_possible(before), typed_if_possible(after)
    found = list(_Comparison(*(module.with_weights_read() for module in modules)).differences())
    return found if modules[1] is after and modules[0] is before else _once_for_each_place(found)


def _once_for_each_place(found: list[Difference]) -> list[Difference]:
    """Checking copies a generic function for each way it is used, but the user changed only the one."""
    first_in: dict[Hashable, str | None] = {}

    def is_first(difference: Difference) -> bool:
        places = [node and (node.name, node.op, node.location) for node in (difference.before, difference.after)]
        is_placed = any(node and node.location for node in (difference.before, difference.after))
        return not is_placed or first_in.setdefault(tuple(places), difference.function) == difference.function

    return list(filter(is_first, found))


class _Comparison:
    def __init__(self, before: Module, after: Module) -> None:
        self.numbering = Numbering()
        self.old, self.new = Fingerprints(before, self.numbering), Fingerprints(after, self.numbering)
        self._pairs = {(before.entry_name, after.entry_name): None}
        self._pending = list(self._pairs)

    def differences(self) -> Iterator[Difference]:
        old, new = self.old.module, self.new.module
        settings = [{k: v for k, v in x.attributes.items() if k not in _ONLY_DESCRIBE} for x in (old, new)]
        types = [{f"type {name}": str(definition) for name, definition in x.types.items()} for x in (old, new)]
        for change in _changes(settings[0] | types[0], settings[1] | types[1]):
            yield Difference("changed", None, None, None, change)
        for a, b in self._pending:
            is_same = self.old.functions.get(a) == self.new.functions.get(b)
            if a in old.functions and b in new.functions:
                if not is_same or self.old.is_recursive or self.new.is_recursive:
                    yield from self._functions(old.functions[a], new.functions[b])
            elif not is_same:
                yield Difference("changed", b, None, None, _kernel_change(old.kernels.get(a), new.kernels.get(b)))

    def _functions(self, a: Function, b: Function) -> Iterator[Difference]:
        pairing = Pairing(Side(a, self.old, self.numbering), Side(b, self.new, self.numbering))
        names = [{node.name: node for node in function.nodes} for function in (a, b)]
        for change in _changes(a.attributes, b.attributes):
            yield Difference("changed", b.name, None, None, change)
        for node in pairing.before.unpaired():
            yield Difference("removed", b.name, node, None)
        for node in b.nodes:
            if (old := pairing.after.partner.get(node)) is None:
                yield Difference("added", b.name, None, node)
                continue
            self._follow_callees(old, node)
            if pairing.before.whole[old] != pairing.after.whole[node] and (
                changes := self._node(old, node, pairing, names)
            ):
                yield Difference("changed", b.name, old, node, "; ".join(changes))
        if _is_rewired(a.result, b.result, pairing):
            yield Difference("changed", b.name, a.result, b.result, "the result is another node")

    def _follow_callees(self, old: Node, new: Node) -> None:
        for pair in zip(self.old.attributes(old)[1], self.new.attributes(new)[1], strict=False):
            if pair not in self._pairs:
                self._pairs[pair] = None
                self._pending.append(pair)

    def _node(self, old: Node, new: Node, pairing: Pairing, names: list[dict[str, Node]]) -> list[str]:
        changes = []
        if old.op != new.op:
            changes.append(f"op: {old.op} -> {new.op}")
        elif self.old.attributes(old)[0] != self.new.attributes(new)[0]:
            changes += _changes(meaningful(old), meaningful(new))
        if self.old.type(old.type) != self.new.type(new.type) and not self._inherits_type(old, new):
            changes.append(f"type: {shown(old.type)} -> {shown(new.type)}")
        olds, news = list(old.operands), list(new.operands)
        if len(olds) != len(news):
            olds, news = (
                [x for x in olds if x in pairing.before.partner],
                [x for x in news if x in pairing.after.partner],
            )
        if len(olds) != len(news):
            changes.append(f"operands: {len(old.operands)} -> {len(new.operands)}")
        else:
            rewired = [
                (at, x, y) for at, (x, y) in enumerate(zip(olds, news, strict=True)) if _is_rewired(x, y, pairing)
            ]
            changes += [f"operand {at}: {brief(x)} -> {brief(y)}" for at, x, y in rewired[:4]]
        if {pairing.before.partner.get(x) for x in predecessors(old, names[0])} != set(predecessors(new, names[1])):
            changes.append("its control predecessors differ")
        return changes

    def _inherits_type(self, old: Node, new: Node) -> bool:
        """Whether its type differs because that of an operand does, or that of its function's result."""
        given = [[prints.type(x.type) for x in node.operands] for prints, node in ((self.old, old), (self.new, new))]
        is_given = old.op == "parameter" and old not in self.old.module.entry.parameters
        return given[0] != given[1] or is_given or (old.op == new.op and old.op in ("call", "fusion", "conditional"))


def _is_rewired(old: Node, new: Node, pairing: Pairing) -> bool:
    """Where either has no partner, that is already an entry of its own."""
    are_paired = old in pairing.before.partner and new in pairing.after.partner
    return (
        are_paired and pairing.before.partner[old] is not new and pairing.before.whole[old] != pairing.after.whole[new]
    )


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    def essence(value: Any) -> Any:
        return frozen(map_parts(value, lambda x: Reference if isinstance(x, Reference) else x))

    for name in {**old, **new}:
        if essence(old.get(name)) != essence(new.get(name)):
            yield f"{name}: {_change(old.get(name), new.get(name))}"


def _change(old: Any, new: Any) -> str:
    """Of long values, only the place where they begin to differ."""
    are_arrays = isinstance(old, np.ndarray) and isinstance(new, np.ndarray)
    if are_arrays and old.size > 1 and (old.shape, old.dtype) == (new.shape, new.dtype):
        bits = [np.frombuffer(x.tobytes(), np.uint8).reshape(old.size, -1) for x in (old, new)]
        places = np.flatnonzero((bits[0] != bits[1]).any(axis=1))
        index = tuple(map(int, np.unravel_index(places[0], old.shape)))
        first = f"{old[index]!s} -> {new[index]!s} at {list(index)}"
        return first + f", and {len(places) - 1:,} more of its {old.size:,} elements" * (len(places) > 1)
    texts = [_spelled(old), _spelled(new)]
    if texts[0] == texts[1]:
        return "it differs in a part that is not shown"
    at = _common_length(*texts)
    start, end = at - _CONTEXT if at > 2 * _CONTEXT else 0, at + 2 * _CONTEXT
    return " -> ".join("..." * bool(start) + text[start:end] + "..." * (len(text) > end) for text in texts)


def _spelled(value: Any) -> str:
    """The type of a constant is reported apart from its data."""
    if isinstance(value, np.ndarray):
        return " ".join(str(value).split())
    return "none" if value is None else brief(value)


def _common_length(old: Sequence[str], new: Sequence[str]) -> int:
    return next((at for at, (x, y) in enumerate(zip(old, new, strict=False)) if x != y), min(len(old), len(new)))


def _kernel_change(old: Kernel | None, new: Kernel | None) -> str:
    if old is None or new is None:
        return "it is a kernel in only one of the two"
    at = _common_length(anonymous_lines(old), anonymous_lines(new))
    before, after = ([*str(kernel).split("\n"), "nothing"][at].strip() for kernel in (old, new))
    return f"the first line of the kernel that differs: {before} -> {after}"
