"""HLO survives reading and writing, also by way of `.tg`. XLA's own parser is the judge."""

import re

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from jaxlib import _hlo

import tensorglass as tg

ADD = "add {\n a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b)\n}\n"


def entry(*lines, before="", header="HloModule m"):
    return f"{header}\n{before}ENTRY e {{\n  " + "\n  ".join(lines) + "\n}\n"


def constants(*texts):
    return entry(*(f"c{number} = {text.replace(' ', ' constant(', 1)})" for number, text in enumerate(texts)))


X = "x = f32[4,2] parameter(0)"
MODULES = {
    "no header": ADD,
    "no entry": f"HloModule m, entry_computation_layout={{(f32[], f32[])->f32[]}}\n{ADD}",
    "one line": "HloModule m, is_scheduled=true main { x = f32[] parameter(0), sharding={replicated}"
    " ROOT y = f32[] abs(x) }",
    "colons": "HloModule m.1:\nENTRY %e.2 (x: f32[], y: (s32[], token[])) -> f32[] {\n"
    "%y = (s32[], token[]) parameter(1)\n ROOT %x = f32[] parameter(0)\n}",
    "names like keywords": entry("%ROOT = f32[] parameter(0)", "ROOT.1 = f32[] abs(%ROOT)"),
    "types left out": entry(X, "y = add(x, x)", "z = transpose(y), dimensions={1,0}", "t = tuple(y, z)"),
    "operand types": entry(
        X, "t = (f32[4,2]) tuple(f32[4,2]{1,0} %x)", "y = f32[4,2] get-tuple-element((f32[4,2]) t), index=0"
    ),
    "nested instructions": entry(
        X, "y = f32[4,2] add(abs(abs(x)), f32[4,2] negate(x))", "z = tuple(f32[] constant(1))"
    ),
    "nested computations": entry(
        X,
        "z = f32[] constant(0)",
        "r = f32[] reduce(x, z), dimensions={0,1}, to_apply={ a = f32[] parameter(0) b = f32[] parameter(1)",
        "  ROOT c = f32[] add(a, b) }",
        "i = s32[] constant(1)",
        "s = f32[] conditional(i, r, r), branch_computations={{ p = f32[] parameter(0) }, { q = f32[] parameter(0) }}",
    ),
    "comments": "// HloModule no\n/* a } */ HloModule /* b */ m // c\nENTRY /* d */ e { // e {\n"
    'x /* = */ = f32[/*f*/4,2]{/*g*/0,1} parameter(0) // h\n , metadata={op_name="//" // don\'t }\n op_type="/*"}\n'
    "y = (f32[4,2], /*index=1*/f32[4,2]) tuple /* i */ (x, /*index=1*/x) } // j",
    "layouts": entry(
        "a = bf16[8,128]{1,0:T(8,128)(2,1)S(1)} parameter(0)",
        "b = s4[8,2]{0,1:T(4,2)L(16)E(4)} parameter(1)",
        "c = f32[]{:T(256)} parameter(2)",
        "d = f32[8]{0:M(8)} parameter(3)",
        "e = f32 [8, 2] { 1, 0 : SC(0:2,4) } parameter(4)",
    ),
    "dynamic sizes": entry(
        "x = f32[<=8,?] parameter(0)", "n = s32[] get-dimension-size(x), dimensions={0}", "c = s32[<=2] constant({1,2})"
    ),
    "buffers": entry(
        X, 'b = b(f32[4,2]{1,0}) custom-call(x), custom_call_target="Pin"', "t = (b(f32[4,2]{1,0})) tuple(b)"
    ),
    "numbers": constants(
        "f32[6] {-0.0, 1e-45, -inf, 3.4e38, -.5, 5.}",
        "f64[3] {nan, -nan, nan(0x1)}",
        "f16[2] {nan(0x3ff), 65504}",
        "bf16[] -nan(0x7)",
        "u64[2] {18446744073709551615, -2}",
        "s64[] -9223372036854775808",
        "pred[3] {true, 0, 2}",
        "c64[2] {(1, -2.5), (nan, inf)}",
        "c128[] (0.1, -0.0)",
    ),
    "small dtypes": constants(
        "s4[2] {-8, 7}",
        "u2[] 3",
        "s1[] -1",
        "f8e4m3fn[3] {448, nan, -nan}",
        "f8e5m2[3] {inf, nan, 1.5e-5}",
        "f8e4m3fnuz[2] {nan, 240}",
        "f8e4m3b11fnuz[] 0.1",
        "f8e3m4[] nan(0x3)",
        "f8e8m0fnu[2] {0.25, nan}",
        "f4e2m1fn[2] {-6, 0.5}",
    ),
    "shapes of constants": constants(
        "f32[0] {}", "f32[2,0] { {}, {} }", "s32[0,3] {}", "s32[1,2]{0,1} { /*i0=0*/ {1, 2} }", "() ()"
    ),
    "tuple constants": entry("t = (f32[], (s32[2], c64[]), ()) constant((1, ({2, 3}, (4, 5)), ()))"),
    "elided": entry("c = f32[100,100] constant({...})"),
    "shardings and friends": entry(
        X + ", sharding={devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}, parameter_replication={true}",
        'y = f32[4,2] abs(x), frontend_attributes={a="b`",c={"d":[1]}}, statistics={visualizing_index=0,s=1.5}',
        'z = f32[4,2] exponential(x), result_accuracy={mode=highest}, control-predecessors={y}, origin={{"z"}}',
        'w = f32[4,2] abs(z), backend_config="{\\"a\\":\\n\\"\\303\\251\\"}", metadata={op_name=\'it\\\'s }\'}',
        'v = f32[4,2] domain(w), domain={kind="sharding", entry={maximal device=0}, exit={replicated}}',
        'u = f32[4,2] abs(v), backend_config={\n "a": "}",\n "b": [1, 2]\n}',
    ),
    "aliasing": entry(
        X,
        "ROOT t = (f32[4,2]) tuple(x)",
        "late = f32[4,2] abs(x)",
        header="HloModule m, input_output_alias={ {0}: (0, {}, may-alias) }, is_scheduled=true,\n"
        ' replica_count=2, allow_spmd_sharding_propagation_to_output={true}, frontend_attributes={a="b"}',
    ),
    "collectives": entry(
        X,
        "a = f32[4,2] all-reduce(x), replica_groups={{0,1},{2,3}}, to_apply=add, channel_id=1,"
        " use_global_device_ids=true",
        "b = f32[8,2] all-gather(a), replica_groups=[2,2]<=[4], dimensions={0}",
        "c = f32[8,2] collective-permute(b), source_target_pairs={{0,1},{1,0}}",
        "t = token[] after-all()",
        'o = token[] outfeed(c, t), outfeed_shape=f32[8,2]{1,0}, outfeed_config="x"',
        before=ADD,
    ),
    "async": entry(
        X,
        's = ((f32[4,2]), f32[4,2], s32[]) custom-call-start(x), custom_call_target="f", async_execution_thread="t"',
        "u = ((f32[4,2]), f32[4,2], s32[]) custom-call-update(s)",
        "d = f32[4,2] custom-call-done(u)",
        "p = f32[] constant(1)",
        "long = ((f32[], f32[]), f32[]) async-start(p, p), calls=add",
        "done = f32[] async-done(long)",
        before=ADD,
    ),
    "custom calls": entry(
        X,
        'a = f32[] custom-call(x), custom_call_target="f", literal=s32[2]{0} {1, 2}, api_version=API_VERSION_TYPED_FFI',
        'b = f32[] custom-call(), custom_call_target="g", literal=(f32[] 1, pred[] true), called_computations={add}',
        'c = f32[4,2] custom-call(x), custom_call_target="h", operand_layout_constraints={f32[4,2]{0,1}},',
        "  output_to_operand_aliasing={{}: (0, {})}, window={size=1x2}, dim_labels=b01f_01io->b01f, literal=f32[] 0.5",
        before=ADD,
    ),
    "order and threads": entry(X, before=ADD.replace("add {", "z {") + ADD[:-1] + ', execution_thread="t"\n')
    + ADD.replace("add {", "after {"),
    "windows and slices": entry(
        X,
        "z = f32[] constant(0)",
        "w = f32[3,2] reduce-window(x, z), window={size=2x1 stride=1x1 pad=0_0x0_0 rhs_reversal=1x0}, to_apply=add",
        "s = f32[2,0] slice(x), slice={[0:4:2], [ 1 : 1 ]}",
        "p = f32[7,1] pad(x, z), padding=0_0_1x-1_0_0",
        "q = f32[] slice(z), slice={}",
        "r = f32[] reduce-window(z, z), to_apply=add",
        before=ADD,
    ),
}


def as_xla_prints(text):
    options = _hlo.HloPrintOptions()
    options.print_large_constants = "{...}" not in text
    return _hlo.hlo_module_from_text(text).to_string(options)


def assert_survives(text):
    module, expected = tg.parse(text), as_xla_prints(text)
    assert as_xla_prints(module.hlo()) == expected
    assert as_xla_prints(tg.parse(module.text(constants=True)).hlo()) == expected


@pytest.mark.parametrize("name", MODULES)
def test_each_corner_of_the_grammar(name):
    assert_survives(MODULES[name])
    assert_survives(re.sub(r"-0\b(?!\.)", "-0.0", as_xla_prints(MODULES[name])))  # XLA misreads its own -0


def test_real_dumps_before_and_after_optimisation():
    function, arguments = models.transformer_step(batch=2, length=8, width=16, layers=1, vocabulary=20)
    lowered = jax.jit(function).lower(*arguments)
    for text in lowered.as_text("hlo", debug_info=True), lowered.compile().as_text():
        assert_survives(text)
        assert tg.check(tg.parse(text))


def test_each_node_is_placed_at_its_op():
    text = jax.jit(lambda x: jnp.sort(jnp.sin(jnp.sin(x)) * 2)).lower(np.ones(3)).compile().as_text()
    for node in (node for function in tg.parse(text).functions.values() for node in function.nodes):
        assert text.split("\n")[node.location.line - 1][node.location.column - 1 :].startswith(f"{node.op}(")


def test_ops_and_attributes_that_nobody_has_seen():
    line = '%y = f32[4,2] frobnicate(%x), level={1,(2)}[3], to_apply=%add, mood="}"'
    module = tg.parse(tg.parse(entry(X, line, before=ADD)).text())
    assert line in tg.check(module).hlo()


def test_minus_zero_is_negative():
    module = tg.parse(constants("f32[2] {-0, 0}"))
    assert np.signbit(module.entry.result.attributes["value"]).tolist() == [True, False]
    assert "{-0.0, 0.0}" in module.hlo()
