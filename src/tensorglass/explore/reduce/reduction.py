"""Shrinking a program for as long as it fails in the same way, by delta debugging."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorglass.compiler import Compilation
from tensorglass.explore.reduce.case_values import calls_in, values_in
from tensorglass.explore.reduce.cases import Case
from tensorglass.importers.dialects import is_foreign
from tensorglass.infer.check import check
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Node
from tensorglass.ir.specialisation import specialise
from tensorglass.ir.types import TensorType
from tensorglass.passes.rewrite import typed_if_possible
from tensorglass.runtime.signature import Signature
from tensorglass.system.processes import CAN_ISOLATE, Death, isolated

Failure = Callable[[Case, float], str | None]
"""How a case fails within so many seconds, if it does."""
_LEAST_SECONDS = 5


class Reduction:
    """`case` is the smallest so far, also if `run` is interrupted."""

    def __init__(self, case: Case, failure: Failure, seconds: float, shrunk: Callable[[Case], None]) -> None:
        if not CAN_ISOLATE:
            raise Error("reduce needs Linux or macOS, since it tries each program in a forked process")
        self.case, self._failure, self._shrunk, self.trials = case, failure, shrunk, 0
        start = time.monotonic()
        self.description = failure(case, seconds)
        self._seconds = min(seconds, _LEAST_SECONDS + 4 * (time.monotonic() - start))
        self._is_well_typed = _is_well_typed(case)

    def run(self) -> None:
        self._try(lambda: with_fixed_sizes(self.case))
        while True:
            before = self.case.weight
            self._simplify_calls()
            self._remove_nodes()
            self._shorten_axes()
            if self._enter_a_callee():
                continue
            for name in list(self.case.module.functions):
                self._bypass_nodes(name)
            if self.case.weight >= before and not self._expand_foreign_ops():
                return self._simplify_inputs()

    def _try(self, make: Callable[[], Case | None], must_shrink: bool = False) -> bool:
        """A change that cannot be made, or that cannot be written for the command, is just not taken."""
        try:
            case = make()
            if (
                not case
                or (must_shrink and case.size >= self.case.size)
                or (self._is_well_typed and not _is_well_typed(case))
            ):
                return False
            self.trials += 1
            if self._failure(case, self._seconds) != self.description:
                return False
        except Error:
            return False
        self.case = case
        self._shrunk(case)
        return True

    def _simplify_calls(self) -> None:
        case = self.case
        if any(node.op in ("call", "fusion") for node in case.module.entry.nodes) and not case.module.recursive_names():
            self._try(lambda: replace(case, module=Compilation(case.module).stage("inlined")))
        if any(x.op == "get-tuple-element" and x.operands[0].op == "parameter" for x in self.case.module.entry.nodes):
            self._try(self.case.flattened)

    def _remove_nodes(self) -> None:
        start, values = self.case, self._values()
        nodes = [node for node in start.module.entry.nodes if node.op != "parameter"]

        def keeping(kept: set[Node]) -> Case | None:
            can_be_given = all(x in kept or x in values for node in kept for x in node.operands)
            return start.only(kept, values) if kept and can_be_given else None

        self._try(lambda: keeping(set(nodes)), must_shrink=True)  # which drops unused inputs
        _minimise(nodes, lambda kept: self._try(lambda: keeping(kept)))

    def _bypass_nodes(self, name: str) -> None:
        start = self.case
        if function := start.module.functions.get(name):
            nodes = [x for x in function.nodes if x.operands and (function is start.module.entry or not _may_count(x))]
            _minimise(
                nodes, lambda kept: self._try(lambda: start.bypassing(function, set(nodes) - kept), must_shrink=True)
            )

    def _enter_a_callee(self) -> bool:
        case = self.case
        calls = calls_in(case, self._values()) if len(case.module.functions) > 1 else ()
        return any(
            self._try(partial(case.inside, case.module.functions[name], x), must_shrink=True) for name, x in calls
        )

    def _expand_foreign_ops(self) -> bool:
        """It comes last, since a user knows a model's own ops better."""
        case = self.case
        return is_foreign(case.module) and self._try(
            lambda: replace(case, module=Compilation(case.module).stage("legal"))
        )

    def _shorten_axes(self) -> None:
        for extent in sorted(self.case.extents(), reverse=True):
            shorter = (x for x in dict.fromkeys((1, 2, 3, extent // 16, extent // 4, extent // 2)) if 0 < x < extent)
            any(self._try(partial(self.case.resized, extent, new)) for new in shorter)

    def _simplify_inputs(self) -> None:
        for number in range(len(self.case.arguments)):
            any(
                self._try(partial(self.case.with_input, number, change))
                for change in (np.zeros_like, np.ones_like, _rounded)
            )

    def _values(self) -> dict[Node, Any]:
        entry, found = self.case.module.entry, isolated(partial(values_in, self.case), self._seconds)
        given = dict(zip(entry.parameters, self.case.arguments, strict=True))
        return given if isinstance(found, Death) else {entry.nodes[number]: value for number, value in found.items()}


def _minimise(items: Sequence[Node], still_fails: Callable[[set[Node]], bool]) -> None:
    """Try to do without each run of the items, from the last: first halves, then quarters, and so on."""
    items, length = list(items), len(items)
    while items:
        length = (length + 1) // 2
        for start in reversed(range(0, len(items), length)):
            if still_fails(set(rest := items[:start] + items[start + length :])):
                items = rest
        if length == 1:
            return


def _may_count(node: Node) -> bool:
    """Without it a loop might never end, and each such trial takes long."""
    return isinstance(node.type, TensorType) and not node.shape and node.dtype.kind in Kind.INTEGER


def _is_well_typed(case: Case) -> bool:
    try:
        Signature(check(case.module)).call(case.arguments)
    except Error:
        return False
    return True


def with_fixed_sizes(case: Case) -> Case | None:
    sizes = Signature(case.module).call(case.arguments).sizes
    return replace(case, module=typed_if_possible(specialise(case.module, sizes))) if sizes else None


def _rounded(array: Any) -> Any:
    return np.asarray(np.round(array, 1)) if array.dtype.kind in "fc" else array
