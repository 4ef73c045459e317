"""The first step of fusion: which nodes are materialised, and which are inlined into their consumers.

A node that is computed once, and not inlined, is a *fusion root*. The walk goes from consumers to producers, so each
node knows how often it would be recomputed. The second step may still put several roots into one kernel.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from tensorglass.ir.dtypes import Kind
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
"""The instructions for each element that may be recomputed. More would cost more than a store and a load."""
MOST_GROWTH = 8
"""How much larger than its sources a constant may be, if it is to be computed once and kept."""
_DEEPEST = 48
"""The longest chain of inlined producers. Inlining recurses along it."""
_LONGEST_SEARCH = 256
"""The most nodes that a search from one node visits, which keeps the pass linear."""


def is_computed(node: Node) -> bool:
    """Whether a node needs a kernel, unlike parameters, constants, tuples, control flow and library steps."""
    source = node.operands[0] if node.op == "get-tuple-element" else node
    return OPS[source.op].category not in (Category.STRUCTURE, Category.LIBRARY)


def updated_operands(node: Node) -> Sequence[Node]:
    """The leading operands that a node overwrites in place, as a scatter does its first."""
    return node.operands[: OPS[node.op].updates(OpContext(node))]


@dataclass
class _Demand:
    """How a node would be used if it were inlined into its consumers."""

    places: set[tuple[Node, Hashable]] = field(default_factory=set)
    """Some of the roots that need it, each with the views in between. It is computed once for each."""
    rereader: Node | None = None
    """A consumer, such as a `dot`, that reads each element many times."""
    broadcaster: Node | None = None
    """A broadcast between it and a root, which repeats each element."""
    repeated_work: int = 0
    """The instructions that are already recomputed between it and a root."""
    depth: int = 0
    """The length of the longest chain of consumers up to a root."""

    @property
    def repeats(self) -> bool:
        return len(self.places) > 1 or self.broadcaster is not None


def choose_roots(function: Function, constants: Mapping[Node, int]) -> dict[Node, Refusal]:
    """Each fusion root, with the reason that it is not inlined. `constant_bytes` gives `constants`."""
    roots: dict[Node, Refusal] = {}
    demands: defaultdict[Node, _Demand] = defaultdict(_Demand)
    for node in reversed(function.nodes):
        demand = demands.pop(node, _Demand())
        if not is_computed(node):
            continue
        reason = _must_materialise(node, function)
        if _is_widened_table(node, function, constants):
            demand.rereader = None
        elif reason is None and is_worth_computing_ahead(node, function, constants):
            reason = Refusal("it depends only on constants, so it is computed once, when the program is loaded")
        if reason is None:
            reason = _should_materialise(node, demand)
        if reason is not None:
            roots[node] = reason
            demand = _Demand({(node, None)})
        for operand in node.operands:
            _propagate_demand(demand, node, operand, demands[operand])
    return roots


def constant_bytes(nodes: Iterable[Node], found: dict[Node, int]) -> dict[Node, int]:
    """Add to `found` each node that depends only on constants, with the bytes of the largest of those."""
    for node in nodes:
        if node.op == "constant":
            found[node] = sum(estimate(tensor.bytes) for tensor in tensors_in(node.type))
        elif (
            all(operand in found for operand in node.operands)
            and (is_computed(node) or node.op == "materialize")
            and not symbols_in(node.type, node.attributes)
        ):
            found[node] = max((found[operand] for operand in node.operands), default=0)
    return found


def is_worth_computing_ahead(node: Node, function: Function, constants: Mapping[Node, int]) -> bool:
    """Whether a node is the last real work on constants: only views lie between it and a consumer that varies."""
    if node not in constants or not is_computed(node):
        return False
    if not isinstance(node.type, TensorType) or not _does_work(node):
        return False
    consumers = list(function.users[node])
    for consumer in islice(consumers, _LONGEST_SEARCH):  # the list grows as the search goes through views
        if consumer not in constants:
            return 0 < estimate(node.tensor.bytes) <= MOST_GROWTH * constants[node]
        if is_computed(consumer) and not _does_work(consumer):
            consumers += function.users[consumer]
    return False


def _is_widened_table(node: Node, function: Function, constants: Mapping[Node, int]) -> bool:
    """Whether a node widens a constant of which its users gather only parts, as from quantised embeddings.

    Such a table stays narrow in memory, and only the chosen rows are widened.
    """
    if node not in constants or node.op not in ("convert", "multiply"):
        return False
    is_wider = constants[node] < estimate(node.tensor.bytes) <= MOST_GROWTH * constants[node]
    return is_wider and all(
        user.op == "gather" and user.operands[1] is not node and estimate(user.tensor.size) < estimate(node.tensor.size)
        for user in function.users[node]
    )


def _does_work(node: Node) -> bool:
    return OPS[node.op].category is not Category.VIEW or node.op == "gather"


def _must_materialise(node: Node, function: Function) -> Refusal | None:
    """Why inlining a node would be impossible or wrong, if it would."""
    if node is function.result:
        return Refusal("it is the result")
    if not is_inlinable(node):
        return Refusal("it needs its own loop nest")
    for user in function.users[node]:
        if not is_computed(user):
            is_result = user is function.result and user.op == "tuple"
            return Refusal("it is a result" if is_result else "%{user.name} needs it in memory", user=user)
        targets = updated_operands(user)
        if node in targets:
            return Refusal("%{user.name} updates it in place", user=user)
        if targets and _may_read(node, targets):
            return Refusal("it reads what %{user.name} overwrites", user=user)
    return None


def _may_read(node: Node, targets: Sequence[Node]) -> bool:
    """Whether a node might load from one of `targets` if it were inlined. True if the search gives up."""
    queue = [node]
    for current in islice(queue, _LONGEST_SEARCH):
        if current in targets:
            return True
        if is_inlinable(current):
            queue += [operand for operand in current.operands if operand not in queue]
    return len(queue) > _LONGEST_SEARCH


def _should_materialise(node: Node, demand: _Demand) -> Refusal | None:
    """The cost model: why storing a node is cheaper than recomputing it, if it is."""
    if demand.depth >= _DEEPEST:
        return Refusal("the expression above it is already {depth} ops deep", depth=demand.depth)
    weight = OPS[node.op].weight
    if not weight:
        return None
    if demand.rereader:
        return Refusal("%{user.name} reads each element many times", user=demand.rereader)
    if _quantises(node):
        return Refusal("it is the narrowest form of its values, so it is the one to store if any is")
    if not demand.repeats:
        return None
    full_size = {operand for operand in node.operands if operand.op not in ("broadcast", "iota", "constant")}
    if len(full_size) <= 1 and demand.repeated_work + weight <= _MOST_REPEATED_WORK:
        return None
    if demand.broadcaster:
        return Refusal("%{user.name} repeats each element", user=demand.broadcaster)
    return Refusal("it is needed in several places, and computing it in each would cost more")


def _quantises(node: Node) -> bool:
    is_narrow = node.op == "convert" and node.dtype.kind in Kind.INTEGER and node.dtype.bits == 8
    return is_narrow and node.operands[0].dtype.is_float and node.tensor.size != 1


def _propagate_demand(demand: _Demand, node: Node, operand: Node, operand_demand: _Demand) -> None:
    """Add to the demand on an operand what follows from `demand`, which is on its consumer `node`."""
    op = OPS[node.op]
    if not is_inlinable(operand):
        return
    is_single = operand.tensor.size == 1  # so its one element is computed outside the loops
    for root, views in list(demand.places)[:2]:  # two are enough to show that it is recomputed
        path = views if op.category is Category.ELEMENTWISE else (node, views)
        operand_demand.places.add((root, None if is_single else path))
    if not is_single:
        spreads = node.op == "broadcast" and node.tensor.size != operand.tensor.size
        rereads = any(op.rereads(OpContext(node), at) for at, each in enumerate(node.operands) if each is operand)
        operand_demand.rereader = operand_demand.rereader or (node if rereads else demand.rereader)
        operand_demand.broadcaster = operand_demand.broadcaster or (node if spreads else demand.broadcaster)
    if demand.repeats:
        operand_demand.repeated_work = max(operand_demand.repeated_work, demand.repeated_work + op.weight)
    operand_demand.depth = max(operand_demand.depth, demand.depth + 1)
