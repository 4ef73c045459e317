"""Stores programs in the current version of `.tg`, each with its inputs as defaults and with another tool's results.

Run it, with `tests` on PYTHONPATH, once for each new version of the format. It overwrites nothing.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import torch
from jax import lax
from onnx_support import by_runtime, model
from support import Compiled, integers, lower, normal
from torch_support import exported

import tensorglass as tg
from tensorglass.explore.reduce.cases import Reproducer
from tensorglass.formats.tg.syntax import VERSION

LANGUAGE = """
type List['a] {
  Nil
  Cons('a, List['a])
}

def @fold(%f, %start, %list) {
  %r = match %list {
    Nil { return %start }
    Cons(%head, %tail) { %next = %f(%start, %head) %rest = @fold(%f, %next, %tail) return %rest }
  }
  return %r
}

def @main(%x: f32[n, 3], %scale: f32[]) {
  %step = fn(%total, %item) { %scaled = ops.multiply(%item, %scale) %sum = ops.add(%total, %scaled) return %sum }
  %end = Nil
  %one = Cons(%x, %end)
  %two = Cons(%x, %one)
  %sum = @fold(%step, %x, %two)
  %is_large = ops.greater(%scale, 1)
  %y = if %is_large { %both = ops.concatenate(%sum, %x, axis=0) return %both } else {
    %twice = ops.concatenate(%x, %x, axis=0) return %twice
  }
  return %y
}"""


def of_hlo(x, at, z):
    weights = normal(3, 3, 2, 8)
    image = lax.conv_general_dilated(x, weights, (2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    pooled = lax.reduce_window(image, -np.inf, lax.max, (1, 2, 2, 1), (1, 1, 2, 1), "VALID").reshape(-1, 8)
    looped = lax.fori_loop(0, 3, lambda i, y: y.at[at].add(y[i]), pooled)
    chosen = lax.cond(at[0] > 0, jnp.sort, jnp.negative, looped)
    return chosen, jnp.argmax(chosen, 1), z * (1 + 2j), x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)


def of_kernels(x, w):
    return jax.nn.softmax(x @ w).T


def programs():
    x = normal(4, 3)
    yield "language", tg.parse(LANGUAGE), (x, np.array(2, np.float32)), [np.concatenate([5 * x, x])]
    inputs = normal(1, 5, 4, 2), integers(3, low=0, high=4), normal(2, dtype=np.complex64)
    yield "hlo", lower(of_hlo, *inputs), inputs, jax.jit(of_hlo)(*inputs)
    inputs = normal(17, 9), normal(9, 20)
    for backend in "cpu", "cuda":
        kernels = Compiled(lower(of_kernels, *inputs), backend, threads=2).kernels
        yield f"{backend}_kernels", kernels, inputs, [jax.jit(of_kernels)(*inputs)]
    proto = model("""(float[n, 3] x, bool c) => (y) <float[3] b = {1, -2, 0.5}> {
      s = Add(x, b)
      y = If(c) <then_branch = a () => (p) { p = Softmax<axis=0>(s) }, else_branch = b () => (q) { q = Relu(s) }> }""")
    yield "onnx", tg.load(proto), (x, np.array(True)), by_runtime(proto, x, np.array(True))
    layers = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.GELU(), torch.nn.LayerNorm(5))
    yield "aten", tg.load(exported(layers, torch.from_numpy(x))), (x,), [layers(torch.from_numpy(x)).detach()]


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"version_{VERSION}")
    folder.mkdir(exist_ok=True)
    for name, module, inputs, results in programs():
        if not (path := folder / f"{name}.tg").exists():
            Reproducer(module, inputs).write(path, None)
            np.savez(path.with_suffix(".npz"), *map(np.asarray, results))
