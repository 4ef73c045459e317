"""The error bounds that `docs/numerics.md` states, against the C library in higher precision."""

import math

import numpy as np
import pytest
from support import Compiled, assert_identical, narrower_targets, run

import tensorglass as tg
from tensorglass.primitives import OPS

BOUNDS = {
    "exponential": (np.exp, 1.5),
    "exponential-minus-one": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log-plus-one": (np.log1p, 2),
    "tanh": (np.tanh, 3),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "erf": (np.vectorize(math.erf, "d"), 2.5),
}
COUNT = 200_000


def samples(dtype):
    """Every binade, subnormals too, and densely where these functions do most."""
    generator, width = np.random.default_rng(0), np.dtype(dtype).itemsize
    anywhere = generator.integers(0, 256, COUNT * width, np.uint8).view(dtype)
    edge = np.log(np.finfo(dtype).max)
    dense = [generator.uniform(-scale, scale, COUNT // 2).astype(dtype) for scale in (1, 5, 1.2 * edge)]
    return np.concatenate([anywhere[np.isfinite(anywhere)], *dense])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", BOUNDS)
def test_error_in_units_in_the_last_place(op, dtype):
    if dtype is np.float64 and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("this machine has nothing more precise than f64 to compare with")
    (reference, bound), x = BOUNDS[op], samples(dtype)
    module = tg.parse(f"def @main(%x: f{8 * x.itemsize}[n]) {{ %y = {op}(%x) return %y }}")
    with np.errstate(all="ignore"):
        exact = reference(x.astype(np.longdouble))
        rounded = exact.astype(dtype)
        finite, unit = np.isfinite(rounded), np.spacing(np.abs(rounded))
    for target in narrower_targets():
        actual = Compiled(module, target=target).native(x)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        assert (np.abs(actual[finite] - exact[finite]) / unit[finite]).max() <= bound


def hard_operands(op, x):
    """The operands of an op: the samples `x`, and those that the op is most likely to get wrong."""
    dtype = x.dtype
    with np.errstate(all="ignore"):
        x = np.append(x, (np.arange(2000) ** 3 * (np.pi / 2)).astype(dtype))  # where a sine or a cosine is tiny
        operands = [x, np.random.default_rng(1).permutation(x)][: OPS[op].arity]
        if op == "power":  # with results over the whole range, which magnify the error of the logarithm most
            wide = np.log(np.finfo(dtype).max) * np.linspace(-1, 1, len(x)) / np.log(np.abs(x))
            operands = [np.append(x, np.abs(x)), np.append(operands[1], wide.astype(dtype))]
    return operands


ROUNDED_ONCE = {"sine": np.sin, "cosine": np.cos, "power": np.float_power}
"""The functions that compute f32 in f64 lanes."""
NEAREST_TO_QUARTER_TURNS = [float.fromhex(x) for x in ("0x1.f37c8ap95", "0x1.47d0fep34", "0x1.f9cbe2p7")]
"""The three f32 with the smallest cosines. Twice each has a sine almost as small."""
FINFO = np.finfo(np.float32)
EDGES = [0, FINFO.smallest_subnormal, 0.5, 1, 2, 2.5, 3, 2**23 + 1, 2**24 - 1, 2**24, FINFO.max, np.inf, np.nan]


def edge_operands(op):
    """Every special value with either sign, and for `power` every pair of them."""
    x = np.float32([*EDGES, *NEAREST_TO_QUARTER_TURNS, *np.multiply(NEAREST_TO_QUARTER_TURNS, 2)])
    x = np.append(x, -x)
    return [np.repeat(x, len(x)), np.tile(x, len(x))] if op == "power" else [x]


def on_f32(op, shape="n"):
    names = ["%x", "%y"][: OPS[op].arity]
    parameters = ", ".join(f"{name}: f32[{shape}]" for name in names)
    return tg.parse(f"def @main({parameters}) {{ %z = {op}({', '.join(names)}) return %z }}")


@pytest.mark.parametrize("op", ROUNDED_ONCE)
def test_sines_and_powers_of_f32_are_all_but_correctly_rounded(op):
    ordinary = hard_operands(op, samples(np.float32))
    operands = [np.append(*pair) for pair in zip(ordinary, edge_operands(op), strict=True)]
    with np.errstate(all="ignore"):
        exact = ROUNDED_ONCE[op](*(operand.astype(np.float64) for operand in operands))
        rounded = exact.astype(np.float32)
        is_special, unit = ~np.isfinite(rounded) | (rounded == 0), np.spacing(np.abs(rounded))
    for target in narrower_targets():
        actual = Compiled(on_f32(op), target=target).native(*operands)
        assert_identical(actual[is_special], rounded[is_special])
        assert (np.abs(actual[~is_special] - exact[~is_special]) / unit[~is_special]).max() <= 0.51


@pytest.mark.parametrize("op", ROUNDED_ONCE)
def test_a_scalar_gets_the_same_bits_as_a_lane_of_a_vector(op):
    ordinary = hard_operands(op, samples(np.float32))
    operands = [np.append(x[::500], edges) for x, edges in zip(ordinary, edge_operands(op), strict=True)]
    on_scalars = tg.compile(on_f32(op, shape=""), "cpu")
    one_by_one = np.array([on_scalars(*scalars) for scalars in zip(*operands, strict=True)])
    assert_identical(one_by_one, tg.compile(on_f32(op), "cpu")(*operands))


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_powers_of_f32_that_are_floats_themselves_are_exact(where):
    cases = [(x, n, x**n) for x in range(-300, 4097) for n in range(25) if abs(x**n) < 2**24]
    cases += [(x * x, 0.5, x) for x in range(4097)] + [(x * x, 1.5, x**3) for x in range(256)]
    cases += [(2, n, 2.0**n) for n in range(-150, 128)] + [(2.0**n, -1, 2.0**-n) for n in range(-127, 128)]
    x, y, exact = np.array(cases, np.float64).T.astype(np.float32)
    np.testing.assert_array_equal(tg.compile(on_f32("power"), where)(x, y), exact)


WITHOUT_LIBM = {
    "sine": (np.sin, 3),
    "cosine": (np.cos, 3),
    "tan": (np.tan, 6),
    "asin": (np.arcsin, 4),
    "acos": (np.arccos, 4),
    "atan2": (np.arctan2, 4),
    "sinh": (np.sinh, 4),
    "cosh": (np.cosh, 4),
    "asinh": (np.arcsinh, 4),
    "acosh": (np.arccosh, 4),
    "atanh": (np.arctanh, 4),
    "cbrt": (np.cbrt, 1.5),
    "erf": (np.vectorize(math.erf, "d"), 6),
    "power": (np.power, 1),
    "remainder": (np.fmod, 0),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", WITHOUT_LIBM)
def test_the_functions_that_a_gpu_gets_in_place_of_the_c_library(op, dtype):
    if dtype is np.float64 and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("this machine has nothing more precise than f64 to compare with")
    (reference, bound), x = WITHOUT_LIBM[op], samples(dtype)[::10]
    operands = hard_operands(op, x)
    with np.errstate(all="ignore"):
        exact = reference(*(operand.astype(np.longdouble) for operand in operands))
        rounded = exact.astype(dtype)
        finite, unit = np.isfinite(rounded), np.spacing(np.abs(rounded))
    names = ["%x", "%y"][: len(operands)]
    parameters = ", ".join(f"{name}: f{8 * x.itemsize}[n]" for name in names)
    actual = run(f"def @main({parameters}) {{ %z = {op}({', '.join(names)}) return %z }}", *operands, backend="cuda")
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    bound = bound if dtype is np.float64 or op in ("erf", "remainder") else 0.51
    assert (np.abs(actual[finite] - exact[finite]) / unit[finite]).max() <= bound


def test_powers_that_are_floats_themselves_are_exact_on_a_gpu():
    cases = [(x, n, x**n) for x in range(2, 200) for n in range(54) if x**n < 2**53]
    cases += [(x * x, 0.5, x) for x in range(500)] + [(2, n, 2.0**n) for n in range(-1074, 1024)]
    x, y, exact = np.array(cases, np.float64).T
    text = "def @main(%x: f64[n], %y: f64[n]) { %z = power(%x, %y) return %z }"
    np.testing.assert_array_equal(run(text, x, y, backend="cuda"), exact)


SUM = """
def @add(%a: {dtype}[], %b: {dtype}[]) {{ %c = add(%a, %b) return %c }}
def @main(%x: {dtype}[{shape}]) {{
  %zero: {dtype}[] = constant(0)
  %sum = reduce(%x, %zero, dimensions=[0], to_apply=@add)
  return %sum
}}"""


@pytest.mark.parametrize("shape", [(5_000_000,), (1_000_000, 3), (200_000, 40)])
def test_long_sums_do_not_drift(shape, backend):
    """Adding 0.1 five million times, one after another, is off by 4% in f32."""
    total = run(
        SUM.format(dtype="f32", shape=str(list(shape))[1:-1]),
        np.full(shape, 0.1, np.float32),
        backend=backend,
    )
    np.testing.assert_allclose(total, shape[0] * float(np.float32(0.1)), rtol=2e-5)


def test_long_products_do_not_drift(backend):
    text = """def @main(%a: f32[8, 400000], %b: f32[400000, 16]) {
      %c = dot(%a, %b, lhs_contracting_dims=[1], rhs_contracting_dims=[0]) return %c }"""
    product = run(text, np.ones((8, 400_000), np.float32), np.full((400_000, 16), 0.1, np.float32), backend=backend)
    np.testing.assert_allclose(product, 40_000, rtol=2e-5)


def test_half_precision_is_summed_in_f32(backend):
    """In f16, 2048 + 1 is 2048."""
    assert run(SUM.format(dtype="f16", shape=10_000), np.ones(10_000, np.float16), backend=backend) == 10_000
