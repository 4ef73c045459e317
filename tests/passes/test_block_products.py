"""Weights that are quantised in blocks stay packed, and their products agree with ONNX Runtime and with NumPy."""

import random
import re

import jax.numpy as jnp
import numpy as np
import pytest
from onnx_support import assert_agrees, by_runtime, floats, model
from quantised_support import DOT_TARGETS, assembly_of_products, codes, random_target, run_here, with_weights
from support import Compiled, assert_close, lower

import tensorglass as tg
from tensorglass.kernels.memory.plans import actions_in, plan, slots_of


def matmul_n_bits(rows, depth, columns, bits=4, block_size=32, level=4, zeros=None, seed=0):
    blocks = -(-depth // block_size)
    weights = {"b": codes("u8", columns, blocks, block_size * bits // 8, seed=seed), "s": floats(columns, blocks)}
    if zeros == "packed":
        weights["z"] = codes("u8", columns, -(-blocks * bits // 8), seed=seed + 1)
    elif zeros == "float":
        weights["z"] = 8 + floats(columns, blocks, seed=1)
    attributes = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block_size}, accuracy_level = {level}"
    node = f"y = com.microsoft.MatMulNBits<{attributes}>(a, {', '.join(weights)})"
    graph = f"(float[{rows}, {depth}] a) => (float[{rows}, {columns}] y) {{ {node} }}"
    return with_weights(model(graph, domains=', "com.microsoft" : 1'), **weights)


def rounded_by_blocks(x, size):
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % size)]).reshape(len(x), -1, size)
    greatest = np.abs(padded).max(2, keepdims=True)
    steps = np.rint(padded * (np.float32(127) / np.where(greatest == 0, 1, greatest)))
    return (steps * (greatest / 127)).reshape(len(x), -1)[:, : x.shape[1]]


def test_random_blocks_on_every_target(seed):
    choices = random.Random(seed)
    rows, depth, columns = (
        choices.choice([1, 3, 4, 30]),
        choices.choice([5, 32, 77, 256]),
        choices.choice([1, 8, 19, 72]),
    )
    bits, size, level = choices.choice([2, 4, 4, 8]), choices.choice([16, 32, 128]), choices.choice([0, 4])
    zeros = choices.choice([None, "packed", *["float"] * (bits == 4)])
    declared = choices.choice([rows, "n"])
    x = floats(rows, depth, seed=seed)
    x[0] = np.where(x[0] < 1, -3, 0)  # so that each of its codes is -127 or 0
    compilation = Compiled(
        tg.load(matmul_n_bits(declared, depth, columns, bits, size, level, zeros, seed)), target=random_target(choices)
    )
    in_f32 = matmul_n_bits(rows, depth, columns, bits, size, 1, zeros, seed)
    (expected,) = by_runtime(in_f32, rounded_by_blocks(x, size) if level else x)
    assert_close(run_here(compilation, x), expected)
    assert_close(compilation.interpreted(x), expected)


@pytest.mark.parametrize("level", [0, 4])
def test_every_stage_gives_what_onnx_runtime_does(level):
    proto, x = matmul_n_bits(5, 96, 24, level=level, zeros="packed"), floats(5, 96)
    (expected,) = by_runtime(proto, x)
    compilation = Compiled(tg.load(proto))
    assert_close(compilation.native(x), expected)
    for stage in "simplified", "lowered", "fused", "kernels":
        module = tg.parse(compilation.stage(stage).text(constants=True))
        for backend in "cpu", "interpreter":
            assert_close(tg.compile(module, backend)(x), expected)


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_rounding_hides_no_special_value(special):
    x = floats(3, 64)
    x[1, 40], x[2] = special, 0
    y = tg.compile(tg.load(matmul_n_bits(3, 64, 16)))(x)
    assert np.isfinite(y[0]).all() and not np.isfinite(y[1]).any() and not y[2].any()


def bytes_read_by_each_call(compilation):
    actions = actions_in(plan(compilation.kernels, trusted=compilation.trace.schedules).actions)
    constants = {slot for action in actions for slot in slots_of(action) if slot.data is not None}
    return sum(slot.type.bytes for slot in constants)


@pytest.mark.parametrize("level", [0, 4])
def test_two_codes_share_a_byte(level):
    compilation = Compiled(tg.load(matmul_n_bits("n", 256, 128, level=level)))
    assert bytes_read_by_each_call(compilation) == 256 * 128 // 2 + 4 * 8 * 128
    assert tg.stats(compilation.lowered, sizes={"n": 1}).flops >= 2 * 256 * 128


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("avx2", "vpmaddubsw"), ("avx512", "vpmaddubsw.*zmm"), ("vnni", "vpdpbusd.*zmm"), ("arm", "sdot")],
)
def test_each_target_gets_its_instruction_for_four_bits(target, instruction):
    compilation = Compiled(tg.load(matmul_n_bits(8, 64, 32)), target=DOT_TARGETS[target])
    assert re.search(instruction, assembly_of_products(compilation))


@pytest.mark.parametrize(
    ("name", "shape", "attributes", "scales", "product", "stored"),
    [
        ("s4", (128, 64), "axis = 0, block_size = 32", (4, 64), "MatMul(x, b)", 4096 + 8 * 256),
        ("u4", (64, 100), "axis = 1, block_size = 64", (64, 2), "Gemm<transB = 1>(x, b)", 4096 + 8 * 128),
        ("s8", (100, 64), "axis = 1", (64,), "MatMul(x, b)", 8192 + 8 * 64),
    ],
)
def test_weights_that_onnx_dequantises_stay_narrow(name, shape, attributes, scales, product, stored):
    depth = max(shape)
    graph = f"(float[n, {depth}] x) => (y) {{ b = DequantizeLinear<{attributes}>(w, s, z) y = {product} }}"
    proto = with_weights(model(graph), w=codes(name, *shape), s=floats(*scales), z=codes(name, *scales, seed=1))
    assert_agrees(proto, [floats(1, depth)], [floats(30, depth)])
    assert bytes_read_by_each_call(Compiled(tg.load(proto))) <= stored


def test_weights_that_are_dequantised_to_f16_stay_narrow():
    graph = """(float16[3, 128] x) => (y) {
      b = DequantizeLinear<axis = 0, block_size = 32>(w, s, z)
      y = MatMul(x, b)
    }"""
    scales = floats(4, 64).astype(np.float16)
    proto = with_weights(model(graph), w=codes("u4", 128, 64), s=scales, z=codes("u4", 4, 64))
    compilation, x = Compiled(tg.load(proto)), floats(3, 128).astype(np.float16)
    assert_close(compilation.native(x), by_runtime(proto, x))
    assert bytes_read_by_each_call(compilation) <= 4096 + 3 * 256


@pytest.mark.parametrize(
    ("name", "attributes", "scales"),
    [("s8", "axis = 1", ()), ("u8", "axis = 0", (500,)), ("u4", "axis = 1, block_size = 32", (500, 2))],
)
def test_only_the_chosen_rows_of_a_table_are_dequantised(name, attributes, scales):
    graph = f"(int64[1, n] x) => (y) {{ table = DequantizeLinear<{attributes}>(w, s, z) y = Gather(table, x) }}"
    proto = with_weights(model(graph), w=codes(name, 500, 64), s=floats(*scales), z=codes(name, *scales))
    assert_agrees(proto, [np.int64([[499, 0, -3]])])
    assert bytes_read_by_each_call(Compiled(tg.load(proto))) < 500 * (64 + 20)


@pytest.mark.parametrize(("axes", "is_recognised"), [((4, 1, 48), True), ((1, 16, 48), False)])
def test_blocks_as_jax_writes_them(axes, is_recognised):
    weights, scales, x = codes("s8", 4, 16, 48), floats(*axes), floats(2, 3, 64)

    def product(x, weights, scales):
        return x @ (weights.astype(jnp.float32) * scales).reshape(64, 48)

    module = lower(product, x, weights, scales)
    _, *names = (node.name for node in module.entry.parameters)
    compilation = Compiled(module, bind=dict(zip(names, [weights, scales], strict=True)))
    assert ("recognise_quantised_weights" in (compilation.lowered and compilation.rules_fired)) == is_recognised
    assert_close(compilation.native(x), product(x, weights, scales))
