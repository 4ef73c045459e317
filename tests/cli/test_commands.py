"""The commands, as a user runs them."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from jaxlib import _hlo
from support import EXAMPLES, assert_close, assert_identical, normal, run_with_xla

import tensorglass as tg
from tensorglass.compiler import STAGES
from tensorglass.explore.verification import compare
from tensorglass.formats.hlo.opcodes import SHARED_WITH_HLO
from tensorglass.primitives import OPS
from tensorglass.runtime.native import NativeCode
from tensorglass_command import main

SOFTMAX = EXAMPLES / "softmax.tg"
DIFFERENCE = "def @main(%a: f32[n], %b: f32[n]) { %c = subtract(%a, %b) return %c }"
ILL_TYPED = "def @main(%a: f32[2], %b: f32[3]) {\n  %c = add(%a, %b)\n  return %c\n}"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*arguments, input=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=input, catch_exceptions=False)


def assert_one_error(result, cause):
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ")
    assert cause in result.stderr.splitlines()[0]


@pytest.mark.parametrize("name", ["transformer_step.hlo", "convnet_gradient.hlo"])
def test_examples_verify_and_profile(name):
    result = command("run", EXAMPLES / name, "--verify", "--profile")
    assert result.exit_code == 0
    assert "verified: the largest error is" in result.stdout
    assert "models.py:" in result.stdout


@pytest.mark.parametrize("line", ["run -", "stats -", "why - c", "report - -o -", "bisect -", "reduce -"])
def test_a_misspelt_size_is_an_error(line):
    assert_one_error(command(*line.split(), "--size", "m=3", input=DIFFERENCE), "the program has no size m")


def test_run_as_json():
    report = json.loads(command("run", SOFTMAX, "--size", "n=300", "--verify", "--profile", "--json").stdout)
    assert (report["sizes"], report["outputs"][0]["type"]) == ({"rows": 16, "n": 300}, "f32[16, 300]")
    assert report["verification"]["passed"]
    (kernel,) = report["profile"]["kernels"]
    assert (kernel["calls"], kernel["ops"]) == (1, ["reduce", "subtract", "exponential", "divide"])


def test_verify_fails_on_a_wrong_result(monkeypatch):
    honest = NativeCode.run
    monkeypatch.setattr(NativeCode, "run", lambda *arguments: honest(*arguments) * np.float32(1.01))
    result = command("run", SOFTMAX, "--verify")
    assert result.exit_code == 1
    assert "output 0: its error of 1.0e-02 exceeds 1e-03" in result.stdout


@pytest.mark.parametrize(
    ("actual", "expected", "complaint"),
    [
        ([1000.0, 0.5, np.nan, np.inf], [1000.0, 0.0, np.nan, np.inf], None),
        ([1.0, np.nan], [1.0, 2.0], "its NaNs differ at 1 of 2 places, first at [1]"),
        ([np.inf], [-np.inf], "its infinities differ at 1 of 1 places, first at [0]"),
        ([1e-30], [0.0], "its error of inf exceeds 1e-03"),
        ([10**9, 1], [10**9, 2], "its integers differ at 1 of 2 places, first at [1]"),
    ],
)
def test_what_counts_as_a_difference(actual, expected, complaint):
    assert compare(np.array(actual), np.array(expected), 1e-3).complaint == complaint


def test_inputs_and_output_files(backend):
    a, b = normal(5), normal(5, seed=1)
    np.savez("named.npz", b=b, a=a)
    np.savez_compressed("positional.npz", a, b)
    for inputs in "named.npz", "positional.npz":
        command("run", "-", "--inputs", inputs, "--output", "out.npz", "--backend", backend, input=DIFFERENCE)
        assert_identical(dict(np.load("out.npz")), {"arr_0": a - b})


@pytest.mark.parametrize("name", ["out.npz.gz", "out.npz.xz"])
def test_a_compressed_output_is_read_as_inputs(name):
    negation = "def @main(%x: f32[5]) { %y = negate(%x) return %y }"
    np.savez("in.npz", normal(5))
    for inputs, output in ("in.npz", name), (name, "back.npz"):
        command("run", "-", "--inputs", inputs, "--output", output, "--backend", "interpreter", input=negation)
    assert_identical(dict(np.load("back.npz")), {"arr_0": normal(5)})


def test_bf16_inputs_which_numpy_saves_as_bytes():
    np.savez("in.npz", x=np.array([1.5, -2], ml_dtypes.bfloat16))
    assert "1.5, -2" in command("run", "-", "--inputs", "in.npz", input="def @main(%x: bf16[2]) { return %x }").stdout


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": normal(2)}, "has no array for %b"),
        ({"a": normal(2), "b": normal(2), "c": normal(2)}, "holds c, but there is no such input"),
        ({"arr_0": normal(2)}, "holds 1 array, for 2 inputs"),
        ({"a": normal(2), "b": normal(3)}, "%b must be f32[n], but has the shape [3]"),
        ({"a": np.ones(2), "b": normal(2)}, "%a must be f32[n], but is f64[2]"),
        ({"a": np.array([None]), "b": normal(2)}, "not an .npz file of plain arrays"),
    ],
)
def test_wrong_input_files(arrays, cause):
    np.savez("in.npz", **arrays)
    assert_one_error(command("run", "-", "--inputs", "in.npz", input=DIFFERENCE), cause)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--inputs", "absent.npz"], "absent.npz: cannot read it"),
        (["--inputs", SOFTMAX], "not an .npz file"),
        (["--output", "no/such/folder.npz"], "cannot write it"),
        (["--size", "m=3"], "no size m; its sizes are rows, n"),
        (["--size", f"n={10**30}"], "not enough memory"),
    ],
)
def test_wrong_options(options, cause):
    assert_one_error(command("run", SOFTMAX, *options), cause)


@pytest.mark.parametrize("verb", ["run", "show", "check"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (DIFFERENCE[:40].encode(), "truncated"),
        (b"\xff\xfe\0", "not UTF-8"),
    ],
)
def test_bad_files(verb, content, cause, tmp_path):
    if content is not None:
        (tmp_path / "program").write_bytes(content)
    assert_one_error(command(verb, "program"), cause)


def test_an_ill_typed_file_can_be_shown_but_not_run():
    assert "add(%a, %b)" in command("show", "-", input=ILL_TYPED).stdout
    assert_one_error(command("run", "-", input=ILL_TYPED), "<stdin>:2:8: type error")


def test_check_reports_each_file():
    assert command("check", SOFTMAX).exit_code == 0
    result = command("check", "-", SOFTMAX, "--json", input=ILL_TYPED)
    bad, good = json.loads(result.stdout)
    assert (result.exit_code, good["ok"], bad["ok"], bad["errors"][0]["line"]) == (1, True, False, 2)


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_is_a_program(stage):
    x, shown = normal(3, 5), command("show", SOFTMAX, "--stage", stage).stdout
    np.testing.assert_allclose(
        tg.compile(tg.parse(shown), "interpreter")(x), np.exp(x) / np.exp(x).sum(1)[:, None], 1e-5
    )


def test_show_gives_reasons_and_schedules():
    path = EXAMPLES / "convnet_gradient.hlo"
    assert "reads each element many times" in command("show", path, "--stage", "fused").stdout
    assert "vectorize(" in command("show", path, "--stage", "kernels").stdout


@pytest.mark.parametrize(
    ("format", "expected"),
    [("llvm", "x float> @llvm.fmuladd"), ("asm", "run:"), ("tree", "└─ %y = tanh"), ("hlo", "ENTRY %main")],
)
def test_other_formats(format, expected):
    text = "def @main(%x: f32[64]) { %y = tanh(%x) return %y }"
    assert expected in command("show", "-", "--format", format, input=text).stdout


def test_packed_weights_are_shown_as_hlo_that_xla_runs():
    x, weights = normal(8, 64), np.arange(64 * 96, dtype=np.float32).reshape(64, 96) % 7
    text = f"""def @main(%x: f32[8, 64]) {{
      %w: f32[64, 96] = constant({weights.tolist()})
      %y = dot(%x, %w, lhs_contracting_dims=[1], rhs_contracting_dims=[0])
      return %y
    }}"""
    assert "materialize(" in command("show", "-", "--stage", "lowered", input=text).stdout
    hlo = command("show", "-", "--stage", "lowered", "--format", "hlo", input=text).stdout
    assert_close(run_with_xla(hlo, x), [x @ weights])


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("softmax", "%x, dimensions=[0]"),
        ("multiply-add", "%x, %x, %x"),
        ("cumulate", '%x, 0, dimension=0, operator="add"'),
    ],
)
def test_an_op_of_our_own_is_never_written_as_hlo(op, operands):
    module = tg.check(tg.parse(f"def @main(%x: f32[8]) {{ %y = {op}({operands}) return %y }}"))
    with pytest.raises(tg.Error, match=f"HLO has no op {op}"):
        module.hlo()


def test_the_ops_that_are_written_as_hlo_are_those_in_xlas_enum():
    in_xla = {name.removeprefix("k").lower() for name in _hlo.HloOpcode.__members__}
    spelt_otherwise = {"cosine", "sine", "exponential", "exponential-minus-one", "log-plus-one"}
    spelt_otherwise |= {"count-leading-zeros", "opt-barrier", "popcnt"}
    assert {op for op in OPS if op.replace("-", "") in in_xla} == SHARED_WITH_HLO - spelt_otherwise


def test_the_installed_command_exits_cleanly_with_its_threads_running():
    arguments = [sys.executable, "-m", "tensorglass", "run", SOFTMAX, "--size", "rows=9000", "--threads", "2"]
    finished = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "f32[9000, 16]" in finished.stdout
