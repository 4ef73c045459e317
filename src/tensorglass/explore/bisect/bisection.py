"""Finding the first pass, rule firing or kernel that changes an output by more than its label allows.

The interpreter runs the program as each pass left it. Within a pass, a binary search finds each
firing that changes a bit of an output, and that firing is held to its own rule's label. So a rule
that may round cannot hide the fault of an exact one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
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
from tensorglass.matching.phrases import shown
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
"""A run counts as endless after this many times the steps of the first run, plus the spare steps."""
_MAGNIFIED = "each step keeps to its label, but their rounding adds up or is magnified"


@dataclass(frozen=True)
class Culprit:
    """The step of a compilation that changed a result, with the text of the code before and after it."""

    kind: str
    """One of "rule", "pass" and "kernel"; or "rounding", if steps that are each right add up to the difference."""
    name: str
    reason: str
    label: str = Label.EXACT
    location: Location | None = None
    before: Sequence[str] = ()
    after: Sequence[str] = ()


def bisect(compilation: Compilation, call: Call) -> Culprit | None:
    """The first pass, rule or kernel that changes a result of this call by more than its label allows."""
    suspects: list[Culprit] = []  # firings that change an output, but keep to their labels

    # Passes are searched before any native code runs, since a wrong rule may have made a loop endless.
    is_model = is_foreign(compilation.input)
    compilation.stage("bound" if is_model else "fused")
    search = _PassSearch(call, bound_of(compilation), suspects)
    if culprit := search.in_passes(compilation.trace.passes):
        return culprit

    executions = Dispatcher(compilation).executions(call.arguments)
    if is_model:  # its later passes run on the regions that only a call brings about
        for code, region_call, _ in executions:
            region = code.compilation
            region.stage("fused")  # no pass has run yet if the code came from the cache
            records = [record for record in region.trace.passes if record.stage != "bound"]
            search = _PassSearch(region_call, _bound_of_region(region), suspects)
            if culprit := search.in_passes(records):
                return culprit

    for code, region_call, result in executions:
        if culprit := _in_native_code(code.compilation, region_call, map_arrays(result, np.asarray)):
            return culprit

    if not suspects:
        return None
    actual = map_arrays(executions[-1].result, np.asarray)
    return _accumulated_rounding(compilation, call, actual, suspects)


def coverage_of_search(compilation: Compilation, call: Call) -> Coverage:
    """How much a search that found no culprit had to compare. Raises an `Error` if that is nothing."""
    result = Dispatcher(compilation).call(call.arguments, {})
    coverage = coverage_of(map_arrays(result, np.asarray))
    if coverage.is_vacuous:
        raise Error(f"nothing could be compared, since in the results {coverage}; give other inputs with --inputs")
    return coverage


def _is_optimisation(record: PassRecord) -> bool:
    """Whether the interpreter can run both sides of a pass. The others give a program its meaning, or its loops."""
    return bool(record.rule_run) or record.name == "inline_for_rules" or record.stage in _OPTIMISING_STAGES


def _bound_of_region(compilation: Compilation) -> float:
    return bound_for(compilation.stage("legal"))


def _accumulated_rounding(
    compilation: Compilation, call: Call, actual: Any, suspects: Sequence[Culprit]
) -> Culprit | None:
    """The first suspect, if the result differs too much from that of the program as it was written."""
    search = _PassSearch(call, bound_of(compilation), [])
    expected = search.outputs(compilation.stage("checked"))
    is_unsafe = any(suspect.label == Label.UNSAFE for suspect in suspects)
    reason = search.violation(expected, actual, Label.UNSAFE if is_unsafe else Label.ROUNDING)
    if not reason:
        return None
    first = next((suspect for suspect in suspects if suspect.reason), suspects[0])
    return replace(first, reason=f"{_MAGNIFIED}: {reason}")


class _StepLimitedInterpreter(Interpreter):
    """An interpreter that gives up after so many steps, since a wrong rule may have broken a loop counter."""

    steps_taken = 0
    most_steps = inf

    def evaluate(self, node: Node, *operands: Any) -> Any:
        self.steps_taken += 1
        if self.steps_taken > self.most_steps:
            raise Error("it does not end")
        return super().evaluate(node, *operands)


class _PassSearch:
    """A search among passes, which interprets one call on the module before and after each.

    A firing that changes an output but keeps to its label is appended to `suspects`.
    """

    def __init__(self, call: Call, bound: float, suspects: list[Culprit]) -> None:
        self._call = call
        self._bound = bound
        self._suspects = suspects
        self._most_steps = inf
        # What one pass gives is what the next one takes, so a cache of one run halves the work.
        self._last_module: Module | None = None
        self._last_outputs: Any = None

    def in_passes(self, records: Iterable[PassRecord]) -> Culprit | None:
        """The first culprit in these passes."""
        for record in filter(_is_optimisation, records):
            if culprit := self._in_pass(record):
                return culprit
        return None

    def outputs(self, module: Module) -> Any:
        """The interpreter's result for a module, or the `Error` that it raises."""
        if module is not self._last_module:
            try:
                self._last_outputs = self._interpret(module)
            except Error as error:
                self._last_outputs = error
            self._last_module = module
        return self._last_outputs

    def violation(self, before: Any, after: Any, label: Label) -> str | None:
        """How a change of the outputs goes beyond a label, if it does. For `exact`, they must be known to differ."""
        if isinstance(before, Error):
            return None  # a rule may replace what cannot be run
        if isinstance(after, Error):
            return f"the program then fails: {after.message}"
        if label is Label.UNSAFE:
            if _loses_every_finite_value(before, after):
                return "an output is no longer finite anywhere that it was"
            pairs = [_where_finite(*pair) for pair in zip(arrays_in(before), arrays_in(after), strict=True)]
            before = tuple(old for old, _ in pairs)
            after = tuple(new for _, new in pairs)
        complaint = complaint_of(after, before, self._bound)
        if label is Label.EXACT:
            return complaint or complaint_of(after, before, 0) or "the sign of a zero changes"
        return complaint

    def _interpret(self, module: Module) -> Any:
        if is_foreign(module):
            return interpret(module, self._call.arguments)
        module = legalize(module, options_for("interpreter"), Trace())
        refuse_unrunnable(module)
        interpreter = _StepLimitedInterpreter(module, self._call.sizes)
        interpreter.most_steps = self._most_steps
        result = interpreter.call(interpreter.module.entry, *self._call.arguments)
        if self._most_steps == inf:
            self._most_steps = _MOST_GROWTH * interpreter.steps_taken + _SPARE_STEPS
        return result

    def _in_pass(self, record: PassRecord) -> Culprit | None:
        before = self.outputs(record.rule_run.module if record.rule_run else record.before)
        after = self.outputs(record.after)
        if _are_alike(before, after):
            return None
        if record.rule_run and record.firings:
            return self._among_firings(record.rule_run, record.after)

        nodes = (node for function in record.before.functions.values() for node in function.nodes)
        label = Label.ROUNDING if _sums_floats(nodes) else Label.EXACT
        reason = self.violation(before, after, label)
        if not reason:
            return None
        changes = diff(record.before, record.after)[:_MOST_CHANGES]
        old = [shown(change.before) for change in changes if change.before]
        new = [shown(change.after) for change in changes if change.after]
        return Culprit("pass", record.name, reason, before=old, after=new)

    def _among_firings(self, run: RuleRun, rewritten: Module) -> Culprit | None:
        firings = [firing for firing in run.firings if firing.after is not firing.before]
        # A replacement may call functions that only the rewritten module has.
        module = replace(run.module, functions={**rewritten.functions, **run.module.functions})
        outputs_after = cache(lambda count: self.outputs(run.stopped_after(count)))
        for number in _changing_steps(outputs_after, 0, len(firings)):
            firing = firings[number]
            rule = firing.rule
            before, after = outputs_after(number), outputs_after(number + 1)
            reason = self.violation(before, after, rule.label)
            old, new = _texts_of(firing)
            culprit = Culprit("rule", rule.name, reason or "", rule.label, firing.before.location, old, new)
            if reason and (isinstance(after, Error) or self._is_wrong_by_itself(firing, module)):
                return culprit
            self._suspects.append(replace(culprit, kind="rounding"))
        return None

    def _is_wrong_by_itself(self, firing: Firing, module: Module) -> bool:
        """Whether a firing breaks its label at the node itself, so that no later op merely magnified its rounding.

        A firing in the entry is tried on the operands that it has in this call, and any other on random ones.
        """
        entry = module.entry
        both = graph.apply("tuple", firing.before, firing.after)
        parameters = {node for node in post_order([both]) if node.op == "parameter"}
        if not parameters <= set(entry.parameters):
            return _fails_on_random_values(firing, module)

        probe = entry.with_body(entry.parameters, both)
        values = self.outputs(replace(module, functions={**module.functions, entry.name: probe}))
        if isinstance(values, Error):
            return True
        before, after = values
        label = firing.rule.label
        if label is Label.UNSAFE and _loses_every_finite_value(before, after):
            return _fails_on_random_values(firing, module)  # these operands cannot decide
        if label is Label.EXACT and _sums_floats(firing.built):
            label = Label.ROUNDING
        return not is_identical(before, after) and bool(self.violation(before, after, label))


def _fails_on_random_values(firing: Firing, module: Module) -> bool:
    return not check_firings(firing.rule, [(firing.before, firing.after, module)])


def _changing_steps(outputs_after: Callable[[int], Any], low: int, high: int) -> Iterator[int]:
    """The numbers of the steps that change the outputs, in order, found by binary search."""
    if _are_alike(outputs_after(low), outputs_after(high)):
        return
    if high - low == 1:
        yield low
        return
    middle = (low + high) // 2
    yield from _changing_steps(outputs_after, low, middle)
    yield from _changing_steps(outputs_after, middle, high)


def _are_alike(before: Any, after: Any) -> bool:
    if isinstance(before, Error) or isinstance(after, Error):
        return isinstance(before, Error) and isinstance(after, Error)
    return is_identical(before, after)


def _sums_floats(nodes: Iterable[Node]) -> bool:
    """Whether any of the nodes may add up floats. A foreign op, whose name has a dot, always may.

    NumPy orders a sum by the layout of its terms, so even an exact change before one may move a last bit.
    """
    sums = (node for node in nodes if node.op in ("dot", "convolution", "reduce") or "." in node.op)
    return any(tensor.dtype.kind in Kind.INEXACT for node in sums for tensor in tensors_in(node.type))


def _texts_of(firing: Firing) -> tuple[list[str], list[str]]:
    """The lines of the matched node with its operands, and those of its replacement, under unique names."""
    computed_operands = [operand for operand in dict.fromkeys(firing.before.operands) if operand.operands]
    before = [*computed_operands, firing.before]
    after = list(firing.built or [firing.after])
    names = Names()
    renamed: dict[Node, Node] = {}
    for line in before + after:
        for node in (*line.operands, line):
            if node not in renamed:
                operands = [renamed.get(operand, operand) for operand in node.operands]
                renamed[node] = replace(node.with_operands(operands), name=names.fresh(node.name))
    return [shown(renamed[node]) for node in before], [shown(renamed[node]) for node in after]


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
    """What to blame if the native result differs from the interpreter's on the fused module."""
    bound = _bound_of_region(compilation)
    fused = compilation.stage("fused")
    expected = _PassSearch(call, bound, []).outputs(fused)
    reason = complaint_of(actual, expected, bound)
    if not reason:
        return None

    run = CheckedRun(compilation, call, bound)
    if run.failure:
        kernel, complaint = run.failure
        before = str(fused.functions.get(kernel.name, "")).splitlines()
        after = str(kernel).splitlines()
        reason = f"its own {complaint}; the program's {reason}"
        return Culprit("kernel", kernel.name, reason, Label.ROUNDING, kernel.location, before, after)
    if not is_identical(run.result, actual):
        return Culprit("pass", "the memory plan", f"each kernel is right on its own, but {reason}")
    worst, error = max(run.errors.items(), key=lambda item: item[1])
    reason = f"{_MAGNIFIED}: {reason}; this kernel has the largest error, of {error:.1e}"
    return Culprit("rounding", worst.name, reason, Label.ROUNDING, worst.location)
