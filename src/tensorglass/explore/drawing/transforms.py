"""Drawing a kernel's schedule: the splits and merges that lead from its root axes to its loops."""

from collections.abc import Mapping

from tensorglass.explore.drawing.dot import CELLS, FAINT, Dot, Markup, lines, text
from tensorglass.explore.lineage.lineage import Lineage
from tensorglass.explore.lineage.placements import Placement
from tensorglass.ir.errors import Error
from tensorglass.ir.loops import Mode
from tensorglass.ir.nests import Axis, Role
from tensorglass.kernels.schedule.schedules import KernelSchedule, NestSchedule
from tensorglass.kernels.schedule.steps import Accumulate, MergeLoops, PrefetchLoad, Split, StageLoad, Tensorize

_MOST_KERNELS_LISTED = 20
_ROOT_FILL = "#e9d5ff"
MODE_COLOURS = {
    Mode.SERIAL: "#f3f4f6",
    Mode.PARALLEL: "#bbf7d0",
    Mode.VECTOR: "#bfdbfe",
    Mode.UNROLLED: "#fde68a",
    Mode.BLOCK: "#bbf7d0",
    Mode.THREAD: "#fbcfe8",
}


def _unscheduled(schedule: NestSchedule, row: Axis | None) -> NestSchedule:
    """A schedule as it was before its first step, with one loop for each root axis."""
    if row and not schedule.nest.writes:
        return NestSchedule.of_rows(row)
    return NestSchedule.of(schedule.nest, row)


def modes_by_axis(schedule: NestSchedule, row: Axis | None) -> Mapping[str, list[Mode]]:
    """For each root axis, the modes of the loops that it went into, from the outermost."""
    roots = {loop.axis.name: {loop.axis.name} for loop in _unscheduled(schedule, row).loops}
    names = list(roots)
    for step in schedule.steps:
        if isinstance(step, Split):
            roots[step.loop + "o"] = roots[step.loop + "i"] = roots[step.loop]
        elif isinstance(step, MergeLoops):
            roots[f"{step.outer}_{step.inner}"] = roots[step.outer] | roots[step.inner]
    modes = {}
    for name in names:
        loops = [loop for loop in schedule.loops if name in roots[loop.axis.name]]
        modes[name] = list(dict.fromkeys(loop.mode for loop in loops))
    return modes


def _placements_named(lineage: Lineage, name: str) -> list[Placement]:
    if placement := lineage.placement_named(name):
        return [placement]
    try:
        _, node = lineage.find(name)
    except Error:
        return []
    return lineage.placements_of(node)


def transforms_of(lineage: Lineage, wanted: str) -> str:
    """The DOT drawing of a kernel's schedule. `wanted` names the kernel, or a node in it."""
    kernels = list(lineage.modules_at("kernels")[0].kernels)
    if placements := _placements_named(lineage, wanted):
        return str(_draw_kernel(placements[0].schedule))
    if len(kernels) > _MOST_KERNELS_LISTED:
        kernels[_MOST_KERNELS_LISTED:] = ["..."]
    notes = [f"its kernels are {', '.join(kernels)}"] if kernels else []
    message = f"there is no scheduled kernel {wanted}, and none computes such a node"
    raise Error(message, lineage.module.entry.location, notes)


def _draw_kernel(kernel: KernelSchedule) -> Dot:
    dot = Dot(f"@{kernel.algorithm.name}: from root axes to loops")
    parts = [("the rows", kernel.rows)] if kernel.rows else []
    for number, schedule in enumerate(kernel.nests):
        title = f"nest {number}"
        if writes := schedule.nest.writes:
            title += f", for %{writes[0].buffer.name}"
        parts.append((title, schedule))
    for title, schedule in parts:
        with dot.cluster(title):
            _draw_nest(dot, schedule, _unscheduled(schedule, kernel.algorithm.row))
    return dot


def _axis_texts(axis: Axis) -> list[str]:
    texts = [text(f"{axis.name}: {axis.extent}")]
    if axis.role is not Role.FREE:
        texts.append(text(axis.role, 9, FAINT))
    return texts


def _draw_row(dot: Dot, kind: str, cells: Mapping[str, tuple[str, list[str]]], caption: str) -> dict[str, str]:
    """Draw cells, each a colour and some texts, and return the port by which to link to each.

    The row is a single node, so that Graphviz keeps the cells in order.
    """
    row = "".join(
        f'<td port="p{at}" bgcolor="{colour}" cellpadding="6">{"<br/>".join(texts)}</td>'
        for at, (colour, texts) in enumerate(cells.values())
    )
    label = Markup(f'{CELLS}<tr><td border="0">{text(caption, 9, FAINT)}</td>{row}</tr></table>')
    node = dot.node(label, kind, shape="plain")
    return {name: f"{node}:p{at}" for at, name in enumerate(cells)}


def _draw_nest(dot: Dot, final: NestSchedule, current: NestSchedule) -> None:
    """Replay the steps that lead from `current` to `final`, and draw each split and merge."""
    roots = {loop.axis.name: (_ROOT_FILL, _axis_texts(loop.axis)) for loop in current.loops}
    ports = _draw_row(dot, "root", roots, "root axes" if roots else "no axes")
    node_of = {name: f"{port}:s" for name, port in ports.items()}
    for step in final.steps:
        following = current.then(step)
        assert isinstance(following, NestSchedule)
        if isinstance(step, Split | MergeLoops):
            words = f"split by {step.factor}" if isinstance(step, Split) else "merge"
            action = dot.node(lines(text(words, 10, FAINT)), "step", style="rounded", color="#d1d5db")
            for name in step.loops:
                dot.edge(node_of[name], action, arrowhead="none")
            new_axes = [loop.axis for loop in following.loops if loop.axis.name not in current.position]
            for axis in new_axes:
                node_of[axis.name] = dot.node(lines(*_axis_texts(axis)), "axis")
                dot.edge(action, node_of[axis.name])
        current = following

    if not final.loops:
        return
    loops = {
        loop.axis.name: (MODE_COLOURS[loop.mode], _loop_texts(loop.axis, loop.mode, final)) for loop in final.loops
    }
    for name, port in _draw_row(dot, "loop", loops, "loops, outermost first").items():
        dot.edge(node_of[name], f"{port}:n", style="dashed", arrowhead="none", minlen=2)


def _loop_texts(axis: Axis, mode: Mode, schedule: NestSchedule) -> list[str]:
    notes = [f"{mode}({axis.extent})"]
    is_shared = schedule.is_around_threads(schedule.position[axis.name])
    space = " in shared memory" if is_shared else ""
    for step in schedule.steps:
        if isinstance(step, StageLoad) and step.before == axis.name:
            notes.append(f"stages %{step.load}{space}")
    for step in schedule.steps:
        if isinstance(step, PrefetchLoad) and step.before == axis.name:
            notes.append(f"prefetches %{step.load}")
    if mode is Mode.THREAD and axis.role is Role.REDUCED:
        notes.append("a total in each thread")
    if Tensorize(axis.name) in schedule.steps:
        notes = ["one dot-product instruction", *notes[1:]]
    if Accumulate(axis.name) in schedule.steps:
        notes.append("fresh totals")
    return [text(f"for {axis.name}", bold=True), *(text(note, 9, FAINT) for note in notes)]
