"""The passes that apply a user's own rules: to a model's own ops, to primitives, and again once calls are inlined."""

from tensorglass.importers.dialects import is_foreign
from tensorglass.infer.check import check
from tensorglass.ir.modules import Module
from tensorglass.passes.checking import recheck
from tensorglass.passes.inline import inline
from tensorglass.passes.options import Options
from tensorglass.passes.trace import Trace


def rewrite_model(module: Module, options: Options, trace: Trace) -> Module:
    """Apply the rules to foreign ops, before those are imported."""
    if not (options.rules and is_foreign(module)):
        return module
    return trace.rewrite(check(module.with_weights_read()), options.rules, options)


def your_rules(module: Module, options: Options, trace: Trace) -> Module:
    """Apply the rules to primitives, and check what they built."""
    rewritten = trace.rewrite(module, options.rules, options)
    return module if rewritten is module else recheck(rewritten, trace)


def inline_for_rules(module: Module, options: Options, trace: Trace) -> Module:
    """Let the rules see the patterns that span a call."""
    return inline(module, options, trace) if options.rules else module
