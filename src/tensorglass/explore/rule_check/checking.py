"""`check_rule`: trying a rule wherever it fires, on random and special values."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from textwrap import indent
from typing import Any

import numpy as np

from tensorglass.explore.rule_check.cases import (
    Case,
    as_it_stands,
    cut_out,
    tried,
    verify_type,
    with_entry,
    with_fewer_elements,
)
from tensorglass.explore.rule_check.values import broken_promise, drawn, edges_of, finiteness, plant_a_giant
from tensorglass.explore.verification import coverage_of
from tensorglass.formats.files import parse
from tensorglass.ir.attributes import Verbatim, frozen
from tensorglass.ir.dtypes import Array
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.locations import Location, printable
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import estimate
from tensorglass.ir.types import TensorType, is_generic, is_plain, tensors_in
from tensorglass.ir.values import arrays_in
from tensorglass.matching.matches import find, users_in
from tensorglass.matching.nearest import explain
from tensorglass.matching.rules import Label, Rule, permitted
from tensorglass.passes.rewrite import typed
from tensorglass.runtime.dispatch import signature_of
from tensorglass.runtime.programs import compile
from tensorglass.runtime.signature import assemble

_MOST_CASES = 40
_MOST_ELEMENTS = 1 << 22
_TRIALS, _OTHER_CONSTANTS = 120, 24
_SHARES = (1, 0, 0.3, 0.03)
"""Of special values, trial by trial."""


@dataclass(frozen=True)
class Counterexample:
    before: Module
    after: Module
    inputs: Mapping[str, Any]
    expected: Any
    actual: Any
    location: Location | None
    """Of the match that it was made from."""

    def __str__(self) -> str:
        values = [f"%{name} = {_values(x)}" for name, x in self.inputs.items()]
        values += [f"before: {_values(self.expected)}", f"after:  {_values(self.actual)}"]
        lines = [*values, "it turns", indent(_body(self.before), "  "), "into", indent(_body(self.after), "  ")]
        return "\n".join(map(printable, "\n".join(lines).split("\n")))


def _values(value: Any) -> str:
    return ", ".join(
        " ".join(np.array2string(x, separator=", ", threshold=24, floatmode="unique").split()) for x in arrays_in(value)
    )


def _body(module: Module) -> str:
    def plain(node: Node) -> Node:
        return replace(node, attributes={name: x for name, x in node.attributes.items() if not isinstance(x, Verbatim)})

    return str(module.entry.mapped(plain))


@dataclass(frozen=True)
class RuleCheck:
    """True if the rule passed. `str()` says why, or why not."""

    passed: bool
    reason: str
    cases: int
    """How many different places it was tried in."""
    counterexample: Counterexample | None = None

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.reason + (f"\n{indent(str(self.counterexample), '  ')}" if self.counterexample else "")

    __repr__ = __str__


def check_rule(rule: Rule, *examples: Module | str, seed: int = 0) -> RuleCheck:
    """Hold a rule to its label, wherever it fires in some modules or their text. If that is nowhere, it fails."""
    permitted([rule], fast_math=True)
    modules = [typed(parse(example) if isinstance(example, str) else example) for example in examples]
    verdict = check_firings(rule, (firing for module in modules for firing in _firings(rule, module)), seed)
    if verdict.cases or verdict.reason != _untried(rule):
        return verdict
    return replace(
        verdict, reason=f"{verdict.reason}: {explain(rule, modules[0]) if modules else 'it was given no module'}"
    )


def _untried(rule: Rule) -> str:
    return printable(f"{rule.name} was tried on no case")


Firing = tuple[Node, Node, Module]
"""A node, and what the rule makes of it."""


def check_firings(rule: Rule, firings: Iterable[Firing], seed: int = 0) -> RuleCheck:
    generator, count, obstacles = np.random.default_rng(seed), 0, []
    # A dump repeats itself, so places that look alike are tried once.
    for node, outcome, module in list({_likeness(firing[0]): firing for firing in firings}.values())[:_MOST_CASES]:
        verify_type(rule, node, outcome)
        case = cut_out(rule, node, module) or as_it_stands(node, outcome, module)
        try:
            failure = _Trial(rule, case, generator).search()
        except _Untestable as error:
            obstacles.append(str(error))
            continue
        count += 1
        if failure:
            place = f", at {failure[1].location}" if failure[1].location else ""
            claim = "is wrong, even for an unsafe rule" if rule.label == "unsafe" else f"is not {rule.label}"
            return RuleCheck(False, printable(f"{rule.name} {claim}: {failure[0]}{place}"), count, failure[1])
    if count:
        skipped = f"; {counted(len(obstacles), 'other')} could not be run: {obstacles[0]}" if obstacles else ""
        return RuleCheck(True, printable(f"{rule.name} is {rule.label} on {counted(count, 'case')}{skipped}"), count)
    return RuleCheck(False, _untried(rule) + (printable(f": {obstacles[0]}") if obstacles else ""), 0)


def _firings(rule: Rule, module: Module) -> Iterator[Firing]:
    for match in find(rule.pattern, module):
        node, function = match.node, match.function
        assert function
        if node.op != "parameter" and not any(is_generic(x.type) for x in function.parameters):
            outcome = rule.apply(node, module, users_in(function))
            yield from [(node, outcome, module)] if isinstance(outcome, Node) and outcome is not node else []


def _likeness(node: Node) -> Hashable:
    """Of the nearest nodes, and of how they are connected."""
    numbers, frontier, key = {node: 0}, [node], []
    for _ in range(4):
        for current in frontier:
            known = {name: value for name, value in current.attributes.items() if name not in ("metadata", "number")}
            operands = tuple(numbers.setdefault(x, len(numbers)) for x in current.operands[:16])
            key.append((current.op, current.type, frozen(known), operands))
        frontier = list(numbers)[len(key) :]
    return tuple(key)


class _Untestable(Exception):
    pass


Failure = tuple[str, Counterexample]


class _Trial:
    def __init__(self, rule: Rule, case: Case, generator: np.random.Generator) -> None:
        self.rule, self.generator, self.whole = rule, generator, case
        self.case = [case, *with_fewer_elements(rule, case, 3)][-1]
        self.has_evidence = False
        """Whether any trial so far could have shown a wrong value."""
        nodes = [node for function in self.case.before.functions.values() for node in function.nodes]
        if any(node.op == "while" for node in nodes) or self.case.before.recursive_names():
            raise _Untestable("a loop might not end on random values")
        if not all(is_plain(node.type) for node in self.case.before.entry.parameters):
            raise _Untestable("it takes more than tensors")
        if not _trials_for(self.case):
            raise _Untestable("its tensors are too large, and cannot be made smaller")

    def search(self) -> Failure | None:
        trials = _trials_for(self.case)
        others = filter(None, (self._with_other_constants() for _ in range(_OTHER_CONSTANTS * trials // _TRIALS)))
        attempts = chain([(self.case, trials)], ((other, trials // 4) for other in others))
        for case, count in chain(
            attempts, [(self.whole, _trials_for(self.whole) // 4)] * (self.whole is not self.case)
        ):
            if count and (failure := self._search_in(case, count)):
                for smaller in with_fewer_elements(self.rule, case, 1):
                    failure = self._search_in(smaller, _trials_for(smaller)) or failure
                return failure
        if not self.has_evidence:
            raise _Untestable("nothing could be compared, since no value that was tried gave a finite result")
        return None

    def _with_other_constants(self) -> Case | None:
        """The rule must be right for every constant that it accepts, not only for those at hand."""

        def change(node: Node) -> Node:
            if node.op != "constant" or not isinstance(node.type, TensorType) or self.generator.random() < 0.4:
                return node
            return replace(node, attributes={"value": self._drawn(node.type, 0.5)})

        module = self.case.before
        entry = module.entry.mapped(change)
        return None if entry is module.entry else tried(self.rule, with_entry(module, entry))

    def _drawn(self, type: TensorType, share: float, edges: Sequence[float] = ()) -> Array:
        return drawn(self.generator, type.dtype, list(map(estimate, type.shape)), self.rule.label, share, edges)

    def _search_in(self, case: Case, trials: int) -> Failure | None:
        try:
            before, after = (compile(module, "interpreter") for module in (case.before, case.after))
        except Error as error:
            raise _Untestable(error.message) from None

        signature = signature_of(before.dispatcher.compilation)
        label, edges, inputs = self.rule.label, edges_of(case.before, case.after), signature.inputs

        def outcome_on(tensors: Sequence[Array]) -> Counterexample:
            each = iter(tensors)
            named = {name: assemble(node.type, each) for name, node in signature.parameters.items()}
            results = (program(*named.values()) for program in (before, after))
            return Counterexample(
                case.before, case.after, named, next(results), next(results), case.before.entry.location
            )

        def complaint_about(x: Counterexample) -> str | None:
            return broken_promise(label, signature.module, list(x.inputs.values()), x.expected, x.actual)

        lost, is_compared = None, False
        for trial in range(trials if inputs else 1):
            share = _SHARES[trial % len(_SHARES)]
            tensors = [self._drawn(x.type, share, edges) for x in inputs]
            if label is Label.ROUNDING and not share and trial % 3:
                plant_a_giant(self.generator, tensors)
            if complaint_about(outcome := outcome_on(tensors)):
                outcome = outcome_on(_plainer(tensors, lambda attempt: complaint_about(outcome_on(attempt))))
                return complaint_about(outcome) or "", outcome
            was_finite, are_both = finiteness(outcome.expected, outcome.actual)
            lost, is_compared = lost or (outcome if was_finite else None), is_compared or are_both
            # A result that is empty, or that depends on no input, has been seen in full.
            is_exhaustive = not coverage_of(outcome.expected).values or (not inputs and label is not Label.UNSAFE)
            self.has_evidence = self.has_evidence or are_both or is_exhaustive
        return (
            ("it is never finite where the original is", lost)
            if lost and not is_compared and case is self.case
            else None
        )


def _trials_for(case: Case) -> int:
    """Fewer for a large one, and none for one that is too large."""
    nodes = (node for function in case.before.functions.values() for node in function.nodes)
    elements = sum(estimate(tensor.size) for node in nodes for tensor in tensors_in(node.type))
    return min(_TRIALS, _MOST_ELEMENTS // max(1, elements) * len(_SHARES))


def _plainer(tensors: list[Array], fails: Any) -> list[Array]:
    """Put ones in place of whatever the failure does not need, by halves."""
    for number, tensor in enumerate(tensors):
        spans = [(0, tensor.size)]
        for start, end in spans:
            attempt = tensors[number].copy()
            attempt.reshape(-1)[start:end] = 1
            if fails([*tensors[:number], attempt, *tensors[number + 1 :]]):
                tensors[number] = attempt
            elif end - start > 1 and len(spans) < 64:
                spans += [(start, (start + end) // 2), ((start + end) // 2, end)]
    return tensors
