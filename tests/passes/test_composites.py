"""Composites: made by importers, recognised where they are written out, and decomposed or scheduled whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx_support import assert_agrees, floats, model
from support import Compiled, assert_close, assert_identical, command, lower, normal, run_with_xla

import tensorglass as tg
from tensorglass import compiler
from tensorglass.codegen.cpu.backend import Cpu
from tensorglass.ir.dtypes import Kind
from tensorglass.primitives import OPS
from tensorglass.primitives.attributes import Attribute, Form
from tensorglass.primitives.op import Category
from tensorglass.tracing.composites.definition import composite
from tensorglass.tracing.library import linalg

X = normal(6, 6, 40)


def composites_in(module):
    found = (node for node in module.entry.nodes if OPS[node.op].decompose)
    return [(node.op, *(x for name, x in node.attributes.items() if name != "written")) for node in found]


def centred(x, axis=-1):
    return x - x.mean(axis, keepdims=True)


def mean_square(x, axis=-1):
    return (x * x).mean(axis, keepdims=True)


WRITTEN_OUT = {
    "softmax": (jax.nn.softmax, ("softmax", (2,))),
    "softmax down the columns": (lambda x: jax.nn.softmax(x, 0), ("softmax", (0,))),
    "softmax over two axes": (lambda x: jax.nn.softmax(x, (0, 2)), ("softmax", (0, 2))),
    "log-softmax": (jax.nn.log_softmax, ("log-softmax", (2,))),
    "layer norm": (lambda x: centred(x) / jnp.sqrt(mean_square(centred(x)) + 1e-5), ("layer-norm", (2,), 1e-5)),
    "with rsqrt": (lambda x: jax.lax.rsqrt(0.25 + x.var(1, keepdims=True)) * centred(x, 1), ("layer-norm", (1,), 0.25)),
    "RMS norm": (lambda x: x * (1 / jnp.sqrt(mean_square(x) + 1e-6)), ("rms-norm", (2,), 1e-6)),
    "centred another way": (lambda x: (c := centred(x, 0)) / jnp.sqrt(mean_square(c) + 1), ("rms-norm", (2,), 1)),
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_a_written_out_form_is_recognised_and_means_the_same(name):
    function, expected = WRITTEN_OUT[name]
    compilation = Compiled(lower(function, X))
    assert composites_in(compilation.simplified) == [expected]
    assert composites_in(compilation.lowered) == []

    # The composite's own decomposition agrees, and not only the nodes that it kept.
    op, dimensions, *epsilon = expected
    node = next(node for node in compilation.simplified.entry.nodes if node.op == op)
    given = X if node.operands[0].op == "parameter" else np.asarray(centred(X, 0))
    attributes = ", ".join([f"dimensions={list(dimensions)}", *(f"epsilon={float(x)}" for x in epsilon)])
    alone = tg.parse(f"def @main(%x: f32[6, 6, 40]) {{ %y = {op}(%x, {attributes}) return %y }}")
    for backend in "cpu", "interpreter":
        assert_close(tg.compile(alone, backend)(given), function(X))


def weights(x, axis=-1):
    return jnp.exp(x - x.max(axis, keepdims=True))


NEAR_MISSES = {
    "sums over another axis": lambda x: weights(x) / weights(x).sum(0, keepdims=True),
    "spreads the sums the wrong way": lambda x: weights(x) / weights(x).sum(-1).T[..., None],
    "subtracts the minimum": lambda x: (e := jnp.exp(x - x.min(-1, keepdims=True))) / e.sum(-1, keepdims=True),
    "subtracts another's maximum": lambda x: (e := jnp.exp(x - (2 * x).max(-1, keepdims=True))) / e.sum(-1)[..., None],
    "needs the weights too": lambda x: (weights(x) / weights(x).sum(-1, keepdims=True), weights(x)),
    "divides by one less": lambda x: x / jnp.sqrt((x * x).sum(-1, keepdims=True) / 39 + 1e-5),
    "multiplies by the root": lambda x: x * jnp.sqrt(mean_square(x) + 1e-5),
    "takes cubes": lambda x: x / jnp.sqrt((x * x * x).mean(-1, keepdims=True) + 1e-5),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_as_it_is(name):
    assert composites_in(Compiled(lower(NEAR_MISSES[name], X)).simplified) == []


def test_recognising_changes_no_kernel(monkeypatch):
    module = lower(lambda x: jax.nn.softmax(WRITTEN_OUT["layer norm"][0](x)), X)
    recognised = Compiled(module)
    assert len(composites_in(recognised.simplified)) == 2 and recognised.kernels
    monkeypatch.setitem(compiler.PIPELINE, "simplified", compiler.PIPELINE["simplified"][:-1])
    assert Compiled(module).kernels == recognised.kernels


def test_the_text_of_a_recognised_composite_is_read_back_and_run():
    text = Compiled(lower(jax.nn.softmax, X)).simplified.text()
    assert "written=@softmax" in text
    assert_identical(tg.compile(tg.parse(text))(X), tg.compile(lower(jax.nn.softmax, X))(X))


ONNX_NORM = """(float[n, m] x) => (y) <float two = {2}, float tiny = {0.00001}, int64[1] last = {-1}> {
  mean = ReduceMean(x, last)  c = Sub(x, mean)  squares = Pow(c, two)  variance = ReduceMean(squares, last)
  safe = Add(variance, tiny)  deviation = Sqrt(safe)  normal = Div(c, deviation)  y = LogSoftmax(normal)
}"""


def test_a_model_has_composites_of_both_kinds_at_symbolic_sizes():
    compilation = Compiled(tg.load(model(ONNX_NORM)))
    assert composites_in(compilation.inlined) == [("log-softmax", (1,))]
    assert composites_in(compilation.simplified) == [("layer-norm", (1,), 1e-5), ("log-softmax", (1,))]
    assert_agrees(model(ONNX_NORM), [floats(3, 17)])


def test_a_users_rule_sees_inside_a_composite():
    flat = tg.rule("exponential($x)", "exact")(lambda x: x * 0 + 1)
    program = tg.compile(tg.load(model("(float[2, 4] x) => (y) { y = Softmax(x) }")), rules=[flat])
    assert_identical(program(floats(2, 4)), np.full((2, 4), 0.25, np.float32))


def test_a_stage_with_composites_is_still_hlo_for_xla(tmp_path):
    tg.save(tg.load(model("(float[6, 6, 40] x) => (y) { y = Softmax(x) }")), tmp_path / "model.tg")
    text = command("show", tmp_path / "model.tg", "--stage", "simplified", "--format", "hlo").stdout
    assert_close(run_with_xla(text, X)[0], jax.nn.softmax(X))


@pytest.fixture
def registry():
    """Ops that a test defines are forgotten after it."""
    before = set(OPS)
    yield
    for name in set(OPS) - before:
        del OPS[name]


def test_a_composite_may_have_several_operands_and_other_composites_inside(registry, backend):
    @composite("attend", "softmax(q k * scale) v.", arity=3, attributes={"scale": Attribute(Form.NUMBER)})
    def _attend(ctx, q, k, v):
        scores = linalg.matmul(q, k) * ctx["scale"]
        return linalg.matmul(scores.primitive("softmax", dimensions=(1,)), v)

    module = tg.parse("""def @main(%q: f32[n, 8], %k: f32[8, m], %v: f32[m, 4]) {
      %y = attend(%q, %k, %v, scale=0.5) return %y }""")
    q, k, v = normal(5, 8), normal(8, 7), normal(7, 4)
    assert_close(tg.compile(module, backend)(q, k, v), jax.nn.softmax(q @ k / 2) @ v)
    assert composites_in(Compiled(module).simplified) == [("attend", 0.5)]
    assert tg.stats(module, sizes={"n": 5, "m": 7}).flops > 2 * 5 * 7 * (8 + 4)


def test_a_composite_refuses_other_kinds_than_its_own(registry):
    composite("halve", "x / 2.", arity=1, kinds=Kind.FLOAT)(lambda ctx, x: x / 2)
    with pytest.raises(tg.Error, match="s32"):
        tg.check(tg.parse("def @main(%x: s32[4]) { %y = halve(%x) return %y }"))


def test_a_back_end_schedules_a_composite_whole_or_decomposes_it(registry, monkeypatch):
    def element(scope, index):
        return scope.read(0, index).to(scope.node.dtype) * scope.read(1, index[:1])

    @composite("dequantize", "Codes times the scale of their row.", Category.ELEMENTWISE, arity=2, element=element)
    def _dequantize(ctx, codes, scales):
        return codes.to(scales.dtype) * scales.unsqueeze(1)

    module = tg.parse("def @main(%c: s8[4, 32], %s: f32[4]) { %y = dequantize(%c, %s) return %y }")
    codes, scales = np.arange(128, dtype=np.int8).reshape(4, 32), normal(4)
    whole = Compiled(module)
    assert "dequantize" in whole.fused.text()
    monkeypatch.setattr(Cpu, "keeps_whole", lambda self, node: False)
    decomposed = Compiled(module)
    assert "dequantize" not in decomposed.fused.text()
    for program in whole.native, decomposed.native, whole.interpreted:
        assert_identical(program(codes, scales), codes * scales[:, None])
