"""Patterns say what they ask for, and why they missed."""

import pytest
from test_patterns import MODULE, NODES

import tensorglass as tg
from tensorglass import patterns as p
from tensorglass.ir.types import Layout
from tensorglass.matching.patterns import AllOf, Pattern
from tensorglass.matching.type_patterns import as_type

TENSOR, NESTED = as_type("f32[1, 2]{0,1}"), as_type("((f32[1, 2]))")
ONE, ROW, SUM = NODES["one"], NODES["row"], NODES["sum"]


@pytest.mark.parametrize(
    ("pattern", "subject", "description", "reason"),
    [
        (p.anything(), None, "any node", "a node, but found None"),
        (p.scalar(), None, "a type with a scalar shape", "a type, but found None"),
        (p.dense(), None, "a dense layout", "a layout, but found None"),
        (p.layout("{1,0}"), Layout((0, 1)), "the layout {1,0}", "the layout {1,0}, but found {0,1}"),
        (p.layout([1, 0]), TENSOR, None, "the layout {1,0}, but found {0,1}"),
        (
            p.equal("f32[1, 2]{1,0}"),
            TENSOR,
            "a type with exactly the type f32[1, 2]{1,0}",
            "exactly the type f32[1, 2]{1,0}, but found f32[1, 2]{0,1}",
        ),
        (p.compatible("f32[2, 2]"), TENSOR, None, "a type compatible with f32[2, 2], but found f32[1, 2]{0,1}"),
        (p.dtype("f16"), TENSOR, "a type with the dtype f16", "the dtype f16, but found f32"),
        (p.scalar(), TENSOR, None, "a scalar shape, but found f32[1, 2]{0,1}"),
        (p.effectively_scalar(), TENSOR, None, "a shape of one element, but found f32[1, 2]{0,1}"),
        (p.array(), as_type("()"), None, "the form of an array, but found ()"),
        (p.tuple_type(), TENSOR, None, "the form of a tuple, but found f32[1, 2]{0,1}"),
        (p.rank(0), TENSOR, "a type with rank 0", "rank 0, but found rank 2"),
        (
            p.rank(1) & p.array(),
            TENSOR,
            "a type with\n  - rank 1\n  - the form of an array",
            "rank 1, but found rank 2",
        ),
        (
            p.subtype([10], p.equal(TENSOR)),
            TENSOR,
            "a type with the part at [10] being a type with exactly the type f32[1, 2]{0,1}",
            "the part at [10], but found none",
        ),
        (p.subtype([0, 0], p.compatible("f32[2]")), NESTED, None, "a type compatible with f32[2], but found f32[1, 2]"),
        (p.named("foo"), ONE, "a node with the name %foo", "the name %foo, but found another"),
        (p.add(), ONE, "a node with the op add", "the op add, but found constant"),
        (
            ~p.constant(),
            ONE,
            "a node with anything but the op constant",
            "anything but the op constant, but found just that",
        ),
        (p.operand_count(42), ONE, "a node with 42 operands", "42 operands, but found 0"),
        (p.add(p.anything()), SUM, None, "1 operand, but found 2"),
        (p.typed(p.tuple_type()), ONE, "a node with the form of a tuple", "the form of a tuple, but found s32[]"),
        (p.operand(2, p.add()), SUM, "a node with operand 2 being a node with the op add", "operand 2, but found none"),
        (p.fusion(kind="kLoop"), ONE, None, "the op fusion, but found constant"),
        (p.fusion(kind="kInput"), NODES["fused"], None, '"kInput" as the attribute kind, but found "kLoop"'),
        (p.get_tuple_element(index=42), ONE, None, "the op get-tuple-element, but found constant"),
        (
            p.custom_call(custom_call_target="yours"),
            NODES["called"],
            'a node with\n  - the op custom-call\n  - the attribute custom_call_target being "yours"',
            '"yours" as the attribute custom_call_target, but found "mine"',
        ),
        (
            p.compare(direction="NE") & p.scalar(),
            NODES["same"],
            None,
            '"NE" as the attribute direction, but found "EQ"',
        ),
        (p.parameter(1), ONE, None, "the op parameter, but found constant"),
        (p.parameter(1), NODES["x"], None, "the value 1 as the attribute number, but found 0"),
        (p.scalar_constant(), SUM, None, "the form of a scalar constant, but found the op add"),
        (
            p.effectively_scalar_constant(),
            ROW,
            "a node with the form of a constant of one element",
            "the form of a constant of one element, but found a constant of the type s32[1, 2]",
        ),
        (p.scalar_constant(42), ONE, None, "the value 42, as a scalar constant, but found the value 1"),
        (p.is_node(ONE), ROW, None, "the identity of %one: s32[] = constant(1), but found another"),
        (p.one_use(), NODES["novel"], "a node with exactly one use", "exactly one use, but found 0 users"),
        (p.one_user(), NODES["novel"], "a node with exactly one user", "exactly one user, but found 0 users"),
        (p.one_use(), NODES["a"], None, "exactly one use, but found 2 uses by one user"),
        (
            p.satisfies(callable, "odd"),
            ONE,
            'a node with the property "odd"',
            'the property "odd", but found that it lacks it',
        ),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, Pattern) else "",
)
def test_each_condition(pattern, subject, description, reason):
    assert description in (None, pattern.describe())
    assert tg.match(pattern, subject, MODULE).reason == f"expected {reason}"


def test_a_description_nests():
    assert p.add(p.capture("a", p.dot()), p.named("b") | p.iota(), either_order=True).describe().splitlines() == [
        "a node with",
        "  - the op add",
        "  - 2 operands, in either order:",
        "      - a node ($a) with the op dot",
        "      - a node with one of these forms:",
        "          - a node with the name %b",
        "          - a node with the op iota",
    ]


def test_the_path_leads_up_to_the_root():
    assert tg.explain(
        "operand(1, _: subtype([0, 0], scalar))", tg.Node("pair", (ONE, tg.Node("it", type=NESTED, name="t")), name="r")
    ).splitlines() == [
        "%r does not match operand(1, _: subtype([0, 0], scalar)):",
        "  expected a scalar shape, but found f32[1, 2]",
        "    in f32[1, 2]",
        "    which is the part at [0, 0] of ((f32[1, 2]))",
        "    which is the type of %t: ((f32[1, 2])) = it()",
        "    which is operand 1 of %r = pair(%one, %t)",
    ]


def outline(text):
    return [line for line in text.splitlines()[1:] if not line.lstrip().startswith(("in ", "which is"))]


def test_both_orders_and_each_alternative_are_covered():
    assert outline(tg.explain("add(dot, iota | %other)", SUM)) == [
        "  neither order of the operands fits:",
        "    as written:",
        "      expected the op dot, but found broadcast",
        "      no alternative fits:",
        "        iota:",
        "          expected the op iota, but found dot",
        "        %other:",
        "          expected the name %other, but found another",
        "    swapped:",
        "      no alternative fits:",
        "        iota:",
        "          expected the op iota, but found broadcast",
        "        %other:",
        "          expected the name %other, but found another",
    ]


@pytest.mark.parametrize("what", ["use", "user"])
def test_too_many_users_are_listed(what):
    assert outline(tg.explain(f"one_{what}", SUM, MODULE)) == [
        f"  expected exactly one {what}, but found 2 users",
        "    - %twice: f32[2, 3] = add(%sum, %sum)",
        "    - %again: f32[2, 3] = multiply(%twice, %sum)",
    ]


def test_hints():
    assert "hint: $x is already %bias" in tg.explain("ordered add($x, $x)", SUM)
    assert "hint: behind it is the multiply %again" in tg.explain("abs(multiply(_, _))", NODES["size"])
    assert "not checked" in tg.explain("f32", tg.parse("def @main(%x: f32) { %y = abs(%x) return %y }").entry.result)
    assert tg.explain("add", SUM) == "%sum matches add"


def test_a_miss_costs_nothing_until_it_is_read(monkeypatch):
    monkeypatch.setattr(AllOf, "assess", None)
    miss = tg.match("add(iota, _)", SUM)
    assert not miss and not tg.find("add(iota, _)", MODULE)
    with pytest.raises(TypeError):
        str(miss)


def test_the_nearest_misses_come_first_and_are_counted_together():
    module = tg.parse("""def @main(%x: f32[2, 2], %s: f32[]) {
      %d = dot(%x, %x) %b = broadcast(%s) %r = reshape(%d) %t = transpose(%d)
      %far = add(%x, %x) %also_far = add(%x, %x) %half = add(%b, %t) %other_op = subtract(%d, %b)
      %near = add(%b, %r) %hit = add(%d, %b) return %hit }""")
    lines = tg.explain("add(dot, broadcast)", module).splitlines()
    assert [line for line in lines if line[:1].isdigit()] == [
        "1 node matches add(dot, broadcast)",
        "1 node: expected the op dot, but found reshape",
        "1 node: expected the op dot, but found transpose",
        "1 node: expected the op add, but found subtract; all else fits",
        "2 nodes: expected the op dot, but found parameter; expected the op broadcast, but found parameter",
    ]
    assert tg.explain("sort", module).endswith("no other node has the op sort")


def test_names_cannot_drive_a_terminal():
    module = tg.parse('def @main(%"\\u001b[2J": f32) { %y = "a\\u001b"(%"\\u001b[2J", note="\\u0007") return %y }')
    for pattern in "_(abs)", "abs", "_(note=x)", '%"\\u001b"', "parameter & !one_use":
        assert all(line.isprintable() for line in tg.explain(pattern, module).split("\n"))
