"""Symbolic sizes and indices always agree with plain integers, however they were simplified."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorglass.ir import sizes
from tensorglass.ir.indexing import flatten, reshape_index
from tensorglass.ir.size_evaluator import evaluator
from tensorglass.ir.sizes import Symbol

N = Symbol("n")
SYMBOLS = [Symbol("i", 4), Symbol("j", 6), N, Symbol("k", N.size)]
OPERATORS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (sizes.floor_divide, lambda a, b: a // b if b > 0 else 0),
    "%": (sizes.modulo, lambda a, b: a % b if b > 0 else 0),
    "min": (sizes.minimum, min),
    "max": (sizes.maximum, max),
}
POINTS = [
    dict(zip(SYMBOLS, (i, j, n, k), strict=True))
    for i, j, n in itertools.product((0, 1, 3), (0, 2, 5), (1, 2, 9))
    for k in {0, n - 1}
]

divisors = st.integers(1, 12) | st.just(N)
trees = st.recursive(
    st.integers(-8, 12) | st.sampled_from(SYMBOLS),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, divisors)
    ),
    max_leaves=10,
)


def evaluate(tree, point=None):
    """With integers at a point, or else symbolically."""
    if isinstance(tree, tuple):
        return OPERATORS[tree[0]][point is not None](evaluate(tree[1], point), evaluate(tree[2], point))
    return tree if isinstance(tree, int) else point[tree] if point else tree.size


@given(trees)
def test_simplifying_keeps_the_value_and_bounds_hold(tree):
    size = evaluate(tree)
    low, high = sizes.interval(size)
    for point in POINTS:
        value = evaluate(tree, point)
        assert sizes.substitute(size, point) == value
        assert low <= value <= min(high, sizes.substitute(sizes.greatest(size), point))


@given(trees, trees)
def test_a_compiled_evaluator_agrees_with_plain_integers(a, b):
    compiled = evaluator([[evaluate(a), evaluate(b)], [], [evaluate(a)], [evaluate(a)]])
    for point in POINTS:
        first, second = evaluate(a, point), evaluate(b, point)
        assert compiled(point) == ((first, second), (), (first,), (first,))


def test_a_compiled_evaluator_takes_any_name_a_divisor_of_zero_and_thousands_of_terms():
    odd = Symbol("); raise SystemExit #")
    compiled = evaluator([[7 // odd.size, 7 % odd.size, sizes.bit_length(odd.size - 1)]])
    assert [compiled({odd: value}) for value in (0, 5)] == [((0, 0, 0),), ((1, 2, 3),)]
    many = {Symbol(f"s{number}"): number for number in range(5000)}
    assert evaluator([[sizes.total(symbol.size for symbol in many)]])(many) == ((sum(range(5000)),),)


@given(trees, trees)
def test_what_is_proved_is_true(a, b):
    holds = all(evaluate(a, point) <= evaluate(b, point) for point in POINTS)
    assert holds or not sizes.at_most(evaluate(a), evaluate(b))


def test_the_range_of_a_loop_variable_removes_divisions():
    i, j, n, k = (symbol.size for symbol in SYMBOLS)
    assert ((6 * i + j) // 6, (6 * i + j) % 6) == (i, j)
    assert ((n * i + k) // n, (n * i + k) % n) == (i, k)
    assert sizes.recombine(n // 5 * 5 + n % 5) == n
    assert str((n + 1) * (n - 1)) == "n*n - 1"


@pytest.mark.parametrize(("shape", "other"), [((4, 6), (3, 8)), ((2, 3, 4), (6, 2, 2)), ((12,), (1, 3, 4))])
def test_a_reshape_keeps_each_position(shape, other):
    variables = [Symbol(f"i{axis}", extent) for axis, extent in enumerate(shape)]
    index = reshape_index([variable.size for variable in variables], shape, other)
    assert flatten(index, other) == flatten([variable.size for variable in variables], shape)
    for point in np.ndindex(*shape):
        found = [sizes.substitute(i, dict(zip(variables, point, strict=True))) for i in index]
        assert found == list(np.unravel_index(np.ravel_multi_index(point, shape), other))
