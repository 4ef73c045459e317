"""Compiled programs on disk."""

import os

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_support import floats, model

import tensorglass as tg
from tensorglass import compiler
from tensorglass.codegen.cpu.backend import Cpu
from tensorglass.runtime import cache

LAYER = "def @main(%x: f32[n, 300], %w: f32[300, 400]) { %h = ops.matmul(%x, %w) %y = ops.add(%h, 1) return %y }"
X, W = floats(5, 300), floats(300, 400)


def assert_right(weights=W, text=LAYER, added=1, **options):
    program = tg.compile(tg.parse(text), bind={"w": weights}, **options)
    np.testing.assert_allclose(program(X), X @ weights + added, atol=1e-4)
    return program


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_program_is_compiled_once_and_its_weights_are_not_stored(compilations, cache_folder):
    assert_right()
    program = assert_right()
    assert len(compilations) == 1
    assert [path.stat().st_size < W.nbytes / 4 for path in files_in(cache_folder)] == [True]
    assert tg.stats(program, sizes={"n": 5}).flops == 2 * 5 * 300 * 400 + 5 * 400


def test_whatever_changes_the_program_changes_its_key(compilations):
    other = W.copy()
    other[177, 231] += 100
    assert_right(threads=1)
    assert_right(other, threads=1)
    assert_right(text=LAYER.replace("%h, 1", "%h, 2"), added=2, threads=1)
    assert_right(threads=2)
    assert_right(threads=2, schedules={"h": ""})
    assert len(compilations) == 5


def test_a_model_is_found_by_its_own_ops_and_the_sizes_of_the_call(compilations, monkeypatch):
    proto = model("(float[n, 300] x) => (y) { y = MatMul(x, w) }")
    proto.graph.initializer.append(numpy_helper.from_array(W, "w"))
    first = tg.compile(tg.load(proto))(X)
    monkeypatch.delattr("tensorglass.importers.walk.step")
    np.testing.assert_array_equal(tg.compile(tg.load(proto))(X), first)
    assert len(compilations) == 1


@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: b"", lambda x: x[:900] + b"?" + x[901:]])
def test_a_damaged_file_is_replaced(damage, compilations, cache_folder):
    assert_right()
    (path,) = files_in(cache_folder)
    path.write_bytes(damage(path.read_bytes()))
    assert_right()
    assert_right()
    assert len(compilations) == 2


def test_a_folder_that_others_may_write_to_is_not_used(compilations, cache_folder):
    assert_right()
    files_in(cache_folder)[0].parent.chmod(0o777)
    assert_right()
    assert len(compilations) == 2


def test_there_need_be_no_place_for_it(monkeypatch):
    monkeypatch.setenv("TENSORGLASS_CACHE_DIR", os.devnull)
    assert_right()


def test_the_least_recently_used_go(monkeypatch, cache_folder):
    monkeypatch.setattr(cache, "_SHARDS", 1)
    monkeypatch.setattr(cache, "_MOST_CARRIED", 0)
    monkeypatch.setattr(cache, "MOST_BYTES", 3 << 16)
    entries = [cache.CacheEntry(tg.parse(LAYER), number) for number in range(4)]
    for number, entry in enumerate(entries[:3]):
        entry.write(number)
        os.utime(entry.path, (number, number))
    assert entries[0].read() == 0
    entries[3].write(3)
    assert [entry.read() for entry in entries] == [0, None, 2, 3]


def test_each_back_end_has_its_own_entries(monkeypatch, compilations):
    class Other(Cpu):
        __module__ = Cpu.__module__

    monkeypatch.setitem(compiler.NATIVE_BACKENDS, "other", Other)
    module = tg.parse("def @main(%x: f32[4]) { %y = negate(%x) return %y }")
    for backend in "cpu", "other", "cpu", "other":
        tg.compile(module, backend)
    assert len(compilations) == 2
