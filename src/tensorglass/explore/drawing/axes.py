"""The schedule graph: under each tensor its axes, and what our compiler made of them."""

from tensorglass.explore.drawing.dot import CELLS, FAINT, Markup, text
from tensorglass.explore.drawing.transforms import MODE_COLOURS, modes_by_axis
from tensorglass.explore.lineage.lineage import Lineage
from tensorglass.explore.lineage.placements import Placement
from tensorglass.ir.loops import Mode
from tensorglass.ir.nests import Role
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType, Type

Cell = tuple[str, str, list[Mode]]
"""The name of an axis, its extent, and the modes of its loops."""


def axes_label(node: Node, type: Type, lineage: Lineage, is_explicit: bool) -> Markup | None:
    """A tensor that has loops of its own shows their root axes. Any other shows the axes of its shape."""
    placements = lineage.placements_of(node) if node.op != "parameter" else ()
    cells = _loop_axes(node, placements[0], lineage) if placements else None
    shape = type.shape if isinstance(type, TensorType) else ()
    if not (cells or shape):
        return None
    row = "".join(_cell(*cell, is_explicit) for cell in cells or [("", str(extent), []) for extent in shape])
    caption = ""
    if placements:
        kernels = list(dict.fromkeys(placement.kernel for placement in placements))
        where = f"@{kernels[0]}" if len(kernels) == 1 else f"{len(kernels)} kernels"
        words = text(where if cells else f"inside {where}", 8, FAINT)
        caption = f'<tr><td border="0" colspan="{len(cells or shape)}">{words}</td></tr>'
    return Markup(f"{CELLS}<tr>{row}</tr>{caption}</table>")


def _loop_axes(node: Node, placement: Placement, lineage: Lineage) -> list[Cell] | None:
    """The axes of the nest that has the node's value as a root or, failing that, a step towards it."""
    kernel, roots = placement.schedule, placement.fusion.attributes["nests"]
    nest_of = {name: number for number, names in enumerate(roots) for name in names}
    own = (fused for home, fused, _ in lineage.fused_nodes(node) if home is placement)
    number = next((nest_of[fused.name] for fused in own if fused.name in nest_of), None)
    if number is None:
        return None
    # An op that takes several nests makes its result in the last.
    schedules = [kernel.rows, kernel.nests[number if len(roots) == len(kernel.nests) else -1]] if kernel.nests else []
    cells = []
    for schedule in filter(None, schedules):
        modes = modes_by_axis(schedule, kernel.algorithm.row)
        for axis in (axis for axis in schedule.nest.axes if axis.name in modes):
            cells.append((axis.name, f"{axis.extent}" + " reduced" * (axis.role is Role.REDUCED), modes[axis.name]))
    return cells


def _cell(name: str, extent: str, modes: list[Mode], is_explicit: bool) -> str:
    special = [mode for mode in (Mode.PARALLEL, Mode.BLOCK, Mode.THREAD, Mode.VECTOR, Mode.UNROLLED) if mode in modes]
    content = text(f"{name}: {extent}" if name and is_explicit else extent, 9)
    if special:
        content += "<br/>" + text(", ".join(special) if is_explicit else special[0], 7, FAINT)
    return f'<td bgcolor="{MODE_COLOURS[special[0] if special else Mode.SERIAL] if modes else "white"}">{content}</td>'
