"""`reduce` shrinks programs around faults that are planted for it."""

import json
import os
import sys
import time

import numpy as np
import onnx
import planted_faults
import pytest
from click.testing import CliRunner
from onnx_support import model
from support import EXAMPLES, run_with_xla

import tensorglass as tg
from tensorglass_command import main

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


@pytest.fixture
def reduce(tmp_path):
    def run(program, *options, name="small.tg"):
        if isinstance(program, str):
            (tmp_path / "p.tg").write_text(program)
            program = tmp_path / "p.tg"
        words = ["reduce", program, "-o", tmp_path / name, "--json", *options]
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout), tg.load(tmp_path / name)

    return run


def ops_in(module):
    return [node.op for function in module.functions.values() for node in function.nodes if node.op != "parameter"]


def test_a_wrong_kernel_among_a_thousand_nodes(reduce, monkeypatch, tmp_path):
    planted_faults.in_code_for(monkeypatch, "tanh", "cosine")
    report, small = reduce(planted_faults.long_program(1000, "%out = tanh(%in)"))
    assert report["nodes_before"] > 1000 and report["nodes_after"] == 2 and "differs" in report["failure"]
    assert ops_in(small) == ["tanh"] and small.entry.result.shape == (1, 1)
    (file,) = report["files"]
    assert os.path.getsize(file) < 300 and CliRunner().invoke(main, ["run", file, "--verify"]).exit_code == 1


def test_a_wrong_rule_keeps_its_pattern_and_an_input_that_shows_it(reduce, monkeypatch):
    planted_faults.among_our_rules(monkeypatch)
    _, small = reduce(planted_faults.long_program(60, "%n = negate(%in) %out = abs(%n)", shape="n, 8"))
    assert ops_in(small) == ["negate", "abs"]
    assert (tg.compile(small)() != tg.compile(small, "interpreter")()).any()


def test_one_failure_is_not_traded_for_another(reduce, monkeypatch):
    def fail(node):
        assert node.op != "tanh", "one"
        assert node.op != "cosine", "another"
        return node

    planted_faults.in_a_pass(monkeypatch, fail)
    for first, second, word in ("tanh", "cosine", "one"), ("cosine", "tanh", "another"):
        report, small = reduce(planted_faults.long_program(20, f"%t = {first}(%in) %out = {second}(%t)"))
        assert ops_in(small) == [first] and word in report["failure"]


@pytest.mark.parametrize(("fault", "how"), [(os.abort, "dies of SIGABRT"), (lambda: time.sleep(100), "does not end")])
def test_a_crash_and_a_hang(fault, how, reduce, monkeypatch):
    planted_faults.in_a_pass(monkeypatch, lambda node: fault() if node.op == "tanh" else node)
    text = "def @main(%x: s32[]) { %f: f32[] = convert(%x) %t = tanh(%f) return %t }"
    report, small = reduce(text, "--timeout", 3)
    assert how in report["failure"] and ops_in(small) == ["tanh"]


def test_a_fault_inside_a_loop_inside_a_call(reduce, monkeypatch):
    planted_faults.in_code_for(monkeypatch, "tanh", "cosine")
    _, small = reduce("""
    def @test(%s: (s32[], f32[9])) {
      %i = get-tuple-element(%s, index=0) %go = compare(%i, 3, direction="LT") return %go
    }
    def @body(%s: (s32[], f32[9])) {
      %i = get-tuple-element(%s, index=0) %x = get-tuple-element(%s, index=1)
      %next = add(%i, 1) %a = sine(%x) %b = tanh(%a) %c = add(%b, %x) return %next, %c
    }
    def @loop(%x: f32[9]) {
      %zero: s32[] = constant(0) %s = tuple(%zero, %x) %r = while(%s, condition=@test, body=@body) return %r
    }
    def @main(%x: f32[9]) { %y = negate(%x) %r = @loop(%y) return %r }""")
    assert ops_in(small) == ["tanh"]


def test_a_model(reduce, monkeypatch, tmp_path):
    planted_faults.in_code_for(monkeypatch, "exponential", "cosine")
    onnx.save(model("(float[n, 5] x) => (y) { r = Relu(x)\n s = Softmax(r)\n y = Add(s, x) }"), tmp_path / "m.onnx")
    assert ops_in(reduce(tmp_path / "m.onnx")[1]) == ["exponential"]


def test_the_failure_of_another_compiler(reduce, tmp_path):
    """This one cannot take a convolution that reads a reverse."""
    script = r"""grep -o '%[a-z0-9._]* = [^ ]* reverse' "$0" | cut -d' ' -f1 | while read -r name; do
      grep -q "convolution(.*$name[,)]" "$0" && echo "no kernel for $name" >&2 && exit 3
    done; [ $? != 3 ] && test -s "$1" """
    report, small = reduce(
        EXAMPLES / "convnet_gradient.hlo", "--", "sh", "-c", script, "{}", "{inputs}", name="small.hlo"
    )
    assert report["failure"] == "it exits with 1: no kernel for …" and sorted(ops_in(small)) == [
        "convolution",
        "reverse",
    ]
    inputs = list(np.load(tmp_path / "small.hlo.npz").values())
    assert len(run_with_xla((tmp_path / "small.hlo").read_text(), *inputs)) == 1


def test_what_a_command_prints_and_ops_that_we_cannot_run(reduce):
    text = """HloModule m
    ENTRY e { x = f32[64] parameter(0)
      a = f32[64] sine(x)
      b = f32[64] custom-call(a), custom_call_target="theirs"
      c = f32[64] cosine(b)
      ROOT d = f32[64] negate(c) }"""
    assert ops_in(reduce(text, "--match", "cos", "--", "cat", name="small.hlo")[1]) == ["cosine"]
    assert ops_in(reduce(text)[1]) == ["custom-call"]


def test_symbolic_sizes_become_numbers_in_hlo_and_any_signal_has_a_name(reduce):
    report, small = reduce(EXAMPLES / "softmax.tg", "--", "sh", "-c", "kill -35 $$", name="small.hlo")
    assert report["failure"] == "it dies of the signal 35" and len(ops_in(small)) == 1


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 1, "it does not fail"),
        (["--", sys.executable, "-c", "pass"], 1, "it does not fail"),
        (["--", "no-such-command"], 2, "cannot run no-such-command"),
        (["--inputs", "a.hlo.npz", "-o", "a.hlo"], 2, "would take the place of the input a.hlo.npz"),
        (["--", "sh", "-c", "sleep 100 & exit 0"], 1, "it does not fail"),
        (["--match", "("], 2, "not a regular expression"),
        (["-o", EXAMPLES / "softmax.tg"], 2, "would take the place of the input"),
    ],
)
def test_refusals(words, status, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["reduce", *map(str, [EXAMPLES / "softmax.tg", *words])])
    assert (result.exit_code, os.listdir()) == (status, []) and message in result.output
