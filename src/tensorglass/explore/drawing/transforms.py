"""Drawing a kernel's schedule: the splits and merges that lead from its root axes to its loops."""

from collections.abc import Mapping

from tensorglass.explore.drawing.dot import CELLS, FAINT, Dot, Markup, lines, text
from tensorglass.explore.lineage.lineage import Lineage
from tensorglass.explore.lineage.placements import Placement
from tensorglass.ir.errors import Error
from tensorglass.ir.loops import Mode
from tensorglass.ir.nests import Axis, Role
from tensorglass.kernels.schedule.schedules import KernelSchedule, NestSchedule
from tensorglass.kernels.schedule.steps import Accumulate, MergeLoops, PrefetchLoad, Split, StageLoad

_ROOT = "#e9d5ff"
MODE_COLOURS = {
    Mode.SERIAL: "#f3f4f6",
    Mode.PARALLEL: "#bbf7d0",
    Mode.VECTOR: "#bfdbfe",
    Mode.UNROLLED: "#fde68a",
    Mode.BLOCK: "#bbf7d0",
    Mode.THREAD: "#fbcfe8",
}


def beginning(schedule: NestSchedule, row: Axis | None) -> NestSchedule:
    return NestSchedule.of(schedule.nest, row) if schedule.nest.writes or not row else NestSchedule.of_rows(row)


def modes_by_axis(schedule: NestSchedule, row: Axis | None) -> Mapping[str, list[Mode]]:
    """For each root axis, the modes of the loops that it went into, from the outermost."""
    roots = {loop.axis.name: {loop.axis.name} for loop in beginning(schedule, row).loops}
    names = list(roots)
    for step in schedule.steps:
        if isinstance(step, Split):
            roots[step.loop + "o"] = roots[step.loop + "i"] = roots[step.loop]
        elif isinstance(step, MergeLoops):
            roots[f"{step.outer}_{step.inner}"] = roots[step.outer] | roots[step.inner]
    return {name: list(dict.fromkeys(x.mode for x in schedule.loops if name in roots[x.axis.name])) for name in names}


def _placements_named(lineage: Lineage, name: str) -> list[Placement]:
    if placement := lineage.placement_named(name):
        return [placement]
    try:
        _, node = lineage.find(name)
    except Error:
        return []
    return lineage.placements_of(node)


def transforms_of(lineage: Lineage, wanted: str) -> str:
    """`wanted` names the kernel, or a node in it."""
    kernels = lineage.modules_at("kernels")[0].kernels
    placements = _placements_named(lineage, wanted)
    if not placements:
        notes = [f"its kernels are {', '.join(list(kernels)[:20])}{', ...' * (len(kernels) > 20)}"] if kernels else []
        raise Error(
            f"there is no scheduled kernel {wanted}, and none computes such a node",
            lineage.module.entry.location,
            notes,
        )
    return str(_drawn(placements[0].schedule))


def _drawn(kernel: KernelSchedule) -> Dot:
    dot, row = Dot(f"@{kernel.algorithm.name}: from root axes to loops"), kernel.algorithm.row
    parts = [("the rows", kernel.rows)] if kernel.rows else []
    for number, nest in enumerate(kernel.nests):
        parts.append(
            (f"nest {number}, for %{nest.nest.writes[0].buffer.name}" if nest.nest.writes else f"nest {number}", nest)
        )
    for title, schedule in parts:
        with dot.cluster(title):
            _nest(dot, schedule, beginning(schedule, row))
    return dot


def _axis(axis: Axis) -> list[str]:
    return [text(f"{axis.name}: {axis.extent}"), *([] if axis.role is Role.FREE else [text(axis.role, 9, FAINT)])]


def _row(dot: Dot, kind: str, cells: Mapping[str, tuple[str, list[str]]], caption: str) -> dict[str, str]:
    """One node, so that Graphviz keeps the order. Each cell is a colour and lines, and gets a port to link to."""
    row = "".join(
        f'<td port="p{at}" bgcolor="{colour}" cellpadding="6">{"<br/>".join(texts)}</td>'
        for at, (colour, texts) in enumerate(cells.values())
    )
    label = Markup(f'{CELLS}<tr><td border="0">{text(caption, 9, FAINT)}</td>{row}</tr></table>')
    node = dot.node(label, kind, shape="plain")
    return {name: f"{node}:p{at}" for at, name in enumerate(cells)}


def _nest(dot: Dot, final: NestSchedule, current: NestSchedule) -> None:
    roots = {loop.axis.name: (_ROOT, _axis(loop.axis)) for loop in current.loops}
    nodes = {name: f"{port}:s" for name, port in _row(dot, "root", roots, "root axes" if roots else "no axes").items()}
    for step in final.steps:
        following = current.then(step)
        assert isinstance(following, NestSchedule)
        if isinstance(step, Split | MergeLoops):
            words = f"split by {step.factor}" if isinstance(step, Split) else "merge"
            action = dot.node(lines(text(words, 10, FAINT)), "step", style="rounded", color="#d1d5db")
            for name in step.loops:
                dot.edge(nodes[name], action, arrowhead="none")
            for axis in (loop.axis for loop in following.loops if loop.axis.name not in current.position):
                nodes[axis.name] = dot.node(lines(*_axis(axis)), "axis")
                dot.edge(action, nodes[axis.name])
        current = following
    loops = {x.axis.name: (MODE_COLOURS[x.mode], _loop(x.axis, x.mode, final)) for x in final.loops}
    for name, port in _row(dot, "loop", loops, "loops, outermost first").items() if loops else ():
        dot.edge(nodes[name], f"{port}:n", style="dashed", arrowhead="none", minlen=2)


def _loop(axis: Axis, mode: Mode, schedule: NestSchedule) -> list[str]:
    notes = [f"{mode}({axis.extent})"]
    is_shared = schedule.is_around_threads(schedule.position[axis.name])
    notes += [
        f"stages %{x.load}{' in shared memory' * is_shared}"
        for x in schedule.steps
        if isinstance(x, StageLoad) and x.before == axis.name
    ]
    notes += [f"prefetches %{x.load}" for x in schedule.steps if isinstance(x, PrefetchLoad) and x.before == axis.name]
    notes += ["a total in each thread"] * (mode is Mode.THREAD and axis.role is Role.REDUCED)
    notes += ["fresh totals"] * (Accumulate(axis.name) in schedule.steps)
    return [text(f"for {axis.name}", bold=True), *(text(note, 9, FAINT) for note in notes)]
