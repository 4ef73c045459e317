"""The pass that brings a simplified module into the form that makes the best kernels."""

from tensorglass.ir.modules import Module
from tensorglass.passes.options import Options
from tensorglass.passes.rules import canonicalize as canonical_forms
from tensorglass.passes.rules import decompose, layouts
from tensorglass.passes.rules.simplify import GENERAL_RULES
from tensorglass.passes.trace import Trace

RULES = (*GENERAL_RULES, *decompose.RULES, *canonical_forms.RULES, *layouts.RULES)
"""The general rules come along, to tidy what the others and the decompositions of composites build."""


def canonicalize(module: Module, options: Options, trace: Trace) -> Module:
    """Decompose large ops, canonicalise others, and assign layouts, until no rule fires."""
    return trace.rewrite(module, RULES, options)
