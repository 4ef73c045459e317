"""What is fused, the reasons for what is not, and how memory is planned."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import Compiled, integers, lower, normal

from tensorglass.kernels.memory.plans import Copy, KernelLaunch, WhileLoop, actions_in, plan
from tensorglass.passes.fusion.roots import is_computed

X, W = normal(64, 48), normal(48, 48)


def compilation_of(function, *arguments):
    return Compiled(lower(function, *arguments))


def launches(function, *arguments):
    actions = plan(compilation_of(function, *arguments).kernels).actions
    return [action for action in actions_in(actions) if isinstance(action, KernelLaunch)]


ONE_KERNEL = {
    "elementwise chain": lambda x, w: jax.nn.gelu(x * 2 + 1),
    "views": lambda x, w: x.T[::2, 3:].reshape(-1)[::-1] + 1,
    "two results": lambda x, w: (jnp.exp(x), jnp.exp(x) * x),
    "softmax": lambda x, w: jax.nn.softmax(x),
    "normalisation": lambda x, w: (x - x.mean(1)[:, None]) * lax.rsqrt(x.var(1)[:, None]),
    "product and epilogue": lambda x, w: jax.nn.gelu(x @ w.T + w[0]),
    "product into heads": lambda x, w: (x @ w).reshape(4, 16, 3, 16).transpose(0, 2, 1, 3),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_and_no_arena(name):
    assert len(launches(ONE_KERNEL[name], X, W)) == 1
    assert (
        compilation_of(ONE_KERNEL[name], X, W).native.dispatcher.instance.code.arena_bytes({}) <= 2 * W.nbytes
    )  # scratch only


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: jnp.tanh(x) @ w, "reads each element many times"),
        (lambda x, w: (x @ w).sum(1), "a dot does not run a row at a time"),
        (lambda x, w: jnp.tanh(x) @ w, "a dot always starts a kernel"),
        (lambda x, w: x - x.sum(0), "fewer than 16 rows in common"),
        (lambda x, w: w - w.sum(1), "a row of it needs other rows"),
        (lambda x, w: jnp.concatenate([x, w]) + 1, "writes its result in several loop nests"),
    ],
)
def test_an_edge_that_is_not_fused_says_why(function, reason):
    compilation = compilation_of(function, X, W)
    assert compilation.fused
    (refusal,) = [decision.refusal for decision in compilation.trace.decisions if decision.refusal is not None]
    assert reason in str(refusal)


def test_every_edge_has_a_decision():
    compilation = compilation_of(jax.grad(lambda w, x: jax.nn.log_softmax(jnp.tanh(x @ w) @ w).sum()), W, X)
    assert compilation.fused
    entry = compilation.lowered.entry
    edges = {(x, node) for node in filter(is_computed, entry.nodes) for x in filter(is_computed, node.operands)}
    decided = {(decision.producer.name, decision.consumer.name) for decision in compilation.trace.decisions}
    assert decided == {(entry.names[x], entry.names[node]) for x, node in edges}


def layers(x, w):
    for _ in range(12):
        x = jnp.tanh(x @ w)
    return x


def test_equal_layers_share_a_kernel_and_two_buffers():
    found = launches(layers, X, W)
    assert (len(found), len({launch.kernel for launch in found})) == (12, 1)
    assert 2 * X.nbytes <= compilation_of(layers, X, W).native.dispatcher.instance.code.arena_bytes({}) < 4 * X.nbytes


def test_a_loop_updates_its_state_in_place_and_leaves_the_rest_alone():
    def fill(table, rows):
        return lax.fori_loop(1, 64, lambda i, table: table.at[i].set(table[i - 1] + rows[i]), table)

    actions = plan(compilation_of(fill, integers(64, 48), integers(64, 48)).kernels).actions
    (loop,) = [action for action in actions if isinstance(action, WhileLoop)]
    assert [x.source.type.shape for x in actions_in(loop.body) if isinstance(x, Copy)] in ([], [()], [(), ()])
