"""No check passes when it had nothing to compare."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import tensorglass as tg
from tensorglass_command import main

LOG = "def @main(%x: f32[n]) { %a = tanh(%x) %b = negate(%a) %y = log(%b) return %y }"
NEVER_FINITE = "def @main(%x: f32[4]) { %a = exponential(%x) %b = negate(%a) %y = log(%b) return %y }"
DOUBLED_LOG = 'tg.rule("log($x=negate(exponential))", "{}")(lambda x: tg.ops.log1p(x - 1) * 2)'


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, program, *options, x=None, rule=None):
        (tmp_path / "p.tg").write_text(program)
        if x is not None:
            np.savez("x.npz", x=np.float32(x))
            options += "--inputs", "x.npz"
        if rule:
            (tmp_path / "rules.py").write_text(f"import tensorglass as tg\nr = {rule}")
            options += "--rules", "rules.py"
        return CliRunner().invoke(main, [name, "p.tg", *options], catch_exceptions=False)

    return run


@pytest.mark.parametrize(
    ("x", "not_finite", "passed", "words"),
    [
        ([1, 2, 0], 3, False, "not verified: nothing could be compared, since 3 of 3 values are not finite"),
        ([], 0, False, "not verified: nothing could be compared, since there are no values"),
        ([1, -2, -3], 1, True, "1 of 3 values is not finite\nverified: the largest error"),
        ([-1, -2], 0, True, "\n\nverified: the largest error"),
    ],
)
def test_verify_counts_what_is_not_finite(command, x, not_finite, passed, words):
    result = command("run", LOG, "--verify", x=x)
    assert result.exit_code == (not passed) and words in result.output
    verdict = json.loads(command("run", LOG, "--verify", "--json", x=x).stdout)["verification"]
    assert (verdict["passed"], verdict["values"], verdict["not_finite"]) == (passed, len(x), not_finite)
    assert (verdict["largest_error"] is not None) == passed


def test_bisect_clears_no_step_without_a_finite_value(command):
    result = command("bisect", LOG, x=[1, 2])
    assert result.exit_code == 2 and "2 of 2 values are not finite" in result.output
    assert "1 of 2 values is not finite" in command("bisect", LOG, x=[1, -2]).output
    report = json.loads(command("bisect", LOG, "--json", x=[1, -2]).stdout)
    assert report == {"culprit": None, "values": 2, "not_finite": 1}


def test_bisect_blames_an_unsafe_rule_that_leaves_nothing_finite(command):
    rule = 'tg.rule("tanh($x)", "unsafe")(lambda x: x * float("nan"))'
    result = command("bisect", LOG, "--fast-math", "--json", x=[-1, -2], rule=rule)
    assert result.exit_code == 1 and json.loads(result.stdout)["culprit"]["kind"] == "rule"


@pytest.mark.filterwarnings("ignore:os.fork")
def test_reduce_keeps_the_op_that_makes_the_nan(command):
    result = command("reduce", LOG, "-o", "small.tg", x=[1])
    assert result.exit_code == 0 and "no finite value from finite inputs" in result.output
    assert [node.op for node in tg.load("small.tg").entry.nodes] == ["parameter", "log"]


@pytest.mark.parametrize("label", ["rounding", "unsafe"])
def test_a_rule_does_not_pass_where_nothing_is_finite(command, label):
    rule = DOUBLED_LOG.format(label)
    result = command("rewrite", NEVER_FINITE, "--check", "--fast-math", "-o", "out.tg", rule=rule)
    assert result.exit_code == 1 and "nothing could be compared" in result.output
    verdict = tg.check_rule(eval(rule), NEVER_FINITE)
    assert not verdict and "nothing could be compared" in str(verdict)
