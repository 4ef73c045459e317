"""Inference on text: literals, relations that wait, generic sizes, and errors."""

import pickle

import numpy as np
import pytest
from support import Compiled, assert_close, assert_identical, normal, run

import tensorglass as tg
from tensorglass.compiler import STAGES


def types_in(text):
    return {name: str(function.type) for name, function in tg.check(tg.parse(text)).functions.items()}


def errors_in(text):
    with pytest.raises(tg.Error) as caught:
        tg.check(tg.parse(text, file="t.tg"))
    return [caught.value, *caught.value.others]


@pytest.mark.parametrize(
    ("body", "type"),
    [
        ("%y = 1", "s32[]"),
        ("%y = 1.0", "f32[]"),
        ("%y = true", "pred[]"),
        ("%y = ops.add(1, 2.5)", "f32[]"),
        ("%y = ops.sqrt(2)", "f32[]"),
        ("%y = ops.less(1, 2)", "pred[]"),
        ("%y = ops.multiply(2, %half)", "f16[3]"),
        ("%y = ops.add(%small, 2.0)", "u8[]"),
        ("%a = ops.add(1, 2) %b = ops.log(%a) %y = ops.add(%b, %half)", "f16[3]"),
        ("%y = add(%small, 1)", "u8[]"),
        ("%c = ops.greater(%half, 0) %y = ops.where(%c, 1, 0.5)", "f32[3]"),
        ("%y = if true { return 1 } else { return %small }", "u8[]"),
        ("%t = tuple(1, %half) %a = ops.index(%t, key=[0]) %y = ops.add(%a, %half)", "f16[3]"),
    ],
)
def test_a_literal_takes_the_dtype_that_it_meets(body, type):
    assert types_in(f"def @main(%half: f16[3], %small: u8) {{ {body} return %y }}")["main"].endswith(f"-> {type}")


@pytest.mark.parametrize(
    ("literal", "cause"), [("0.5", "0.5 is not a value of u8"), ("256", "256 is not a value of u8")]
)
def test_a_literal_that_does_not_fit(literal, cause):
    (error,) = errors_in(f"def @main(%x: u8[2]) {{ %y = ops.add(%x, {literal}) return %y }}")
    assert cause in error.message


GENERIC_ADD = "def @add(%a, %b) {\n  %c = ops.add(%a, %b)\n  return %c\n}\n"


def test_a_generic_function_carries_its_relations_to_each_call(backend):
    text = (
        GENERIC_ADD
        + """def @twice(%a, %b) { %c = @add(%a, %b) %d = @add(%c, %b) return %d }
    def @main(%x: f32[10, 4], %y: f32[5, 10, 1], %i: s8[2]) { %a = @twice(%x, %y) %b = @twice(%i, 3) return %a, %b }"""
    )
    types = types_in(text)
    assert (types["twice"], types["main"].partition("->")[2]) == ("fn('a, 'b) -> 'c", " (f32[5, 10, 4], s8[2])")
    x, y = normal(10, 4), normal(5, 10, 1)
    assert_close(run(text, x, y, np.int8([1, 2]), backend=backend), (x + y + y, np.int8([7, 8])))


def test_an_error_in_a_generic_function_leads_back_to_the_call():
    (error,) = errors_in(GENERIC_ADD + "def @main(%x: f32[2],\n  %y: f32[3]) {\n  %z = @add(%x, %y) return %z }")
    assert error.location.line == 2
    assert error.notes == (
        "f32[2] comes from %x, at t.tg:5:11",
        "f32[3] comes from %y, at t.tg:6:3",
        "in the call at t.tg:7:8",
    )


def test_a_function_is_generic_in_the_sizes_of_its_parameters(backend):
    text = """def @pairs(%x: f32[2*n]) { %y = ops.reshape(%x, shape=[n, 2]) %z = ops.sum(%y, axis=[1]) return %z }
    def @twice(%x) { %y = @pairs(%x) %z = @pairs(%y) return %z }
    def @main(%a: f32[12], %b: f32[4*n]) { %c = @twice(%a) %d = @twice(%b) return %c, %d }"""
    assert types_in(text)["main"] == "fn(f32[12], f32[4*n]) -> (f32[3], f32[n])"
    a, b = normal(12), normal(28)
    assert_close(run(text, a, b, backend=backend), (a.reshape(3, 4).sum(1), b.reshape(7, 4).sum(1)))
    (error,) = errors_in(text.replace("f32[12]", "f32[7]"))[:1]
    assert "f32[7]" in error.message


def test_sizes_reach_branches_and_recursive_calls(backend):
    text = """def @count(%x: s32[k], %left) {
      %more = ops.greater(%left, 0)
      %y = if %more {
        %step: s32[k] = iota(iota_dimension=0)
        %a = add(%x, %step) %b = ops.subtract(%left, 1) %c = @count(%a, %b) return %c
      } else { return %x }
      return %y }
    def @main(%a: s32[3], %b: s32[n]) { %c = @count(%a, 2) %d = @count(%b, 3) return %c, %d }"""
    result = run(text, np.zeros(3, np.int32), np.ones(4, np.int32), backend=backend)
    assert_identical(result, (np.int32([0, 2, 4]), np.int32([1, 4, 7, 10])))


def test_primitives_may_be_given_functions_without_types(backend):
    text = (
        GENERIC_ADD
        + """
    def @small(%state) { %n = ops.index(%state, key=[0]) %go = ops.less(%n, 3) return %go }
    def @step(%state) {
      %n = ops.index(%state, key=[0]) %x = ops.index(%state, key=[1])
      %m = @add(%n, 1) %y = @add(%x, %x) return %m, %y }
    def @main(%x: f64[4]) {
      %start = tuple(0, %x)
      %end = while(%start, condition=@small, body=@step)
      %y = get-tuple-element(%end, index=1)
      %sum = reduce(%y, 0, dimensions=[0], to_apply=@add)
      %add = @add
      %again = @apply(%add, %sum)
      return %again }
    def @apply(%f, %x) { %y = %f(%x, %x) return %y }"""
    )
    assert_identical(run(text, np.ones(4), backend=backend), np.float64(64))


def test_checking_again_changes_nothing():
    text = GENERIC_ADD + "def @main(%x: f32[2]) { %f = fn(%a) { %b = @add(%a, %x) return %b } %y = %f(1) return %y }"
    checked = tg.check(tg.parse(text))
    assert tg.check(checked) == checked == tg.check(tg.parse(checked.text()))


def test_several_errors_at_once_and_none_that_only_follow():
    errors = errors_in("""def @loop(%f) {
      %y = %f(%f)
      return %y
    }
    def @main(%x: f32[2], %i: s32[2]) {
      %a = ops.add(%x, %i)
      %b = ops.matmul(%a, %a)
      %c = ops.matmul(%x, 2)
      %d = if %x { return 1 } else { return 2 }
      %e = @absent(%x)
      %g = ops.sofmax(%x)
      return %b
    }""")
    assert [error.location.line for error in errors] == [2, 6, 8, 9, 10, 11]
    causes = ["infinite type", "dtypes differ", "scalar has no axis", "condition to be pred", "@absent", "ops.softmax?"]
    assert all(cause in error.message for cause, error in zip(causes, errors, strict=True))


def test_several_errors_in_plain_hlo():
    errors = errors_in("ENTRY e {\n x = f32[2] parameter(0)\n a = f32[3] negate(x)\n b = s32[2] abs(x)\n}")
    assert [error.location.line for error in errors] == [3, 4]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("def @main(%x) { %y = tuple(%x) %z = @main(%y) return %z }", "infinite type, in which 'a is ('a)"),
        ("def @main(%x: f32[2], %c: pred) { %y = if %c { return %x } else { return %c } return %y }", "second branch"),
        ("def @main(%x: f32) -> s32 { %y = ops.exp(%x) return %y }", "to be f32[], but it is s32[]"),
        ("def @main(%x: f32) { %y = %x(1) return %y }", "a function of 1 parameter"),
        ("def @f(%a) { return %a } def @main() { %y = @f(1, 2) return %y }", "gives @f 2 arguments, but it takes 1"),
        ("def @f(%a: 'a, %b: 'a) { return %a } def @main(%x: f32[2]) { %y = @f(%x, 1) return %y }", "1 is a scalar"),
        ("def @main(%x: Absent) { return %x }", "the type Absent is not defined"),
        ("def @main(%x: f32[2]) { %y = ops.sum(%x, axes=[0]) return %y }", "no attribute axes"),
        ("def @main(%x: f32[2]) { %y = ops.sum(%x, axis=0) return %y }", "axis must be a list of integers"),
        ("def @main(%x: f32[2]) { %y = ops.add(%x) return %y }", "2 operands"),
        ("def @main(%x: f32[n]) { %y = ops.concatenate(%x, %x) %z = ops.pad(%y, 0, widths=[[1, 0]])"
         " %w = @main(%z) return %w }", "f32[2*n + 1]"),
    ],
)  # fmt: skip
def test_type_errors(text, cause):
    assert cause in errors_in(text)[0].message


def test_a_program_cannot_return_a_function(backend):
    with pytest.raises(tg.Error, match="cannot take or return a function"):
        run("def @main() { %f = fn(%x: f32) { return %x } return %f }", backend=backend)


def test_a_literal_meets_the_dtype_that_it_is_converted_to():
    text = 'def @main() { %a = ops.astype(0.1, dtype="f64") %b = ops.astype(2.5, dtype="s8") return %a, %b }'
    assert_identical(run(text), (np.float64(0.1), np.int8(2)))


def test_a_generic_entry_that_returns_its_parameter(backend):
    assert_identical(run("def @main(%x, %y) { return %x }", normal(3), 1, backend=backend), normal(3))


def test_generic_calls_inside_calls_do_not_multiply():
    chain = [f"def @f{n + 1}(%x) {{ %y = @f{n}(%x) %z = @f{n}(%y) return %z }}" for n in range(60)]
    text = "def @f0(%x) { %y = ops.tanh(%x) return %y } def @main(%x: f32[2]) { %y = @f60(%x) return %y }"
    assert types_in(text + " ".join(chain))["main"] == "fn(f32[2]) -> f32[2]"


def test_a_size_that_would_be_negative():
    (error,) = errors_in("def @f(%x: f32[n + 1]) { return %x } def @main(%x: f32[0]) { %y = @f(%x) return %y }")
    assert "to be f32[n + 1], but it is f32[0]" in error.message


@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_keeps_what_must_be_tested_of_sizes(stage):
    module = tg.parse("def @main(%a: f32[n], %b: f32[m]) { %c = ops.add(%a, %b) return %c }")
    program = tg.compile(tg.parse(getattr(Compiled(module), stage).text()))
    assert_identical(program(normal(2), normal(2)), 2 * normal(2))
    with pytest.raises(tg.Error, match="m is 3"):
        program(normal(2), normal(3))


def test_a_module_with_symbolic_sizes_can_be_pickled():
    module = tg.check(tg.parse("def @main(%x: f32[n]) { %y = ops.index(%x, key=[{step=2}]) return %y }"))
    assert pickle.loads(pickle.dumps(module)) == module
