"""The memory plan of a program: the order of its launches, and which tensors share a place in memory.

Tensors are values, and slots are places. The planner updates a slot in place when its value is dead,
computes a result directly in its destination when it can, and otherwise copies.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TypeAlias

from tensorglass.ir.attributes import parts_of
from tensorglass.ir.dtypes import Array
from tensorglass.ir.loops import Buffer, Kernel, symbols_of
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, post_order
from tensorglass.ir.sizes import estimate, total
from tensorglass.ir.types import TensorType, TupleType, tensors_in
from tensorglass.passes.fusion.roots import MOST_GROWTH
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.structure import branches

_COSTLY_COPY = 16 << 10
"""In bytes. Loop state of this size is double-buffered, so that no iteration has to copy it back."""


@dataclass(eq=False)
class Slot:
    """A place for one tensor."""

    type: TensorType
    origin: Node
    data: Array | Derived | None = None
    """The value of a constant."""
    merged_into: Slot | None = None
    """The slot that this one was coalesced with, to avoid a copy."""

    @property
    def home(self) -> Slot:
        """The slot that stands for this one after coalescing."""
        return self.merged_into.home if self.merged_into else self


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    """Run a kernel."""

    node: Node
    kernel: Kernel
    slots: Sequence[Slot]
    """One for each of the kernel's `buffers`."""


@dataclass(frozen=True, eq=False)
class Derived:
    """A constant that is one output of a launch on other constants, which runs once, at load time."""

    launch: KernelLaunch
    output: int


@dataclass(frozen=True, eq=False)
class Copy:
    """Copy a whole tensor from one slot to another."""

    source: Slot
    target: Slot

    @property
    def slots(self) -> Sequence[Slot]:
        return self.source, self.target


@dataclass(frozen=True, eq=False)
class WhileLoop:
    """A `while` loop: run `test`, which sets `condition`, and then `body`, until the condition is false."""

    test: Sequence[Action]
    condition: Slot
    body: Sequence[Action]


@dataclass(frozen=True, eq=False)
class Switch:
    """Run the one branch that `selector` picks."""

    selector: Slot
    branches: Sequence[Sequence[Action]]


@dataclass(frozen=True, eq=False)
class Assertion:
    """Stop with the error of a `require` node unless `condition` holds."""

    node: Node
    condition: Slot


Action: TypeAlias = KernelLaunch | Copy | WhileLoop | Switch | Assertion
STEPS = ("launch", "while", "conditional", "require")
"""The ops that become actions."""
_Value: TypeAlias = tuple[Node, int]
"""A tensor: the node that makes it, and its number among the tensors of that node."""


@dataclass(frozen=True)
class Plan:
    """What a function does, as actions on slots. The caller provides the inputs and the outputs."""

    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    actions: Sequence[Action]


def plan(module: Module, function: Function | None = None, trusted: Container[str] = ()) -> Plan:
    """Plan a function, which by default is the module's entry.

    A launch on constants alone is moved to load time if its kernel is `trusted` not to fail. An output
    may be the slot of a donated input.
    """
    entry = function or module.entry
    inputs = [slot for node in entry.parameters for slot in _slots_for(node)]
    donated = set()
    if entry is module.entry:
        donated = {slot for slot in inputs if slot.origin.attributes.get("donated")}
    if donated:
        entry = _with_readers_first(entry, module)
    planner = _Planner(module, trusted, entry, inputs, donated)
    outputs = _slots_for(entry.result)
    for slot in donated.intersection(planner.results):
        outputs[planner.results.index(slot)] = slot
    return Plan(inputs, outputs, planner.deliver(outputs))


def actions_in(actions: Iterable[Action]) -> Iterator[Action]:
    """Every action, at any depth."""
    for action in actions:
        yield action
        if isinstance(action, WhileLoop):
            yield from actions_in([*action.test, *action.body])
        elif isinstance(action, Switch):
            yield from actions_in(inner for branch in action.branches for inner in branch)


def slots_of(action: Action) -> Sequence[Slot]:
    """The slots that an action itself touches, without those of the actions inside it."""
    if isinstance(action, KernelLaunch | Copy):
        return [slot.home for slot in action.slots]
    if isinstance(action, Switch):
        return [action.selector.home]
    return [action.condition.home]


def _slots_for(node: Node) -> list[Slot]:
    return [Slot(tensor, node) for tensor in tensors_in(node.type)]


def _values(function: Function, module: Module) -> dict[Node, list[_Value]]:
    """Alias analysis: the tensors in each node, traced back through the ops that only pass them on."""
    values: dict[Node, list[_Value]] = {}
    for node in function.nodes:
        given = [value for operand in node.operands for value in values[operand]]
        fresh = [(node, number) for number, _ in enumerate(tensors_in(node.type))]
        match node.op:
            case "tuple" | "materialize":
                values[node] = given
            case "require":
                values[node] = given[:1]
            case "get-tuple-element":
                whole = node.operands[0].type
                assert isinstance(whole, TupleType)
                earlier = TupleType(whole.elements[: node.attributes["index"]])
                start = len(list(tensors_in(earlier)))
                values[node] = given[start : start + len(fresh)]
            case "while":
                is_invariant = _invariant_state(OpContext(node, module)["body"], module)
                state = zip(given, fresh, is_invariant, strict=True)
                values[node] = [old if is_kept else new for old, new, is_kept in state]
            case _:
                values[node] = fresh
    return values


def _with_readers_first(function: Function, module: Module) -> Function:
    """The function in an order in which a launch that updates a value follows its other readers, where it can.

    The update is then the value's last use, and needs no copy.
    """
    values = _values(function, module)
    readers: defaultdict[_Value, list[Node]] = defaultdict(list)
    for node in function.nodes:
        if node.op in STEPS:
            for operand in node.operands:
                for value in values[operand]:
                    readers[value].append(node)

    order: dict[Node, None] = {}
    for node in function.nodes:
        if node.op == "launch" and node not in order:
            kernel: Kernel = OpContext(node, module)["kernel"]
            given = [value for operand in node.operands for value in values[operand]]
            updated = compress(given, (buffer in kernel.outputs for buffer in kernel.inputs))
            others = [reader for value in updated for reader in readers[value] if reader is not node]
            earlier = dict.fromkeys(post_order(others, order))
            if node not in earlier:
                order.update(earlier)
        order[node] = None
    return replace(function, nodes=tuple(order))


def _invariant_state(body: Function, module: Module) -> list[bool]:
    """For each tensor in a loop's state, whether the body passes it on unchanged."""
    values = _values(body, module)
    before = values[body.parameters[0]]
    after = values[body.result]
    return [old == new for old, new in zip(before, after, strict=True)]


def _can_run_at_load_time(kernel: Kernel, arguments: Sequence[Slot]) -> bool:
    is_constant = all(slot.data is not None for slot in arguments)
    is_in_place = not set(kernel.inputs).isdisjoint(kernel.outputs)
    if not is_constant or is_in_place or symbols_of(kernel):
        return False
    # What is far larger than its inputs, such as a tensor of zeros, is quicker to make than to read.
    return 0 < _bytes_in(kernel.outputs) <= MOST_GROWTH * _bytes_in(kernel.inputs)


def _bytes_in(buffers: Sequence[Buffer]) -> int:
    return estimate(total(buffer.type.bytes for buffer in buffers))


def _worth_double_buffering(body: Sequence[Action], state: Sequence[Slot]) -> list[Slot]:
    """The large slots of a loop's state that each iteration would copy back."""
    # Double buffering plans the body again, which would be exponential in nested loops.
    if any(isinstance(action, WhileLoop) for action in actions_in(body)):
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
        self.module = module
        self.trusted = trusted
        self.values = _values(function, module)
        self.actions: list[Action] = []
        self.owned = set(owns)
        self.allocated: set[Slot] = set()
        parameters = [value for parameter in function.parameters for value in self.values[parameter]]
        self.slot_of = dict(zip(parameters, arguments, strict=True))

        # A value is dead when it has no reads left. Being returned counts as a read.
        steps = [node for node in function.nodes if node.op in (*STEPS, "constant")]
        self.reads_left = Counter(value for node in steps for value in self._read_by(node))
        self.reads_left.update(self.values[function.result])
        for node in steps:
            self.slot_of.update(zip(self.values[node], self._plan(node), strict=True))
            self.reads_left.subtract(self._read_by(node))
        self.results = self._slots(function.result)

    def deliver(self, targets: Sequence[Slot]) -> list[Action]:
        """Finish the plan so that the results end up in `targets`, and return its actions.

        A result is coalesced with its target, and so computed there, if the target is dead before the
        result is first written. Otherwise it is copied at the end.
        """
        first_use: dict[Slot, int] = {}
        last_use = dict.fromkeys(self.results, len(self.actions))
        for time, action in enumerate(self.actions):
            for inner in actions_in([action]):
                for slot in slots_of(inner):
                    first_use.setdefault(slot, time)
                    last_use[slot] = max(time, last_use.get(slot, 0))

        moves = []
        for result, target in zip(self.results, targets, strict=True):
            can_move = result in self.allocated and not result.merged_into
            if can_move and last_use.get(target, -1) < first_use.get(result, 0):
                result.merged_into = target
            elif result is not target:
                moves.append((result, target))

        # The moves are a parallel copy. In a loop that swaps two tensors, each source must be saved first.
        overwritten = {target for _, target in moves}
        copies = []
        for source, target in moves:
            if source in overwritten:
                source = self._copy_of(source, source.origin)
            copies.append(Copy(source, target))
        return self.actions + copies

    def _read_by(self, node: Node) -> list[_Value]:
        return [value for operand in node.operands for value in self.values[operand]]

    def _slots(self, node: Node) -> list[Slot]:
        return [self.slot_of[value] for value in self.values[node]]

    def _allocate(self, type: TensorType, origin: Node) -> Slot:
        slot = Slot(type, origin)
        self.allocated.add(slot)
        return slot

    def _copy_of(self, slot: Slot, origin: Node) -> Slot:
        copy = self._allocate(slot.type, origin)
        self.actions.append(Copy(slot, copy))
        return copy

    def _writable(self, value: _Value, node: Node) -> Slot:
        """A slot with the value, for `node` to update in place: its own if this is its last use, or a copy."""
        slot = self.slot_of[value]
        is_ours = slot in self.owned or slot in self.allocated
        if is_ours and self.reads_left[value] == 1:
            return slot
        return self._copy_of(slot, node)

    def _callee(self, function: Function, arguments: Sequence[Slot], owns: Iterable[Slot] = ()) -> _Planner:
        return _Planner(self.module, self.trusted, function, arguments, owns)

    def _plan(self, node: Node) -> list[Slot]:
        """Add the actions for a node, and return the slots of its results."""
        ctx = OpContext(node, self.module)
        match node.op:
            case "launch":
                return self._launch(ctx)
            case "while":
                return self._while(ctx)
            case "conditional":
                return self._conditional(ctx)
            case "require":
                return self._require(ctx)
        assert node.op == "constant"
        parts = zip(tensors_in(node.type), parts_of(ctx["value"]), strict=True)
        return [Slot(tensor, node, data) for tensor, data in parts]

    def _launch(self, ctx: OpContext) -> list[Slot]:
        node = ctx.node
        kernel: Kernel = ctx["kernel"]
        values = self._read_by(node)
        arguments = [self.slot_of[value] for value in values]
        if kernel.name in self.trusted and _can_run_at_load_time(kernel, arguments):
            launch = KernelLaunch(node, kernel, arguments)
            return [Slot(buffer.type, node, Derived(launch, number)) for number, buffer in enumerate(kernel.outputs)]

        slots: dict[Buffer, Slot] = {}
        for buffer, value in zip(kernel.inputs, values, strict=True):
            is_in_place = buffer in kernel.outputs
            slots[buffer] = self._writable(value, node) if is_in_place else self.slot_of[value]
        for buffer in kernel.outputs:
            if buffer not in slots:
                slots[buffer] = self._allocate(buffer.type, node)
        self.actions.append(KernelLaunch(node, kernel, list(slots.values())))
        return [slots[buffer] for buffer in kernel.outputs]

    def _require(self, ctx: OpContext) -> list[Slot]:
        value, condition = map(self._slots, ctx.node.operands)
        self.actions.append(Assertion(ctx.node, condition[0]))
        return value

    def _while(self, ctx: OpContext) -> list[Slot]:
        node = ctx.node
        changes = [producer is node for producer, _ in self.values[node]]
        state = [
            self._writable(value, node) if is_changed else self.slot_of[value]
            for value, is_changed in zip(self._read_by(node), changes, strict=True)
        ]

        def iteration(sources: Sequence[Slot], targets: Sequence[Slot]) -> list[Action]:
            return self._callee(ctx["body"], sources, owns=compress(sources, changes)).deliver(targets)

        test = self._callee(ctx["condition"], state)
        body = iteration(state, state)
        spares = {slot: Slot(slot.type, node) for slot in _worth_double_buffering(body, state)}
        if spares:
            # Double buffering, by unrolling twice: one iteration writes the spares, and the next writes
            # back. Only a loop that ends between the two has to copy.
            swapped = [spares.get(slot, slot) for slot in state]
            second_test = self._callee(ctx["condition"], swapped)
            second = iteration(swapped, state)
            copy_back = [Copy(spare, slot) for slot, spare in spares.items()]
            first = iteration(state, swapped)
            body = [*first, *second_test.actions, Switch(second_test.results[0], [second, copy_back])]
        self.actions.append(WhileLoop(test.actions, test.results[0], body))
        return state

    def _conditional(self, ctx: OpContext) -> list[Slot]:
        selector, *arguments = map(self._slots, ctx.node.operands)
        results = [self._allocate(tensor, ctx.node) for tensor in tensors_in(ctx.node.type)]
        planned = [
            self._callee(branch, slots).deliver(results) for branch, slots in zip(branches(ctx), arguments, strict=True)
        ]
        self.actions.append(Switch(selector[0], planned))
        return results
