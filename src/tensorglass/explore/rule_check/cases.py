"""Cutting the place where a rule fires out of a module, as the smallest program on which it still does."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import count

from tensorglass.infer.check import check
from tensorglass.ir import sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node, parameter, post_order
from tensorglass.ir.specialisation import specialise, symbols_in
from tensorglass.ir.types import TensorType, compatible, map_tensors, tensors_in
from tensorglass.matching.matches import users_in
from tensorglass.matching.rules import Rule
from tensorglass.matching.value_patterns import constant_data
from tensorglass.tracing import graph
from tensorglass.tracing.templates import adopt_enclosed

_MOST_NODES = 200
_SIZE_OF_SYMBOLS = 5


@dataclass(frozen=True)
class Case:
    before: Module
    after: Module


def applied(rule: Rule, module: Module) -> Case | None:
    """The rule on the result of the entry, if it fires there."""
    entry = module.entry
    outcome = rule.apply(entry.result, module, users_in(entry))
    if not isinstance(outcome, Node) or outcome is entry.result:
        return None
    verify_type(rule, entry.result, outcome)
    return Case(module, adopt_enclosed(with_entry(module, entry.with_body(entry.parameters, outcome))))


def verify_type(rule: Rule, node: Node, outcome: Node) -> None:
    if not compatible(outcome.type, node.type):
        raise Error(f"the rule {rule.name} turns {node.type} into {outcome.type}", node.location)


def tried(rule: Rule, module: Module) -> Case | None:
    """For a program of our own making, which may be ill typed, or not what the rule expects."""
    try:
        return applied(rule, check(module))
    except Error:
        return None


def with_entry(module: Module, entry: Function) -> Module:
    return replace(module, functions={**module.functions, module.entry_name: entry})


def cut_out(rule: Rule, node: Node, module: Module) -> Case | None:
    """Whatever the rule does not depend on becomes a parameter, and so takes any value."""
    kept, frontier = [node], [node]
    while not (case := tried(rule, _program(node, kept, module))):
        frontier = list(dict.fromkeys(x for y in frontier for x in y.operands if x.op != "parameter" and x not in kept))
        kept += frontier
        if not frontier or len(kept) > _MOST_NODES:
            return None
    for spared in kept[1:]:
        if smaller := tried(rule, _program(node, [x for x in kept if x is not spared], module)):
            case, kept = smaller, [x for x in kept if x is not spared]
    symbols = {symbol for x in case.before.entry.nodes for symbol in symbols_in(x.type, x.attributes)}
    return tried(rule, specialise(case.before, dict.fromkeys(symbols, _SIZE_OF_SYMBOLS))) if symbols else case


def as_it_stands(node: Node, outcome: Node, module: Module) -> Case:
    """For a rule that looks beyond its operands, at users for instance, and so fires only in its own module."""
    around = [node]
    for current in around:
        around += [x for x in current.operands if x not in around] if len(around) < _MOST_NODES else []
    built = list(post_order([outcome], set(around)))
    used = {outcome, *(x for made in built for x in made.operands)}
    free = {x for x in around if x.op == "parameter" or (x in used and constant_data(x) is None)}
    pair = replace(graph.apply("tuple", node, outcome), location=node.location)
    both = _program(pair, {pair, *around, *built} - free, module)
    before, after = (
        with_entry(both, both.entry.with_body(both.entry.parameters, x)) for x in both.entry.result.operands
    )
    return Case(before, adopt_enclosed(after))


def _program(result: Node, kept: Collection[Node], module: Module) -> Module:
    numbers, new = count(), dict[Node, Node]()
    outside = {operand for node in kept for operand in node.operands} - set(kept)
    for node in post_order([result], outside):
        for operand in (x for x in node.operands if x not in new):
            new[operand] = parameter(next(numbers), operand.type, operand.name, operand.location)
        new[node] = node.with_operands(new[operand] for operand in node.operands)
    parameters = [node for node in new.values() if node.op == "parameter"]
    name = module.fresh_names().fresh("main") if len(module.functions) > 1 else "main"
    entry = Function(name, (), (), result, location=result.location).with_body(parameters, new[result])
    callees = {function.name: function for function in module.callees_first(entry.references)}
    return Module("main", {**callees, name: entry}, name, module.kernels, types=module.types)


def with_fewer_elements(rule: Rule, case: Case, least: int) -> Iterator[Case]:
    """Ever smaller cases. Sizes that were equal stay so; one that an attribute depends on fails the check and stays."""
    extents = {x for node in case.before.entry.nodes for tensor in tensors_in(node.type) for x in tensor.shape}
    for number, extent in enumerate(sorted(map(sizes.estimate, extents))):
        wanted = least + number * (least > 1)
        if wanted < extent and (smaller := tried(rule, _retyped(case.before, {extent: wanted}.get))):
            yield (case := smaller)


def _retyped(module: Module, size_for: Callable[..., sizes.Size]) -> Module:
    def shrunk(tensor: TensorType) -> TensorType:
        return replace(tensor, shape=tuple(size_for(extent, extent) for extent in tensor.shape))

    def change(node: Node) -> Node:
        return node if node.op == "constant" else replace(node, type=map_tensors(node.type, shrunk))

    return with_entry(module, module.entry.mapped(change))
