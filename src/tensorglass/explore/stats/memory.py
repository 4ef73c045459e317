"""Which buffers are live when: estimated for a graph, and exact for a program that we have compiled."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from tensorglass.codegen.assembly import Assembly
from tensorglass.codegen.executables import Arena
from tensorglass.explore.measures import Ruler
from tensorglass.explore.stats.costs import PASSES_ON, callees_of, is_remark
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.types import TupleType, Type, compatible
from tensorglass.kernels.memory.arena import timeline
from tensorglass.kernels.memory.plans import Action, Copy, Launch, slots_of


@dataclass(eq=False, slots=True)
class Allocation:
    node: Node | None
    """What makes it."""
    type: Type | None
    bytes: int
    first: int
    last: int
    role: str = "temporary"
    """Or "input", "output", "constant", or "scratch" for the rest of an arena."""


@dataclass
class Timeline:
    steps: Sequence[Node | None]
    allocations: list[Allocation] = field(default_factory=list)
    is_whole: bool = True
    """Whether every call was followed."""

    def levels(self) -> list[int]:
        """The bytes that are live at each step."""
        changes = [0] * (len(self.steps) + 1)
        for allocation in self.allocations:
            changes[allocation.first] += allocation.bytes
            changes[allocation.last + 1] -= allocation.bytes
        return list(accumulate(changes[:-1]))

    def peak(self) -> tuple[int, list[Allocation]]:
        """The first step at which most is live, and what is, the largest first."""
        levels = self.levels()
        step = levels.index(max(levels))
        live = (x for x in self.allocations if x.first <= step <= x.last and x.bytes)
        return step, sorted(live, key=lambda allocation: -allocation.bytes)


def estimated(module: Module, ruler: Ruler) -> Timeline:
    """With the nodes run in the order in which they are listed, and each buffer freed after its last use."""
    walk, entry = _Walk(module, ruler), module.entry
    inputs = [walk.allocate(node, node.type, "input") for node in entry.parameters]
    result = walk.function(entry, inputs)
    for allocation in _leaves(result):
        allocation.role = "output" if allocation.role == "temporary" else allocation.role
    for allocation in (x for x in walk.allocations if x.role != "temporary"):
        allocation.first, allocation.last = allocation.first * (allocation.role == "output"), len(walk.steps) - 1
    for allocation in _donated(module, result):
        allocation.bytes *= allocation.role != "output"
    return Timeline(walk.steps, walk.allocations, walk.is_whole)


def _leaves(value: Any) -> Iterator[Allocation]:
    """Tuples may be nested deeply, and share their parts."""
    waiting, seen = [value], set()
    while waiting:
        if not isinstance(value := waiting.pop(), tuple):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            waiting += value


def _element(value: Any, position: Any) -> Any:
    return value[position] if isinstance(value, tuple) and position in range(len(value)) else value


def _are_temporary(value: Any) -> bool:
    return all(allocation.role == "temporary" for allocation in _leaves(value))


def _given_to_branch(node: Node, number: int, branch: Function, operands: Sequence[Any]) -> Sequence[Any]:
    """Ours take what they capture, and then any fields, each of which stands for all that the subject holds."""
    if node.op != "conditional":
        return [*operands[1:], *[operands[0]] * len(branch.parameters)]
    is_false_first = next((name for name in node.attributes if name.endswith("_computation")), "").startswith("false")
    position = 2 - number if is_false_first else number + 1
    return operands[position : position + 1]


def _donated(module: Module, result: Any) -> Iterator[Allocation]:
    """The outputs that take the place of an input."""
    for path in re.findall(r"\{([\d, ]*)\}:", getattr(module.attributes.get("input_output_alias"), "text", "")):
        value = result
        for position in re.findall(r"\d{1,9}", path):
            value = _element(value, int(position))
        yield from _leaves(value)


class _Walk:
    """The value of a node is an allocation, or a tuple of values. Each function is followed into once for each call."""

    _MOST_FOLLOWED, _DEEPEST = 2_000_000, 100

    def __init__(self, module: Module, ruler: Ruler) -> None:
        self.module, self.ruler = module, ruler
        self.steps: list[Node | None] = [None]
        self.allocations: list[Allocation] = []
        self._open: list[Function] = []
        self._followed = 0
        self.is_whole = True

    def allocate(self, node: Node, type: Type, role: str = "temporary") -> Any:
        if isinstance(type, TupleType):
            return tuple(self.allocate(node, element, role) for element in type.elements)
        now = len(self.steps) - 1
        self.allocations.append(Allocation(node, type, self.ruler.bytes(type), now, now, role))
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
        if (node.op in PASSES_ON and operands) or is_remark(node):
            return (
                _element(operands[0], node.attributes.get("index")) if node.op == "get-tuple-element" else operands[0]
            )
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
        # A closure or a value of a data type keeps alive what it holds.
        return tuple(operands) if node.op in ("closure", "construct") else self._result(node, operands)

    def _use(self, value: Any) -> None:
        for allocation in _leaves(value):
            allocation.last = len(self.steps) - 1

    def _control(self, node: Node, callees: list[Function], operands: list[Any]) -> Any:
        if node.op == "call":
            return self.function(callees[0], operands)
        self.steps.append(node)
        result = self._writable(node, operands[0], callees) if node.op == "while" else self.allocate(node, node.type)
        self._use(operands[0])
        for number, callee in enumerate(callees):
            start = len(self.allocations)
            given = [result] if node.op == "while" else _given_to_branch(node, number, callee, operands)
            made = set(_leaves(self.function(callee, given)))
            for allocation in (x for x in self.allocations[start:] if x in made and x.role == "temporary"):
                allocation.bytes = 0  # it is made in the place of the result
        self._use(result)
        return result

    def _writable(self, loop: Node, state: Any, callees: list[Function]) -> Any:
        """A loop updates its state in place, so what it changes cannot be an input or a constant."""
        body = next((x for x in callees if x.name == getattr(loop.attributes.get("body"), "name", "")), callees[-1])
        if not (isinstance(state, tuple) and body.result.op == "tuple" and len(body.result.operands) == len(state)):
            return state if _are_temporary(state) else self.allocate(loop, loop.type)

        def place(number: int, value: Any, following: Node) -> Any:
            stays = following.op == "get-tuple-element" and following.operands[0].op == "parameter"
            is_kept = _are_temporary(value) or (stays and following.attributes.get("index") == number)
            return value if is_kept else self.allocate(loop, following.type)

        return tuple(place(number, *pair) for number, pair in enumerate(zip(state, body.result.operands, strict=True)))

    def _result(self, node: Node, operands: list[Any]) -> Any:
        parts = node.type.parts
        if node.op.endswith(("-done", "-update")) and operands:
            is_whole = compatible(node.type, node.operands[0].type)
            return operands[0] if is_whole else _element(operands[0], 0 if node.op in ("copy-done", "recv-done") else 1)
        if node.op.endswith("-start") and len(parts) > 1 and node.op != "all-reduce-start":
            given = int(node.op == "copy-start")  # that element of the tuple is the operands themselves
            return tuple(tuple(operands) if at == given else self.allocate(node, x) for at, x in enumerate(parts))
        if (position := self._updated(node)) in range(len(operands)):
            assert position is not None
            if getattr(operands[position], "role", "") == "temporary":
                return operands[position]
        return self.allocate(node, node.type)

    def _updated(self, node: Node) -> int | None:
        """The position of an operand that it overwrites."""
        last = callees[0].result if node.op == "fusion" and (callees := callees_of(node, self.module)) else node
        if last.op not in ("dynamic-update-slice", "scatter") or not last.operands or node.type.parts:
            return None
        return 0 if last is node else last.operands[0].attributes.get("number")


def exact(assembly: Assembly[Any], ruler: Ruler, threads: int) -> Timeline:
    """For a program that is one routine. All that a call allocates, it holds from its start to its end."""
    routine = assembly.plans[assembly.module.entry]
    plan, (spans, actions) = routine.plan, timeline(routine.plan)
    end, outputs = len(actions), set(plan.outputs)
    roles = {slot: "constant" for slot in routine.numbers if slot.data is not None}
    roles |= dict.fromkeys(plan.inputs, "input") | dict.fromkeys(plan.outputs, "output")
    placed = [(slot, (0, end), role) for slot, role in roles.items()] + [(*x, "temporary") for x in spans.items()]
    # An output belongs to the whole result, but it is better known by what first writes it.
    makers = {slot: _node_of(action) for action in reversed(actions) for slot in slots_of(action) if slot in outputs}
    allocations = [
        Allocation(makers.get(x) or x.origin, x.type, ruler.bytes(x.type), *span, role) for x, span, role in placed
    ]
    whole = Timeline([None, *map(_node_of, actions)], allocations)
    _, live = whole.peak()
    arena = Arena(
        assembly.abis[assembly.module.entry],
        {symbol: ruler.size(symbol.size) for symbol in assembly.symbols},
        threads,
    )
    rest = arena.bytes - sum(allocation.bytes for allocation in live if allocation.role == "temporary")
    whole.allocations.append(Allocation(None, None, rest, 0, end, "scratch"))
    return whole


def _node_of(action: Action) -> Node | None:
    return action.node if isinstance(action, Launch) else action.source.origin if isinstance(action, Copy) else None
