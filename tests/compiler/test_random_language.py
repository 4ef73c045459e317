"""Random programs in the whole language: built, printed, parsed, checked and run against plain Python."""

import operator
import random

import numpy as np
from support import Compiled, assert_identical, integers

import tensorglass as tg
from tensorglass.compiler import STAGES

NAMES = ["x", "y", "x", "0", "return", "a b", 'q"', "%", "é", "if"]
OPERATORS = [operator.add, operator.sub, operator.mul, operator.xor]


def expression(choices, depth, visible):
    """A tree whose value is an s32 vector. Variables are positions in the list of what is `visible`."""
    if not depth or choices.random() < 0.1:
        return "variable", choices.randrange(visible)
    kind = choices.choice(["binary", "literal", "let", "if", "closure", "escape", "tuple", "option", "repeat", "array"])

    def below(new=0):
        return expression(choices, depth - 1, visible + new)

    match kind:
        case "binary":
            return kind, choices.choice(OPERATORS), below(), below()
        case "literal" | "array":
            return kind, choices.choice(OPERATORS), below(), choices.randrange(-3, 9)
        case "let" | "closure" | "escape" | "repeat":
            return kind, choices.choice(NAMES), below(), below(1)
        case "tuple":
            return kind, choices.randrange(2), below(), below()
    return kind, below(), below(kind == "option"), below()


def table(number):
    return integers(70, 5, seed=abs(number))


def evaluate(tree, values):
    match tree:
        case "variable", position:
            return values[position]
        case "binary", op, a, b:
            return op(evaluate(a, values), evaluate(b, values))
        case "literal", op, a, number:
            return op(number, evaluate(a, values))
        case "array", op, a, number:
            return op(table(number), evaluate(a, values)).sum(0, np.int32)
        case "let" | "closure" | "escape", _, a, body:
            return evaluate(body, [*values, evaluate(a, values)])
        case "repeat", _, a, body:
            return evaluate(body, [*values, evaluate(body, [*values, evaluate(a, values)])])
        case "tuple", position, *parts:
            return evaluate(parts[position], values)
        case kind, a, then, otherwise:
            subject = evaluate(a, values)
            extra = [subject] * (kind == "option")
            return evaluate(then, values + extra) if subject[0] % 2 else evaluate(otherwise, values)


class Translator:
    def __init__(self):
        b = self.b = tg.Builder()
        self.Nothing, self.Just = b.data("Option['a]", Nothing=[], Just=["'a"])
        with b.function("repeat") as self.repeat:
            f, x, count = (b.parameter(name) for name in ("f", "x", "count"))
            with b.if_(count > 0):
                b.ret(self.repeat(f, f(x), count - 1))
            with b.else_():
                b.ret(x)

    def closure(self, name, body, values):
        with self.b.function() as function:
            self.b.ret(self.value(body, [*values, self.b.parameter(name)]))
        return function

    def choice(self, subject, then, otherwise):
        with self.b.if_(subject[0] % 2 == 1) as chosen:
            self.b.ret(then())
        with self.b.else_():
            self.b.ret(otherwise())
        return chosen

    def value(self, tree, values):
        b = self.b
        match tree:
            case "variable", position:
                return values[position]
            case "binary", op, x, y:
                return op(self.value(x, values), self.value(y, values))
            case "literal", op, x, number:
                return op(number, self.value(x, values))
            case "array", op, x, number:
                return op(table(number), self.value(x, values)).sum(0)
            case "let", name, x, body:
                return self.value(body, [*values, b.let(name, self.value(x, values))])
            case "closure", name, x, body:
                return self.closure(name, body, values)(self.value(x, values))
            case "escape" | "repeat" as kind, name, x, body:
                return self.repeat(self.closure(name, body, values), self.value(x, values), 1 + (kind == "repeat"))
            case "tuple", position, *parts:
                return b.tuple(*(self.value(part, values) for part in parts))[position]
            case "if", x, then, otherwise:
                subject = self.value(x, values)
                return self.choice(subject, lambda: self.value(then, values), lambda: self.value(otherwise, values))
        _, x, then, otherwise = tree
        subject = self.value(x, values)
        with b.match(self.choice(subject, lambda: self.Just(subject), self.Nothing)) as result:
            with b.case(self.Just) as (inside,):
                b.ret(self.value(then, [*values, inside]))
            with b.case():
                b.ret(self.value(otherwise, values))
        return result


def test_random_programs(seed):
    tree, translator = expression(random.Random(seed), 4, 2), Translator()
    type = None if seed % 5 == 0 else "s32[5]"
    translator.b.ret(translator.value(tree, [translator.b.parameter(name, type) for name in "uv"]))
    module, inputs = translator.b.build(), list(integers(2, 5, seed=seed))
    expected = evaluate(tree, inputs)
    assert_identical(tg.compile(module)(*inputs), expected)
    for stage in STAGES if type else STAGES[:2]:
        printed = getattr(Compiled(module), stage)
        reread = tg.parse(printed.text(constants=True))
        assert reread == printed
        assert_identical(tg.compile(reread, "cpu" if stage == "kernels" else "interpreter")(*inputs), expected)
