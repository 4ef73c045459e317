"""A default is a constant, which is folded and packed, until a call overrides it."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_support import floats, integers, model
from support import assert_close, command

import tensorglass as tg

X, WEIGHTS, OTHER = floats(24, 64), floats(64, 48), floats(64, 48, seed=1)


def old_file(shape=(48, 24)):
    proto = model(
        "(float[24, 64] x, float[64, 48] w, int64[2] shape) => (y) { p = MatMul(x, w) y = Reshape(p, shape) }"
    )
    defaults = {"w": WEIGHTS, "shape": integers(*shape)}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in defaults.items())
    return proto


def by_runtime(**inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(old_file().SerializeToString(), options).run(None, inputs)[0]


def packed_weights(program, *inputs, **named):
    """The constants that are computed at load time, for the code that a call runs."""
    abis = [
        abi for run in program.dispatcher.executions(inputs, named) for abi in run.code.executable.routines.values()
    ]
    return [source for abi in abis for source in abi.constants.values() if not isinstance(source, np.ndarray)]


def test_an_override_agrees_with_onnx_runtime_and_leaves_later_calls_alone(backend):
    program = tg.compile(tg.load(old_file()), backend)
    first = program(X)
    for overrides in {}, {"w": OTHER}, {"shape": integers(-1, 8)}, {"w": OTHER, "shape": integers(2, -1)}, {}:
        expected = by_runtime(x=X, **overrides)
        actual = program(X, **overrides)
        assert actual.shape == expected.shape
        assert_close(actual, expected)
    assert_close(program(X, OTHER), by_runtime(x=X, w=OTHER))
    assert program(x=X).tobytes() == first.tobytes()


def test_the_defaults_that_a_call_leaves_are_packed_also_in_a_pickle():
    program = tg.compile(tg.load(old_file()))
    for each in program, pickle.loads(pickle.dumps(program)):
        (packed,) = packed_weights(each, X)
        assert packed.sources[0].size == WEIGHTS.size
        assert packed_weights(each, X, shape=integers(-1, 8))
        assert not packed_weights(each, X, OTHER)
        assert_close(each(X, OTHER), by_runtime(x=X, w=OTHER))
    assert "%w" in repr(program)


def test_the_cache_tells_defaults_apart():
    text = """def @main(%a: f32[], %x: f32[2], %b) {{
      %a: f32[] = parameter(0, default=constant(f32[], {}))
      %b = parameter(2, default=constant(f32[], 3.0))
      %p = ops.multiply(%x, %a)
      %y = ops.add(%p, %b)
      return %y
    }}"""
    x = np.float32([1, 2])
    programs = [tg.compile(tg.parse(text.format(a))) for a in (2.0, 5.0)]
    assert [list(program(x=x)) for program in programs] == [[5, 7], [8, 13]]
    assert list(programs[0](10, x)) == [13, 23]
    assert list(programs[0](x=x, b=x)) == [3, 6]
    with pytest.raises(tg.Error, match="there is none for %x"):
        programs[0](10)


def test_a_default_that_cannot_work_fails_only_the_calls_that_use_it():
    program = tg.compile(tg.load(old_file(shape=(5, 5))))
    assert_close(program(X, shape=integers(48, 24)), by_runtime(x=X))
    with pytest.raises(tg.Error, match="Reshape"):
        program(X)


def test_a_sample_call_is_not_folded_away():
    body = "%x: f32[2] = parameter(0, default=constant(f32[2], [1, 2])) %y = negate(%x) return %y"
    program = tg.compile(tg.parse(f"def @main(%x: f32[2]) {{ {body} }}"))
    assert [kernel.ops for kernel in program.profile().kernels] == [["negate"]]


def test_the_commands_show_and_run_what_a_call_does(tmp_path):
    file, inputs, output = (tmp_path / name for name in ("old.onnx", "x.npz", "y.npz"))
    onnx.save(old_file(), file)
    assert "def @main(%x: f32[24, 64]) -> f32[48, 24]" in command("show", file, "--stage", "kernels").output
    assert "folded to a constant" in command("why", file, "w").output
    assert command("report", file, "--profile", "-o", tmp_path / "report.html").exit_code == 0
    for overrides in {}, {"shape": integers(-1, 8)}:
        np.savez(inputs, x=X, **overrides)
        assert command("run", file, "--inputs", inputs, "--output", output, "--verify").exit_code == 0
        assert_close(np.load(output)["arr_0"], by_runtime(x=X, **overrides))
        assert command("bisect", file, "--inputs", inputs).exit_code == 0
