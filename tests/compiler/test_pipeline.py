"""The list of passes, its options and its trace."""

from dataclasses import fields, replace

import numpy as np
import pytest
from support import EXAMPLES, Compiled, another_processor

import tensorglass as tg
from tensorglass import compiler
from tensorglass.compiler import options_for
from tensorglass.matching.rules import Label, rule
from tensorglass.tracing import graph

DIFFERENCE = "def @main(%x: f32[2]) { %y = subtract(%x, %x) return %y }"
OTHER_VALUES = {
    "sizes": {"n": 3},
    "backend": "cuda",
    "threads": 7,
    "target": another_processor(),
    "bind": {"x": 1},
    "donate": ("x",),
    "schedules": {"y": tg.Schedule("split(i0, 2)")},
    "fast_math": True,
    "rules": [tg.rule("negate($x)", "exact")(lambda x: x)],
}


def test_every_option_changes_the_cache_key():
    usual = options_for(threads=2)
    assert OTHER_VALUES.keys() == {field.name for field in fields(usual)}
    keys = [replace(usual, **{name: value}).cache_key() for name, value in OTHER_VALUES.items()]
    assert len({usual.cache_key(), *keys}) == len(keys) + 1


@pytest.mark.parametrize(("fast_math", "expected"), [(False, np.nan), (True, 0)])
def test_a_pass_sees_fast_math(monkeypatch, fast_math, expected):
    @rule("subtract($x, $x)", Label.UNSAFE)
    def cancel(x):
        return tg.Node("constant", (), {"value": np.zeros(2, np.float32)}, x.type)

    def cancelling(module, options, trace):
        return trace.rewrite(module, [cancel], options)

    monkeypatch.setitem(compiler.PIPELINE, "simplified", [cancelling, *compiler.PIPELINE["simplified"]])
    result = tg.compile(tg.parse(DIFFERENCE), fast_math=fast_math)(np.float32([np.inf, 1]))
    np.testing.assert_array_equal(result, [expected, 0])


def test_a_pass_that_fails_is_named_and_leaves_no_trace(monkeypatch):
    def broken(module, options, trace):
        raise KeyError("lost")

    compilation = Compiled(tg.load(EXAMPLES / "softmax.tg"))
    with monkeypatch.context() as patch:
        patch.setitem(compiler.PIPELINE, "simplified", [*compiler.PIPELINE["simplified"], broken])
        with pytest.raises(tg.CompilerBug) as caught:
            compilation.stage("fused")
    assert caught.value.stage == "broken"
    compilation.stage("fused")
    assert [record.name for record in compilation.trace.passes].count("recognise_composites") == 1


def test_a_copy_is_dropped_but_materialize_keeps_a_value_in_memory():
    text = "def @main(%x: f32[64]) {{ %a = negate(%x) %b = {}(%a) %y = abs(%b) return %y }}"
    assert [len(Compiled(tg.parse(text.format(op))).kernels.kernels) for op in ("copy", "materialize")] == [1, 2]


def test_a_new_node_from_a_pass_takes_over_the_name_and_the_origin(monkeypatch):
    def add_the_negative(module, options, trace):
        def change(node):
            if node.op != "subtract":
                return node
            return graph.apply("add", node.operands[0], graph.apply("negate", node.operands[1]))

        return module.map_functions(lambda function: function.rebuilt(change))

    monkeypatch.setitem(compiler.PIPELINE, "simplified", [add_the_negative])
    module = tg.parse("def @main(%x: f32[4], %y: f32[4]) { %d = subtract(%x, %y) %z = tanh(%d) return %z }")
    compilation = compiler.Compilation(module)
    before, after = ({x.name: x for x in compilation.stage(stage).entry.nodes} for stage in ("inlined", "simplified"))
    assert (after["d"].op, after["d"].origin) == ("add", before["d"].origin)
    assert after["d.negate"].origin.parent is before["d"].origin
