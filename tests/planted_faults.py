"""Faults to plant in the compiler, for `bisect` and `reduce` to find."""

import random
from dataclasses import replace

from tensorglass import compiler
from tensorglass.codegen.llvm import emitter
from tensorglass.matching.rules import Label, rule
from tensorglass.passes.rules import simplify


def in_code_for(monkeypatch, op, instead):
    """Native code computes another op in the place of one."""
    emit = emitter.emit_operation
    monkeypatch.setattr(
        emitter,
        "emit_operation",
        lambda writer, node, x: emit(writer, replace(node, op=instead) if node.op == op else node, x),
    )


def among_our_rules(monkeypatch):
    @rule("abs(negate($x))", Label.EXACT)
    def forget_the_sign(x):
        return x

    monkeypatch.setattr(simplify, "GENERAL_RULES", (*simplify.GENERAL_RULES, forget_the_sign))


def in_a_pass(monkeypatch, change):
    """A last pass of the stage `lowered` makes a change to each node."""

    def planted(module, options, trace):
        return module.map_functions(lambda function: function.mapped(change))

    monkeypatch.setitem(compiler.PIPELINE, "lowered", [*compiler.PIPELINE["lowered"], planted])


def long_program(count, middle, shape="6, 8", seed=0):
    """Of about `count` harmless nodes. Halfway, `middle` makes %out of %in."""
    choices, lines, names = random.Random(seed), [], ["%x", "%y"]
    for number in range(count):
        if number == count // 2:
            lines.append(middle.replace("%in", names[-1]))
            names.append("%out")
        op, other = choices.choice(["add", "subtract", "sine", "sine"]), choices.choice(names[-9:])
        lines.append(f"%v{number} = {op}({names[-1]}{f', {other}' * (op != 'sine')})")
        names.append(f"%v{number}")
    body = "\n  ".join(lines)
    return f"def @main(%x: f64[{shape}], %y: f64[{shape}]) {{\n  {body}\n  return {names[-1]}, %out\n}}"
