"""Programs built in Python: their types, their values, and the errors for misusing the builder."""

import inspect

import numpy as np
import pytest
from support import assert_close, assert_identical, normal

import tensorglass as tg
from tensorglass import ops


@pytest.fixture
def b():
    return tg.Builder()


def type_of(b, name="main"):
    return str(tg.check(b.build()).functions[name].type)


def this_line():
    return inspect.currentframe().f_back.f_lineno


def test_a_let_can_be_read_back(b):
    x = b.let("x", 1)
    b.ret(b.let("y", x * 2 + 1))
    outer = tg.check(b.build()).entry.body
    assert isinstance(outer, tg.Let)
    assert (outer.name, outer.value.op, outer.value.attributes["value"]) == ("x", "constant", 1)
    assert (outer.body.name, str(outer.body)) == ("y", "%y: s32[] = add(%0, %1)")
    assert outer.body.body is outer.body.value


def test_a_let_is_readable_before_checking_too(b):
    b.ret(b.let("x", 1))
    let = b.build().entry.body
    assert (let.name, str(let), let.body) == ("x", "%x = 1", let.value)
    assert_identical(tg.compile(b.build())(), np.int32(1))


@pytest.mark.parametrize("annotation", ["f64", np.float64])
def test_an_annotated_let_types_its_literal(b, annotation, backend):
    b.ret(b.let("x", 0.1, annotation))
    assert type_of(b) == "fn() -> f64[]"
    assert_identical(tg.compile(b.build(), backend)(), np.float64(0.1))


def test_an_annotation_that_is_wrong(b):
    b.ret(b.let("y", b.parameter("x", "f32[3]"), "f32[4]"))
    with pytest.raises(tg.Error, match=r"to be f32\[3\], but it is f32\[4\]"):
        tg.check(b.build())


@pytest.mark.parametrize("op", [ops.log, ops.exp, ops.sqrt, ops.negative], ids=lambda op: op.__name__)
def test_an_anonymous_function_of_one_op(b, op, backend):
    with b.function() as function:
        b.ret(b.let("t1", op(b.parameter("x", "f32"))))
    b.ret(function)
    assert type_of(b) == "fn() -> fn(f32[]) -> f32[]"

    b = tg.Builder()
    with b.function() as function:
        b.ret(b.let("t1", op(b.parameter("x", "f32"))))
    b.ret(function(2))
    assert_close(tg.compile(b.build(), backend)(), getattr(np, op.__name__)(np.float32(2)))


def test_two_lets(b, backend):
    x = b.parameter("x", "f32[10, 10]")
    b.ret(b.let("t2", ops.add(b.let("t1", ops.log(x)), x)))
    assert type_of(b) == "fn(f32[10, 10]) -> f32[10, 10]"
    x = abs(normal(10, 10))
    assert_close(tg.compile(b.build(), backend)(x), np.log(x) + x)


@pytest.mark.parametrize("shapes", [((5, 5, 5), (5, 5, 5)), ((10, 4), (5, 10, 1))], ids=["alike", "broadcast"])
@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "less", "equal"])
def test_binary_ops(b, name, shapes, backend):
    b.ret(getattr(ops, name)(*(b.parameter(f"x{n}", f"f32{list(shape)}") for n, shape in enumerate(shapes))))
    inputs = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    expected = getattr(np, name)(*inputs)
    assert type_of(b).endswith(f"-> {'pred' if expected.dtype == bool else 'f32'}{list(expected.shape)}")
    assert_close(tg.compile(b.build(), backend)(*inputs), expected)


@pytest.mark.parametrize(("first", "second", "total"), [("3", "2", "5"), ("n", "m", "m + n")])
def test_concatenation(b, first, second, total, backend):
    with b.function("join"):
        b.ret(ops.concatenate([b.parameter("x", f"f32[{first}, 2]"), b.parameter("y", f"f32[{second}, 2]")]))
    assert type_of(b, "join") == f"fn(f32[{first}, 2], f32[{second}, 2]) -> f32[{total}, 2]"
    inputs = normal(3, 2), normal(2, 2)
    assert_identical(tg.compile(b.build(), backend)(*inputs), np.concatenate(inputs))


def test_a_declaration_without_types_is_generic_and_compiled_for_each_call(b, backend):
    with b.function("f"):
        b.ret(b.let("lx", ops.log(b.parameter("x"))))
    assert type_of(b, "f") == "fn('a) -> 'a"
    program = tg.compile(b.build(), backend)
    for x in np.float32(3), abs(normal(10, 10)), abs(normal(2, dtype=np.float64)):
        assert_close(program(x=x), np.log(x))
    with pytest.raises(tg.Error, match=r"ops\.log cannot take s32\[\]"):
        program(3)


def test_dup_works_at_two_types(b, backend):
    dup = b.declare("dup")
    with b.function(dup):
        x = b.parameter("x")
        b.ret(b.tuple(x, x))
    b.ret(dup(b.parameter("v", "f32[3]")), dup(dup(7)))
    assert type_of(b, "dup") == "fn('a) -> ('a, 'a)"
    assert type_of(b) == "fn(f32[3]) -> ((f32[3], f32[3]), ((s32[], s32[]), (s32[], s32[])))"
    assert_identical(tg.compile(b.build(), backend)(normal(3)), [normal(3)] * 2 + [np.int32(7)] * 4)


@pytest.mark.parametrize("types", [("s32", "f32"), (None, None)], ids=["annotated", "inferred"])
def test_recursion(b, types, backend):
    with b.function("f") as f:
        n, data = b.parameter("n", types[0]), b.parameter("data", types[1])
        with b.if_(ops.equal(n, 0)):
            b.ret(data)
        with b.else_():
            b.ret(f(n - 1, ops.log(data)))
    b.ret(f(2.0 if types[0] else 2, 10000.0))
    assert type_of(b, "f") == ("fn(s32[], f32[]) -> f32[]" if types[0] else "fn('a, 'b) -> 'b")
    assert_close(tg.compile(b.build(), backend)(), np.log(np.log(np.float32(10000))))


def test_mutual_recursion(b, backend):
    even, odd = b.declare("even"), b.declare("odd")
    for function, other in (even, odd), (odd, even):
        with b.function(function):
            n = b.parameter("n")
            with b.if_(n == 0):
                b.ret(function is even)
            with b.else_():
                b.ret(other(n - 1))
    b.ret(even(b.parameter("n", "u8")), odd(7))
    program = tg.compile(b.build(), backend)
    assert [program(n) for n in (10, 255)] == [(True, True), (False, True)]


def test_closures_capture_and_are_returned(b, backend):
    with b.function("adder") as adder:
        amount = b.parameter("amount")
        with b.function() as add:
            b.ret(b.parameter("x") + amount)
        b.ret(add)
    with b.function("twice") as twice:
        f, x = b.parameter("f"), b.parameter("x")
        b.ret(f(f(x)))
    with b.function("square") as square:
        b.ret(ops.square(b.parameter("x")))
    x = b.parameter("x", "f32[n]")
    with b.if_(x.sum() > 0) as chosen:
        b.ret(adder(x))
    with b.else_():
        b.ret(square)
    b.ret(twice(chosen, x), twice(adder(5), 1))
    assert type_of(b, "twice") == "fn(fn('a) -> 'a, 'a) -> 'a"
    program, x = tg.compile(b.build(), backend), abs(normal(20))
    assert_close(program(x), (3 * x, np.int32(11)))
    assert_close(program(-x), (x**4, np.int32(11)))


def test_a_closure_that_is_called_where_it_is_made_is_generic(b, backend):
    offset = b.parameter("offset", "s32")
    with b.function() as pair:
        b.ret(b.parameter("x"), offset)
    b.ret(pair(1.5)[0], pair((True, offset))[0][-1])
    assert_identical(tg.compile(b.build(), backend)(4), (np.float32(1.5), np.int32(4)))


def test_each_node_knows_its_line(b):
    x, first = b.parameter("x", "f32[2]"), this_line()
    y, second = ops.softmax(x) + 1, this_line()
    b.ret(y)
    for module in b.build(), tg.check(b.build()):
        places = [node.location[:2] for node in module.entry.nodes]
        assert places == [(__file__, first)] + [(__file__, second)] * (len(places) - 1)


def test_an_error_names_the_op_both_types_and_their_lines(b):
    x, first = b.parameter("x", "f32[2, 3]"), this_line()
    y, second = ops.exp(b.parameter("y", "f32[4]")), this_line()
    total, third = x + y, this_line()
    b.ret(total)
    with pytest.raises(tg.Error) as caught:
        tg.check(b.build())
    assert str(caught.value).splitlines() == [
        f"{__file__}:{third}: type error: ops.add cannot take f32[2, 3] and f32[4]: the sizes 3 and 4 do not broadcast",
        f"  {third} |     total, third = x + y, this_line()",
        f"  note: f32[2, 3] comes from %x, at {__file__}:{first}",
        f"  note: f32[4] comes from ops.exp, at {__file__}:{second}",
    ]


def escaping_value(b):
    with b.if_(True):
        b.ret(inner := b.constant(1) + 1)
    with b.else_():
        b.ret(inner)


def global_that_captures(b):
    x = b.parameter("x")
    with b.function("f"):
        b.ret(x)


def if_without_else(b):
    with b.if_(True):
        b.ret(1)
    b.ret(2)


def else_without_if(b):
    with b.else_():
        b.ret(1)


def function_without_result(b):
    with b.function("f"):
        b.parameter("x")


def closure_that_calls_itself(b):
    with b.function() as f:
        b.ret(f(1))


def defined_twice(b):
    for _ in range(2):
        with b.function("f"):
            b.ret(1)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (escaping_value, "belongs to the branch at"),
        (global_that_captures, "belongs to the function @main"),
        (if_without_else, "after if_ must come else_"),
        (else_without_if, "straight after an if_"),
        (function_without_result, "@f has no result"),
        (closure_that_calls_itself, "only a named function can call itself"),
        (defined_twice, "@f is defined twice"),
        (lambda b: b.build(), "@main has no result"),
        (lambda b: (b.ret(1), b.ret(2)), "already has its result"),
        (lambda b: b.parameter("x", "f32[2"), "is not a type"),
        (lambda b: (b.parameter("x"), b.parameter("x")), "already a parameter"),
        (lambda b: bool(b.parameter("x") > 0), "if_ branches on it"),
        (lambda b: list(b.parameter("x")), r"value\[0\]"),
        (lambda b: b.ret("text"), "not a tensor"),
        (lambda b: b.parameter("x") + tg.Builder().parameter("y"), "belongs to"),
        (lambda b: ops.exp(1.0), "needs a Tensor or a value"),
    ],
)
def test_misuse(b, misuse, cause):
    with pytest.raises(tg.Error, match=cause) as caught:
        misuse(b)
    assert caught.value.location.file == __file__


def test_a_chain_of_100000_nodes(b):
    """Nothing here asserts on time, but a step that was quadratic would take hours."""
    x = b.parameter("x", "f32[n, 3]")
    for number in range(50_000):
        x = ops.tanh(x) if number % 2 else b.let(f"x{number}", -(x * 2))
    b.ret(x)
    module = b.build()
    assert len(module.entry.nodes) > 100_000
    checked = tg.check(tg.parse(module.text()))
    assert tg.parse(text := checked.text()).text() == text
    assert str(checked.entry.type) == "fn(f32[n, 3]) -> f32[n, 3]"


def test_the_deepest_nesting_runs_and_one_more_is_refused(backend):
    def chain(b, x, length):
        with b.if_(x == length):
            b.ret(length * 2)
        with b.else_():
            chain(b, x, length - 1) if length > 1 else b.ret(0)

    b = tg.Builder()
    chain(b, b.parameter("x", "s32"), 100)
    assert tg.compile(tg.parse(b.build().text()), backend)(3) == 6
    b = tg.Builder()
    with pytest.raises(tg.Error, match="nested only 100 deep"):
        chain(b, b.parameter("x", "s32"), 101)
