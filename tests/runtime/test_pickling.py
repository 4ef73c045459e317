"""Modules and programs go to other processes and other machines."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from onnx_support import model
from support import EXAMPLES, STORED, another_processor, assert_close, assert_identical, normal

import tensorglass as tg
from tensorglass.codegen.cpu import backend as cpu

LAYER = "def @main(%x: f32[n, 40], %w: f32[40, 50]) { %h = ops.matmul(%x, %w) %y = negate(%h) return %y }"
X, W = normal(5, 40), normal(40, 50)


def again(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(autouse=True)
def no_cache(monkeypatch, cache_folder):
    monkeypatch.setenv("TENSORGLASS_CACHE_DIR", "/dev/null")


@pytest.mark.parametrize("path", [*STORED, EXAMPLES / "convnet_gradient.hlo"], ids=lambda path: path.stem)
def test_modules(path):
    for module in (read := tg.load(path)), tg.check(read):
        assert again(module) == module and again(module).entry.location == module.entry.location
    assert tg.check(again(read)) == tg.check(read)


def test_a_long_chain():
    steps = " ".join(f"%x{number + 1} = negate(%x{number})" for number in range(5000))
    module = tg.check(tg.parse(f"def @main(%x0: f32[]) {{ {steps} return %x5000 }}"))
    assert module.entry.users and again(module) == module


@pytest.mark.parametrize("target", ["cpu", "cuda", "interpreter"])
def test_a_program_keeps_its_options(target):
    weights, scale = W.copy(), 2
    double = tg.rule("negate($x)", "unsafe")(lambda x: x * scale)
    program = tg.compile(
        tg.parse(LAYER), target, bind={"w": weights}, rules=[double], fast_math=True, schedules={"h": "split(i0, 2)"}
    )
    weights[:] = 0
    assert_close(again(again(program))(X), 2 * X @ W)


def test_a_generic_program():
    program = tg.compile(tg.parse("def @main(%x, %y) { %z = ops.add(%x, %y) return %z }"), bind={"y": np.int32(3)})
    assert_identical(again(program)(np.int32([1, 2])), np.int32([4, 5]))


def test_the_code_goes_along_and_is_compiled_again_only_for_another_processor(compilations, monkeypatch):
    programs = (
        tg.compile(tg.parse(LAYER), bind={"w": -W}),
        tg.compile(tg.load(model("(float[n, 40] x) => (y) { y = Neg(x) }"))),
    )
    expected = [program(X) for program in programs]
    pickled = pickle.dumps(programs)
    assert len(compilations) == 2 and len(pickled) < 2 * W.nbytes + 50_000
    assert_identical([program(X) for program in pickle.loads(pickled)], expected)
    assert len(compilations) == 2
    monkeypatch.setattr(cpu, "host", another_processor)
    assert_close([program(X) for program in pickle.loads(pickled)], expected)
    assert len(compilations) == 4


def test_deep_data_and_a_rule_on_its_own():
    chain = tg.Data("Nil")
    for number in range(5000):
        chain = tg.Data("Cons", (np.array(number), ()), chain)
    assert again(chain) == chain
    rule = again(tg.rule("negate($x)", "unsafe")(lambda x: x))
    assert tg.rewrite(tg.parse(LAYER), [rule], fast_math=True).counts == {"<lambda>": 1}


def test_a_lazy_tensor_of_many_steps():
    tensor = tg.Tensor([1, 2])
    for _ in range(600):
        tensor = tensor + 1
    assert again(tensor).module() == tensor.module()


def test_errors():
    with pytest.raises(tg.Error) as caught:
        tg.compile(tg.parse(LAYER))(W, W)
    assert str(again(caught.value)) == str(caught.value)


def test_batch_inference_on_a_dask_cluster():
    done = subprocess.run([sys.executable, EXAMPLES / "dask_inference.py"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "on 2 workers" in done.stdout, done.stderr
