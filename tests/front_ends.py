"""A small program from each front end. Their stages are pinned in `compiler/golden/`, and their views tested."""

import numpy as np
import onnx
from onnx_support import floats, model
from support import EXAMPLES

import tensorglass as tg
from tensorglass import ops

LOOP = """HloModule loop
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT sum = f32[] add(a, b) }
scaled { v = f32[32,64]{1,0} parameter(0)  one = f32[] constant(1)
  ones = f32[32,64]{1,0} broadcast(one), dimensions={}  ROOT same = f32[32,64]{1,0} multiply(v, ones) }
test { s = (s32[], f32[32,64], f32[64,64]) parameter(0)  i = s32[] get-tuple-element(s), index=0
  end = s32[] constant(3)  ROOT go = pred[] compare(i, end), direction=LT }
step { s = (s32[], f32[32,64], f32[64,64]) parameter(0)  i = s32[] get-tuple-element(s), index=0
  h = f32[32,64] get-tuple-element(s), index=1  w = f32[64,64] get-tuple-element(s), index=2
  bent = f32[64,64] tanh(w)  product = f32[32,64] dot(h, bent), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  kept = f32[32,64] call(product), to_apply=scaled  one = s32[] constant(1)  next = s32[] add(i, one)
  ROOT state = (s32[], f32[32,64], f32[64,64]) tuple(next, kept, w) }
ENTRY main { x = f32[32,64] parameter(0)  w = f32[64,64] parameter(1)  zero = s32[] constant(0)
  start = (s32[], f32[32,64], f32[64,64]) tuple(zero, x, w)
  loop = (s32[], f32[32,64], f32[64,64]) while(start), condition=test, body=step
  h = f32[32,64] get-tuple-element(loop), index=1  nothing = f32[] constant(0)
  ROOT totals = f32[32] reduce(h, nothing), dimensions={1}, to_apply=add }"""


def language():
    return tg.parse((EXAMPLES / "softmax.tg").read_text())


def hlo():
    return tg.parse(LOOP)


def _with_weights(text, **shapes):
    proto = model(text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(floats(*x), name) for name, x in shapes.items())
    return tg.load(proto)


def onnx_encoder():
    text = """(float[n, 32] x) => (y) {
      p = MatMul(x, w)  h = Add(p, b)  normal = LayerNormalization(h, b, b)  same = Identity(normal)  y = Softmax(same)
    }"""
    return _with_weights(text, w=(32, 80), b=(80,))


def onnx_image():
    text = """(float[1, 8, 6, 6] x) => (y) {
      c = Conv<pads = [1, 1, 1, 1]>(x, w)  r = Relu(c)  y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    }"""
    return _with_weights(text, w=(16, 8, 3, 3))


def aten():
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(16, 72), torch.nn.ReLU(), torch.nn.RMSNorm(72))
    return tg.load(torch.export.export(layers, (torch.ones(32, 16),)))


def tensor():
    x = tg.Tensor(np.ones((32, 48), np.float32))
    return (ops.softmax(x.T * 2) - x.var(axis=0, keepdims=True).T).module()


PROGRAMS = {program.__name__: program for program in (language, hlo, onnx_encoder, onnx_image, aten, tensor)}
