"""The text of a stage, with what the compiler decided there written beside the nodes."""

from collections import defaultdict
from collections.abc import Callable

from tensorglass.compiler import Compilation
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.kernels.verify.bounds_checks import guard


def stage_text(compilation: Compilation, stage: str, *, constants: bool = False) -> str:
    module: Module = getattr(compilation, stage)
    notes = {"fused": _fusion_notes, "kernels": _schedule_notes}.get(stage)
    return module.text(constants=constants, annotate=notes(compilation) if notes else None)


def _fusion_notes(compilation: Compilation) -> Callable[[Node], str | None]:
    """Beside each fusion: why it is apart from those that it reads."""
    reasons: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for decision in compilation.decisions:
        if decision.refusal is not None:
            reasons[decision.kernel][str(decision.refusal)] = None
    return lambda node: "; ".join(reasons[node.attributes["calls"].name]) if node.op == "fusion" else None


def _schedule_notes(compilation: Compilation) -> Callable[[Node], str | None]:
    """Beside each launch: the steps that led to the loops of its kernel, or the guards on a written one."""
    steps = {name: "; ".join(guard(kernel).notes) for name, kernel in compilation.fused.kernels.items()}
    steps |= {name: str(schedule) for name, schedule in compilation.schedules.items()}
    for name, kernel in compilation.kernels.kernels.items():
        if name in compilation.schedules and (
            library := compilation.backend.library_for(kernel, compilation.schedules[name])
        ):
            steps[name] = f"{library} does this, for any sizes that it takes; otherwise {steps[name]}"
    return lambda node: steps.get(node.attributes["kernel"].name) if node.op == "launch" else None
