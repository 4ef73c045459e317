"""From a module of foreign ops to modules of primitives: one for each region between values that depend on data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tensorglass.importers import walk
from tensorglass.importers.assumptions import Assumptions, Guard
from tensorglass.importers.context import Context, GraphBreak
from tensorglass.ir.dtypes import Array
from tensorglass.ir.errors import Error
from tensorglass.ir.merges import Merge
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, parameter, post_order
from tensorglass.ir.sizes import Atom
from tensorglass.ir.types import TensorType, is_plain
from tensorglass.tracing import graph
from tensorglass.tracing.size_oracle import Undecided
from tensorglass.tracing.templates import adopt_enclosed


@dataclass(frozen=True, eq=False)
class ResumePoint:
    """How far the expansion of the entry has come. A node that asked a question is expanded again from its start."""

    context: Context
    values: Mapping[Node, Node]
    remaining: Sequence[Node]
    stored: frozenset[Node]
    """The primitives whose values are at hand when the program has come this far."""
    answers: tuple[Array, ...] = ()

    @staticmethod
    def start(module: Module) -> ResumePoint:
        if recursive := module.recursive_names():
            function = module.functions[min(recursive)]
            raise Error(f"@{function.name} calls itself, which a program with foreign ops cannot", function.location)
        context, parameters = Context(module, Assumptions()), module.entry.parameters
        context.origins.update(values := {node: node for node in parameters})
        context.value_of.update({node: (node,) for node in parameters})
        return ResumePoint(context, values, walk.needed(module.entry, context), frozenset(parameters))

    def usual(self) -> Region | None:
        """The next region for the usual sizes, unless only an actual call can tell."""
        with suppress(SpeculationFailed, Undecided):
            return self.advance(None)
        return None

    def advance(self, hints: Mapping[Atom, int] | None) -> Region:
        """The next region, for sizes like these. Without `hints`, for the usual ones."""
        module, values = self.context.module, dict(self.values)
        context = Context(module, Assumptions(hints, self.context.assume.made), self.context)
        context.answers = list(self.answers)
        for position, node in enumerate(self.remaining):
            forget = context.known.checkpoint()
            try:
                walk.step(context, node, values)
            except GraphBreak as graph_break:
                forget()
                here = ResumePoint(
                    context, values, self.remaining[position:], self.stored, self.answers * (not position)
                )
                return here._until(graph_break, node)
            except Error as error:
                raise SpeculationFailed(*error.args) if context.assume.made and hints is None else error from None
        return self._region(context, values[module.entry.result])

    def _until(self, graph_break: GraphBreak, asker: Node) -> Region:
        """It keeps whatever it computes on the way that is needed later."""
        self.context.claim(graph_break.node, asker)
        computed = set(post_order([graph_break.node], self.stored))
        worth_keeping = {x for x in computed if isinstance(x.type, TensorType) and not self.context.known.is_static(x)}
        wanted = [self.context.module.entry.result, *(x for node in self.remaining for x in node.operands)]
        live = [self.values[node] for node in wanted if node in self.values]
        used = [*live, *(x for node in post_order(live, worth_keeping | self.stored) for x in node.operands)]
        outputs = [
            x for x in dict.fromkeys([graph_break.node, *filter(worth_keeping.__contains__, used)]) if x in computed
        ]
        region = self._region(self.context, graph.apply("tuple", *outputs), is_last=False)
        return replace(
            region, outputs=outputs, graph_break=graph_break, end=replace(self, stored=self.stored | {*outputs})
        )

    def _region(self, context: Context, result: Node, is_last: bool = True) -> Region:
        operands = {x for node in post_order([result], self.stored) for x in node.operands} | {result}
        operands.update(context.module.entry.parameters * is_last)  # so a lone region is called as the whole is
        inputs = [node for node in context.origins if node in self.stored and node in operands]
        module = module_of(context, inputs, result, is_last)
        return Region(module, inputs, list(context.symbols), context.assume.made, tuple(context.merges))


class SpeculationFailed(Error):
    """It came after a guess about sizes, so it may not happen with those of an actual call."""


@dataclass(frozen=True, eq=False)
class Region:
    module: Module
    """Its entry takes the values of `inputs`. It returns those of `outputs` or, if it is the last, the result."""
    inputs: Sequence[Node]
    symbols: Sequence[Atom]
    assumptions: Mapping[Guard, bool]
    merges: Sequence[Merge]
    outputs: Sequence[Node] = ()
    graph_break: GraphBreak | None = None
    end: ResumePoint | None = None

    def suits(self, known: Mapping[Atom, int]) -> bool:
        return all(guard.holds(known) == outcome for guard, outcome in self.assumptions.items())

    def kind_of(self, answer: Array) -> Hashable:
        """Equal for answers after which the expansion goes on in the same way."""
        assert self.graph_break
        return answer.shape, (_forms(answer) if self.graph_break.is_of_sizes else answer.tobytes())

    def sizes_in(self, answer: Array) -> tuple[int, ...]:
        """The values of the symbols that it adds."""
        assert self.graph_break
        forms = _forms(answer) if self.graph_break.is_of_sizes else ()
        return tuple(sign * int(value) for (sign, _), value in zip(forms, answer.flat, strict=False))

    def symbols_after(self, answer: Array) -> Sequence[Atom]:
        return self.told(answer).context.symbols

    def told(self, answer: Array) -> ResumePoint:
        """If the answer is sizes, the magnitude of each becomes a new symbol."""
        assert self.end and self.graph_break
        context = Context(self.end.context.module, self.end.context.assume, self.end.context)
        forms = _forms(answer) if self.graph_break.is_of_sizes else ()
        values = [sign * context.new_size() + number for sign, number in forms]
        answers = (*self.end.answers, np.array(values, object) if values else answer.copy())
        return replace(self.end, context=context, answers=answers)


def _forms(answer: Array) -> tuple[tuple[int, int], ...]:
    """Each element as a sign times a size, plus a number. Those that stand for "to the end" are no sizes."""
    return tuple((0, x) if abs(x) >= 2**62 else (-1 if x < 0 else 1, 0) for x in answer.reshape(-1).tolist())


def module_of(context: Context, inputs: Sequence[Node], result: Node, is_last: bool = True) -> Module:
    module = context.module
    new = {node: context.stamp(node, parameter(number, node.type)) for number, node in enumerate(inputs)}
    if is_last:  # only then is nothing else going to read a donated input
        new |= {
            x: replace(y, attributes={**x.attributes, **y.attributes}) for x, y in new.items() if x.op == "parameter"
        }
    entry = replace(
        context.function(module.entry_name, list(new.values()), result, new), location=module.entry.location
    )
    expanded = replace(module, functions={**module.functions, entry.name: entry}, attributes={})
    return adopt_enclosed(expanded).pruned()


class Overview:
    """A whole module at once, for the usual sizes. A size that depends on data is a new symbol."""

    def __init__(self, module: Module) -> None:
        self.module, self._context = module, ResumePoint.start(module).context
        self._types = self._context.types = {}
        self._values = {node: node for node in module.entry.parameters if is_plain(node.type)}
        for node in walk.needed(module.entry, self._context):
            walk.step(self._context, node, self._values)

    def typed(self) -> Module:
        """The same foreign ops, each with its type if that can be told."""

        def with_types(function: Function) -> Function:
            types = iter([self._types.get(node, node.type) for node in function.nodes])
            return function.mapped(lambda node: replace(node, type=next(types)))

        return self.module.map_functions(with_types)

    def primitives(self) -> Mapping[Node, Sequence[Node]]:
        """What each foreign node became, apart from what follows from constants and sizes alone."""
        is_static, expansions = self._context.known.is_static, self._context.expansions
        known = {node: made for node, made in expansions.items() if not any(map(walk.is_taken_at_its_word, made))}

        def is_computed(node: Node) -> bool:
            return bool(node.operands) and not is_static(node) and node not in self._context.unrounded

        return {node: list(filter(is_computed, made)) for node, made in known.items()}

    def expanded(self) -> Region:
        """For looking at. Only regions are run, since a call may differ from what is assumed here."""
        entry, context = self.module.entry, self._context
        untold = [node for node in entry.nodes if node not in self._values]
        if entry.result in self._values:
            made = post_order([self._values[entry.result]], set(entry.parameters))
            untold = [context.origins[node] for node in made if node.op == "parameter"]
        if untold:
            cause = f"what {untold[0].op} does depends on the inputs, so this program is compiled when it is called"
            raise Error(cause, untold[0].location)
        module = module_of(context, entry.parameters, self._values[entry.result])
        return Region(module, entry.parameters, context.symbols, context.assume.made, context.merges)
