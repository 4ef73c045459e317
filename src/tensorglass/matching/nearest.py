"""`explain` and `grep --why`: the nearest misses of a pattern, ranked, and grouped by their reason."""

from collections.abc import Iterable
from dataclasses import dataclass
from textwrap import indent
from typing import Any, NamedTuple

from tensorglass.ir.errors import counted
from tensorglass.ir.locations import printable
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.matching.faults import Assessment
from tensorglass.matching.matches import Match, candidates, find, functions_of, match, users_in, users_within
from tensorglass.matching.node_patterns import Application, applied
from tensorglass.matching.patterns import (
    ANYTHING,
    AllOf,
    Pattern,
    Test,
    Users,
    all_of,
    as_pattern,
    has_solution,
    patterns_in,
)
from tensorglass.matching.phrases import brief
from tensorglass.matching.rules import Rule

GROUPS_SHOWN = 5


class Nearness(NamedTuple):
    """How near a miss is. The greater tuple is the nearer miss."""

    score: int
    """The number of conditions that hold."""
    negated_faults: int
    has_right_op: bool


_REFUSED_BY_RULE = Nearness(1 << 30, 0, True)
"""A node that matches, and that only the rule's function refuses, is nearer than any miss."""


@dataclass
class MissGroup:
    """The nodes that miss for one reason, represented by the nearest of them."""

    reason: str
    nearness: Nearness
    node: Node
    explanation: Assessment | str
    count: int = 0

    def text(self, in_full: bool) -> str:
        """The group as a paragraph. Unless `in_full`, it leaves out the alternatives that were further off."""
        heading = f"{counted(self.count, 'node')}: {self.reason}"
        example = f"  such as {brief(self.node)}"
        if self.node.location:
            example += f", at {self.node.location}"
        if in_full or isinstance(self.explanation, str):
            details = str(self.explanation)
        else:
            details = "\n".join(map(str, self.explanation.nearest()))
        return "\n".join([printable(heading), printable(example), indent(details, "    ")])


class Misses:
    """The misses of one pattern, gathered from any number of modules. `str()` reports the nearest."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self._any_op = _with_any_op(pattern)
        self._groups: dict[str, MissGroup] = {}

    def search(self, target: Module | Function, matches: Iterable[Match]) -> "Misses":
        """Add the misses in a module or a function, whose `matches` have been found already."""
        matched = {match.node for match in matches}
        for function in functions_of(target):
            users = users_in(function)
            for node in candidates(self.pattern, function):
                if node in matched:
                    continue
                assessment = self.pattern.assess(node, {}, users, None)
                reasons = [fault.reason for fault in assessment.nearest()]
                nearness = Nearness(assessment.score, -len(reasons), has_right_op=True)
                self.add("; ".join(reasons), nearness, node, assessment)
            self._search_other_ops(function)
        return self

    def _search_other_ops(self, function: Function) -> None:
        """Add the nodes that have the wrong op, but fit in every other way."""
        ops = self.pattern.ops
        if self._any_op is None or ops is None:
            return
        users = users_in(function)
        for node in function.nodes:
            if node.op in ops or not node.operands or not has_solution(self._any_op.solve(node, {}, users)):
                continue
            reason = f"expected the op {' or '.join(sorted(ops))}, but found {node.op}; all else fits"
            if reason in self._groups:
                self._groups[reason].count += 1
            else:
                score = self._any_op.assess(node, {}, users, None).score
                nearness = Nearness(score, -1, has_right_op=False)
                self.add(reason, nearness, node, self.pattern.assess(node, {}, users, None))

    def add(self, reason: str, nearness: Nearness, node: Node, explanation: Assessment | str) -> None:
        """Count a miss, which becomes the example of its group if it is the nearest so far."""
        group = self._groups.get(reason)
        if group is None or nearness > group.nearness:
            count = group.count if group else 0
            group = self._groups[reason] = MissGroup(reason, nearness, node, explanation, count)
        group.count += 1

    def ranked(self) -> list[MissGroup]:
        """The groups, nearest first, and largest first among those that are equally near."""
        return sorted(self._groups.values(), key=lambda group: (group.nearness, group.count), reverse=True)

    def __str__(self) -> str:
        groups = self.ranked()
        if not groups:
            ops = self.pattern.ops
            return f"no other node has the op {' or '.join(sorted(ops))}" if ops else "there is no other node"
        paragraphs = ["the nearest misses:"]
        paragraphs += [group.text(in_full=group is groups[0]) for group in groups[:GROUPS_SHOWN]]
        if hidden := groups[GROUPS_SHOWN:]:
            nodes = sum(group.count for group in hidden)
            paragraphs.append(f"and {counted(nodes, 'node')} further off, for {counted(len(hidden), 'reason')}")
        return "\n\n".join(paragraphs)


def _with_any_op(pattern: Pattern) -> Pattern | None:
    """The pattern with a wildcard for its own op, if that leaves it something to ask of the operands."""
    parts = list(pattern.parts) if type(pattern) is AllOf else [pattern]
    for position, part in enumerate(parts):
        if isinstance(part, Application) and any(map(_tests_anything, part.operands)):
            parts[position] = applied(ANYTHING, part.operands, part.attributes, part.either_order)
            return all_of(*parts)
    return None


def _tests_anything(pattern: Pattern) -> bool:
    return any(isinstance(part, Test) for part in patterns_in(pattern))


def explain(pattern: Pattern | Rule | str, subject: Any, within: Module | Function | None = None) -> str:
    """Why a pattern or a rule does not apply to a node, a type or a layout.

    For a module or a function, it gives the nearest misses among all the nodes.
    """
    rule = None
    if isinstance(pattern, Rule):
        rule = pattern
        pattern = rule.pattern
    pattern = as_pattern(pattern)
    if isinstance(subject, Module | Function):
        return _explain_all(pattern, rule, subject, within)
    outcome = match(pattern, subject, within)
    if not outcome:
        return str(outcome)
    text = f"{brief(subject)} matches {pattern}"
    if rule and (refusal := _refusal(rule, subject, within, users_within(within))):
        text += f", but {refusal}"
    return printable(text)


def _explain_all(
    pattern: Pattern, rule: Rule | None, target: Module | Function, within: Module | Function | None
) -> str:
    matches = find(pattern, target)
    misses = Misses(pattern).search(target, matches)
    if rule:
        module = target if isinstance(target, Module) else within
        for found in matches:
            assert found.function is not None
            if refusal := _refusal(rule, found.node, module, users_in(found.function)):
                misses.add(refusal, _REFUSED_BY_RULE, found.node, printable(f"it matches, with {found}"))
    verb = "matches" if len(matches) == 1 else "match"
    heading = printable(f"{counted(len(matches), 'node')} {verb} {pattern}")
    return f"{heading}\n\n{misses}"


def _refusal(rule: Rule, node: Node, within: Module | Function | None, users: Users) -> str:
    """Why a rule refuses a node that its pattern matches, or "" if it fires."""
    module = within if isinstance(within, Module) else Module("", {}, "")
    outcome = rule.apply(node, module, users)
    return "" if isinstance(outcome, Node) else f"{rule.name} refuses: {outcome}"
