"""The simplifier's rules."""

import contextlib
import itertools

import numpy as np
import pytest
from support import EXAMPLES, Compiled, assert_close, run_with_xla

import tensorglass as tg
from tensorglass.explore.samples import random_inputs
from tensorglass.matching.rewriting import rewrite
from tensorglass.passes.rules import lowering, simplify


def checked(text):
    return tg.check(tg.parse(text))


ONES = "%one: f32 = constant(1) %ones: f32[2, 3] = broadcast(%one)"
LONG = "%b: f32[2, 2, 3] = broadcast(%x, dimensions=[1, 2]) %a: f32[12] = reshape(%b) %zero = constant(0.0)"
PIECES = "%a = slice(%x, slice=[[0, 2, 1], [0, 2, 1]]) %b = slice(%x, slice=[[0, 2, 1], [2, 3, 1]])"
UPDATE = f"""{PIECES} %y = scatter(%x, %at, %a, to_apply=@add,
    update_window_dims=[0, 1], scatter_dims_to_operand_dims=[1], index_vector_dim=0)"""
FEATURES = "%a: f32[1, 2, 3] = reshape(%x) %w: f32[8, 2, 1] = iota(iota_dimension=0)"
TURNED = "%a = transpose(%x, dimensions=[1, 0])"
SPREAD = (
    '%a: f32[1, 2, 3] = reshape(%x) %y = convolution(%a, %a, dim_labels="bf0_oi0->bf0", window={size=[3], pad=[[1, 2]]'
)
WIDE = "%b: f32[2, 55, 3] = broadcast(%x, dimensions=[0, 2]) %a: f32[330] = reshape(%b)"
CASES = {
    "forget_how_empty_was_made": "%a = slice(%x, slice=[[0, 0, 1], [0, 3, 1]]) %y = negate(%a)",
    "fold_constants": "%a = constant([1.0, 2.0]) %y = multiply(%a, %a)",
    "repeat_uniform_constant": "%y = constant([2.0, 2.0])",
    "take_from_constant_tuple": "%a: (f32, s32) = constant((1, 2)) %y = get-tuple-element(%a, index=1)",
    "drop_identity_operand": f"{ONES} %y = multiply(%ones, %x)",
    "drop_right_identity": f"{ONES} %y = divide(%x, %ones)",
    "decide_select": f"{ONES} %no = constant(false) %y = select(%no, %ones, %x)",
    "keep_a_running_total": f"{LONG} %y = reduce-window(%a, %zero, window={{size=[12], pad=[[0, 11]]}}, to_apply=@add)",
    "update_one_slice": f"%at = constant([1]) {UPDATE}",
    "choose_among_slices": f"{PIECES} %y = concatenate(%b, %a, dimensions=[1])",
    "put_features_last": f'{FEATURES} %y = convolution(%a, %w, window={{size=[1]}}, dim_labels="bf0_oi0->bf0")',
    "sink_transpose": f"{TURNED} %r = ops.sum(%x, axis=[1]) "
    "%b: f32[3, 2] = broadcast(%r, dimensions=[1]) %y = add(%a, %b)",
    "sink_reshaped_transpose": f"{TURNED} %b: f32[6] = reshape(%a) %y = abs(%b)",
    "reduce_before_transposing": f"{TURNED} %y = ops.sum(%a, axis=[0])",
    "skip_the_holes": f"{SPREAD}, lhs_dilate=[2]}})",
    "choose_among_the_best_groups": f"{WIDE} %y = topk(%a, k=3, largest=false)",
    "take_from_tuple": "%a = tuple(%x) %y = get-tuple-element(%a, index=0)",
    "drop_met_requirement": '%yes = constant(true) %y = require(%x, %yes, complaint="no")',
    "write_settled_size": "%y = size(value=3)",
    "drop_idle_conversion": "%y: f32[2, 3] = convert(%x)",
    "compute_before_broadcasting": "%a: f32[2, 4, 3] = broadcast(%x, dimensions=[0, 2]) %y = abs(%a)",
    "drop_idle_move": "%y = slice(%x, slice=[[0, 2, 1], [0, 3, 1]])",
    "drop_idle_pad": f"{ONES} %y = pad(%x, %one, padding=[[0, 0, 0], [0, 0, 0]])",
    "reshape_where_order_stays": "%y: f32[2, 1, 3] = broadcast(%x, dimensions=[0, 2])",
    "merge_reshapes": "%a: f32[6] = reshape(%x) %y: f32[3, 2] = reshape(%a)",
    "merge_transposes": "%a = transpose(%x, dimensions=[1, 0]) %y = transpose(%a, dimensions=[1, 0])",
    "merge_broadcasts": "%a: f32[3, 2, 2] = broadcast(%x, dimensions=[2, 0]) "
    "%y: f32[2, 3, 5, 2] = broadcast(%a, dimensions=[1, 0, 3])",
    "move_repeated_scalar": f"{ONES} %y: f32[6] = reshape(%ones)",
    "pad_before_convolving": "%a: f32[1, 2, 3] = reshape(%x) "
    '%y = convolution(%a, %a, window={size=[3], pad=[[2, 1]], lhs_dilate=[2]}, dim_labels="bf0_oi0->bf0")',
}


NEAR_MISSES = {
    "forget_how_empty_was_made": "%a = constant(1.0) %y: f32[0] = broadcast(%a)",
    "fold_constants": "%a = constant([1.0, 2.0]) %y: f32[9, 2] = broadcast(%a, dimensions=[1])",
    "repeat_uniform_constant": "%y = constant([0.0, -0.0])",
    "take_from_constant_tuple": "%a: (f32[9], s32) = constant((..., 2)) %y = get-tuple-element(%a, index=0)",
    "drop_identity_operand": "%y = ops.add(%x, 0.0)",
    "drop_right_identity": "%y = ops.subtract(%x, -0.0)",
    "decide_select": f'{ONES} %which = compare(%x, %ones, direction="LT") %y = select(%which, %ones, %x)',
    "keep_a_running_total": f"{LONG} %y = reduce-window(%a, %zero, window={{size=[12], pad=[[5, 6]]}}, to_apply=@add)",
    "update_one_slice": f"%at = constant([2]) {UPDATE}",
    "choose_among_slices": f"{PIECES} %y = concatenate(%b, %x, dimensions=[1])",
    "put_features_last": f'{FEATURES} %y = convolution(%a, %w, window={{size=[1]}}, dim_labels="bf0_oi0->b0f")',
    "sink_transpose": f"{TURNED} %b: f32[3, 2] = reshape(%x) %y = add(%a, %b)",
    "sink_reshaped_transpose": f"{TURNED} %b: f32[2, 3] = reshape(%a) %y = add(%b, %x)",
    "reduce_before_transposing": "%y = ops.sum(%x, axis=[0])",
    "skip_the_holes": f"{SPREAD}, lhs_dilate=[4]}})",
    "choose_among_the_best_groups": f"{WIDE} %y = topk(%a, k=30)",
    "take_from_tuple": "%a = topk(%x, k=1) %y = get-tuple-element(%a, index=0)",
    "drop_met_requirement": '%no = constant(false) %y = require(%x, %no, complaint="no")',
    "write_settled_size": "%y = size(value=n)",
    "drop_idle_conversion": "%y: s32[2, 3] = bitcast-convert(%x)",
    "compute_before_broadcasting": "%a: f32[2, 2, 3] = broadcast(%x, dimensions=[0, 2]) "
    "%b: f32[2, 2, 3] = broadcast(%x, dimensions=[1, 2]) %y = add(%a, %b)",
    "drop_idle_move": "%y: f32[3, 2] = reshape(%x)",
    "drop_idle_pad": f"{ONES} %y = pad(%x, %one, padding=[[1, -1, 0], [0, 0, 0]])",
    "reshape_where_order_stays": "%y = transpose(%x, dimensions=[1, 0])",
    "merge_reshapes": "%a = transpose(%x, dimensions=[1, 0]) %y: f32[6] = reshape(%a)",
    "merge_transposes": "%a: f32[3, 2] = reshape(%x) %y = transpose(%a, dimensions=[1, 0])",
    "merge_broadcasts": "%a: f32[6] = reshape(%x) %y: f32[6, 2] = broadcast(%a, dimensions=[0])",
    "move_repeated_scalar": "%a: f32[2, 2, 3] = broadcast(%x, dimensions=[1, 2]) %y: f32[12] = reshape(%a)",
    "pad_before_convolving": "%a: f32[1, 2, 3] = reshape(%x) "
    '%y = convolution(%a, %a, window={size=[3]}, dim_labels="bf0_oi0->bf0")',
}


def program(body):
    return checked(
        f"def @add(%a: f32, %b: f32) {{ %c = add(%a, %b) return %c }} def @main(%x: f32[2, 3]) {{ {body} return %y }}"
    )


@pytest.mark.parametrize("simplifier", lowering.RULES, ids=lambda x: x.name)
def test_each_rule_keeps_its_label_and_knows_when_not_to_fire(simplifier):
    assert tg.check_rule(simplifier, program(CASES[simplifier.name]))
    assert tg.rewrite(program(NEAR_MISSES[simplifier.name]), simplifier).counts == {simplifier.name: 0}


@pytest.mark.parametrize("dtype", ["pred", "s8", "u64", "f16", "f64", "c64"])
def test_identities_hold_on_every_kind_of_dtype(dtype):
    ops, numbers = ("add", "multiply", "maximum", "minimum"), ("0", "1", "-0.0", "-inf", "-128")
    texts = [f"def @main(%x: {dtype}[3]) {{ %y = ops.{op}(%x, {n}) return %y }}" for op in ops for n in numbers]
    modules = []
    for text in texts:
        with contextlib.suppress(tg.Error):  # the number is not one of this dtype
            modules.append(checked(text))
    verdict = tg.check_rule(simplify.drop_identity_operand, *modules)
    assert (
        verdict
        if dtype != "c64"
        else "refuses: an infinite part" in tg.explain(simplify.drop_identity_operand, modules[6])
    )


def test_our_rules_keep_a_real_dump_right():
    module = tg.load(EXAMPLES / "convnet_gradient.hlo")
    rewritten, compilation = tg.rewrite(module), Compiled(module)
    inputs = random_inputs(compilation.signature).arguments
    assert sum(rewritten.counts.values()) > 2
    assert_close(run_with_xla(rewritten.module.hlo(), *inputs), run_with_xla(module.hlo(), *inputs))


def test_the_order_of_rules_does_not_matter():
    module = checked("""def @main(%x: s32[2]) {
      %one = constant([1, 1]) %zero = constant([0, 0]) %same: s32[2] = reshape(%x)
      %scale = divide(%one, %one) %scaled = multiply(%same, %scale) %y = add(%scaled, %zero) return %y }""")
    names = (
        "fold_constants",
        "repeat_uniform_constant",
        "drop_identity_operand",
        "drop_right_identity",
        "drop_idle_move",
    )
    for rules in itertools.permutations(x for x in lowering.RULES if x.name in names):
        assert rewrite(module, rules)[0].entry.result.op == "parameter"


def test_equal_nodes_and_functions_are_shared():
    text = """def @f(%a: f32, %b: f32) { %c = add(%a, %b) return %c }
    def @g(%p: f32, %q: f32) { %r = add(%p, %q) return %r }
    def @main(%x: f32[9]) {
      %zero = constant(0.0) %also = constant(0.0) %other = constant(-0.0)
      %a = reduce(%x, %zero, dimensions=[0], to_apply=@f)
      %b = reduce(%x, %also, dimensions=[0], to_apply=@g)
      %c = reduce(%x, %other, dimensions=[0], to_apply=@g) return %a, %b, %c }"""
    module = Compiled(tg.parse(text)).simplified
    a, b, c = module.entry.result.operands
    assert (a is b, b is c, len(module.functions)) == (True, False, 2)


def test_folding_never_expands_a_constant():
    text = """def @main() {
      %a = constant([1.0, 2.0]) %b: f32[900, 2] = broadcast(%a, dimensions=[1])
      %y = exponential(%b) return %y }"""
    result = Compiled(tg.parse(text)).simplified.entry.result
    assert result.op == "broadcast"
    np.testing.assert_allclose(result.operands[0].attributes["value"], np.exp([1, 2]), 1e-6)
