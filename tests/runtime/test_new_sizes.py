"""Calls whose sizes are new each time, as a decoder's are: little work in Python, and memory that is safely reused."""

import functools
import sys
import weakref

import numpy as np
import pytest
from onnx_support import model
from support import assert_identical

import tensorglass as tg
from tensorglass.codegen import executables
from tensorglass.runtime import memory_check
from tensorglass.runtime.cpu import arrays

APPEND = """def @main(%cache: f32[n, 64], %row: f32[1, 64]) {
  %longer = concatenate(%cache, %row, dimensions=[0])
  %negated = negate(%longer)
  %both = tuple(%longer, %negated)
  return %both
}"""
PAIRS = """def @main(%x: f32[n, 1], %y: f32[m, 1]) {
  %t = ops.transpose(%y)
  %pairs = ops.matmul(%x, %t)
  %u = ops.transpose(%x)
  %z = ops.matmul(%u, %pairs)
  return %z
}"""
ROW = np.ones((1, 64), np.float32)


@functools.cache
def compiled(text):
    return tg.compile(tg.parse(text), threads=2)


def rows(count, width=64):
    return np.random.default_rng(count).integers(-3, 4, (count, width)).astype(np.float32)


def decoder(layers):
    """An ONNX model whose layers each append to a cache, and multiply by it."""
    inputs = "".join(f", float[n, 64] cache{layer}" for layer in range(layers))
    outputs = "".join(f", longer{layer}" for layer in range(layers))
    body = "".join(
        f"""longer{layer} = Concat<axis = 0>(cache{layer}, x{layer})
            scores{layer} = Gemm<transB = 1>(x{layer}, longer{layer})
            weights{layer} = Softmax(scores{layer})
            x{layer + 1} = MatMul(weights{layer}, longer{layer})
        """
        for layer in range(layers)
    )
    return tg.compile(tg.load(model(f"(float[1, 64] x0{inputs}) => (x{layers}{outputs}) {{ {body} }}")))


def python_calls(work):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.mark.parametrize("by_name", [False, True])
def test_a_new_length_calls_no_python_function_for_each_input_or_buffer(by_name):
    def calls_at_a_new_length(layers):
        program = decoder(layers)
        names = ["x0", *(f"cache{layer}" for layer in range(layers))]

        def step(length):
            inputs = [ROW, *[rows(length)] * layers]
            named = dict(zip(names, inputs, strict=True))
            return python_calls(lambda: program(**named) if by_name else program(*inputs))

        return min(map(step, range(100, 108)))

    assert calls_at_a_new_length(3) == calls_at_a_new_length(1)


@pytest.fixture
def layouts(monkeypatch):
    """The bytes of the temporaries in each arena that is laid out."""
    found, lay_out = [], executables.lay_out

    def counted(*arguments):
        offsets, length = lay_out(*arguments)
        found.append(length)
        return offsets, length

    monkeypatch.setattr(executables, "lay_out", counted)
    return found


def assert_pairs(program, n, m):
    x, y = rows(n, 1), rows(m, 1)
    np.testing.assert_array_equal(program(x, y), x.T @ (x @ y.T))


def test_an_arena_has_headroom_once_its_sizes_have_grown(layouts):
    program = tg.compile(tg.parse(PAIRS))
    for n in range(200, 400):
        assert_pairs(program, n, 100)
    assert layouts[0] == 200 * 100 * 4 and len(layouts) == 5


def test_an_arena_that_is_far_too_large_is_given_up(layouts):
    program = tg.compile(tg.parse(PAIRS))
    for side in 1000, 900, 10:
        assert_pairs(program, side, side)
    assert len(layouts) == 2 and layouts[1] < 10_000


def test_headroom_never_makes_a_call_run_out_of_memory(monkeypatch):
    program = tg.compile(tg.parse(PAIRS), threads=1)
    assert_pairs(program, 10, 10)
    monkeypatch.setattr(memory_check, "SURELY_FREE", 0)
    monkeypatch.setattr(memory_check, "free_memory", lambda: 4_400_000)
    assert_pairs(program, 1000, 1000)
    with pytest.raises(tg.Error, match="not enough memory"):
        program(rows(1100, 1), rows(1100, 1))
    assert_pairs(program, 11, 10)


def test_sizes_in_any_order_give_the_right_results():
    for n, m in np.random.default_rng(0).choice([0, 1, 7, 64, 65, 70, 300], (100, 2)).tolist():
        assert_pairs(compiled(PAIRS), n, m)


def test_growing_results_reuse_the_memory_of_dropped_ones(monkeypatch):
    blocks, block = [], arrays._Block
    monkeypatch.setattr(arrays, "_Block", lambda capacity: blocks.append(capacity) or block(capacity))
    program, cache = tg.compile(tg.parse(APPEND)), rows(200)
    for _ in range(100):
        cache, negated = program(cache, ROW)
    assert_identical(cache, np.concatenate([rows(200), *[ROW] * 100]))
    assert_identical(negated, -cache)
    assert len(blocks) <= 12


HOLDERS = {
    "itself": lambda result: result,
    "view": lambda result: result[3:][::2].T,
    "bits": lambda result: result.view(np.int32),
    "buffer": memoryview,
    "dlpack": np.from_dlpack,
    "strided": lambda result: np.lib.stride_tricks.as_strided(result[5:], (4,), (4,)),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_result_stays_whole_while_anything_refers_to_its_memory(hold):
    held = [hold(compiled(APPEND)(rows(100) + step, ROW)[0]) for step in range(5)]
    for step, kept in enumerate(held):
        np.testing.assert_array_equal(kept, hold(np.concatenate([rows(100) + step, ROW])))


def test_the_memory_of_results_does_not_pile_up():
    def alive():
        return sum(owner() is not None for owner in owners)

    program = tg.compile(tg.parse(APPEND))
    results = [program(rows(100), ROW) for _ in range(20)]
    owners = [weakref.ref(array.base) for result in results for array in result]
    kept = results[0][0]
    del results
    assert alive() == 1 + 2 * 2 and kept.base is owners[0]()
    large = weakref.ref(program(rows(20_000), ROW)[0].base)
    assert large() is None and alive() == 1


def test_overlapping_arrays_are_those_that_numpy_finds():
    random, memory = np.random.default_rng(0), np.zeros(40, np.float32)
    for _ in range(300):
        views = [memory[start : start + length] for start, length in random.integers(0, [40, 14], (5, 2))]
        views += views[:1] * random.integers(2)
        expected = {id(view) for view in views if sum(np.may_share_memory(view, other) for other in views) > 1}
        assert arrays.overlapping(views) == expected
