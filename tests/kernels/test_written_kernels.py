"""Kernels that a user wrote or edited run natively, give what they say, and never leave their buffers."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_programs import SMALL, Generator, random_inputs
from support import EXAMPLES, Compiled, assert_identical, integers, lower, normal, run

import tensorglass as tg
from tensorglass.explore.stages import stage_text
from tensorglass.kernels.verify.bounds_checks import guard


def launching(body, size="n"):
    return f"""kernel @k(%x: s32[{size}]) -> (%y: s32[{size}]) {{
{body}
}}
def @main(%x: s32[{size}]) {{ %y = launch(%x, kernel=@k) return %y }}"""


def notes_for(text):
    return [note for kernel in tg.parse(text).kernels.values() for note in guard(kernel).notes]


X = integers(40)


@pytest.mark.parametrize(
    "module",
    [
        lambda: tg.load(EXAMPLES / "softmax.tg"),
        lambda: tg.load(EXAMPLES / "convnet_gradient.hlo"),
        lambda: lower(lambda a, b: jax.nn.gelu(a @ b.T), normal(301, 1500), normal(203, 1500)),
        lambda: lower(lambda x: (x.sum(), x.max(0), jnp.sort(x)), normal(1001, 333)),
    ],
    ids=["softmax", "convnet", "product", "reductions"],
)
def test_our_own_kernels_are_proved_safe_as_they_are_printed(module):
    assert notes_for(Compiled(module(), threads=2).kernels.text()) == []


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        ("%v: s32 = load %x[i + 1]\nstore %y[i] = %v", ":3:11: @k loads from %x out of bounds"),
        ("%v: s32 = load %x[i]\nstore %y[i - 1] = %v", ":4:7: @k stores to %y out of bounds"),
        ("%v: s32 = load %x[i]\nstore %y[1000000000000*i] = %v", "@k stores to %y out of bounds"),
        ("%v: s32 = load %x[i]\n%w: s32 = load %x[clamp(%v, 400) + 35]", "@k loads from %x out of bounds"),
        ("%v: s32 = load %x[i % (n - 40) + 40]", "@k loads from %x out of bounds"),
    ],
)
@pytest.mark.parametrize("mode", ["serial", "unrolled", "vector", "parallel"])
def test_an_access_out_of_bounds_is_an_error(statements, cause, mode, backend):
    with pytest.raises(tg.Error, match=cause):
        run(launching(f"for i in {mode}(min(n, 64)) {{\n{statements}\n}}"), X, backend=backend)


def test_a_tested_access_that_stays_inside_just_works(backend):
    text = launching("for i in vector(16) { %v: s32 = load %x[2*i] store %y[i] = %v }")
    assert len(notes_for(text)) == 2
    assert "the bounds are tested" in stage_text(Compiled(tg.parse(text)), "kernels")
    assert_identical(run(text, X, backend=backend), np.concatenate([X[:32:2], np.zeros(24, np.int32)]))
    with pytest.raises(tg.Error, match="out of bounds"):
        run(text, X[:30], backend=backend)


def test_a_condition_proves_an_access():
    text = launching("""for i in serial(n) {
      %at: s64 = index(i) %zero: s64 = constant(0) %inside: pred = compare(%at, %zero, direction="GT")
      %before: s32 = load %x[i - 1] if %inside
      if %inside { store %y[i - 1] = %before } }""")
    assert notes_for(text) == []
    assert_identical(run(text, X), np.append(X[:-1], np.int32(0)))


@pytest.mark.parametrize("mode", ["vector", "parallel"])
def test_a_loop_whose_iterations_depend_on_one_another_runs_in_order(mode, backend):
    body = "%a: s32 = load %y[i] %b: s32 = load %x[i] %c: s32 = add(%a, %b) store %y[i + 1] = %c"
    text = launching(f"for i in {mode}(39) {{ {body} }}", 40)
    assert notes_for(text) == [
        f"the {mode} loop i runs serially, since two iterations may touch the same element of %y"
    ]
    assert_identical(run(text, X, backend=backend), np.cumsum([0, *X[:-1]], dtype=np.int32))


def test_values_from_outside_reach_parallel_loops_and_what_follows(backend):
    text = launching("""%first: s32 = load %x[0]
    local %t: s32[n]
    for i in parallel(n) { %v: s32 = load %x[i] %w: s32 = add(%v, %first) store %t[i] = %w }
    for i in serial(n) { %v: s32 = load %t[n - 1 - i] %w: s32 = multiply(%v, %first) store %y[i] = %w }""")
    assert not any("serially" in note for note in notes_for(text))
    assert_identical(run(text, X, backend=backend), (X[::-1] + X[0]) * X[0])


def test_a_fault_ends_a_loop_that_would_go_on_for_ever():
    text = (
        launching("%v: s32 = load %x[n] store %y[0] = %v").replace("@main", "@step")
        + """
    def @always(%x: s32[n]) { return true }
    def @main(%x: s32[n]) { %y = while(%x, condition=@always, body=@step) return %y }"""
    )
    with pytest.raises(tg.Error, match="out of bounds"):
        run(text, X)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("%v: s32 = load %x[0] %w: s32 = reshape(%v)", "only elementwise ops, and not reshape"),
        ("%v: s32 = load %x[0] %w: f32 = negate(%v)", "its type to be s32"),
        ("%v: s32 = load %x[m]", "the size m cannot be told"),
        ("local %t: opaque[2]", "cannot run the dtype opaque"),
    ],
)
def test_kernels_are_checked(body, cause, backend):
    with pytest.raises(tg.Error, match=cause):
        run(launching(body), X, backend=backend)


def test_random_edits_give_the_interpreters_result_or_its_error(seed):
    choices, module = random.Random(seed), Generator(seed, SMALL, most_elements=80).program(4)
    lines = Compiled(module).kernels.text(constants=True).splitlines()
    editable = [number for number, line in enumerate(lines) if re.search(r"(load|store) %|for \w+ in", line)]
    for number in choices.sample(editable, min(2, len(editable))):
        edits = [(r"(%\w+)\[", r"\1[1 + "), (r"(%\w+)\[", r"\1[0*"), (r"in (\w+)\(", r"in \1(1 + ")]
        edits += [(r"in \w+\(", f"in {mode}(") for mode in ("vector", "parallel", "unrolled")]
        lines[number] = re.sub(*choices.choice([x for x in edits if re.search(x[0], lines[number])]), lines[number])

    def outcome(backend):
        try:
            return run("\n".join(lines), *random_inputs(module, seed), backend=backend)
        except tg.Error as error:
            assert "out of bounds" in error.message
            return ()

    if not re.search(r"= while\(", "\n".join(lines)):  # an edited loop need not end
        assert_identical(outcome("cpu"), outcome("interpreter"))
