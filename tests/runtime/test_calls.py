"""Calling a compiled program: its inputs, its results, its symbolic sizes and its errors."""

import functools
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support import EXAMPLES, assert_close, assert_identical, normal, run

import tensorglass as tg
from tensorglass import compiler
from tensorglass.codegen.assembly import Assembly

LAYER = """def @main(%x: f32[n, 3], %w: f32[3, m]) {
  %y = dot(%x, %w, lhs_contracting_dims=[1], rhs_contracting_dims=[0])
  return %y
}"""
X, W = normal(5, 3), normal(3, 4)


@functools.cache
def compiled_layer(backend):
    return tg.compile(tg.parse(LAYER), backend)


@pytest.fixture
def layer(backend):
    return compiled_layer(backend)


def test_a_symbolic_program_is_compiled_once_for_all_sizes(monkeypatch):
    program = tg.compile(tg.load(EXAMPLES / "softmax.tg"))
    program(normal(2, 2))
    monkeypatch.delattr(Assembly, "executable")
    for shape in (3, 7), (200, 1000), (1, 1), (0, 4), (3, 7):
        assert_close(program(normal(*shape)), jax.nn.softmax(normal(*shape)))


def test_inputs_by_position_or_by_name(layer):
    for result in layer(X, W), layer(X, w=W), layer(w=W, x=X):
        assert_close(result, X @ W)


def test_inputs_in_any_memory_layout(layer):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for x in (
        np.asfortranarray(X),
        np.repeat(X, 2, 1)[:, ::2],
        X.astype(">f4"),
        unaligned,
        jax.numpy.asarray(X),
    ):
        assert_close(layer(x, W), X @ W)


@pytest.mark.parametrize(
    ("inputs", "named", "cause"),
    [
        ((X,), {}, "takes 2 inputs, but is given 1: there is none for %w"),
        ((X, W, W), {}, "takes 2 inputs, but is given 3"),
        ((X,), {"x": X}, "%x is given twice"),
        ((X,), {"v": W}, "there is no input %v"),
        ((X.astype(float), W), {}, r"%x must be f32\[n, 3\], but is f64\[5, 3\]"),
        ((X[0], W), {}, r"%x must be f32\[n, 3\], but is f32\[3\]"),
        ((X, X), {}, r"%w must be f32\[3, m\], but has the shape \[5, 3\]"),
        ((X, "w"), {}, "of type str, not numbers"),
        ((X, [[1], []]), {}, "something else"),
    ],
)
def test_wrong_inputs(layer, inputs, named, cause):
    with pytest.raises(tg.Error, match=cause) as caught:
        layer(*inputs, **named)
    assert caught.value.location.line == 1


def test_sizes_that_conflict_name_both_inputs(backend):
    with pytest.raises(tg.Error, match=r"(?s)%b must be f32\[2\*n\].*n is 3, since %a has the shape \[4\]"):
        run("def @main(%a: f32[n + 1], %b: f32[2*n]) { return %b }", normal(4), normal(5), backend=backend)


def test_what_cannot_be_proved_is_tested_at_each_call(backend):
    program = tg.compile(tg.parse("def @main(%a: f32[n], %b: f32[m]) { %c = add(%a, %b) return %c }"), backend)
    assert_identical(program(normal(40), normal(40)), 2 * normal(40))
    with pytest.raises(tg.Error, match=r"(?s)add needs equal shapes.*n is 40.*m is 41"):
        program(normal(40), normal(41))


def test_a_size_that_no_input_settles(backend):
    with pytest.raises(tg.Error, match="the size n cannot be told from the shapes of the inputs"):
        run("def @main() { %i: s32[n] = iota(iota_dimension=0) return %i }", backend=backend)


def test_scalars_and_tuples(backend):
    text = """def @main(%pair: (s32, (f32[2])), %scale: f32) {
      %count = get-tuple-element(%pair, index=0) %rest = get-tuple-element(%pair, index=1)
      %none = tuple() return %rest, %count, %scale, %none }"""
    (vector,), count, scale, none = run(text, (np.int32(3), (normal(2),)), 0.5, backend=backend)
    assert_identical((vector, count, scale), (normal(2), np.int32(3), np.float32(0.5)))
    assert (type(count), none) == (np.ndarray, ())


def test_results_are_the_callers_own(backend):
    text = """def @main(%x: f32[3]) {
      %ones = constant([1.0, 1.0, 1.0]) %table = constant([1.0, 2.0, 3.0])
      %same = multiply(%x, %ones) %sum = add(%x, %table) return %same, %table, %sum, %sum }"""
    program, x = tg.compile(tg.parse(text), backend), normal(3)
    arrays = [x, *program(x), *program(x)]
    assert not any(np.shares_memory(a, b) for number, a in enumerate(arrays) for b in arrays[:number])
    assert all(array.flags.writeable for array in arrays)


def test_a_bound_parameter_is_copied_and_settles_its_sizes(backend):
    w = W.copy()
    program = tg.compile(tg.parse(LAYER), backend, bind={"w": w})
    w[:] = 0
    assert_close(program(X), X @ W)
    assert repr(program) == "<Program @main(%x: f32[n, 3]) -> f32[n, 4]>"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "tpu"}, "no back end 'tpu'"),
        ({"threads": 0}, "threads must be"),
        ({"bind": {"v": W}}, "no input %v of tensors to bind"),
        ({"bind": {"w": X}}, "%w must be"),
    ],
)
def test_wrong_options(options, cause):
    with pytest.raises(tg.Error, match=cause):
        tg.compile(tg.parse(LAYER), **options)


def test_everything_that_cannot_run_is_named_at_once(backend):
    text = """def @main(%x: f32[4]) {
      %a: f32[4] = mystery(%x)
      %b: token = outfeed(%a)
      %c: f32[4] = constant(...)
      return %x }"""
    with pytest.raises(tg.Error, match=r"(?s):2:20: cannot run the op mystery.*the op outfeed.*left out of the text"):
        tg.compile(tg.parse(text), backend)


def test_a_result_too_large_for_memory(backend):
    text = "def @main(%x: f32) { %y: f32[1000000, 1000000, 1000] = broadcast(%x) return %y }"
    with pytest.raises(tg.Error, match="not enough memory"):
        run(text, 1.0, backend=backend)


def test_a_bug_names_its_pass(monkeypatch):
    monkeypatch.setattr(compiler, "outline_fusions", lambda *_: 1 / 0)
    with pytest.raises(tg.CompilerBug, match="pass 'fuse': ZeroDivisionError"):
        tg.compile(tg.parse(LAYER))


def test_calls_from_several_threads_give_the_same_bits():
    program = tg.compile(tg.load(EXAMPLES / "softmax.tg"), threads=3)
    inputs = [normal(300, 200 + number % 3) for number in range(60)]
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(program, inputs)), [program(x) for x in inputs])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_call_after_fork():
    program, x = tg.compile(tg.load(EXAMPLES / "softmax.tg"), threads=2), normal(500, 500)
    expected = program(x)
    if not (child := os.fork()):
        os._exit(0 if np.array_equal(program(x), expected) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_programs_load_where_the_address_space_is_full_of_holes():
    module, kept = tg.load(EXAMPLES / "softmax.tg"), []
    for pages in range(1, 40):
        hole = mmap.mmap(-1, mmap.PAGESIZE * pages)
        kept += [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(300)] + [mmap.mmap(-1, 3 << 30, prot=0)]
        hole.close()
        kept.append(program := tg.compile(module))
        assert_close(program(np.ones((3, 4), np.float32)), np.full((3, 4), 0.25, np.float32))
