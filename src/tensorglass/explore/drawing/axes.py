"""The table under each tensor in a drawing, which shows its axes and the loops that they became."""

from typing import NamedTuple

from tensorglass.explore.drawing.dot import CELLS, FAINT, Markup, text
from tensorglass.explore.drawing.transforms import MODE_COLOURS, modes_by_axis
from tensorglass.explore.lineage.lineage import Lineage
from tensorglass.explore.lineage.placements import Placement
from tensorglass.ir.loops import Mode
from tensorglass.ir.nests import Role
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType, Type

_SPECIAL_MODES = (Mode.PARALLEL, Mode.BLOCK, Mode.THREAD, Mode.VECTOR, Mode.UNROLLED)
"""The modes that a cell names. The first that an axis has gives the cell its colour."""


class _AxisCell(NamedTuple):
    name: str
    extent: str
    modes: list[Mode]
    """The modes of the loops that the axis went into."""


def axes_label(node: Node, type: Type, lineage: Lineage, is_explicit: bool) -> Markup | None:
    """A row with the root axes of a node's loops or, if it has no loops of its own, the axes of its shape."""
    placements = lineage.placements_of(node) if node.op != "parameter" else []
    loop_cells = _loop_axes(node, placements[0], lineage) if placements else []
    shape = type.shape if isinstance(type, TensorType) else ()
    cells = loop_cells or [_AxisCell("", str(extent), []) for extent in shape]
    if not cells:
        return None
    row = "".join(_cell_markup(cell, is_explicit) for cell in cells)
    caption = ""
    if placements:
        kernels = list(dict.fromkeys(placement.kernel for placement in placements))
        where = f"@{kernels[0]}" if len(kernels) == 1 else f"{len(kernels)} kernels"
        words = text(where if loop_cells else f"inside {where}", 8, FAINT)
        caption = f'<tr><td border="0" colspan="{len(cells)}">{words}</td></tr>'
    return Markup(f"{CELLS}<tr>{row}</tr>{caption}</table>")


def _loop_axes(node: Node, placement: Placement, lineage: Lineage) -> list[_AxisCell]:
    """The axes of the nest that has the node's value as a root or, failing that, a step towards it."""
    kernel = placement.schedule
    roots = placement.fusion.attributes["nests"]
    nest_of = {name: number for number, names in enumerate(roots) for name in names}
    own = (fused for home, fused, _ in lineage.fused_nodes(node) if home is placement)
    number = next((nest_of[fused.name] for fused in own if fused.name in nest_of), None)
    if number is None or not kernel.nests:
        return []
    if len(roots) != len(kernel.nests):
        number = -1  # an op that takes several nests makes its result in the last

    cells = []
    for schedule in filter(None, [kernel.rows, kernel.nests[number]]):
        modes = modes_by_axis(schedule, kernel.algorithm.row)
        for axis in schedule.nest.axes:
            if axis.name in modes:
                extent = f"{axis.extent} reduced" if axis.role is Role.REDUCED else str(axis.extent)
                cells.append(_AxisCell(axis.name, extent, modes[axis.name]))
    return cells


def _cell_markup(cell: _AxisCell, is_explicit: bool) -> str:
    content = text(f"{cell.name}: {cell.extent}" if cell.name and is_explicit else cell.extent, 9)
    colour = MODE_COLOURS[Mode.SERIAL] if cell.modes else "white"
    if special := [mode for mode in _SPECIAL_MODES if mode in cell.modes]:
        content += "<br/>" + text(", ".join(special) if is_explicit else special[0], 7, FAINT)
        colour = MODE_COLOURS[special[0]]
    return f'<td bgcolor="{colour}">{content}</td>'
