"""Schedule steps: legal ones never change a result, and illegal ones say why they are."""

import random

import jax.numpy as jnp
import pytest
from random_programs import Generator, random_inputs
from support import Compiled, assert_identical, integers, lower, normal

from tensorglass.codegen.cpu.backend import Cpu
from tensorglass.ir.errors import Refusal
from tensorglass.ir.loops import Mode
from tensorglass.kernels.schedule.schedules import KernelSchedule, NestSchedule
from tensorglass.kernels.schedule.steps import (
    Accumulate,
    MergeLoops,
    Parallelize,
    Reorder,
    Split,
    StageLoad,
    Unroll,
    Vectorize,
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


def chosen_schedule(function, *arguments):
    compilation = Compiled(lower(function, *arguments), threads=2)
    assert compilation.kernels
    return list(compilation.trace.schedules.values())[-1].nests[0]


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
    schedule = chosen_schedule(jnp.matmul, normal(512, 512), normal(512, 512))
    tile = [loop for loop in schedule.loops if loop.mode is Mode.UNROLLED and not loop.is_reduced]
    assert (schedule.loops[0].mode, schedule.loops[-1].mode) == (Mode.PARALLEL, Mode.VECTOR)
    assert tile
    assert any(isinstance(step, StageLoad) for step in schedule.steps)
