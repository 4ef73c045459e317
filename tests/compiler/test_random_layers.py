"""Random networks at sizes where weights are packed, layouts change and tiles have tails, compared exactly."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import TARGETS, Compiled, assert_identical, lower

from tensorglass.codegen.llvm.toolchain import host

WIDTHS = [1, 3, 8, 16, 20, 32, 33, 48, 70, 128]
RUNNABLE = [
    x for x in TARGETS.values() if x.is_x86 == host().is_x86 and all(host().has(y[1:]) for y in x.features.split(","))
]


def convolution(random, shape):
    groups = int(random.choice([1, 1, 1, *(n for n in (2, 4, shape[1]) if shape[1] % n == 0)]))
    outputs = groups * int(random.choice([1, 2] if groups > 4 else WIDTHS[:8]))
    taps, strides = random.integers(1, 4, 2), random.integers(1, 3, 2)
    strides, spacing = ((1, 1), strides) if random.random() < 0.25 else (strides, None)
    padding = [(int(n) - 1, int(random.integers(2))) for n in taps]
    return (outputs, shape[1] // groups, *taps), lambda x, w: lax.conv_general_dilated(
        x, w, strides, padding, spacing, feature_group_count=groups
    )


def product(random, shape):
    columns, equation = int(random.choice(WIDTHS)), random.choice(["bchw,co->bohw", "bchw,oc->bohw", "bchw,hco->bohw"])
    sizes = {"c": shape[1], "h": shape[2], "o": columns}
    return [sizes[axis] for axis in equation.split(",")[1].split("-")[0]], lambda x, w: jnp.einsum(equation, x, w)


def other(random, shape):
    choices = [
        lambda x, bias: jnp.maximum(x + bias, 0),
        lambda x, bias: lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 1, 2), "SAME") * bias,
        lambda x, bias: jnp.concatenate([x[:, ::-1], x + bias], 1),
        lambda x, bias: jnp.roll(x, 1, 3) + jnp.cumsum(x, 1),
        lambda x, bias: x.swapaxes(2, 3) - x.max((2, 3), keepdims=True),
        lambda x, bias: lax.fori_loop(0, 2, lambda _, y: y + (bias * bias).sum(), x),
    ]
    return (shape[1], 1, 1), choices[random.integers(len(choices))]


def test_native_code_agrees_with_xla(seed):
    random, layers = np.random.default_rng(seed), []
    shape = int(random.integers(1, 3)), int(random.choice(WIDTHS)), *map(int, random.integers(1, 12, 2))
    arguments = [random.integers(-2, 3, shape).astype(np.float32)]
    for make in random.choice([convolution, convolution, product, other, other], 3):
        weights, layer = make(random, shape)
        arguments.append(random.integers(-1, 2, weights).astype(np.float32))
        shape = jax.eval_shape(layer, jax.ShapeDtypeStruct(shape, np.float32), arguments[-1]).shape
        layers.append(layer)

    def network(x, *weights):
        for layer, w in zip(layers, weights, strict=True):
            x = layer(x, w)
        return x + 0.5  # so that the sign of a zero does not matter

    module = lower(network, *arguments)
    given = dict(zip((node.name for node in module.entry.parameters), arguments, strict=True))
    bound = {name: given.pop(name) for name in list(given)[1:] if random.random() < 0.6}
    target = [host(), *RUNNABLE][seed % (1 + len(RUNNABLE))]
    program = Compiled(module, bind=bound, threads=int(random.integers(1, 4)), target=target).native
    assert_identical(program(**given), np.asarray(jax.jit(network)(*arguments)))
