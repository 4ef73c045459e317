"""What patterns match and capture, in Python and in text."""

import random

import pytest

import tensorglass as tg
from tensorglass import patterns as p
from tensorglass.matching.type_patterns import as_type
from tensorglass.primitives import OPS

MODULE = tg.parse("""HloModule m
inner { ROOT only = f32[] parameter(0) }
ENTRY e {
  x = f32[2,3]{0,1} parameter(0)
  w = f32[3,3] parameter(1)
  s = f32[] parameter(2)
  parts = (f32[1,2,3], s32[4,5], (pred[])) parameter(3)
  one = s32[] constant(1)
  boxed = s32[1,1] constant({{2}})
  row = s32[1,2] constant({{2,2}})
  whole = f32[] constant(1)
  fraction = f32[] constant(1.25)
  tenth = f16[] constant(0.1)
  minus = f32[] constant(-0)
  product = f32[2,3] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}, metadata={op_name="net/query"}
  bias = f32[2,3] broadcast(fraction), dimensions={}
  sum = f32[2,3] add(bias, product)
  twice = f32[2,3] add(sum, sum)
  again = f32[2,3] multiply(twice, sum)
  flat = f32[6] reshape(again)
  narrow = f16[6] convert(flat)
  size = f16[6] abs(narrow)
  same = pred[] compare(s, whole), direction=EQ
  below = pred[] compare(s, whole), direction=LE
  second = s32[4,5] get-tuple-element(parts), index=1
  fused = f32[] fusion(s), kind=kLoop, calls=inner
  called = f32[] custom-call(), custom_call_target="mine", channel_id=7, groups={0,2}
  a = s32[1] reshape(one)
  b = s32[1] reshape(boxed)
  joined = s32[3] concatenate(a, b, a), dimensions={0}
  pooled = f32[1,3] reduce-window(again, s), window={size=2x1}, to_apply=inner
  ROOT novel = f32[] brand-new(fused)
}""")
NODES = {node.name: node for node in MODULE.entry.nodes}
ANY, A, B = p.anything(), p.capture("a"), p.capture("b")
SCALARS = "only s one whole fraction tenth minus same below fused called novel"


def found(pattern):
    return " ".join(match.node.name for match in tg.find(pattern, MODULE))


IN_PYTHON = [
    (p.named("sum"), "sum"),
    (p.named("absent"), ""),
    (p.add(), "sum twice"),
    (p.op("brand-new"), "novel"),
    (~p.constant() & ~p.parameter() & p.operand_count(0), "called"),
    (p.operand_count(3), "joined"),
    (p.operand(1, p.dot()), "sum"),
    (p.operand(2, ANY), "joined"),
    (p.operands(p.broadcast(), p.dot()), "sum"),
    (p.add(p.dot(), p.broadcast()), ""),
    (p.add(p.dot(), p.broadcast(), either_order=True) & ~p.constant(), "sum"),
    (p.add(p.broadcast(), p.dot(), either_order=True), "sum"),
    (p.add("broadcast", "dot($a, _)"), "sum"),
    (p.parameter(1), "w"),
    (p.parameter(9), ""),
    (p.get_tuple_element(index=1), "second"),
    (p.get_tuple_element(ANY, index=0), ""),
    (p.attribute("index", 2), ""),
    (p.fusion(kind="kLoop"), "fused"),
    (p.fusion(kind="kInput"), ""),
    (p.attribute("kind", "kLoop"), "fused"),
    (p.custom_call(custom_call_target="mine"), "called"),
    (p.custom_call(custom_call_target="yours"), ""),
    (p.compare(), "same below"),
    (p.compare(p.parameter(2), p.constant(), direction="EQ"), "same"),
    (p.compare(p.constant(), p.parameter(2), direction="EQ"), ""),
    (p.compare(p.constant(), p.parameter(2), direction="EQ", either_order=True), "same"),
    (p.compare(direction=p.value("NE") | p.value("LE")), "below"),
    (p.eq(), "same"),
    (p.le(p.parameter(2), p.constant()), "below"),
    (p.eq(p.constant(), p.parameter(2)), ""),
    (p.eq(p.constant(), p.parameter(2), either_order=True), "same"),
    (p.parameter() & p.layout(), "only x w s"),
    (p.scalar_constant(), "one whole fraction tenth minus"),
    (p.scalar_constant(1), "one whole"),
    (p.scalar_constant(1.0), "one whole"),
    (p.scalar_constant(1.25), "fraction"),
    (p.scalar_constant(2), ""),
    (p.scalar_constant(1.01), ""),
    (p.effectively_scalar_constant(), "one boxed whole fraction tenth minus"),
    (p.effectively_scalar_constant(2), "boxed"),
    (p.effectively_scalar_constant(2.01), ""),
    (p.any_of(p.scalar_constant(0), p.scalar_constant(1.25)), "fraction"),
    (p.any_of(p.scalar_constant(1.25), p.scalar_constant(0)), "fraction"),
    (p.any_of(p.scalar_constant(0), p.scalar_constant(2)), ""),
    (p.all_of(p.constant(), p.scalar(), p.equal("f16[]"), p.compatible("f16[]")), "tenth"),
    (p.all_of(p.broadcast(ANY), p.equal("f16[]")), ""),
    (p.concatenate(p.reshape(1), p.reshape(2), p.reshape(1)), "joined"),
    (p.concatenate(p.reshape(2), p.reshape(1), p.reshape(1)), ""),
    (p.concatenate(p.reshape(1), p.reshape(2)), ""),
    (p.concatenate(p.reshape(2), p.reshape(1)), ""),
    (p.concatenate(..., p.reshape(2), ...), "joined"),
    (p.add() & p.one_use(), "twice"),
    (p.reshape() & p.dtype("s32") & p.one_use(), "b"),
    (p.reshape() & p.dtype("s32") & p.one_user(), "a b"),
    (p.named("novel") & p.one_user(), ""),
    (p.typed(p.rank(1) & p.dtype("floating")), "flat narrow size"),
    (p.layout("{0,1}"), "x"),
    (p.shape(A, A) & p.parameter(), "w"),
    (p.abs(p.through(p.multiply())), "size"),
    (p.abs(p.through(p.multiply(), p.convert())), ""),
    (p.reduce_window(window={"size": [2, ...]}), "pooled"),
]
IN_TEXT = [
    ("add(dot($a, $b), broadcast(_))", "sum"),
    ("ordered add(dot, broadcast)", ""),
    ("compare(constant, parameter, direction=EQ)", "same"),
    ("compare(constant, parameter)", ""),
    ("(eq | le)(constant, parameter)", "same"),
    ("le(parameter, _) | ne | gt", "below"),
    ("parameter & !layout", "parts"),
    ("unordered compare(constant, parameter)", "same below"),
    ("(add | multiply | subtract)(add, %sum)", "twice again"),
    ("_($x, $x)", "twice"),
    ("add(_, 1.25)", "sum"),
    ("constant(2)", "boxed row"),
    ("constant(0.1)", "tenth"),
    ("constant(0)", ""),
    ("constant(-0.0)", "minus"),
    ("constant(1e-60) | constant(1e60)", ""),
    ("parameter($n): scalar", "only s"),
    ("$x: f16 | pred", "tenth narrow size same below"),
    ("abs: f16 | convert: f16", "narrow size"),
    ("(f16 | s32)[_]", "narrow size a b joined"),
    ("parameter: f32[..., 3]{0,1}", "x"),
    ("parameter[$n, $n]", "w"),
    ("convert($x: dtype($d)): !dtype($d)", "narrow"),
    ("multiply($x: $t, _): $t", "again"),
    ("_: (f32[1, ...], s32, ...)", "parts"),
    ("_: subtype([2, 0], pred[])", "parts"),
    ("dot(lhs_contracting_dims=[1], rhs_contracting_dims={0}, lhs_batch_dims=[])", "product"),
    ('_(metadata=containing("net/q"))', "product"),
    ('containing("^s.m$")', "sum"),
    ("custom-call(channel_id=7, groups=[0, _], custom_call_target=mine | yours)", "called"),
    ("fusion(calls=@inner)", "fused"),
    ("reduce-window(window={size=[2, 1]})", "pooled"),
    ("concatenate(reshape...)", "joined"),
    ("concatenate(reshape(scalar_constant)...)", ""),
    ("concatenate($x, ..., $x)", "joined"),
    ("concatenate($x, $x, ...)", ""),
    ('op("brand-new")(fusion)', "novel"),
    ("through(multiply) & !multiply", "flat narrow"),
    ("scalar", SCALARS),
    ('layout("{0,1}") & dtype(f32)', "x"),
    ('_(metadata={op_name=containing("query$")})', "product"),
    ("constant({{2, 2}}) & constant([[2, _]]) & constant(value=[[...]])", "row"),
    ('op("parameter")(_) | op("constant")(_)', ""),
]


@pytest.mark.parametrize(("pattern", "names"), IN_PYTHON + IN_TEXT, ids=str)
def test_what_matches(pattern, names):
    pattern = p.all_of(pattern)
    reread = p.parse(str(pattern))
    assert (found(pattern), found(reread), str(reread)) == (names, names, str(pattern))
    assert pattern.describe()
    for node in NODES.values():
        outcome = tg.match(pattern, node, MODULE)
        assert bool(outcome) == (node.name in names.split())
        assert outcome or ("expected" in str(outcome) and outcome.reason)


def test_every_op_has_a_constructor():
    for name in OPS:
        spelling = name.replace("-", "_")
        assert str(getattr(p, spelling if hasattr(p, spelling) else spelling + "_")()) == name
    assert all(hasattr(p, name) for name in p.__all__) and len(set(p.__all__)) == len(p.__all__)


@pytest.mark.parametrize("direction", ["EQ", "NE", "LT", "LE", "GT", "GE"])
def test_each_comparison_has_a_shorthand(direction):
    name = direction.lower()
    assert getattr(p, name)(A, B) == p.compare(A, B, direction=direction)
    assert p.parse(f"{name}($a, $b)") == p.parse(f"compare($a, $b, direction={direction})")


def test_mistakes_in_the_attributes_of_a_constructor():
    with pytest.raises(tg.Error, match="is it lhs_contracting_dims"):
        p.dot(lhs_contracting_dim=[1])
    with pytest.raises(tg.Error, match="has its direction already"):
        p.eq(direction="LT")


def test_identity_and_predicates():
    assert found(p.is_node(NODES["sum"])) == "sum"
    assert found(p.dot() & p.satisfies(lambda node: node.operands[1].shape == (3, 3))) == "product"


TYPES = {"scalar": "f32[]", "boxed": "f32[1, 1]", "cube": "s32[2, 3, 4]", "sparse": "f32[2, 2]{1,0:D(D,C)}"}
TYPES |= {"pair": "(f32[1, 2, 3], s32[4, 5])", "token": "token[]"}


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        (p.scalar() & p.array(), "scalar"),
        (p.rank(0) & p.dtype("f32"), "scalar"),
        (p.effectively_scalar() & p.dtype("f32"), "scalar boxed"),
        (p.array(), "scalar boxed cube sparse"),
        (p.dense_array(), "scalar boxed cube"),
        (p.rank(3) & p.layout(p.dense()), "cube"),
        (p.tuple_type(), "pair"),
        (p.subtype([0], ANY), "pair"),
        (p.subtype([1], p.dtype("s32") & p.rank(2)), "pair"),
        (p.subtype([0], p.equal("f32[1, 2, 3]")), "pair"),
        (p.subtype([1], p.equal("f32[1, 2, 3]")), ""),
        (p.subtype([2], ANY), ""),
        (p.subtype([0, 0], ANY), ""),
        (p.equal("s32[2, 3, 4]{2,1,0}"), "cube"),
        (p.equal("s32[2, 3, 4]{0,1,2}"), ""),
        (p.compatible("s32[2, 3, 4]{0,1,2}"), "cube"),
    ],
    ids=str,
)
def test_patterns_on_types_alone(pattern, names):
    assert [name for name, text in TYPES.items() if tg.match(pattern, as_type(text))] == names.split()
    assert p.parse(str(pattern)) == pattern


def test_everything_can_be_captured():
    type = p.capture("type", p.dtype(p.capture("dtype")) & p.shape(p.capture("rows"), p.capture("rest", p.many())))
    operand = p.capture("x", p.typed(type & p.layout(p.capture("layout", p.dense()))))
    match = tg.match(p.capture("all", p.dot(operand, ANY, lhs_contracting_dims=[p.capture("axis")])), NODES["product"])
    x = NODES["x"]
    assert (match.node, match["all"], match["x"], match["type"]) == (NODES["product"], NODES["product"], x, x.type)
    assert (match["layout"], match["dtype"], match["rows"], match["rest"]) == (x.type.layout, x.dtype, 2, (3,))
    assert match["axis"] == 1
    assert tg.match(p.subtype([1], A), NODES["parts"])["a"] == as_type("s32[4, 5]")
    assert tg.match("concatenate(_, $rest...)", NODES["joined"])["rest"] == (NODES["b"], NODES["a"])


def test_any_of_stops_at_the_first_success():
    asked = []
    assert tg.match(
        p.any_of(p.capture("sum", p.add()), p.satisfies(asked.append) & B), NODES["sum"]
    ).captures.keys() == {"sum"}
    assert tg.match(p.any_of(B, p.capture("sum", p.add())), NODES["sum"]).captures.keys() == {"b"}
    assert not asked


def test_a_failed_branch_leaves_no_capture():
    three = p.add(p.add(A, B), p.capture("c"), either_order=True)
    assert tg.match(three | p.add(A, B) | A, NODES["sum"]).captures == {"a": NODES["bias"], "b": NODES["product"]}
    assert "a" not in tg.match(p.all_of(A, p.broadcast()) | B, NODES["sum"])


def test_a_later_conflict_retries_an_earlier_choice():
    assert tg.match("ordered multiply(add(add($a, _), _), ordered add(_, $a))", NODES["again"])["a"].name == "product"
    assert tg.match("ordered multiply($a | add($a, _), $a)", NODES["again"])["a"].name == "sum"


def test_captures_can_be_skipped_but_must_still_agree():
    assert tg.match("add($a, $a)", NODES["twice"], capture=False).captures == {}
    assert not tg.match("add($a, $a)", NODES["sum"], capture=False)


def test_a_module_or_a_function_stands_for_its_result():
    assert tg.match("_(fusion & one_use)", MODULE).node is tg.match("_", MODULE.entry).node is NODES["novel"]
    assert tg.find("parameter", MODULE)[0].function is MODULE.functions["inner"]
    with pytest.raises(tg.Error, match="users of %sum are not known"):
        tg.match("one_use", NODES["sum"])


def test_a_list_of_many_operands():
    x = tg.Node("parameter", name="x")
    wide = tg.Node("tuple", (x,) * 3000 + (tg.Node("abs", (x,)),) + (x,) * 3000)
    assert len(tg.match("tuple($before..., abs, parameter...)", wide)["before"]) == 3000
    assert tg.match(p.tuple(*[A] * 3000, ANY, *[A] * 3000), wide)
    assert tg.match("tuple(..., abs(dot), ...)", wide).reason == "expected the op dot, but found parameter"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("add(brodcast(_), _)", ":1:5: brodcast is not an op; is it broadcast?"),
        ("get_tuple_element", "is it get-tuple-element?"),
        ("exp(_)", "is it exponential?"),
        ("mul(_, _)", "is it mulhi or multiply"),
        ("add(x, _)", r"for a capture, \$x"),
        ("add(_, _", ":1:9: the pattern ends here"),
        ("", "the pattern ends here"),
        ("add(_) _", ":1:8: expected the end"),
        ("dtype(f33)", "f33 is not a dtype"),
        ("dot(lhs_contracting_dim=[1])", "is it lhs_contracting_dims"),
        ("eq(direction=LT)", "direction is given twice"),
        ("rank(-1)", "whole number"),
        ("rank", "rank cannot take"),
        ('containing("(")', "not a regular expression"),
        ("unordered tuple(_, _, _)", "only two operands"),
        ("abs(" * 2000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_text(text, cause):
    with pytest.raises(tg.Error, match=cause):
        p.parse(text)


def random_pattern(choices, depth):
    def inner():
        return random_pattern(choices, depth - 1)

    leaves = [ANY, A, B, p.add(), p.one_user(), p.dtype("f32"), p.shape(2, ...), p.layout([1, 0]), p.value(1.25)]
    makers = [
        lambda: inner() & inner(),
        lambda: inner() | inner(),
        lambda: ~inner(),
        lambda: p.capture("c", inner()),
        lambda: p.typed(inner()),
        lambda: p.through(inner()),
        lambda: p.operand(0, inner()),
        lambda: p.operands(p.many(inner()), inner()),
        lambda: p.constant(inner()),
        lambda: choices.choice([p.add, p.dot, p.compare])(inner(), inner(), either_order=choices.random() < 0.5),
        lambda: p.compare(direction=choices.choice([A, "EQ", ~p.value("EQ"), p.value("LE") | B])),
    ]
    return choices.choice(makers)() if depth and choices.random() < 0.8 else choices.choice(leaves)


def test_random_patterns_parse_back_and_explain_each_miss(seed):
    choices = random.Random(seed)
    for _ in range(20):
        pattern = random_pattern(choices, 3)
        reread = p.parse(str(pattern))
        assert reread == pattern
        assert [str(x) for x in tg.find(reread, MODULE)] == [str(x) for x in tg.find(pattern, MODULE)]
        outcome = tg.match(pattern, choices.choice(list(NODES.values())), MODULE)
        assert outcome or outcome.reason


def test_damaged_pattern_text_is_a_pattern_or_an_error(seed):
    choices = random.Random(seed)
    for _ in range(100):
        text, other = (choices.choice(IN_TEXT)[0] for _ in range(2))
        at, start = choices.randrange(len(text)), choices.randrange(len(other))
        try:
            pattern = p.parse(
                text[:at] + other[start : start + choices.randrange(9)] + text[at + choices.randrange(3) :]
            )
        except tg.Error as error:
            assert error.location
        else:
            assert found(p.parse(str(pattern))) == found(pattern)
            assert tg.explain(pattern, MODULE)
