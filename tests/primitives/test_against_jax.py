"""Programs that JAX lowers, run by both back ends and compared with what XLA gives."""

import jax
import jax.numpy as jnp
import ml_dtypes
import models
import numpy as np
import pytest
from jax import lax
from jaxlib import _hlo
from support import as_tuple, assert_agrees_with_jax, assert_close, assert_identical, integers, lower, normal

import tensorglass as tg

DTYPES = [
    bool,
    np.int8,
    np.uint16,
    np.int32,
    np.uint64,
    np.float16,
    ml_dtypes.bfloat16,
    np.float32,
    np.float64,
]


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_movement_on_each_dtype(dtype):
    def function(x, at):
        return (
            x.transpose(2, 0, 1).reshape(7, -1),
            jnp.broadcast_to(x[:, None, 1], (3, 2, 21)),
            x[1:, ::2, 1:20:3],
            x[::-1, :, ::-1],
            lax.pad(x, x[0, 0, 0], [(1, 0, 0), (-1, 2, 1), (3, -2, 2)]),
            jnp.concatenate([x, x[:, :2], x], 1),
            lax.dynamic_slice(x, (at, -at, at), (2, 2, 18)),
            lax.dynamic_update_slice(x, x[:2, :2, 3:], (at, at // 7, -at)),
            x[jnp.array([2, 0, 0]), :, at],
            x.at[at % 3, 1:3].set(x[0, :2]),
            jnp.sort(x, 1),
            x.max(2),
            lax.broadcasted_iota(np.int32, (4, 19), 1).astype(dtype),
        )

    assert_agrees_with_jax(function, integers(3, 5, 21, low=0, dtype=dtype), np.int32(7), compare=assert_identical)


@pytest.mark.parametrize("axes", [0, 1, 2, (0, 1), (0, 2), (1, 2), None])
def test_reductions(axes):
    def function(x, n):
        found = [x.sum(axes), x.min(axes), n.prod(axes), (x > 2).any(axes), x.var(axes)]
        return found + ([] if isinstance(axes, tuple) else [n.argmax(axes), x.argmin(axes)])

    assert_agrees_with_jax(function, normal(19, 70, 37), integers(19, 70, 37, low=1))


PRODUCTS = [
    ("ik,kj->ij", (67, 45), (45, 83)),
    ("ik,jk->ij", (130, 64), (70, 64)),
    ("ki,kj->ji", (1100, 30), (1100, 50)),
    ("ik,k->i", (50, 300), (300,)),
    ("k,kj->j", (300,), (300, 50)),
    ("k,k->", (1000,), (1000,)),
    ("i,j->ij", (33,), (18,)),
    ("bqhd,bkhd->bhqk", (2, 20, 3, 16), (2, 24, 3, 16)),
    ("abk,kacd->dbc", (3, 9, 11), (11, 3, 5, 7)),
]


@pytest.mark.parametrize(("formula", "left", "right"), PRODUCTS, ids=[case[0] for case in PRODUCTS])
def test_products(formula, left, right):
    assert_agrees_with_jax(lambda a, b: jnp.tanh(jnp.einsum(formula, a, b) / 16), normal(*left), normal(*right, seed=1))


@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        (np.int8, np.int32),
        (np.uint8, np.uint8),
        (ml_dtypes.bfloat16, np.float32),
        (np.float16, np.float16),
        (float, float),
    ],
)
def test_products_of_other_dtypes(dtype, result):
    a, b = integers(20, 50, low=0, dtype=dtype), integers(50, 40, low=0, dtype=dtype)
    assert_agrees_with_jax(lambda a, b: jnp.matmul(a, b, preferred_element_type=result), a, b)


CONVOLUTIONS = {
    "plain": ((2, 9, 10, 5), (3, 3, 5, 20), {}),
    "strided": ((2, 11, 10, 4), (3, 2, 4, 8), {"window_strides": (2, 3)}),
    "dilated": ((1, 12, 12, 3), (3, 3, 3, 16), {"rhs_dilation": (2, 1), "lhs_dilation": (1, 2)}),
    "lopsided": ((2, 9, 9, 3), (2, 2, 3, 4), {"padding": [(0, 1), (1, 0)]}),
    "grouped": ((2, 8, 8, 12), (3, 3, 4, 48), {"feature_group_count": 3}),
    "depthwise": ((2, 8, 8, 24), (3, 3, 1, 24), {"feature_group_count": 24}),
    "channels first": ((2, 6, 9, 21), (18, 6, 3, 3), {"dimension_numbers": ("NCHW", "OIHW", "NCHW")}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_and_their_gradients(name):
    image, kernel, options = CONVOLUTIONS[name]
    usual = {
        "window_strides": (1, 1),
        "padding": [(1, 1), (1, 1)],
        "dimension_numbers": ("NHWC", "HWIO", "NHWC"),
    }

    def function(x, w):
        y, backward = jax.vjp(lambda x, w: lax.conv_general_dilated(x, w, **usual | options), x, w)
        return y, backward(y)

    assert_agrees_with_jax(function, normal(*image), normal(*kernel))


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(2, 2, "VALID"), (3, 2, "SAME"), (3, 1, "SAME"), (2, 3, "VALID")]
)
def test_pooling_and_its_gradient(size, stride, padding):
    def pooled(x):
        window = (1, size, size, 1), (1, stride, stride, 1), padding
        return lax.reduce_window(x, -jnp.inf, lax.max, *window) * lax.reduce_window(x, 0.0, lax.add, *window)

    # Small whole numbers make ties, which the first element of a window must win.
    assert_agrees_with_jax(jax.value_and_grad(lambda x: pooled(x).sum()), integers(2, 9, 10, 19, dtype=np.float32))


@pytest.mark.parametrize("combine", ["add", "multiply", "min", "max"])
def test_scatter_with_repeated_and_stray_indices(combine):
    def function(x, at, updates):
        rows = getattr(x.at[at], combine)(updates)
        return (
            rows,
            getattr(x.at[at, at[::-1]], combine)(updates[:, 0]),
            jax.vmap(lambda r, i: r.at[i].add(1))(updates, at),
        )

    at = np.array([3, 0, 3, 99, -2, 6, -99], np.int32)
    assert_agrees_with_jax(function, integers(7, 20), at, integers(7, 20, seed=1))


def test_scatter_with_any_function():
    assert_agrees_with_jax(lambda x, at: x.at[at].apply(lambda v: jnp.sin(v) * 2), normal(9), np.array([1, 5, 1]))


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_gather(mode):
    def function(x, at):
        windows = jax.vmap(lambda i: lax.dynamic_slice(x, (i, i), (2, 3)))(at[0])
        return jnp.take(x, at, 0, mode=mode), jnp.take_along_axis(x[:4], at, 1, mode=mode), windows

    assert_agrees_with_jax(function, normal(6, 18), integers(4, 21, low=-20, high=20), compare=assert_identical)


def test_sorting_is_stable_and_orders_nan_last():
    x = integers(5, 77, dtype=np.float32)
    x[:, 3], x[:, 9], x[:, 11] = np.nan, -np.inf, -0.0

    def function(x):
        return jnp.argsort(x), jnp.argsort(x, 0, descending=True), lax.sort((x % 3, x), num_keys=2)

    assert_agrees_with_jax(function, x, compare=assert_identical)


def recurrent_network(weights, inputs):
    def loss(weights):
        return lax.scan(lambda h, x: (jnp.tanh(h @ weights / 4 + x),) * 2, jnp.zeros_like(inputs[0]), inputs)[1].sum()

    return jax.value_and_grad(loss)(weights)


def collatz_steps(n):
    def step(state):
        return lax.cond(state[0] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, state[0]), state[1] + 1

    return lax.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def rotate(a, b, c):
    return lax.fori_loop(0, 5, lambda i, state: (state[1], state[2], state[0] + i), (a, b, c)), a


def nested_loops(x):
    return lax.fori_loop(0, 4, lambda i, x: lax.fori_loop(0, i, lambda j, x: x.at[i].add(x[j] * 2), x), x)


def switch(which, x):
    return lax.map(lambda n: lax.switch(n, [jnp.sin, lambda x: x, jnp.ones_like], x), which)


PROGRAMS = {
    "recurrent network": (recurrent_network, (normal(24, 24), normal(6, 5, 24))),
    "collatz": (collatz_steps, (np.int32(27),)),
    "rotating state": (rotate, tuple(integers(3, 40))),
    "nested loops": (nested_loops, (integers(4, 9),)),
    "switch": (switch, (np.array([0, 1, 2, 7, -1], np.int32), normal(20))),
    "cumulative": (lambda x: (x.cumsum(1), lax.cummax(x, 0)), (normal(9, 40),)),
    "random bits": (
        lambda key: jax.random.uniform(jax.random.wrap_key_data(key), (70,)),
        (np.array([1, 2], np.uint32),),
    ),
    "empty": (lambda x: (x.sum(0), x.T @ x, jnp.concatenate([x, x], 1), jnp.sort(x, 0)), (normal(0, 3),)),
    "same result twice": (lambda x: (x, x, x + 1, x + 1, jnp.arange(3)), (normal(4),)),
    "softmax": models.softmax(70, 333),
    "transformer": models.transformer_step(batch=2, length=17, width=32, heads=2, layers=1, vocabulary=50),
    "convnet": models.convnet_gradient(batch=3, side=12, channels=(3, 8, 20)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_whole_programs(name):
    function, arguments = PROGRAMS[name]
    assert_agrees_with_jax(function, *arguments)


def test_a_dump_from_after_xlas_own_fusion():
    def function(x):
        return jnp.where(x > 0, jnp.exp(x), x * x) - 1

    x = normal(12, 30)
    text = jax.jit(function).lower(x).compile().as_text()
    assert " fusion(" in text
    assert_close(tg.compile(tg.parse(text))(x), function(x))


def test_xla_reads_the_hlo_that_we_write():
    function, arguments = PROGRAMS["recurrent network"]
    module = lower(function, *arguments)
    reprinted = _hlo.hlo_module_from_text(module.hlo()).to_string()
    assert_close(tg.compile(tg.parse(reprinted), "interpreter")(*as_tuple(arguments)), function(*arguments))
