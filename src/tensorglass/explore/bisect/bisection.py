"""Finding the first pass, firing of a rule or kernel that changes an output by more than it may.

The interpreter runs the program as each pass left it. Among the firings of a pass, halving finds each one that changes
a bit of an output, and that is then held to its own label. So a rule that may round hides no fault of one that may not.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import inf
from typing import Any

import numpy as np

from tensorglass.compiler import Compilation, options_for
from tensorglass.explore.bisect.kernel_checking import CheckedRun
from tensorglass.explore.diff.differences import diff
from tensorglass.explore.rule_check.checking import check_firings
from tensorglass.explore.verification import (
    Coverage,
    bound_for,
    bound_of,
    complaint_of,
    coverage_of,
    interpret,
    is_identical,
)
from tensorglass.importers.dialects import is_foreign
from tensorglass.interpreter.graphs import Interpreter
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Names, Node, post_order
from tensorglass.ir.types import tensors_in
from tensorglass.ir.values import arrays_in, map_arrays
from tensorglass.matching.faults import shown
from tensorglass.matching.rewriting import Firing
from tensorglass.matching.rules import Label
from tensorglass.passes.legalize import legalize
from tensorglass.passes.support import refuse_unrunnable
from tensorglass.passes.trace import PassRecord, RuleRun, Trace
from tensorglass.runtime.dispatch import Dispatcher
from tensorglass.runtime.signature import Call
from tensorglass.tracing import graph

_OPTIMISING_STAGES = ("inlined", "simplified", "lowered", "fused")
_MOST_CHANGES = 8
_MOST_GROWTH, _SPARE_STEPS = 50, 50_000
"""In the interpreter's steps, beside those of its first run."""
_MAGNIFIED = "each step keeps to its label, but their rounding adds up or is magnified"


@dataclass(frozen=True)
class Culprit:
    kind: str
    """One of "rule", "pass" and "kernel"; or "rounding", if steps that are each right add up to the difference."""
    name: str
    reason: str
    label: str = Label.EXACT
    location: Location | None = None
    before: Sequence[str] = field(default=())
    after: Sequence[str] = field(default=())


def bisect(compilation: Compilation, call: Call) -> Culprit | None:
    """The first pass, rule or kernel that changes a result of this call by more than its label allows."""
    suspects: list[Culprit] = []  # firings that change an output, but keep to their labels where they are

    def among(records: Iterable[PassRecord], own_call: Call, bound: float) -> Culprit | None:
        search = _Search(own_call, bound, suspects)
        return next(filter(None, map(search.in_pass, filter(_is_optimisation, records))), None)

    # Passes come before any native code runs, since a wrong rule may have made a loop endless.
    is_model = is_foreign(compilation.input)
    compilation.stage("bound" if is_model else "fused")
    if culprit := among(compilation.trace.passes, call, bound_of(compilation)):
        return culprit
    executions = Dispatcher(compilation).executions(call.arguments)
    if is_model:  # which is compiled in versions and regions that only a call brings about
        for code, own_call, _ in executions:
            code.compilation.stage("fused")  # no pass has run yet if the code came from the cache
            records = (each for each in code.compilation.trace.passes if each.stage != "bound")
            if culprit := among(records, own_call, _bound_of_part(code.compilation)):
                return culprit
    for code, own_call, result in executions:
        if culprit := _in_native_code(code.compilation, own_call, map_arrays(result, np.asarray)):
            return culprit
    return _added_up(compilation, call, map_arrays(executions[-1].result, np.asarray), suspects) if suspects else None


def coverage_of_search(compilation: Compilation, call: Call) -> Coverage:
    """How much a search that found no culprit had to compare. Raises an `Error` if that is nothing."""
    coverage = coverage_of(map_arrays(Dispatcher(compilation).call(call.arguments, {}), np.asarray))
    if coverage.is_vacuous:
        raise Error(f"nothing could be compared, since in the results {coverage}; give other inputs with --inputs")
    return coverage


def _is_optimisation(record: PassRecord) -> bool:
    """Whether the interpreter can run both sides of a pass. The others give a program its meaning, or its loops."""
    return bool(record.rule_run) or record.name == "inline_for_rules" or record.stage in _OPTIMISING_STAGES


def _bound_of_part(compilation: Compilation) -> float:
    return bound_for(compilation.stage("legal"))


def _added_up(compilation: Compilation, call: Call, actual: Any, suspects: Sequence[Culprit]) -> Culprit | None:
    """The first suspect, if the result differs too much from that of the program as it was written."""
    search = _Search(call, bound_of(compilation), [])
    expected = search.outputs(compilation.stage("checked"))
    label = Label.UNSAFE if any(suspect.label == Label.UNSAFE for suspect in suspects) else Label.ROUNDING
    if not (reason := search.excess(expected, actual, label)):
        return None
    first = next((suspect for suspect in suspects if suspect.reason), suspects[0])
    return replace(first, reason=f"{_MAGNIFIED}: {reason}")


class _Limited(Interpreter):
    """A wrong rule may have broken the counter of a loop."""

    steps_taken, most_steps = 0, inf

    def evaluate(self, node: Node, *operands: Any) -> Any:
        self.steps_taken += 1
        if self.steps_taken > self.most_steps:
            raise Error("it does not end")
        return super().evaluate(node, *operands)


class _Search:
    def __init__(self, call: Call, bound: float, suspects: list[Culprit]) -> None:
        self._call, self._bound, self._suspects, self._most_steps = call, bound, suspects, inf
        self._last: tuple[Module | None, Any] = None, None

    def outputs(self, module: Module) -> Any:
        """Or the error that it gives."""
        if module is not self._last[0]:
            try:
                self._last = module, self._run(module)
            except Error as error:
                self._last = module, error
        return self._last[1]

    def _run(self, module: Module) -> Any:
        if is_foreign(module):
            return interpret(module, self._call.arguments)
        module = legalize(module, options_for("interpreter"), Trace())
        refuse_unrunnable(module)
        interpreter = _Limited(module, self._call.sizes)
        interpreter.most_steps = self._most_steps
        result = interpreter.call(interpreter.module.entry, *self._call.arguments)
        self._most_steps = (
            self._most_steps if self._most_steps < inf else _MOST_GROWTH * interpreter.steps_taken + _SPARE_STEPS
        )
        return result

    def in_pass(self, each: PassRecord) -> Culprit | None:
        before, after = self.outputs(each.rule_run.module if each.rule_run else each.before), self.outputs(each.after)
        if _are_alike(before, after):
            return None
        if each.rule_run and each.firings:
            return self._among_firings(each.rule_run, each.after)
        if not (
            reason := self.excess(
                before,
                after,
                Label.ROUNDING
                if _sums_floats(x for f in each.before.functions.values() for x in f.nodes)
                else Label.EXACT,
            )
        ):
            return None
        changes = diff(each.before, each.after)[:_MOST_CHANGES]
        old, new = ([shown(node) for x in changes if (node := getattr(x, side))] for side in ("before", "after"))
        return Culprit("pass", each.name, reason, before=old, after=new)

    def _among_firings(self, run: RuleRun, after: Module) -> Culprit | None:
        steps = [step for step in run.firings if step.after is not step.before]
        known = replace(run.module, functions={**after.functions, **run.module.functions})
        after_some = cache(lambda count: self.outputs(run.stopped_after(count)))
        for number in _changes(after_some, 0, len(steps)):
            step = steps[number]
            reason = self.excess(after_some(number), after_some(number + 1), step.rule.label)
            found = Culprit("rule", step.rule.name, reason or "", step.rule.label, step.before.location, *_texts(step))
            if reason and (isinstance(after_some(number + 1), Error) or self._is_wrong_by_itself(step, known)):
                return found
            self._suspects.append(replace(found, kind="rounding"))
        return None

    def _is_wrong_by_itself(self, step: Firing, module: Module) -> bool:
        """On the operands that it has in this call if it is in the entry, and otherwise on random ones."""
        entry, both = module.entry, graph.apply("tuple", step.before, step.after)
        if not {node for node in post_order([both]) if node.op == "parameter"} <= set(entry.parameters):
            return not check_firings(step.rule, [(step.before, step.after, module)])
        alone = replace(module, functions={**module.functions, entry.name: entry.with_body(entry.parameters, both)})
        values = self.outputs(alone)
        if isinstance(values, Error):
            return True
        if step.rule.label is Label.UNSAFE and _loses_every_finite_value(*values):  # these operands cannot decide
            return not check_firings(step.rule, [(step.before, step.after, module)])
        is_summed = step.rule.label is Label.EXACT and _sums_floats(step.built)
        return not is_identical(*values) and bool(
            self.excess(values[0], values[1], Label.ROUNDING if is_summed else step.rule.label)
        )

    def excess(self, before: Any, after: Any, label: Label) -> str | None:
        """How a change of the outputs goes beyond a label, if it does."""
        if isinstance(before, Error) or isinstance(after, Error):  # a rule may replace what cannot be run
            return None if isinstance(before, Error) else f"the program then fails: {after.message}"
        if label is Label.UNSAFE:
            if _loses_every_finite_value(before, after):
                return "an output is no longer finite anywhere that it was"
            pairs = [_where_finite(*pair) for pair in zip(arrays_in(before), arrays_in(after), strict=True)]
            before, after = (tuple(pair[side] for pair in pairs) for side in (0, 1))
        if label is Label.EXACT:
            return (
                complaint_of(after, before, self._bound)
                or complaint_of(after, before, 0)
                or "the sign of a zero changes"
            )
        return complaint_of(after, before, self._bound)


def _changes(outputs: Callable[[int], Any], low: int, high: int) -> Iterator[int]:
    """The numbers of the steps that change the outputs, in order."""
    if not _are_alike(outputs(low), outputs(high)):
        if high - low == 1:
            yield low
        else:
            yield from _changes(outputs, low, middle := (low + high) // 2)
            yield from _changes(outputs, middle, high)


def _are_alike(before: Any, after: Any) -> bool:
    if isinstance(before, Error) or isinstance(after, Error):
        return isinstance(before, Error) and isinstance(after, Error)
    return is_identical(before, after)


def _sums_floats(nodes: Iterable[Node]) -> bool:
    """NumPy orders a sum by the layout of its terms, so even an exact change before one may move a last bit."""
    sums = (node for node in nodes if node.op in ("dot", "convolution", "reduce") or "." in node.op)
    return any(tensor.dtype.kind in Kind.INEXACT for node in sums for tensor in tensors_in(node.type))


def _texts(step: Firing) -> tuple[list[str], list[str]]:
    """Of the matched node with its operands, and of what was built, under names that tell them all apart."""
    before = [*(x for x in dict.fromkeys(step.before.operands) if x.operands), step.before]
    after, fresh, named = list(step.built or [step.after]), Names().fresh, dict[Node, Node]()
    for node in (each for x in before + after for each in (*x.operands, x)):
        if node not in named:
            named[node] = replace(node.with_operands(named.get(x, x) for x in node.operands), name=fresh(node.name))
    return [shown(named[node]) for node in before], [shown(named[node]) for node in after]


def _where_finite(before: Any, after: Any) -> tuple[Any, Any]:
    if dtypes.FROM_NUMPY[before.dtype].kind not in Kind.INEXACT:
        return before, after
    finite = np.isfinite(before) & np.isfinite(after)
    return before[finite], after[finite]


def _loses_every_finite_value(before: Any, after: Any) -> bool:
    """Whether some output had finite values, and has none left to compare with them."""
    pairs = zip(arrays_in(before), arrays_in(after), strict=True)
    return any(_where_finite(old, old)[0].size and not _where_finite(old, new)[0].size for old, new in pairs)


def _in_native_code(compilation: Compilation, call: Call, actual: Any) -> Culprit | None:
    bound = _bound_of_part(compilation)
    if not (reason := complaint_of(actual, _Search(call, bound, []).outputs(compilation.stage("fused")), bound)):
        return None
    run = CheckedRun(compilation, call, bound)
    if failure := run.failure:
        kernel, how = failure
        function = compilation.stage("fused").functions.get(kernel.name)
        before, after = (str(x).splitlines() for x in (function or "", kernel))
        return Culprit(
            "kernel",
            kernel.name,
            f"its own {how}; the program's {reason}",
            Label.ROUNDING,
            kernel.location,
            before,
            after,
        )
    if not is_identical(run.result, actual):
        return Culprit("pass", "the memory plan", f"each kernel is right on its own, but {reason}")
    worst, error = max(run.errors.items(), key=lambda item: item[1])
    cause = f"{_MAGNIFIED}: {reason}"
    return Culprit(
        "rounding",
        worst.name,
        f"{cause}; this kernel has the largest error, of {error:.1e}",
        Label.ROUNDING,
        worst.location,
    )
