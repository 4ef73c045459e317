"""Type rules accept what is well typed, and say what is wrong with the rest."""

import pytest

import tensorglass as tg

PRELUDE = """
def @add(%a: f32, %b: f32) { %c = add(%a, %b) return %c }
def @main(%x: f32[2, 3], %y: f32[3, n], %i: s32, %zero: f32) {
  %result"""


def result_type(definition):
    return str(tg.check(tg.parse(f"{PRELUDE}{definition}\n  return %result\n}}", file="t.tg")).entry.result.type)


@pytest.mark.parametrize(
    ("definition", "type"),
    [
        (" = dot(%x, %y, lhs_contracting_dims=[1], rhs_contracting_dims=[0])", "f32[2, n]"),
        (" = concatenate(%y, %y, dimensions=[1])", "f32[3, 2*n]"),
        (" = pad(%y, %zero, padding=[[1, -1, 2], [0, 4, 0]])", "f32[7, n + 4]"),
        (" = slice(%y, slice=[[1, 3, 1], [0, n, 2]])", "f32[2, (n + 1) // 2]"),
        (" = reduce(%y, %zero, dimensions=[0], to_apply=@add)", "f32[n]"),
        (' = compare(%x, %x, direction="LT")', "pred[2, 3]"),
        (" = tuple(%i, %x)", "(s32[], f32[2, 3])"),
        (": u8[7] = never-seen(%x)", "u8[7]"),
    ],
)
def test_inferred_types(definition, type):
    assert result_type(definition) == type


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        (": f32[5] = reshape(%x)", r"equal numbers of elements, but they are \[6\] and \[5\]"),
        (": f32[3, 2] = negate(%x)", r"its type to be f32\[2, 3\], but it is f32\[3, 2\]"),
        (
            " = dot(%x, %x, lhs_contracting_dims=[1], rhs_contracting_dims=[0])",
            "equal contracting dimensions",
        ),
        (" = exponential(%i)", "not defined on s32"),
        (" = negate(%x, %x)", "1 operand, but has 2"),
        (" = call(%x, to_apply=@absent)", "@absent, which is not defined"),
        (" = transpose(%x)", "the attribute dimensions"),
        (" = transpose(%x, dimensions=[0, 0])", "distinct axes"),
        (" = negate(%x, dimension=1)", "no attribute dimension"),
        (" = slice(%x, slice=[[0, 2, 1], [1, 4, 1]])", "1:4 to lie within 0:3"),
        (" = reduce(%x, %i, dimensions=[0], to_apply=@add)", "the initial value to be f32"),
        (" = while(%zero, condition=@add, body=@add)", "gives @add 1 argument, but it takes 2"),
        (" = never-seen(%x)", "its type must be written"),
    ],
)
def test_type_errors(definition, cause):
    with pytest.raises(tg.Error, match=cause) as caught:
        result_type(definition)
    assert caught.value.location[:2] == ("t.tg", 4)


def test_a_type_error_says_where_each_operand_came_from():
    with pytest.raises(tg.Error) as caught:
        result_type(" = add(%x, %y)")
    assert caught.value.notes == (
        "f32[2, 3] comes from %x, at t.tg:3:11",
        "f32[3, n] comes from %y, at t.tg:3:26",
        "primitives do not broadcast, but ops.add does",
    )
