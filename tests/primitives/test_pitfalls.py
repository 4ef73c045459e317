"""Small programs of the kinds that optimisers get wrong."""

import numpy as np
import pytest
from support import assert_identical, run

import tensorglass as tg

NAN, INF = np.nan, np.inf


def f32(*values):
    return np.array(values, np.float32)


def with_constant(op, value):
    return f"""def @main(%x: f32[n]) {{
      %c: f32[] = constant({value})
      %all: f32[n] = broadcast(%c)
      %y = {op}(%x, %all)
      return %y
    }}"""


@pytest.mark.parametrize(
    ("op", "value", "expected"),
    [
        ("multiply", "0", f32(NAN, NAN, -0.0, 0.0, -0.0)),
        ("multiply", "1", f32(NAN, INF, -2, 0.0, -0.0)),
        ("add", "0", f32(NAN, INF, -2, 0.0, 0.0)),
        ("add", "-0.0", f32(NAN, INF, -2, 0.0, -0.0)),
        ("subtract", "0", f32(NAN, INF, -2, 0.0, -0.0)),
        ("subtract", "-0.0", f32(NAN, INF, -2, 0.0, 0.0)),
        ("maximum", "-inf", f32(NAN, INF, -2, 0.0, -0.0)),
        ("maximum", "0", f32(NAN, INF, 0.0, 0.0, 0.0)),
    ],
)
def test_float_algebra_keeps_special_values(op, value, expected, backend):
    assert_identical(run(with_constant(op, value), f32(NAN, INF, -2, 0.0, -0.0), backend=backend), expected)


def test_adding_zero_turns_a_negative_zero_positive(backend):
    text = """def @main(%x: f32[]) {
      %zero: f32[] = constant(0) %one: f32[] = constant(1)
      %up = ceil(%x) %sum = add(%up, %zero) %y = divide(%one, %sum) return %y }"""
    assert run(text, np.float32(-0.25), backend=backend) == INF


def test_an_overflow_on_the_way_is_kept(backend):
    text = "def @main(%x: f32[]) { %square = multiply(%x, %x) %size = abs(%square) %y = sqrt(%size) return %y }"
    assert run(text, np.float32(1e30), backend=backend) == INF


@pytest.mark.parametrize(("op", "initial"), [("maximum", "-inf"), ("minimum", "inf")])
def test_a_nan_anywhere_wins_a_reduction(op, initial, backend):
    text = f"""def @pick(%a: f32[], %b: f32[]) {{ %c = {op}(%a, %b) return %c }}
    def @main(%x: f32[n, n]) {{
      %initial: f32[] = constant({initial})
      %rows = reduce(%x, %initial, dimensions=[1], to_apply=@pick)
      %columns = reduce(%x, %initial, dimensions=[0], to_apply=@pick)
      return %rows, %columns }}"""
    program = tg.compile(tg.parse(text), backend)
    for length in 3, 16, 17, 150:
        assert np.isnan(program(np.where(np.eye(length), NAN, 2).astype(np.float32))).all()


@pytest.mark.parametrize(
    ("via", "to", "x", "expected"),
    [
        ("s32", "pred", f32(-0.5, 0.75, 1.5), np.array([False, False, True])),
        ("f16", "f32", f32(1e-10, 1e5), f32(0, INF)),
    ],
)
def test_each_cast_of_a_chain_happens(via, to, x, expected, backend):
    text = f"def @main(%x: f32[n]) {{ %a: {via}[n] = convert(%x) %b: {to}[n] = convert(%a) return %b }}"
    assert_identical(run(text, x, backend=backend), expected)


def test_a_square_can_wrap_below_zero(backend):
    text = """def @main(%x: s8[]) {
      %y = multiply(%x, %x) %zero: s8[] = constant(0)
      %below = compare(%y, %zero, direction="LT") %size = abs(%y) return %below, %size }"""
    assert_identical(run(text, np.int8(13), backend=backend), (np.True_, np.int8(87)))


def test_a_product_is_formed_in_its_result_dtype(backend):
    text = """def @main(%x: f16[1, 1]) {
      %twice = add(%x, %x)
      %y: f32[1, 1] = dot(%x, %twice, lhs_contracting_dims=[1], rhs_contracting_dims=[0]) return %y }"""
    assert_identical(run(text, np.float16([[256]]), backend=backend), np.float32([[131072]]))


def test_a_fused_value_still_reaches_its_second_user(backend):
    text = "def @main(%x: f32) { %a = add(%x, %x) %s = logistic(%a) %y = multiply(%x, %s) return %y, %s }"
    assert_identical(run(text, np.float32(0), backend=backend), (np.float32(0), np.float32(0.5)))


def test_negative_padding_cuts(backend):
    text = """def @add(%a: f32[], %b: f32[]) { %c = add(%a, %b) return %c }
    def @main(%x: f32[3, 2], %image: f32[1, 1, 2, 3], %weight: f32[1, 1, 1, 1]) {
      %zero: f32[] = constant(0)
      %sums = reduce-window(%x, %zero, window={size=[1, 1], pad=[[-1, 0], [0, 0]]}, to_apply=@add)
      %moved = convolution(%image, %weight, window={size=[1, 1], pad=[[0, 0], [-2, 1]]},
                           dim_labels="bf01_oi01->bf01")
      return %sums, %moved }"""
    x, image = (
        np.arange(6, dtype=np.float32).reshape(3, 2),
        np.arange(1, 7, dtype=np.float32).reshape(1, 1, 2, 3),
    )
    expected = np.float32([[2, 3], [4, 5]]), np.float32([[[[3, 0], [6, 0]]]])
    assert_identical(run(text, x, image, np.ones((1, 1, 1, 1), np.float32), backend=backend), expected)


def test_a_weight_of_zero_still_meets_an_infinity(backend):
    text = """def @main(%x: f32[1, 1, 3], %w: f32[1, 1, 1]) {
      %y = convolution(%x, %w, window={size=[1]}, dim_labels="bf0_oi0->bf0") return %y }"""
    assert_identical(run(text, f32([[INF, 1, -1]]), f32([[0]]), backend=backend), f32([[NAN, 0, 0]]))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("f32[5] reshape(x)", "reshape needs .*6.*5"),
        ("f32[2,3] call(x), to_apply=missing", "missing"),
        ("s32[] get-dimension-size(x)", "get-dimension-size needs .*dimensions"),
        ("s32[] get-dimension-size(x), dimensions={}", "exactly one axis"),
    ],
)
def test_bad_hlo_gets_a_line_and_a_cause(line, cause, backend):
    with pytest.raises(tg.Error, match=f"^<text>:4:.*{cause}"):
        run(f"HloModule m\nENTRY e {{\n  x = f32[2,3] parameter(0)\n  y = {line}\n}}", f32(), backend=backend)


def test_rules_in_any_order_leave_a_value_alone(backend):
    text = """def @main(%x: f32[2]) {
      %one: f32[] = constant(1) %zero: f32[] = constant(0) %same = copy(%x)
      %ratio = divide(%one, %one) %scaled = ops.multiply(%same, %ratio) %y = ops.add(%scaled, %zero) return %y }"""
    assert_identical(run(text, f32(3, -4), backend=backend), f32(3, -4))


def test_changing_a_result_leaves_the_input_alone(backend):
    x = f32(1, 2)
    run(with_constant("multiply", "1"), x, backend=backend)[:] = 7
    assert_identical(x, f32(1, 2))


@pytest.mark.parametrize("inner", ["0", "k"])
def test_a_product_over_nothing_is_zero(inner, backend):
    text = f"""def @main(%a: f32[2, {inner}], %b: f32[{inner}, 3]) {{
      %c = dot(%a, %b, lhs_contracting_dims=[1], rhs_contracting_dims=[0]) return %c }}"""
    empty = np.ones((2, 0), np.float32), np.ones((0, 3), np.float32)
    assert_identical(run(text, *empty, backend=backend), np.zeros((2, 3), np.float32))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64])
def test_the_wildest_indices_stay_in_bounds(dtype, backend):
    name = f"{np.dtype(dtype).kind.replace('i', 's')}{8 * np.dtype(dtype).itemsize}"
    text = f"""def @second(%a: f32[], %b: f32[]) {{ return %b }}
    def @main(%x: f32[100], %at: {name}[2], %new: f32[2]) {{
      %read = gather(%x, %at, collapsed_slice_dims=[0], start_index_map=[0], index_vector_dim=1,
                     slice_sizes=[1])
      %written = scatter(%x, %at, %new, inserted_window_dims=[0], scatter_dims_to_operand_dims=[0],
                         index_vector_dim=1, to_apply=@second)
      return %read, %written }}"""
    x, info = np.arange(100, dtype=np.float32), np.iinfo(dtype)
    read, written = run(text, x, np.array([info.min, info.max], dtype), f32(0, 0), backend=backend)
    assert_identical((read, written), (f32(0, 99), x))


def test_a_long_chain_needs_no_deep_recursion(backend):
    lines = [f"%x{n + 1} = {'add' if n % 2 else 'xor'}(%x{n}, %x0)" for n in range(3000)]
    x = expected = np.arange(20, dtype=np.int32)
    for n in range(3000):
        expected = expected + x if n % 2 else expected ^ x
    assert_identical(
        run(f"def @main(%x0: s32[20]) {{ {' '.join(lines)} return %x3000 }}", x, backend=backend), expected
    )
