"""The first half of fusion: which nodes are computed once and kept, and which inside their users.

A node that is kept is a root. The second half may still put several roots into one kernel.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from tensorglass.ir.errors import Refusal
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.sizes import estimate
from tensorglass.ir.specialisation import symbols_in
from tensorglass.ir.types import TensorType, tensors_in
from tensorglass.passes.fusion.elements import is_inlinable
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.op import Category

_MOST_REPEATED_WORK = 3
"""In instructions for each element. More than this costs more than a store and a load."""
MOST_GROWTH = 8
"""How much larger than its sources a constant may be, if it is to be computed once and kept."""
_DEEPEST = 48
_LONGEST_SEARCH = 256


def is_computed(node: Node) -> bool:
    """Whether it needs a kernel, unlike parameters, constants, tuples, control flow and library steps."""
    source = node.operands[0] if node.op == "get-tuple-element" else node
    return OPS[source.op].category not in (Category.STRUCTURE, Category.LIBRARY)


def updated_operands(node: Node) -> Sequence[Node]:
    return node.operands[: OPS[node.op].updates(OpContext(node))]


@dataclass
class _Demand:
    """How a node would be used if it were computed inside its users."""

    places: set[tuple[Node, Hashable]] = field(default_factory=set)
    """Some of the roots that need it, each with the views in between. It is computed once for each."""
    rereader: Node | None = None
    broadcaster: Node | None = None
    repeated_work: int = 0
    depth: int = 0

    @property
    def repeats(self) -> bool:
        return len(self.places) > 1 or self.broadcaster is not None


def choose_roots(function: Function) -> dict[Node, Refusal]:
    """Each root, with the reason that it is not computed inside its users."""
    roots: dict[Node, Refusal] = {}
    demands: defaultdict[Node, _Demand] = defaultdict(_Demand)
    constants = constant_bytes(function.nodes, {})
    for node in reversed(function.nodes):
        demand = demands.pop(node, _Demand())
        if not is_computed(node):
            continue
        reason = _need_to_keep(node, function)
        if reason is None and is_worth_computing_ahead(node, function, constants):
            reason = Refusal("it depends only on constants, so it is computed once, when the program is loaded")
        if reason is None:
            reason = _gain_from_keeping(node, demand)
        if reason is not None:
            roots[node], demand = reason, _Demand({(node, None)})
        for operand in node.operands:
            _pass_on(demand, node, operand, demands[operand])
    return roots


def constant_bytes(nodes: Iterable[Node], found: dict[Node, int]) -> dict[Node, int]:
    """Add to `found` each node that depends only on constants, with roughly the size of those."""
    for node in nodes:
        if node.op == "constant":
            found[node] = sum(estimate(tensor.bytes) for tensor in tensors_in(node.type))
        elif (
            all(x in found for x in node.operands)
            and (is_computed(node) or node.op == "materialize")
            and not symbols_in(node.type, node.attributes)
        ):
            found[node] = max((found[x] for x in node.operands), default=0)
    return found


def is_worth_computing_ahead(node: Node, function: Function, constants: Mapping[Node, int]) -> bool:
    """Of the work on constants, the last step that is more than a view."""
    if node not in constants or not is_computed(node) or not isinstance(node.type, TensorType) or not _does_work(node):
        return False
    users = list(function.users[node])
    for user in islice(users, _LONGEST_SEARCH):
        if user not in constants:
            return 0 < estimate(node.tensor.bytes) <= MOST_GROWTH * constants[node]
        users += function.users[user] if is_computed(user) and not _does_work(user) else ()
    return False


def _does_work(node: Node) -> bool:
    return OPS[node.op].category is not Category.VIEW or node.op == "gather"


def _need_to_keep(node: Node, function: Function) -> Refusal | None:
    if node is function.result:
        return Refusal("it is the result")
    if not is_inlinable(node):
        return Refusal("it takes loops of its own")
    for user in function.users[node]:
        if not is_computed(user):
            is_result = user is function.result and user.op == "tuple"
            return Refusal("it is a result" if is_result else "%{user.name} needs it in memory", user=user)
        if node in updated_operands(user):
            return Refusal("%{user.name} updates it in place", user=user)
        if (targets := updated_operands(user)) and _may_read(node, targets):
            return Refusal("it reads what %{user.name} overwrites", user=user)
    return None


def _may_read(node: Node, targets: Sequence[Node]) -> bool:
    queue = [node]
    for current in islice(queue, _LONGEST_SEARCH):
        if current in targets:
            return True
        queue += [x for x in current.operands if x not in queue] if is_inlinable(current) else []
    return len(queue) > _LONGEST_SEARCH


def _gain_from_keeping(node: Node, demand: _Demand) -> Refusal | None:
    weight = OPS[node.op].weight
    if demand.depth >= _DEEPEST:
        return Refusal("the expression above it is already {depth} ops deep", depth=demand.depth)
    if weight and demand.rereader:
        return Refusal("%{user.name} reads each element many times", user=demand.rereader)
    full_size = {x for x in node.operands if x.op not in ("broadcast", "iota", "constant")}
    if weight and demand.repeats and (len(full_size) > 1 or demand.repeated_work + weight > _MOST_REPEATED_WORK):
        if demand.broadcaster:
            return Refusal("%{user.name} repeats each element", user=demand.broadcaster)
        return Refusal("it is needed in several places, and computing it in each would cost more")
    return None


def _pass_on(demand: _Demand, node: Node, operand: Node, wanted: _Demand) -> None:
    op = OPS[node.op]
    if not is_inlinable(operand):
        return
    is_single = operand.tensor.size == 1  # so its one element is computed outside the loops
    for root, views in list(demand.places)[:2]:
        path = views if op.category is Category.ELEMENTWISE else (node, views)
        wanted.places.add((root, None if is_single else path))
    if not is_single:
        spreads = node.op == "broadcast" and node.tensor.size != operand.tensor.size
        wanted.rereader = wanted.rereader or (node if op.rereads else demand.rereader)
        wanted.broadcaster = wanted.broadcaster or (node if spreads else demand.broadcaster)
    if demand.repeats:
        wanted.repeated_work = max(wanted.repeated_work, demand.repeated_work + op.weight)
    wanted.depth = max(wanted.depth, demand.depth + 1)
