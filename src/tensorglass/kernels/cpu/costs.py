"""A rough model of what a nest costs, in instructions. It is only ever used to compare schedules."""

from collections.abc import Iterable, Sequence

from tensorglass.ir.nests import Axis, Nest, Role
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Size, estimate
from tensorglass.ir.targets import Target
from tensorglass.kernels.schedule.scheduler import points
from tensorglass.kernels.schedule.schedules import Schedule
from tensorglass.primitives import OPS

SCATTERED = 3.0
"""To load or store one lane on its own."""
TRANSPOSED = 0.5
"""To load one lane as part of a square that is transposed in registers."""
_ACROSS_LANES = 24
"""To combine the lanes of a total."""
_LATENCY = 6
"""What a total that waits for its last update loses."""


def lanes(nest: Nest, target: Target) -> int:
    """How many of its widest elements fill a register. Narrow ones are mostly computed on as 32 bits."""
    stored = [node for node in nest.repeated + nest.final if node.op == "load" or node.dtype.is_float]
    widths = [node.dtype.bytes for node in stored] + [write.value.dtype.bytes for write in nest.writes]
    return target.vector_bytes // max(4, *widths)


def arithmetic(nodes: Iterable[Node]) -> int:
    return sum(OPS[node.op].weight for node in nodes if node.op in OPS)


def loaded_at(nodes: Iterable[Node]) -> list[Size]:
    return [node.attributes["index"] for node in nodes if node.op == "load"]


def final_accesses(nest: Nest) -> list[Size]:
    return loaded_at(nest.final) + [write.index for write in nest.writes]


def plain_cost(schedule: Schedule, axis: Axis | None, width: int, unrolled: Sequence[Axis] = ()) -> float:
    """With vectors of `width` lanes along one axis, or with none. Loads are shared along the `unrolled` axes."""
    nest, axes = schedule.nest, [loop.axis for loop in schedule.loops]
    results = points([x for x in axes if x.role is not Role.REDUCED])
    is_across = axis is not None and axis.role is Role.REDUCED

    def cost(nodes: Sequence[Node], stores: list[Size], along: Axis | None) -> float:
        loads = loaded_at(nodes)
        squares = [
            x
            for x in loads
            if along and is_scattered(schedule, x, along) and any(schedule.stride(x, y) == 1 for y in unrolled)
        ]
        others = [x for x in loads if x not in squares] + stores
        return point_cost(schedule, nodes, others, along, width) + TRANSPOSED * len(squares)

    final = cost(nest.final, [write.index for write in nest.writes], None if is_across else axis)
    repeated = cost(nest.repeated, [], axis)
    waiting = _LATENCY if nest.fold and axis is None else 0
    return results * (final + _ACROSS_LANES * is_across) + points(axes) * (repeated + waiting)


def point_cost(
    schedule: Schedule, nodes: Sequence[Node], accesses: Sequence[Size], axis: Axis | None, width: int
) -> float:
    if axis is None:
        return arithmetic(nodes) + len(accesses)
    extent = points([axis])
    share = -(-extent // width) / extent
    return share * arithmetic(nodes) + sum(_access(schedule.stride(x, axis), share) for x in accesses)


def is_scattered(schedule: Schedule, index: Size, axis: Axis) -> bool:
    return abs(estimate(schedule.stride(index, axis) or 0)) > 4


def _access(stride: Size | None, share: float) -> float:
    if stride is None:
        return 2 * SCATTERED
    distance = abs(estimate(stride))
    return share if distance <= 1 else min(SCATTERED, 3 * distance * share) if distance <= 4 else SCATTERED
