"""The public `rewrite`, which applies a user's rules or the simplifier's to a module as it was read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tensorglass.importers.dialects import is_foreign
from tensorglass.infer.check import check
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.types import UNKNOWN
from tensorglass.matching import rewriting
from tensorglass.matching.rules import Rule, permitted
from tensorglass.passes.rules.simplify import GENERAL_RULES
from tensorglass.tracing.surface import PREFIX


@dataclass(frozen=True)
class Rewritten:
    """The result of `rewrite`: the new module, and a count of what the rules did."""

    module: Module
    counts: Mapping[str, int]
    """How often each rule fired, by name. A rule that was not allowed to run is left out."""
    _steps: Sequence[rewriting.Firing] = field(default=(), repr=False)


def rewrite(
    module: Module, rules: Rule | Iterable[Rule] | None = None, *, fast_math: bool = False, once: bool = False
) -> Rewritten:
    """Apply rules until none fires: by default, those of the simplifier. At each node the first to fire wins.

    Unsafe rules run only with `fast_math`. With `once`, what the rules build is not rewritten again.
    """
    module = typed(module).with_weights_read()
    if rules is None:
        check(module)  # our own rules count on it
    allowed = permitted(GENERAL_RULES if rules is None else rules, fast_math)
    module, steps = rewriting.rewrite(module, allowed, once)
    counts = dict.fromkeys((rule.name for rule in allowed), 0)
    for step in steps:
        counts[step.rule.name] += 1
    return Rewritten(module, counts, steps)


def typed(module: Module) -> Module:
    """A module with its types inferred. If it has them all already, it is returned as it is, unchecked."""
    if not isinstance(module, Module):
        raise Error(f"expected a module, not {type(module).__name__}; load and parse make one")
    nodes = (node for function in module.functions.values() for node in function.nodes)
    is_open = any(node.type is UNKNOWN or node.op == "literal" or node.op.startswith(PREFIX) for node in nodes)
    return check(module) if is_open else module


def typed_if_possible(module: Module) -> Module:
    """A module with its types inferred, or as it is if that fails, since even a wrong program can be shown."""
    try:
        return typed(module)
    except Error:
        if not isinstance(module, Module):
            raise
        return module


def with_foreign_types(module: Module) -> Module:
    """An imported model with its types inferred, since it seldom writes them down. Any other module is unchanged."""
    return typed_if_possible(module) if is_foreign(module) else module
