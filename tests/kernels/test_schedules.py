"""Schedules: legal steps never change a result, illegal ones say why, and the autoscheduler takes the fast ones."""

import random
import re
from math import prod

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from guard_pages import fence_every_buffer
from jax import lax
from quantised_support import codes
from random_programs import Generator, random_inputs
from support import TARGETS, Compiled, assert_equal, assert_identical, integers, lower

import tensorglass as tg
from tensorglass.codegen.cpu.backend import Cpu
from tensorglass.ir.errors import Refusal
from tensorglass.ir.loops import Mode
from tensorglass.kernels.schedule.schedules import KernelSchedule, NestSchedule
from tensorglass.kernels.schedule.steps import (
    Accumulate,
    MergeLoops,
    Parallelize,
    PrefetchLoad,
    Reorder,
    Split,
    StageLoad,
    Tensorize,
    Unroll,
    Vectorize,
    narrow_factors,
)


def in_parallel(is_in_rows, choices):
    def share_out(attempt, _):
        for position in range(0 if is_in_rows else choices.randrange(3)):
            attempt(lambda names, position=position: Parallelize(names[position % len(names)]))

    return share_out


def random_schedule(schedule, choices, share_out):
    def attempt(make):
        nonlocal schedule
        if names := list(schedule.position):
            schedule = schedule.then(make(names)) or schedule

    def reshaping(names):
        at, factor = choices.randrange(len(names)), choices.choice([2, 3, 4, 5, 8, 16])
        steps = [Split(names[at], factor)] * 2 + [MergeLoops(names[at - 1], names[at])]
        return choices.choice([*steps, Reorder(tuple(choices.sample(names, len(names))))])

    for _ in range(choices.randrange(6)):
        attempt(reshaping)
    share_out(attempt, lambda: schedule)
    attempt(lambda names: choices.choice([Vectorize, Vectorize, Unroll])(names[-1]))
    short = [x.axis.name for x in schedule.loops if x.axis.extent in (2, 3, 4)]
    attempt(lambda names: Unroll(choices.choice([*short, "none"])))
    attempt(lambda names: StageLoad(choices.choice([*schedule.loads, "none"]), choices.choice(names)))
    attempt(lambda names: Accumulate(choices.choice(names)))
    return schedule


def test_random_legal_schedules_give_the_same_results(seed, monkeypatch):
    choices = random.Random(seed)

    def choose(_, algorithm):
        row = algorithm.row
        nests = tuple(
            random_schedule(NestSchedule.of(nest, row), choices, in_parallel(row, choices)) for nest in algorithm.nests
        )
        return KernelSchedule(algorithm, nests, row and NestSchedule.of_rows(row).then(Parallelize("row")))

    monkeypatch.setattr(Cpu, "schedule", choose)
    module = Generator(seed, symbolic=seed % 4 == 0, most_elements=5000).program(6)
    compilation, inputs = Compiled(module, threads=2), random_inputs(module, seed, n=11, m=6)
    assert_identical(compilation.native(*inputs), compilation.interpreted(*inputs))


def narrow_schedule(schedule, choices):
    """Random loops around a tensorized one, if the nest allows that, and a vector. Lanes need be no power of two."""

    def attempt(step):
        nonlocal schedule
        schedule = schedule.then(step) or schedule

    def names(is_reduced):
        return [loop.axis.name for loop in schedule.loops if loop.is_reduced == is_reduced]

    if not names(True) or not names(False):
        return schedule
    term = names(True)[-1]
    attempt(Split(term, 4 if narrow_factors(schedule.nest, 4) and choices.random() < 0.7 else 2))
    term += "i"
    vector = choices.choice([name for name in schedule.position if name != term])
    attempt(Split(vector, choices.choice([3, 4, 8, 8, 12, 16, 24])))
    innermost = [term, f"{vector}i"]
    for _ in range(choices.randrange(3)):
        attempt(Split(choices.choice([name for name in schedule.position if name not in innermost]), 3))
    outer = [name for name in schedule.position if name not in innermost]
    choices.shuffle(outer)
    attempt(Reorder((*outer, *innermost)))
    if choices.random() < 0.8:
        attempt(Vectorize(innermost[1]))
    else:
        attempt(Reorder(tuple(innermost[::-1])))
    attempt(Tensorize(term))
    for load in schedule.stageable:
        if choices.random() < (0.3 if load in schedule.loads else 0.8):
            attempt(StageLoad(load, choices.choice([*outer, term])))
    attempt(Accumulate(choices.choice(outer)))
    return schedule


def random_narrow_product(choices, seed):
    """A module and its inputs. All are whole numbers, so any order of a sum gives the same bits."""
    rows, depth, columns = choices.choice([1, 5, 9]), choices.choice([4, 28, 44, 96]), choices.choice([3, 16, 29])
    declared = choices.choice([rows, "n"])
    left = choices.choice(["u8", "s8", "s16", "bf16", "f32", "f32", "f32"])
    right = "bf16" if left == "bf16" else choices.choice(["s8", "s8", "u8", "s4", "u4"])
    parameters = f"%x: {left}[{declared}, {depth}], %w: {right}[{columns}, {depth}]"
    product = "dot(%x, %w, lhs_contracting_dims=[1], rhs_contracting_dims=[1])"
    if left == "bf16":
        inputs = [integers(count, depth, dtype=ml_dtypes.bfloat16, seed=seed) for count in (rows, columns)]
    elif left != "f32":
        inputs = [codes(left, rows, depth, seed=seed), codes(right, columns, depth, seed=seed)]
    else:
        size, rounds = choices.choice([8, 16, 64]), choices.choice(["true", "false"])
        blocks = -(-depth // size)
        x = integers(rows, depth, dtype=np.float32, seed=seed)
        x[:, ::size] = 127  # so that rounding a block to 8 bits changes nothing
        scales, zeros = (integers(columns, blocks, dtype=np.float32, seed=seed + at) for at in range(2))
        inputs = [x, codes(right, columns, depth, seed=seed), scales, zeros]
        parameters += f", %scales: f32[{columns}, {blocks}], %zeros: f32[{columns}, {blocks}]"
        product = f"quantised-dot(%x, %w, %scales, %zeros, block_size={size}, rounds_activations={rounds})"
    result = f"{'f32' if 'f' in left else 's32'}[{declared}, {columns}]"
    return tg.parse(f"def @main({parameters}) {{ %y: {result} = {product} return %y }}"), inputs


def test_random_schedules_of_narrow_products_between_guard_pages(seed, monkeypatch):
    choices = random.Random(seed)

    def choose(_, algorithm):
        row = algorithm.row
        nests = tuple(narrow_schedule(NestSchedule.of(nest, row), choices) for nest in algorithm.nests)
        return KernelSchedule(algorithm, nests, row and NestSchedule.of_rows(row))

    module, inputs = random_narrow_product(choices, seed)
    if seed % 4:  # and otherwise the autoscheduler's
        monkeypatch.setattr(Cpu, "schedule", choose)
    fence_every_buffer(monkeypatch, is_at_end=choices.random() < 0.75)
    compilation = Compiled(module, threads=2)
    assert_equal(compilation.native(*inputs), compilation.interpreted(*inputs))


def chosen_for_kernel(function, *arguments, threads=2):
    """The schedule of the last kernel, for AVX2: 16 registers of 8 floats."""
    compilation = Compiled(lower(function, *arguments), target=TARGETS["ymm"], threads=threads)
    assert compilation.kernels
    return list(compilation.trace.schedules.values())[-1]


def chosen_schedule(function, *arguments, threads=2):
    return chosen_for_kernel(function, *arguments, threads=threads).nests[0]


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def extents(schedule, mode, *, is_reduced=False):
    return [loop.axis.extent for loop in schedule.loops if loop.mode is mode and loop.is_reduced == is_reduced]


@pytest.mark.parametrize(
    ("function", "steps", "reason"),
    [
        (jnp.matmul, [Split("j", 4)], "there is no loop j, only ['i0', 'i1', 'k0']"),
        (jnp.matmul, [Split("i0", 0)], "i0 cannot be split by 0"),
        (jnp.matmul, [MergeLoops("i1", "k0")], "i1 is free, but k0 is reduced"),
        (jnp.matmul, [MergeLoops("i1", "i0")], "i0 is not just inside i1"),
        (jnp.matmul, [Vectorize("i1")], "the vector loop i1 must be innermost"),
        (jnp.matmul, [Vectorize("k0"), Reorder(("k0", "i0"))], "the vector loop k0 must be innermost"),
        (jnp.matmul, [Unroll("i0")], "i0 has 100 iterations, but unrolled takes up to 64"),
        (jnp.matmul, [Parallelize("i1")], "the parallel loop i1 is inside i0, which is not parallel"),
        (jnp.matmul, [Parallelize("i0"), Split("i0", 2)], "i0 already has a part in the schedule"),
        (jnp.matmul, [Accumulate("k0")], "k0 does not lie between two reduced loops"),
        (jnp.matmul, [StageLoad("z", "i0")], "there is no load z"),
        (
            lambda a, b: a.argmax(1),
            [Vectorize("k0")],
            "k0 cannot be vector, since its iterations run in order",
        ),
        (lambda a, b: a.argmax(1), [Split("k0", 4), Reorder(("k0i", "k0o"))], "k0i must stay inside k0o"),
        (lambda a, b: a.at[b[0]].add(1), [Parallelize("i0")], "i0 cannot be parallel"),
    ],
)
def test_illegal_steps(function, steps, reason):
    outcome = NestSchedule.of(chosen_schedule(function, integers(100, 100), integers(100, 100)).nest)
    for step in steps:
        outcome = outcome.then(step)
    assert isinstance(outcome, Refusal)
    assert reason in str(outcome)


def test_a_large_product_is_a_packed_register_tile_on_all_threads():
    schedule = chosen_schedule(jnp.matmul, floats(512, 512), floats(512, 512))
    assert (extents(schedule, Mode.UNROLLED), extents(schedule, Mode.VECTOR)) == ([6, 2], [8])  # 12 accumulators
    assert extents(schedule, Mode.UNROLLED, is_reduced=True) == [4]
    assert prod(extents(schedule, Mode.PARALLEL)) >= 8
    assert {StageLoad, PrefetchLoad} <= set(map(type, schedule.steps))


def test_a_deep_product_is_blocked_so_that_its_packed_panels_stay_in_cache():
    compilation = Compiled(lower(jnp.matmul, floats(48, 8192), floats(8192, 512)), target=TARGETS["ymm"], threads=2)
    buffers = re.findall(r"local %\S+ f32\[(.*)\]", compilation.kernels.text())
    largest = max(prod(map(int, shape.split(","))) for shape in buffers)
    assert 32 << 10 <= 4 * largest <= 128 << 10


def test_narrow_panels_are_packed_together_so_that_memory_is_read_in_long_runs():
    kernel = chosen_for_kernel(jnp.matmul, floats(48, 512), floats(512, 512))
    assert re.search(r"split\(i1o, 4\).* stage\(\S+, i1oi\)", str(kernel))  # 4 panels of 64 bytes


def test_a_register_tile_runs_on_into_the_next_line_of_a_narrow_image():
    def convolve(x, weights):
        return lax.conv_general_dilated(x, weights, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    schedule = chosen_schedule(convolve, floats(1, 5, 4, 32), floats(3, 3, 32, 16))
    assert extents(schedule, Mode.UNROLLED) == [6, 2]  # the result has 3 lines of 2 pixels


def test_a_long_sum_has_several_accumulators_and_is_shared_among_threads():
    schedule = chosen_schedule(jnp.sum, floats(1 << 20))
    assert extents(schedule, Mode.VECTOR, is_reduced=True) == [4 * 8]
    assert prod(extents(schedule, Mode.PARALLEL, is_reduced=True)) >= 8


def test_a_large_transpose_goes_by_tiles_within_cache_blocks():
    schedule = chosen_schedule(jnp.transpose, floats(1024, 1024), threads=1)
    assert [loop.axis.extent for loop in schedule.loops] == [4, 8, 16, 16, 16, 8]


@pytest.mark.parametrize(("length", "is_parallel"), [(1000, False), (1_000_000, True)])
def test_only_work_that_repays_it_goes_to_other_threads(length, is_parallel):
    schedule = chosen_schedule(jnp.negative, floats(length))
    assert extents(schedule, Mode.VECTOR) == [8]
    assert bool(extents(schedule, Mode.PARALLEL)) == is_parallel


def test_the_passes_of_a_softmax_run_a_row_at_a_time_on_all_threads():
    kernel = chosen_for_kernel(jax.nn.softmax, floats(256, 100))
    assert len(kernel.nests) > 2
    assert "parallelize(row" in str(kernel)
