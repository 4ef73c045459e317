"""A stage as views show it, and its text with what the compiler decided there written beside the nodes."""

from collections import defaultdict
from collections.abc import Callable

from tensorglass.compiler import Compilation, backend_for
from tensorglass.importers.dialects import is_foreign
from tensorglass.infer.check import check
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.kernels.verify.bounds_checks import guard
from tensorglass.passes.composites import decompose_where
from tensorglass.passes.trace import Trace

_Notes = Callable[[Node], str | None]


def shown_stage(compilation: Compilation, stage: str) -> Module:
    """The module at a stage. The pipeline checks foreign ops only as it imports them, so that is made up for here."""
    if stage == "checked" and is_foreign(compilation.input):
        return check(compilation.input)
    return compilation.stage(stage)


def stage_text(compilation: Compilation, stage: str, *, constants: bool = False) -> str:
    module = shown_stage(compilation, stage)
    notes = {"fused": _fusion_notes, "kernels": _schedule_notes}.get(stage)
    return module.text(constants=constants, annotate=notes(compilation) if notes else None)


def stage_hlo(compilation: Compilation, stage: str) -> str:
    """The stage as HLO, in which the composites that the compiler has made are written out, since XLA lacks them."""
    module = shown_stage(compilation, stage)
    if stage not in ("input", "checked"):
        module = decompose_where(lambda node: True, module, Trace())
    return module.hlo()


def _fusion_notes(compilation: Compilation) -> _Notes:
    """Beside each fusion: why it is apart from those that it reads."""
    reasons: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for decision in compilation.trace.decisions:
        if decision.refusal is not None:
            reasons[decision.kernel][str(decision.refusal)] = None
    return lambda node: "; ".join(reasons[node.attributes["calls"].name]) if node.op == "fusion" else None


def _schedule_notes(compilation: Compilation) -> _Notes:
    """Beside each launch: the steps that led to the loops of its kernel, or the bounds checks on a written one."""
    backend, schedules = backend_for(compilation.options), compilation.trace.schedules
    notes = {}
    for name, kernel in compilation.stage("kernels").kernels.items():
        if name not in schedules:
            notes[name] = "; ".join(guard(kernel).notes)
        elif library := backend.library_for(kernel, schedules[name]):
            notes[name] = f"{library} does this, for any sizes that it takes; otherwise {schedules[name]}"
        else:
            notes[name] = str(schedules[name])
    return lambda node: notes.get(node.attributes["kernel"].name) if node.op == "launch" else None
