"""The plan of a whole program: the order of its kernels, and which tensors share a place in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TypeAlias

from tensorglass.ir.attributes import parts_of
from tensorglass.ir.dtypes import Array
from tensorglass.ir.loops import Kernel, symbols_of
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.sizes import estimate, total
from tensorglass.ir.types import TensorType, TupleType, tensors_in
from tensorglass.passes.fusion.roots import MOST_GROWTH
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.structure import branches

_COSTLY_COPY = 16 << 10
"""In bytes."""


@dataclass(eq=False)
class Slot:
    """A place for one tensor."""

    type: TensorType
    origin: Node
    data: Array | Derived | None = None
    """For a constant."""
    merged_into: Slot | None = None

    @property
    def home(self) -> Slot:
        return self.merged_into.home if self.merged_into else self


@dataclass(frozen=True, eq=False)
class Launch:
    node: Node
    kernel: Kernel
    slots: Sequence[Slot]
    """One for each of the kernel's `buffers`."""


@dataclass(frozen=True, eq=False)
class Derived:
    """A constant that is one output of a launch on other constants. That runs once, when the program is loaded."""

    launch: Launch
    output: int


@dataclass(frozen=True, eq=False)
class Copy:
    source: Slot
    target: Slot

    @property
    def slots(self) -> Sequence[Slot]:
        return self.source, self.target


@dataclass(frozen=True, eq=False)
class Repeat:
    test: Sequence[Action]
    condition: Slot
    body: Sequence[Action]


@dataclass(frozen=True, eq=False)
class Choose:
    selector: Slot
    branches: Sequence[Sequence[Action]]


@dataclass(frozen=True, eq=False)
class Require:
    node: Node
    condition: Slot


Action: TypeAlias = Launch | Copy | Repeat | Choose | Require
STEPS = ("launch", "while", "conditional", "require")
"""The ops that become actions."""
_Value: TypeAlias = tuple[Node, int]
"""A tensor: the node that makes it, and its number among the tensors of that node."""


@dataclass(frozen=True)
class Plan:
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    actions: Sequence[Action]


def plan(module: Module, function: Function | None = None, trusted: Container[str] = ()) -> Plan:
    """Only `trusted` kernels, which cannot fail, may run ahead on constants. An output may be a donated input."""
    entry = function or module.entry
    inputs = [slot for node in entry.parameters for slot in _slots_for(node)]
    donated = [slot for slot in inputs if slot.origin.attributes.get("donated") and entry is module.entry]
    planner, outputs = _Planner(module, trusted, entry, inputs, donated), _slots_for(entry.result)
    for slot in set(donated).intersection(planner.results):
        outputs[planner.results.index(slot)] = slot
    return Plan(inputs, outputs, planner.deliver(outputs))


def actions_in(actions: Iterable[Action]) -> Iterator[Action]:
    """Every action, at any depth."""
    for action in actions:
        yield action
        if isinstance(action, Repeat):
            yield from actions_in([*action.test, *action.body])
        elif isinstance(action, Choose):
            yield from actions_in(inner for branch in action.branches for inner in branch)


def slots_of(action: Action) -> Sequence[Slot]:
    """Those that the action itself touches, apart from the actions inside it."""
    if isinstance(action, Launch | Copy):
        return [slot.home for slot in action.slots]
    return [(action.selector if isinstance(action, Choose) else action.condition).home]


def _slots_for(node: Node) -> list[Slot]:
    return [Slot(tensor, node) for tensor in tensors_in(node.type)]


def _values(function: Function, module: Module) -> dict[Node, list[_Value]]:
    """The tensors in each node. Tuples only pass them on, and so does a loop those that it leaves alone."""
    values: dict[Node, list[_Value]] = {}
    for node in function.nodes:
        given = [value for operand in node.operands for value in values[operand]]
        own = [(node, number) for number, _ in enumerate(tensors_in(node.type))]
        if node.op in ("tuple", "materialize"):
            own = given
        elif node.op == "require":
            own = given[:1]
        elif node.op == "get-tuple-element":
            whole = node.operands[0].type
            assert isinstance(whole, TupleType)
            start = len(list(tensors_in(TupleType(whole.elements[: node.attributes["index"]]))))
            own = given[start : start + len(own)]
        elif node.op == "while":
            body = OpContext(node, module)["body"]
            inner = _values(body, module)
            each = zip(given, own, inner[body.parameters[0]], inner[body.result], strict=True)
            own = [old if before == after else new for old, new, before, after in each]
        values[node] = own
    return values


def _runs_ahead(kernel: Kernel, given: Sequence[Slot]) -> bool:
    """What is far larger than its inputs, such as a tensor of zeros, is quicker to make than to read."""
    if any(slot.data is None for slot in given) or set(kernel.inputs) & set(kernel.outputs) or symbols_of(kernel):
        return False
    taken, made = (estimate(total(x.type.bytes for x in buffers)) for buffers in (kernel.inputs, kernel.outputs))
    return 0 < made <= MOST_GROWTH * taken


def _worth_a_spare(body: Sequence[Action], state: Sequence[Slot]) -> list[Slot]:
    """What each round would copy back. Only an innermost loop is planned twice, or nests would grow exponentially."""
    if any(isinstance(action, Repeat) for action in actions_in(body)):
        return []
    copied = {action.target for action in body if isinstance(action, Copy)}
    return [slot for slot in state if slot in copied and estimate(slot.type.bytes) >= _COSTLY_COPY]


class _Planner:
    """Plans one function, whose parameters are in `arguments`. It may overwrite those that it `owns`."""

    def __init__(
        self,
        module: Module,
        trusted: Container[str],
        function: Function,
        arguments: Sequence[Slot],
        owns: Iterable[Slot] = (),
    ) -> None:
        self.module, self.trusted = module, trusted
        self.values = _values(function, module)
        self.actions: list[Action] = []
        self.owned, self.made = set(owns), set[Slot]()
        given = [value for parameter in function.parameters for value in self.values[parameter]]
        self.slot_of = dict(zip(given, arguments, strict=True))
        steps = [node for node in function.nodes if node.op in (*STEPS, "constant")]
        self.reads_left = Counter(value for node in steps for value in self._read_by(node))
        self.reads_left.update(self.values[function.result])
        for node in steps:
            self._plan(node)
            self.reads_left.subtract(self._read_by(node))
        self.results = self._slots(function.result)

    def _read_by(self, node: Node) -> list[_Value]:
        return [value for operand in node.operands for value in self.values[operand]]

    def _slots(self, node: Node) -> list[Slot]:
        return [self.slot_of[value] for value in self.values[node]]

    def _new(self, type: TensorType, origin: Node) -> Slot:
        self.made.add(slot := Slot(type, origin))
        return slot

    def _copy_of(self, slot: Slot, origin: Node) -> Slot:
        self.actions.append(copy := Copy(slot, self._new(slot.type, origin)))
        return copy.target

    def _take(self, value: _Value, node: Node) -> Slot:
        """A slot that holds the value and may be overwritten: its own, if nothing else will read it."""
        slot = self.slot_of[value]
        is_free = self.reads_left[value] == 1 and (slot in self.owned or slot in self.made)
        return slot if is_free else self._copy_of(slot, node)

    def _plan(self, node: Node) -> None:
        ctx = OpContext(node, self.module)
        if node.op == "constant":
            pairs = zip(tensors_in(node.type), parts_of(ctx["value"]), strict=True)
            results = [Slot(tensor, node, data) for tensor, data in pairs]
        else:
            planners = self._launch, self._while, self._conditional, self._require
            results = planners[STEPS.index(node.op)](ctx)
        self.slot_of.update(zip(self.values[node], results, strict=True))

    def _launch(self, ctx: OpContext) -> list[Slot]:
        node, kernel = ctx.node, ctx["kernel"]
        given = [self.slot_of[value] for value in self._read_by(node)]
        if kernel.name in self.trusted and _runs_ahead(kernel, given):
            launch = Launch(node, kernel, given)
            return [Slot(buffer.type, node, Derived(launch, number)) for number, buffer in enumerate(kernel.outputs)]
        slots = {
            buffer: self._take(value, node) if buffer in kernel.outputs else self.slot_of[value]
            for buffer, value in zip(kernel.inputs, self._read_by(node), strict=True)
        }
        slots.update({buffer: self._new(buffer.type, node) for buffer in kernel.outputs if buffer not in slots})
        self.actions.append(Launch(node, kernel, list(slots.values())))
        return [slots[buffer] for buffer in kernel.outputs]

    def _require(self, ctx: OpContext) -> list[Slot]:
        value, condition = map(self._slots, ctx.node.operands)
        self.actions.append(Require(ctx.node, condition[0]))
        return value

    def _while(self, ctx: OpContext) -> list[Slot]:
        node = ctx.node
        changes = [maker is node for maker, _ in self.values[node]]
        pairs = zip(self._read_by(node), changes, strict=True)
        state = [self._take(value, node) if is_changed else self.slot_of[value] for value, is_changed in pairs]

        def test(slots: Sequence[Slot]) -> _Planner:
            return _Planner(self.module, self.trusted, ctx["condition"], slots)

        def round_from(slots: Sequence[Slot]) -> _Planner:
            return _Planner(self.module, self.trusted, ctx["body"], slots, compress(slots, changes))

        first, body = test(state), round_from(state).deliver(state)
        if spares := {slot: Slot(slot.type, node) for slot in _worth_a_spare(body, state)}:
            # One round writes the spares and the next writes back, so only a loop that ends between them copies.
            other = [spares.get(slot, slot) for slot in state]
            second, back = test(other), round_from(other).deliver(state)
            choice = Choose(second.results[0], [back, [Copy(spare, slot) for slot, spare in spares.items()]])
            body = [*round_from(state).deliver(other), *second.actions, choice]
        self.actions.append(Repeat(first.actions, first.results[0], body))
        return state

    def _conditional(self, ctx: OpContext) -> list[Slot]:
        selector, *arguments = map(self._slots, ctx.node.operands)
        results = [self._new(tensor, ctx.node) for tensor in tensors_in(ctx.node.type)]
        each = zip(branches(ctx), arguments, strict=True)
        self.actions.append(
            Choose(selector[0], [_Planner(self.module, self.trusted, *pair).deliver(results) for pair in each])
        )
        return results

    def deliver(self, targets: Sequence[Slot]) -> list[Action]:
        """The actions, ending with the results in `targets`: made there if that is safe, or else copied."""
        first: dict[Slot, int] = {}
        last = dict.fromkeys(self.results, len(self.actions))
        for time, action in enumerate(self.actions):
            for slot in (slot for inner in actions_in([action]) for slot in slots_of(inner)):
                first.setdefault(slot, time)
                last[slot] = max(time, last.get(slot, 0))
        moves = []
        for result, target in zip(self.results, targets, strict=True):
            if result in self.made and not result.merged_into and last.get(target, -1) < first.get(result, 0):
                result.merged_into = target
            elif result is not target:
                moves.append((result, target))
        # In a loop that swaps two tensors, each is the target of one copy and the source of another.
        overwritten = {target for _, target in moves}
        copies = [Copy(self._copy_of(x, x.origin) if x in overwritten else x, target) for x, target in moves]
        return self.actions + copies
