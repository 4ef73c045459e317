"""Liveness of buffers over time: estimated for a graph, and exact for a program that we have compiled."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from tensorglass.codegen.assembly import Assembly
from tensorglass.codegen.executables import Arena
from tensorglass.explore.measures import Ruler
from tensorglass.explore.stats.costs import PASSES_ON, callee_named, callees_of
from tensorglass.explore.stats.xla_ops import is_annotation
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.types import TupleType, Type, compatible
from tensorglass.kernels.memory.arena import timeline
from tensorglass.kernels.memory.plans import Action, Copy, KernelLaunch, slots_of
from tensorglass.primitives import OPS


@dataclass(eq=False, slots=True)
class LiveRange:
    """A buffer, and the first and last steps at which it is live."""

    node: Node | None
    """The node that makes it."""
    type: Type | None
    bytes: int
    first: int
    last: int
    role: str = "temporary"
    """Or "input", "output", "constant", or "scratch" for the rest of an arena."""


@dataclass
class Timeline:
    """The steps of one run of a program, and the live range of each buffer that it allocates."""

    steps: Sequence[Node | None]
    allocations: list[LiveRange] = field(default_factory=list)
    is_whole: bool = True
    """Whether every call was followed."""

    def levels(self) -> list[int]:
        """The bytes that are live at each step."""
        changes = [0] * (len(self.steps) + 1)
        for allocation in self.allocations:
            changes[allocation.first] += allocation.bytes
            changes[allocation.last + 1] -= allocation.bytes
        return list(accumulate(changes[:-1]))

    def peak(self) -> tuple[int, list[LiveRange]]:
        """The first step at which most is live, and what is, the largest first."""
        levels = self.levels()
        step = levels.index(max(levels))
        live = [each for each in self.allocations if each.first <= step <= each.last and each.bytes]
        return step, sorted(live, key=lambda each: -each.bytes)


def estimated(module: Module, ruler: Ruler) -> Timeline:
    """The timeline of a graph if its nodes run in their listed order, and each buffer is freed after its last use."""
    liveness = _LiveRangeAnalysis(module, ruler)
    inputs = [liveness.allocate(node, node.type, "input") for node in module.entry.parameters]
    result = liveness.function(module.entry, inputs)
    for buffer in _leaves(result):
        if buffer.role == "temporary":
            buffer.role = "output"
    for buffer in liveness.allocations:
        if buffer.role != "temporary":
            buffer.last = len(liveness.steps) - 1
        if buffer.role in ("input", "constant"):
            buffer.first = 0
    for buffer in _donated(module, result):
        if buffer.role == "output":
            buffer.bytes = 0
    return Timeline(liveness.steps, liveness.allocations, liveness.is_whole)


def _leaves(value: Any) -> Iterator[LiveRange]:
    """The buffers in a value. Tuples may be nested deeply, and share their parts."""
    waiting = [value]
    seen = set()
    while waiting:
        value = waiting.pop()
        if not isinstance(value, tuple):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            waiting += value


def _element(value: Any, position: Any) -> Any:
    return value[position] if isinstance(value, tuple) and position in range(len(value)) else value


def _are_temporary(value: Any) -> bool:
    return all(allocation.role == "temporary" for allocation in _leaves(value))


def _given_to_branch(node: Node, number: int, branch: Function, operands: Sequence[Any]) -> Sequence[Any]:
    """The arguments of one branch of a `conditional`, an `if` or a `match`.

    The last two pass on what they capture, and then any fields, each of which stands for all that the subject holds.
    """
    if node.op != "conditional":
        return [*operands[1:], *[operands[0]] * len(branch.parameters)]
    named = [name for name in node.attributes if name.endswith("_computation")]
    is_false_first = named[:1] == ["false_computation"]
    position = 2 - number if is_false_first else number + 1
    return operands[position : position + 1]


def _donated(module: Module, result: Any) -> Iterator[LiveRange]:
    """The outputs that take the place of an input."""
    aliases = getattr(module.attributes.get("input_output_alias"), "text", "")
    for path in re.findall(r"\{([\d, ]*)\}:", aliases):
        value = result
        for position in re.findall(r"\d{1,9}", path):
            value = _element(value, int(position))
        yield from _leaves(value)


class _LiveRangeAnalysis:
    """Liveness analysis by abstract interpretation, in which a node's value is a live range or a tuple of values.

    A function is followed into once for each call, since its buffers are live at different steps each time.
    """

    _MOST_FOLLOWED = 2_000_000
    _DEEPEST = 100

    def __init__(self, module: Module, ruler: Ruler) -> None:
        self.module = module
        self.ruler = ruler
        self.steps: list[Node | None] = [None]
        self.allocations: list[LiveRange] = []
        self._open: list[Function] = []
        self._followed = 0
        self.is_whole = True

    def allocate(self, node: Node, type: Type, role: str = "temporary") -> Any:
        if isinstance(type, TupleType):
            return tuple(self.allocate(node, element, role) for element in type.elements)
        now = len(self.steps) - 1
        self.allocations.append(LiveRange(node, type, self.ruler.bytes(type), now, now, role))
        return self.allocations[-1]

    def function(self, function: Function, arguments: Sequence[Any]) -> Any:
        values = dict(zip(function.parameters, arguments, strict=False))
        self._open.append(function)
        self._followed += len(function.nodes)
        for node in function.nodes:
            if node not in values:
                values[node] = self._node(node, [values[operand] for operand in node.operands])
        self._open.pop()
        return values[function.result]

    def _node(self, node: Node, operands: list[Any]) -> Any:
        if node.op == "tuple":
            return tuple(operands)
        if node.op == "get-tuple-element" and operands:
            return _element(operands[0], node.attributes.get("index"))
        if (node.op in PASSES_ON and operands) or is_annotation(node):
            return operands[0]
        if node.op == "constant":
            return self.allocate(node, node.type, "constant")
        if node.op in ("call", "while", "conditional", "if", "match") and (operands or node.op == "call"):
            callees = callees_of(node, self.module)
            has_room = self._followed < self._MOST_FOLLOWED and len(self._open) < self._DEEPEST
            if callees and has_room and not any(callee in self._open for callee in callees):
                return self._control(node, callees, operands)
            self.is_whole = False
        self.steps.append(node)
        self._use(tuple(operands))
        if node.op in ("closure", "construct"):
            return tuple(operands)  # it keeps alive what it holds
        return self._result(node, operands)

    def _use(self, value: Any) -> None:
        for allocation in _leaves(value):
            allocation.last = len(self.steps) - 1

    def _control(self, node: Node, callees: list[Function], operands: list[Any]) -> Any:
        if node.op == "call":
            return self.function(callees[0], operands)
        self.steps.append(node)
        is_loop = node.op == "while"
        result = self._loop_state(node, operands[0], callees) if is_loop else self.allocate(node, node.type)
        self._use(operands[0])
        for number, callee in enumerate(callees):
            start = len(self.allocations)
            given = [result] if is_loop else _given_to_branch(node, number, callee, operands)
            made = set(_leaves(self.function(callee, given)))
            for buffer in self.allocations[start:]:
                if buffer in made and buffer.role == "temporary":
                    buffer.bytes = 0  # it is made in the place of the result
        self._use(result)
        return result

    def _loop_state(self, loop: Node, state: Any, callees: list[Function]) -> Any:
        """The buffers that a loop updates in place. An input or a constant that it changes is copied first."""
        body = callee_named(loop, "body", self.module) or callees[-1]
        if not (isinstance(state, tuple) and body.result.op == "tuple" and len(body.result.operands) == len(state)):
            return state if _are_temporary(state) else self.allocate(loop, loop.type)

        buffers = []
        for number, (value, following) in enumerate(zip(state, body.result.operands, strict=True)):
            is_usable = _are_temporary(value) or _is_invariant(following, number)
            buffers.append(value if is_usable else self.allocate(loop, following.type))
        return tuple(buffers)

    def _result(self, node: Node, operands: list[Any]) -> Any:
        if node.op.endswith(("-done", "-update")) and operands:
            return _awaited(node, operands[0])
        if node.op.endswith("-start") and len(node.type.parts) > 1 and node.op != "all-reduce-start":
            return self._started(node, operands)
        position = self._updated(node)
        if position is not None and position in range(len(operands)):
            updated = operands[position]
            if isinstance(updated, LiveRange) and updated.role == "temporary":
                return updated
        return self.allocate(node, node.type)

    def _started(self, start: Node, operands: list[Any]) -> Any:
        """The tuple that an asynchronous op starts with, in which one element is the operands themselves."""
        operands_at = 1 if start.op == "copy-start" else 0
        parts = enumerate(start.type.parts)
        return tuple(tuple(operands) if at == operands_at else self.allocate(start, part) for at, part in parts)

    def _updated(self, node: Node) -> int | None:
        """The position of the operand that a node, or the root of a fusion, overwrites in place."""
        root = node
        if node.op == "fusion" and (fused := callee_named(node, "calls", self.module)):
            root = fused.result
        op = OPS.get(root.op)
        if not (op and op.writes and root.operands) or node.type.parts:
            return None
        return 0 if root is node else root.operands[0].attributes.get("number")


def _is_invariant(following: Node, number: int) -> bool:
    """Whether a loop's body gives back an element of its state as it was."""
    is_element = following.op == "get-tuple-element" and following.operands[0].op == "parameter"
    return is_element and following.attributes.get("index") == number


def _awaited(node: Node, started: Any) -> Any:
    """The value of an asynchronous op's update or end, which is all or a part of what its start allocated."""
    if compatible(node.type, node.operands[0].type):
        return started
    return _element(started, 0 if node.op in ("copy-done", "recv-done") else 1)


def exact(assembly: Assembly[Any], ruler: Ruler, threads: int) -> Timeline:
    """The timeline of a program that is one routine, from its memory plan. A call holds its whole arena throughout."""
    entry = assembly.module.entry
    routine = assembly.plans[entry]
    plan = routine.plan
    spans, actions = timeline(plan)
    end = len(actions)

    # An output belongs to the whole result, but it is better known by what first writes it.
    outputs = set(plan.outputs)
    makers = {slot: _node_of(action) for action in reversed(actions) for slot in slots_of(action) if slot in outputs}

    roles = {slot: "constant" for slot in routine.numbers if slot.data is not None}
    roles.update(dict.fromkeys(plan.inputs, "input"))
    roles.update(dict.fromkeys(plan.outputs, "output"))
    placed = [(slot, (0, end), role) for slot, role in roles.items()]
    placed += [(slot, span, "temporary") for slot, span in spans.items()]
    buffers = [
        LiveRange(makers.get(slot) or slot.origin, slot.type, ruler.bytes(slot.type), first, last, role)
        for slot, (first, last), role in placed
    ]
    whole = Timeline([None, *map(_node_of, actions)], buffers)

    sizes = {symbol: ruler.size(symbol.size) for symbol in assembly.symbols}
    arena = Arena(assembly.abis[entry], sizes, threads)
    _, live = whole.peak()
    scratch = arena.bytes - sum(buffer.bytes for buffer in live if buffer.role == "temporary")
    whole.allocations.append(LiveRange(None, None, scratch, 0, end, "scratch"))
    return whole


def _node_of(action: Action) -> Node | None:
    if isinstance(action, KernelLaunch):
        return action.node
    return action.source.origin if isinstance(action, Copy) else None
