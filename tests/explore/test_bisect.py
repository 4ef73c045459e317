"""`bisect` finds faults that are planted for it, and blames nothing else."""

import json
from dataclasses import replace

import numpy as np
import onnx
import planted_faults
import pytest
from click.testing import CliRunner
from onnx_support import model
from random_programs import Generator, random_inputs
from support import EXAMPLES, Compiled

from tensorglass.codegen import executables
from tensorglass.explore.bisect import bisection
from tensorglass_command import main

CHAIN = """def @main(%x: f32[n, 40], %w: f32[40, 40]) {
  %a = ops.matmul(%x, %w)
  %b = negate(%a)
  %c = abs(%b)
  %d = ops.divide(%c, 3)
  %e = ops.matmul(%d, %w)
  %f = tanh(%e)
  %g = ops.matmul(%f, %w)
  %h = ops.divide(%g, 7)
  return %h
}"""
RULES = """
import numpy as np
import tensorglass as tg

@tg.rule("divide($x, $by=broadcast(scalar_constant))", "{0}")
def by_the_reciprocal(x, by):
    return x * np.reciprocal(by.value) * ({1} if by.value == 7 else 1)
"""


@pytest.fixture
def bisect(tmp_path):
    def run(program, *options, rules=None):
        if isinstance(program, str):
            (tmp_path / "p.tg").write_text(program)
            program = tmp_path / "p.tg"
        if rules:
            (tmp_path / "rules.py").write_text(rules)
            options += "--rules", tmp_path / "rules.py"
        words = ["bisect", *map(str, (program, *options))]
        result = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False)
        assert result.exit_code in (0, 1), result.output
        culprit = json.loads(result.stdout)["culprit"]
        assert result.exit_code == bool(culprit)
        return culprit and culprit | {"text": CliRunner().invoke(main, words).output}

    return run


def test_a_right_program_has_no_culprit(bisect):
    assert bisect(CHAIN, rules=RULES.format("rounding", 1)) is None
    assert bisect(EXAMPLES / "convnet_gradient.hlo") is None


def test_random_programs_have_none(seed):
    module = Generator(seed, most_elements=300).program(4)
    compilation = Compiled(module)
    assert bisection.bisect(compilation, compilation.signature.call(random_inputs(module, seed))) is None


def test_the_very_firing_of_a_users_rule(bisect):
    culprit = bisect(CHAIN, rules=RULES.format("rounding", 1.01))
    assert (culprit["kind"], culprit["name"], culprit["label"]) == ("rule", "by_the_reciprocal", "rounding")
    assert "p.tg:9:" in culprit["location"] and "1.0e-02 exceeds" in culprit["reason"]
    assert "= divide(%g" in culprit["before"][-1] and "= multiply(" in culprit["after"][-1]
    assert "the rule by_the_reciprocal (rounding), at " in culprit["text"] and "\nafter:\n" in culprit["text"]


def test_a_rule_that_rounds_but_claims_to_be_exact(bisect):
    assert "p.tg:5:" in bisect(CHAIN, rules=RULES.format("exact", 1))["location"]


def test_an_unsafe_rule_may_change_only_what_is_not_finite(bisect, tmp_path):
    text = "def @main(%x: f32[2]) { %e = exponential(%x) %y = log(%e) return %y }"
    np.savez(tmp_path / "x.npz", x=np.float32([1, 1000]))
    rule = 'import tensorglass as tg\nr = tg.rule("log(exponential($x))", "{}")(lambda x: {})'
    options = "--fast-math", "--inputs", tmp_path / "x.npz"
    assert bisect(text, *options, rules=rule.format("unsafe", "x")) is None
    assert "infinities" in bisect(text, *options, rules=rule.format("rounding", "x"))["reason"]
    assert bisect(text, *options, rules=rule.format("unsafe", "x + 1"))["label"] == "unsafe"


def test_one_of_our_rules_after_one_that_may_round(bisect, monkeypatch):
    planted_faults.among_our_rules(monkeypatch)
    culprit = bisect(CHAIN, rules=RULES.format("rounding", 1))
    assert culprit["name"] == "forget_the_sign" and "p.tg:4:" in culprit["location"]


def test_a_pass(bisect, monkeypatch):
    planted_faults.in_a_pass(monkeypatch, lambda node: replace(node, op="sine") if node.op == "tanh" else node)
    culprit = bisect(CHAIN.replace("%c, 3", "%c, 0.1"))
    assert (culprit["kind"], culprit["name"]) == ("pass", "planted")
    assert "tanh(" in culprit["before"][0] and "sine(" in culprit["after"][0]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_kernel(target, bisect, monkeypatch):
    planted_faults.in_code_for(monkeypatch, "tanh", "exponential")
    culprit = bisect(CHAIN, "--backend", target)
    assert culprit["kind"] == "kernel" and "p.tg:6:" in culprit["location"]
    assert culprit["before"][0].startswith("def @") and culprit["after"][0].startswith("kernel @")
    assert all("tanh(" in "".join(culprit[side]) for side in ("before", "after"))


def test_the_memory_plan(bisect, monkeypatch):
    monkeypatch.setattr(executables, "lay_out", lambda spans, _: (dict.fromkeys(spans, 0), 1 << 16))
    assert (
        bisect(
            CHAIN.replace("tanh(%e)", "ops.matmul(%e, %w) %z = ops.matmul(%a, %w) %k = add(%z, %f)").replace(
                "(%f, %w)", "(%k, %w)"
            )
        )["name"]
        == "the memory plan"
    )


def test_rounding_that_the_program_magnifies_is_nobodys_fault(bisect):
    text = """def @main(%x: f32[50, 300], %w: f32[300, 50]) {
      %a = ops.matmul(%x, %w) %t = ops.matmul(%a, %a) %u = transpose(%t, dimensions=[1, 0]) %v = add(%t, %u)
      %b = ops.multiply(%v, 1e12) %c = sine(%b) return %c }"""
    assert bisect(text)["kind"] == "rounding"


def test_a_right_rule_is_not_blamed_for_what_the_program_makes_of_it_and_hides_no_wrong_one(bisect):
    text = """def @main(%x: f32[200]) { %a = ops.divide(%x, 3) %b = ops.multiply(%a, 3) %c = subtract(%b, %x)
      %d = ops.divide(%x, 7) return %c, %d }"""
    assert bisect(text, rules=RULES.format("rounding", 1))["kind"] == "rounding"
    culprit = bisect(text, rules=RULES.format("rounding", 2))
    assert culprit["kind"] == "rule" and "p.tg:2:" in culprit["location"]


def test_errors_that_are_each_allowed_but_add_up(bisect):
    text = "def @main(%x: f32[9]) { %a = ops.divide(%x, 7) %b = ops.divide(%a, 7) %c = ops.divide(%b, 7) return %c }"
    culprit = bisect(text, rules=RULES.format("rounding", 1.0007))
    assert (culprit["kind"], culprit["name"]) == ("rounding", "by_the_reciprocal") and "2.1e-03" in culprit["reason"]


def test_a_rule_that_makes_a_loop_endless(bisect):
    text = """def @test(%i: s32[]) { %go = compare(%i, 5, direction="LT") return %go }
    def @body(%i: s32[]) { %next = add(%i, 1) return %next }
    def @main(%i: s32[]) { %r = while(%i, condition=@test, body=@body) return %r }"""
    rule = 'import tensorglass as tg\nr = tg.rule("add($x=parameter, _)", "exact")(lambda x: x)'
    assert "does not end" in bisect(text, rules=rule)["reason"]


def test_a_model_with_regions(bisect, monkeypatch, tmp_path):
    proto = model("(float[n] x) => (y) { at = NonZero(x)\n g = Gather(x, at)\n m = Neg(g)\n h = Tanh(m)\n y = Abs(h) }")
    onnx.save(proto, path := tmp_path / "m.onnx")
    assert bisect(path) is None
    assert (
        bisect(path, rules='import tensorglass as tg\nr = tg.rule("onnx.Tanh($x)", "exact")(lambda x: x)')["kind"]
        == "rule"
    )
    monkeypatch.setenv("TENSORGLASS_CACHE_DIR", str(tmp_path))
    planted_faults.in_code_for(monkeypatch, "tanh", "sine")
    assert bisect(path)["kind"] == "kernel"
