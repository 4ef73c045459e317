"""A user's schedules: each step takes effect, an illegal one is refused, and none changes a result."""

import random
from pathlib import Path

import numpy as np
import pytest
from random_programs import Generator, random_inputs
from support import EXAMPLES, Compiled, assert_close, assert_identical, integers, normal
from test_schedules import in_parallel, random_schedule

import tensorglass as tg
from tensorglass.ir.loops import For, Local, statements_in
from tensorglass.kernels.schedule import schedules
from tensorglass.kernels.schedule.steps import MergeLoops, Reorder, Split

PRODUCT = """
def @main(%a: s32[20, 70], %b: s32[70, 24]) {
  %y = dot(%a, %b, lhs_contracting_dims=[1], rhs_contracting_dims=[0])
  return %y
}"""
TWINS = """
def @main(%a: f32[64], %b: f32[64]) {
  %x = tanh(%a)
  %y = tanh(%b)
  %z = sort(%x, dimensions=[0], to_apply=@less)
  %w = sort(%y, dimensions=[0], to_apply=@less)
  %both = tuple(%z, %w)
  return %both
}
def @less(%a: f32, %b: f32) {
  %c = compare(%a, %b, direction="LT")
  return %c
}"""
SOFTMAX = (EXAMPLES / "softmax.tg").read_text()
PLAIN = tg.Schedule()


def kernel_with(text, schedule, name="y", threads=2):
    compilation = Compiled(tg.parse(text), threads=threads, schedules={name: schedule} if schedule else {})
    (kernel,) = compilation.kernels.kernels.values()
    return kernel


def loops_in(kernel):
    loops = (x for x in statements_in(kernel.body) if isinstance(x, For))
    return ", ".join(f"{x.variable} {x.mode}({x.extent})" for x in loops)


def assert_multiplies(schedule, text=PRODUCT):
    a, b = integers(20, 70), integers(70, 24)
    assert_identical(tg.compile(tg.parse(text), threads=2, schedules={"y": schedule})(a, b), a @ b)


@pytest.mark.parametrize(
    ("schedule", "loops"),
    [
        (PLAIN.nest(0), "i0 serial(20), i1 serial(24), k0 serial(70)"),
        (PLAIN.split("i1", 8), "i0 serial(20), i1o serial(3), i1i serial(8), k0 serial(70)"),
        (PLAIN.split("i1", np.int64(8)), "i0 serial(20), i1o serial(3), i1i serial(8), k0 serial(70)"),
        (PLAIN.split("i0", 8), "i0o serial(3), i0i serial(min(20 - 8*i0o, 8)), i1 serial(24), k0 serial(70)"),
        (PLAIN.merge("i0", "i1"), "i0_i1 serial(480), k0 serial(70)"),
        (PLAIN.reorder("i1", "i0"), "i1 serial(24), i0 serial(20), k0 serial(70)"),
        (PLAIN.parallelize("i0").parallelize("i1"), "i0 parallel(20), i1 parallel(24), k0 serial(70)"),
        (PLAIN.split("k0", 7).unroll("k0i"), "i0 serial(20), i1 serial(24), k0o serial(10), k0i unrolled(7)"),
        (
            PLAIN.reorder("k0", "i1").vectorize("i1"),
            "i0 serial(20), i1 vector(24), k0 serial(70), i1 vector(24), i1 vector(24)",  # start, sum and store
        ),
    ],
    ids=str,
)
def test_each_step_changes_the_loops_and_not_the_result(schedule, loops):
    assert loops_in(kernel_with(PRODUCT, schedule)) == loops
    assert_multiplies(schedule)


@pytest.mark.parametrize(
    ("schedule", "buffers"),
    [
        (PLAIN.nest(0), ["totals: s32[]"]),
        (PLAIN.stage("%b", "i0"), ["b.staged: s32[24, 70]", "totals: s32[]"]),
        (PLAIN.stage("a", "i1"), ["a.staged: s32[70]", "totals: s32[]"]),
        (PLAIN.split("k0", 10).accumulate("k0i"), ["totals: s32[]", "totals: s32[]"]),
    ],
    ids=str,
)
def test_staging_and_accumulating_add_buffers(schedule, buffers):
    declared = (x.buffer for x in statements_in(kernel_with(PRODUCT, schedule).body) if isinstance(x, Local))
    assert [f"{buffer.name}: {buffer.type}" for buffer in declared] == buffers
    assert_multiplies(schedule)


@pytest.mark.parametrize(
    "text",
    [
        "split(i0, 8) reorder(i0i, i0o) merge(i0i, i0o) split(i0i_i0o, 2)",
        "split(i1, 5) merge(i1o, i1i) merge(i0, i1o_i1i) split(i0_i1o_i1i, 3) unroll(i0_i1o_i1ii)",
        "split(i0, 8) reorder(i0i, i0o) merge(i0i, i0o) split(i0i_i0o, 2) split(i0i_i0oo, 5) "
        "reorder(i0i_i0ooi, i0i_i0ooo) merge(i0i_i0ooi, i0i_i0ooo) split(i0i_i0ooi_i0i_i0ooo, 3)",
    ],
)
def test_a_tile_that_starts_beyond_the_end_of_an_axis_and_wraps_around(text):
    assert_multiplies(text)


def test_what_is_not_given_keeps_our_schedule():
    def sections(given):
        compilation = Compiled(tg.parse(SOFTMAX), threads=2, schedules=given)
        assert compilation.kernels
        return str(compilation.trace.schedules["reduce_kernel"]).split("; ")

    ours, schedule = sections({}), PLAIN.split("row", 3).parallelize("rowo").nest(1).split("i0", 5)
    assert sections({"y": schedule}) == ["split(row, 3) parallelize(rowo)", ours[1], "split(i0, 5)", *ours[3:]]
    assert sections({"y": PLAIN.nest(2)}) == [*ours[:3], "as it is", ours[4]]
    assert sections({"y": "rows as they are"}) == ["rows as they are", *ours[1:]]
    x, module = normal(7, 33), tg.parse(SOFTMAX)
    assert_close(tg.compile(module, schedules={"y": schedule})(x), tg.compile(module, "interpreter")(x))


@pytest.mark.parametrize("name", ["dot_kernel", "@dot_kernel", "y", "%y"])
def test_a_kernel_is_named_by_itself_or_by_a_node(name):
    assert loops_in(kernel_with(PRODUCT, "merge(i0, i1)", name)).startswith("i0_i1 serial(480)")


def test_a_generic_program_takes_the_schedule_at_each_type():
    module = tg.parse("def @main(%x) {\n %y = negate(%x)\n return %y\n}")
    program = tg.compile(module, schedules={"y": "unroll(i0)"})
    assert_identical(program(normal(8)), -normal(8))
    with pytest.raises(tg.Error, match="i0 has 100 iterations"):
        program(normal(100))


@pytest.mark.parametrize(
    ("text", "schedule", "message"),
    [
        (PRODUCT, "split(j, 4)", "nest 0 of @dot_kernel cannot take split(j, 4): there is no loop j"),
        (PRODUCT, "split(i0, -1)", "i0 cannot be split by -1"),
        (PRODUCT, "split(i0, 99999999999)", "i0 cannot be split by more than"),
        (PRODUCT, "merge(i1, k0)", "i1 is free, but k0 is reduced"),
        (PRODUCT, "reorder(i0, i0)", "a loop is named twice"),
        (PRODUCT, "vectorize(i1)", "the vector loop i1 must be innermost"),
        (PRODUCT, "unroll(k0)", "k0 has 70 iterations, but unrolled takes up to 64"),
        (PRODUCT, "split(k0, 2) unroll(i0) unroll(i1) unroll(k0i)", "with k0i unrolled there would be over 512 copies"),
        (PRODUCT, "parallelize(i1)", "the parallel loop i1 is inside i0, which is not parallel"),
        (PRODUCT, "stage(c, i0)", "there is no load c, only ['a', 'b']"),
        (PRODUCT, "accumulate(i1)", "i1 does not lie between two reduced loops"),
        (PRODUCT, "; unroll(i0)", "@dot_kernel has no nest 1, since it has only 1 nest"),
        (PRODUCT, "parallelize(row)", "cannot take parallelize(row): it does not run a row at a time"),
        (SOFTMAX, "vectorize(k0)", "k0 has n iterations"),
        (SOFTMAX, "parallelize(k0)", "k0 is inside the loop over rows"),
        (SOFTMAX, "split(row, 4) vectorize(rowi)", "the loop rowi has whole nests inside it"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_an_illegal_step_is_refused_with_its_axis_and_the_reason(text, schedule, message):
    with pytest.raises(tg.Error) as caught:
        tg.compile(tg.parse(text), schedules={"y": schedule})
    assert message in caught.value.message
    assert caught.value.location.line


def test_a_refusal_lists_the_loops_as_they_are_by_then():
    with pytest.raises(tg.Error, match=r"its loops are i0_i1 \(480, free\), k0 \(70, reduced\)"):
        kernel_with(PRODUCT, PLAIN.merge("i0", "i1").unroll("i0"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"nothing": "as it is"}, "there is no kernel nothing"),
        ({"x": "split(i0, 2)", "y": "split(i0, 4)"}, "is given two schedules"),
        ({"z": "parallelize(i0)"}, "cannot take parallelize"),
        ({"x": 3}, "schedules must give"),
        (PLAIN.unroll("i0"), "schedules must give"),
        ({"x": "tile(i0, 2)"}, "tile is not a step"),
        ({"x": "split(i0, 2"}, "is not a step"),
        ({"x": "split(i0)"}, "split takes loop and factor, but is given 'i0'"),
        ({"x": r'stage("\q", i0)'}, "is not a valid string"),
    ],
    ids=str,
)
def test_mistakes_in_what_is_given(given, message):
    with pytest.raises(tg.Error, match=message):
        tg.compile(tg.parse(TWINS), schedules=given)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tg.Schedule(3),
        lambda: PLAIN.split("i0", 2.0),
        lambda: PLAIN.split("i0", True),
        lambda: PLAIN.reorder(),
        lambda: PLAIN.reorder(["i0", "i1"]),
        lambda: PLAIN.stage(None, "i0"),
        lambda: PLAIN.nest(-1),
    ],
)
def test_arguments_of_the_wrong_kind(make):
    with pytest.raises(tg.Error):
        make()


@pytest.mark.parametrize(
    ("schedule", "text"),
    [
        (PLAIN, ""),
        (PLAIN.split("i0", 4).reorder("i0i", "i0o"), "split(i0, 4) reorder(i0i, i0o)"),
        (PLAIN.nest(2).unroll("i0").nest(0), "as it is; ; unroll(i0)"),
        (PLAIN.parallelize("row"), "parallelize(row)"),
        (PLAIN.nest(1).vectorize("i0").parallelize("row"), "parallelize(row); ; vectorize(i0)"),
        (PLAIN.stage("row_bias", "i0").nest(1), "stage(row_bias, i0); as it is"),
        (PLAIN.stage("3", "i0"), "stage(3, i0)"),
        (PLAIN.stage('a"); b', "i0"), r'stage("a\"); b", i0)'),
    ],
)
def test_text(schedule, text):
    assert str(schedule) == text
    assert {tg.Schedule(text), eval(repr(schedule), vars(tg))} == {schedule}
    assert schedule != schedule.unroll("i0")


@pytest.mark.parametrize("name", ["3", '"a, b); \\u001b"'])
def test_a_load_of_any_name_can_be_staged(name):
    text = PRODUCT.replace("%b", f"%{name}")
    load = Compiled(tg.parse(text)).fused.functions["dot_kernel"].parameters[1].name
    assert_multiplies(str(PLAIN.stage(load, "i0")), text)


@pytest.mark.parametrize(("example", "threads"), [("layer.tg", 1), ("convnet_gradient.hlo", 2)])
def test_the_text_of_our_schedules_gives_the_same_kernels_on_another_machine(example, threads):
    module = tg.load(EXAMPLES / example)
    ours = Compiled(module, threads=threads)
    expected, texts = ours.kernels, {name: str(schedule) for name, schedule in ours.trace.schedules.items()}
    assert Compiled(module, threads=64, schedules=texts).kernels == expected
    assert Compiled(module, threads=64).kernels != expected


def test_the_error_in_the_manual(monkeypatch):
    monkeypatch.chdir(EXAMPLES.parent)
    with pytest.raises(tg.Error) as caught:
        tg.compile(tg.load("examples/layer.tg"), schedules={"product": "vectorize(i1)"})
    assert str(caught.value) in Path("docs/schedules.md").read_text()


def test_long_chains_of_splits_and_merges(seed):
    """Which few random programs get, and where a loop's end is hardest to find."""
    choices, a, b = random.Random(seed), integers(7, 11, seed=seed), integers(11, 5, seed=seed)
    sizes = ("m", "k", "n") if seed % 3 == 0 else (7, 11, 5)
    module = tg.parse(PRODUCT.replace("20, 70", "{}, {}".format(*sizes)).replace("70, 24", "{1}, {2}".format(*sizes)))
    ours = Compiled(module)
    assert ours.kernels
    schedule = schedules.NestSchedule.of(ours.trace.schedules["dot_kernel"].algorithm.nests[0])
    for _ in range(choices.randint(1, 3)):
        name = choices.choice([*schedule.position, *(x for x in schedule.position if "_" in x)])
        pair = choices.sample([f"{name}o", f"{name}i"], 2)
        steps = [Split(name, choices.randint(2, 5)), Reorder(tuple(pair)), MergeLoops(*pair)]
        for step in *steps, Split("_".join(pair), choices.randint(2, 5)):
            schedule = schedule.then(step)
    text = " ".join(map(str, random_schedule(schedule, choices, in_parallel(False, choices)).steps))
    assert_identical(tg.compile(module, threads=2, schedules={"y": text})(a, b), a @ b)


def random_text(algorithm, choices):
    row = algorithm.row
    nests = [
        random_schedule(schedules.NestSchedule.of(nest, row), choices, in_parallel(row, choices))
        for nest in algorithm.nests
    ]
    factor = choices.choice([1, 2, 3, 8])
    rows = ["rows as they are", "parallelize(row)", f"split(row, {factor}) parallelize(rowo)"]
    rows += [f"split(row, {factor}) {x}" for x in ("reorder(rowi, rowo) parallelize(rowi)", "merge(rowo, rowi)")]
    return f"{choices.choice(rows)}; " * bool(row) + str(schedules.KernelSchedule(algorithm, tuple(nests)))


def test_random_legal_schedules_agree_with_the_interpreter(seed):
    choices = random.Random(seed)
    module = Generator(10_000 + seed, symbolic=seed % 3 == 0, most_elements=3000).program(4)
    ours = Compiled(module, threads=2)
    assert ours.kernels
    given = {name: random_text(schedule.algorithm, choices) for name, schedule in ours.trace.schedules.items()}
    inputs = random_inputs(module, seed, n=11, m=6)
    assert_identical(tg.compile(module, threads=2, schedules=given)(*inputs), ours.interpreted(*inputs))


def test_a_parallel_loop_runs_on_one_thread():
    module, x = tg.parse("def @main(%x: f32[64]) { %y = negate(%x) return %y }"), np.arange(64, dtype=np.float32)
    assert (tg.compile(module, threads=1, schedules={"y": "split(i0, 8) parallelize(i0o)"})(x) == -x).all()
