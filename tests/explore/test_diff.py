"""`diff` reports each change once, where it was made, and nothing for names, metadata or order."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from random_programs import SMALL, Generator
from support import EXAMPLES, Compiled, command

import tensorglass as tg
from tensorglass.ir.attributes import renaming
from tensorglass.ir.nodes import Node, post_order

LAYER = """HloModule layer

sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}

ENTRY main {
  x = f32[4,4] parameter(0)
  w = f32[4,4] parameter(1)
  product = f32[4,4] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  half = f32[] constant(0.5)
  halves = f32[4,4] broadcast(half), dimensions={}
  scaled = f32[4,4] multiply(product, halves)
  active = f32[4,4] tanh(scaled)
  shifted = f32[4,4] subtract(active, x)
  zero = f32[] constant(0)
  ROOT total = f32[4] reduce(shifted, zero), dimensions={1}, to_apply=sum
}
"""
LISTS = (EXAMPLES / "lists.tg").read_text()


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edited(text, old, new):
    assert old in text
    return text.replace(old, new)


def entries(before, after):
    found = tg.diff(tg.parse(before), tg.parse(after))
    return [(x.kind, (x.after or x.before) and (x.after or x.before).name, x.description) for x in found]


def compare_files(before, after, *options):
    Path("a.txt").write_text(before, encoding="utf-8")
    Path("b.txt").write_text(after, encoding="utf-8")
    return command("diff", "a.txt", "b.txt", *options)


def test_names_make_no_difference():
    assert entries(LAYER, re.sub(r"\b(layer|sum|main|a|x|product|active|total)\b", r"\1_2", LAYER)) == []


def test_metadata_makes_no_difference_not_even_on_parameters():
    assert entries(LAYER, re.sub(r"( = .*)", r'\1, metadata={op_name="f" source_line=3}', LAYER)) == []


def test_the_format_makes_no_difference():
    module = tg.load(EXAMPLES / "convnet_gradient.hlo")
    assert tg.diff(module, tg.parse(module.text(constants=True))) == []


def test_defaults_usual_layouts_and_unused_functions_make_no_difference():
    after = edited(LAYER, "lhs_contracting", "lhs_batch_dims={}, lhs_contracting").replace("f32[4,4]", "f32[4,4]{1,0}")
    assert entries(LAYER, edited(after, "ENTRY", "unused {\n  ROOT p = s32[] parameter(0)\n}\nENTRY")) == []


@pytest.mark.parametrize(
    ("old", "new", "node", "description"),
    [
        ("tanh(", "exponential(", "active", "op: tanh -> exponential"),
        ("constant(0.5)", "constant(0.25)", "half", "value: 0.5 -> 0.25"),
        ("constant(0)", "constant(-0)", "zero", "value: 0.0 -> -0.0"),
        ("rhs_contracting_dims={0}", "rhs_contracting_dims={1}", "product", "rhs_contracting_dims: [0] -> [1]"),
        ("subtract(active, x)", "subtract(active, w)", "shifted", "operand 1: %x -> %w"),
        ("subtract(active, x)", "subtract(x, active)", "shifted", "operand 0: %active -> %x; operand 1: %x -> %active"),
        ("active = f32[4,4]", "active = f32[4,4]{0,1}", "active", "type: f32[4, 4] -> f32[4, 4]{0,1}"),
        ("tanh(scaled)", "tanh(scaled), sharding={replicated}", "active", "sharding: none -> `{replicated}`"),
        ("add(a, b)", "maximum(a, b)", "c", "op: add -> maximum"),
        ("HloModule layer", "HloModule layer, num_partitions=2", None, "num_partitions: none -> `2`"),
    ],
)
def test_one_change_is_one_entry(old, new, node, description):
    assert entries(LAYER, edited(LAYER, old, new)) == [("changed", node, description)]


def test_a_type_that_only_follows_from_another_is_no_entry():
    text = "def @main(%x: f32[4]) { %a = negate(%x) %b = abs(%a) %c = add(%a, %b) return %c }"
    assert entries(text, edited(text, "4", "8")) == [("changed", "x", "type: f32[4] -> f32[8]")]


def test_insertions_and_removals():
    more = edited(LAYER, "tanh(scaled)", "tanh(twice)")
    more = edited(more, "  active =", "  once = f32[4,4] abs(scaled)\n  twice = f32[4,4] tanh(once)\n  active =")
    assert sorted(kind for kind, _, _ in entries(LAYER, more)) == ["added"] * 2
    assert sorted(kind for kind, _, _ in entries(more, LAYER)) == ["removed"] * 2


def test_a_change_beneath_a_node_of_the_same_op():
    text = "def @main(%x: s32, %y: s32, %z: s32) { %a = abs(%x) %b = and(%a, %y) %c = and(%b, %z) return %c }"
    assert entries(text, edited(text, "and(%a", "or(%a")) == [("changed", "b", "op: and -> or")]


def test_unused_nodes_after_a_change_are_no_entries():
    chain = "%a{0} = abs(%x) %b{0} = negate(%a{0}) %dead{0} = sign(%b{0}) "
    text = f"def @main(%x: f32) {{ {chain.format(1)}{chain.format(2)}%y = subtract(%b1, %b2) return %y }}"
    assert entries(text, edited(text, "%a1 = abs", "%a1 = floor")) == [("changed", "a1", "op: abs -> floor")]


def test_a_fusion_is_known_by_what_is_in_it():
    text = """def @inside(%p: f32) { %q = abs(%p) return %q }
    def @main(%x: f32) { %a = negate(%x) %f = fusion(%a, calls=@inside) %b = add(%f, %x) %c = sign(%b) return %c }"""
    after = edited(
        edited(text, "negate(%x)", "add(%x, %x)"), "%b = add(%f, %x) %c = sign(%b)", "%c = clamp(%x, %x, %f)"
    )
    assert "f" not in [node for _, node, _ in entries(text, after)]


def test_another_result():
    text = "ENTRY main {\n x = f32[] parameter(0)\n ROOT a = f32[] abs(x)\n b = f32[] negate(x)\n}"
    after = edited(edited(text, "ROOT ", ""), " b =", " ROOT b =")
    assert entries("HloModule m\n" + text, "HloModule m\n" + after) == [("changed", "b", "the result is another node")]


def test_a_change_in_a_callee_is_in_the_callee():
    (difference,) = tg.diff(tg.parse(LAYER), tg.parse(edited(LAYER, "add(a, b)", "maximum(a, b)")))
    assert (difference.function, difference.before.op, difference.after.op) == ("sum", "add", "maximum")


def test_a_change_in_a_recursive_function():
    assert entries(LISTS, edited(LISTS, "@halves", "@powers")) == []
    assert entries(LISTS, edited(LISTS, "ops.divide", "ops.multiply")) == [
        ("changed", "half", "op: divide -> multiply")
    ]


def test_a_change_in_a_generic_function_counts_once():
    text = """def @twice(%x) { %y = ops.add(%x, %x) return %y }
    def @main(%a: f32[2], %b: s32[3]) { %c = @twice(%a) %d = @twice(%b) %e = tuple(%c, %d) return %e }"""
    assert entries(text, edited(text, "ops.add", "ops.multiply")) == [("changed", "y", "op: add -> multiply")]


def test_kernels_compare_by_their_statements():
    text = Compiled(tg.load(EXAMPLES / "softmax.tg"), threads=2).kernels.text()
    loop = re.search(r"for (\w+) in", text)[1]
    assert entries(text, edited(re.sub(rf"\b{loop}\b", "outer", text), "%peak", "%top")) == []
    ((_, _, description),) = entries(text, edited(text, "exponential(", "tanh("))
    assert re.search(r"exponential\(%\w+\) -> .*tanh\(", description)


def test_a_large_constant_shows_where_it_differs():
    def holding(array):
        builder = tg.Builder()
        builder.ret(builder.constant(array))
        return builder.build()

    changed = np.zeros((50, 40), np.float32)
    changed[30, 7:10] = 2
    (difference,) = tg.diff(holding(changed * 0), holding(changed))
    assert difference.description == "value: 0.0 -> 2.0 at [30, 7], and 2 more of its 2,000 elements"


def test_a_long_attribute_shows_where_it_differs():
    text = edited(LAYER, "tanh(scaled)", f'tanh(scaled), backend_config="{"a" * 900} tile=8 {"b" * 900}"')
    ((_, _, description),) = entries(text, edited(text, "tile=8", "tile=16"))
    assert re.search(r"tile=8.* -> .*tile=16", description)
    assert len(description) < 300


def test_equal_files_print_nothing():
    result = compare_files(LAYER, LAYER)
    assert (result.exit_code, result.output) == (0, "")
    assert json.loads(compare_files(LAYER, LAYER, "--json").stdout)["equal"] is True


def test_files_that_differ():
    result = compare_files(LAYER, "\n" + edited(LAYER, "tanh(", "abs("))
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        "--- a.txt",
        "+++ b.txt",
        "changed in @main: op: tanh -> abs",
        "  - %active: f32[4, 4] = tanh(%scaled)  # line 16",
        "  + %active: f32[4, 4] = abs(%scaled)  # line 17",
        "1 changed",
    ]


def test_json_counts_all_and_lists_up_to_the_limit():
    result = compare_files(LAYER, edited(edited(LAYER, "tanh(", "abs("), "0.5", "2"), "--json", "--limit", 1)
    found = json.loads(result.stdout)
    assert (result.exit_code, found["equal"]) == (1, False)
    assert found["counts"] == {"changed": 2, "added": 0, "removed": 0}
    (first,) = found["differences"]
    assert first["after"] == {"node": "half", "text": "%half: f32[] = constant(2.0)", "line": 13}


def test_an_error_is_not_a_difference():
    assert compare_files(LAYER, "HloModule broken\nENTRY main { x = ").exit_code == 2
    assert command("diff", "a.txt", "missing.txt").exit_code == 2
    assert command("diff", "-", "-", input=LAYER).exit_code == 2


def test_a_program_that_is_ill_typed_is_still_compared():
    text = "def @main(%a: f32[2], %b: f32[3]) { %c = add(%a, %b) return %c }"
    assert entries(text, edited(text, "add", "multiply")) == [("changed", "c", "op: add -> multiply")]


def test_odd_names_stay_text():
    name = "\"'<script>\\\x1b[31m\n"
    text = f"def @{json.dumps(name)}(%x: f32[2]) {{ %{json.dumps(name)} = abs(%x) return %{json.dumps(name)} }}"
    output = compare_files(text, edited(text, "abs", "negate")).stdout
    assert (len(output.splitlines()), output.count("<script>"), output.count("[31m")) == (6, 3, 3)
    (entry,) = json.loads(compare_files(text, edited(text, "abs", "negate"), "--json").stdout)["differences"]
    assert entry["function"] == entry["after"]["node"] == name


def disguised(module, choices):
    """With other names for all nodes and functions, and with the nodes in another order."""

    def rename(node):
        attributes = renaming(node.attributes, lambda x: f"{x.name}_too")
        return replace(node, name=f"n{choices.getrandbits(40)}", attributes=attributes)

    functions = {}
    for function in (function.mapped(rename) for function in module.functions.values()):
        nodes = tuple(post_order(choices.sample(function.nodes, len(function.nodes))))
        functions[f"{function.name}_too"] = replace(function, name=f"{function.name}_too", nodes=nodes)
    return replace(module, functions=functions, entry_name=f"{module.entry_name}_too")


def another_op(node):
    others = {"add": "xor", "subtract": "xor", "multiply": "subtract", "maximum": "add", "remainder": "multiply"}
    return node.op in others and replace(node, op=others[node.op])


def another_constant(node):
    return node.op == "constant" and replace(node, attributes={"value": np.asarray(node.attributes["value"] ^ 1)})


def one_more_node(node):
    return node.operands and not node.type.parts and Node("copy", (node,), {}, node.type)


def mutated(module, function, chosen, mutate):
    order = iter(function.nodes)
    changed = function.rebuilt(lambda node: mutate(node) if next(order) is chosen else node)
    return replace(module, functions={**module.functions, function.name: changed})


@pytest.mark.parametrize("mutate", [another_op, another_constant, one_more_node])
def test_one_mutation_of_a_random_program_is_one_entry(seed, mutate):
    choices, module = random.Random(seed), Generator(seed, SMALL).program(12)
    assert tg.diff(module, disguised(module, choices)) == []
    places = [(function, node) for function in module.functions.values() for node in function.nodes if mutate(node)]
    for function, chosen in choices.sample(places, min(3, len(places))):
        mutant = disguised(mutated(module, function, chosen, mutate), choices)
        kinds = ["added", "removed"] if mutate is one_more_node else ["changed"] * 2
        assert [x.kind for x in (*tg.diff(module, mutant), *tg.diff(mutant, module))] == kinds


def test_no_other_operand_goes_unnoticed(seed):
    choices, module = random.Random(seed), Generator(seed, SMALL).program(12)
    entry = module.entry
    for chosen in choices.choices([node for node in entry.nodes if node.operands], k=3):
        for other in (x for x in entry.parameters if x is not chosen.operands[0]):
            mutant = mutated(module, entry, chosen, lambda node, x=other: node.with_operands([x, *node.operands[1:]]))
            assert tg.diff(module, mutant)
            assert tg.diff(mutant, module)
