"""Algebraic data types, and recursion far deeper than Python's."""

import numpy as np
import pytest
from support import EXAMPLES, assert_close, assert_identical, normal, run

import tensorglass as tg
from tensorglass.interpreter import driver, graphs

LIST = "type List['a] { Nil, Cons('a, List['a]) }\n"
SUM = (
    LIST
    + """def @main(%list: List[s64]) {
  %sum = match %list {
    Nil { return 0 }
    Cons(%head, %tail) { %rest = @main(%tail) %sum = ops.add(%head, %rest) return %sum }
  }
  return %sum
}"""
)
MAP = (
    LIST
    + """def @map(%f, %list) {
  %mapped = match %list {
    Cons(%head, %tail) { %first = %f(%head) %rest = @map(%f, %tail) %all = Cons(%first, %rest) return %all }
    _ { %none = Nil return %none }
  }
  return %mapped
}
def @main(%list: List[f32[n]], %w: f32[n, 2]) {
  %layer = fn(%x) { %y = ops.matmul(%x, %w) %best = ops.argmax(%y) return %y, %best }
  %results = @map(%layer, %list)
  return %results, %list
}"""
)


def as_list(items):
    data = tg.Data("Nil")
    for item in reversed(items):
        data = tg.Data("Cons", item, data)
    return data


def items_of(data):
    while data.constructor == "Cons":
        item, data = data.fields
        yield item


def test_a_fold_over_a_list(backend):
    assert_close(tg.compile(tg.load(EXAMPLES / "lists.tg"), backend)(normal(50), 0.5), normal(50))


def test_native_code_does_all_the_arithmetic(monkeypatch):
    program = tg.compile(tg.load(EXAMPLES / "lists.tg"))
    monkeypatch.delattr(graphs.Interpreter, "evaluate")
    assert_close(program(normal(50), 0.5), normal(50))


def test_data_goes_in_and_comes_out(backend):
    assert str(tg.check(tg.parse(MAP)).functions["map"].type) == "fn(fn('a) -> 'b, List['a]) -> List['b]"
    rows, w = list(normal(4, 7)), normal(7, 2)
    results, same = run(MAP, as_list(rows), w, backend=backend)
    assert_close(list(items_of(results)), [(row @ w, np.int32((row @ w).argmax())) for row in rows])
    assert not any(np.shares_memory(*pair) for pair in zip(items_of(same), rows, strict=True))
    assert repr(run(MAP, as_list([]), w, backend=backend)[0]) == "Data('Nil')"


def test_recursion_100000_deep(backend):
    data = as_list(range(100_000))
    assert_identical(run(SUM, data, backend=backend), np.int64(100_000 * 99_999 // 2))
    assert len(repr(data)) < 400


def test_a_call_that_comes_last_takes_no_stack(monkeypatch, backend):
    monkeypatch.setattr(driver, "DEEPEST_STACK", 50)
    text = """def @main(%n: s32) {
      %done = ops.equal(%n, 0)
      %r = if %done { return 42 } else { %m = ops.subtract(%n, 1) %s = @main(%m) return %s }
      return %r }"""
    assert run(text, 1000, backend=backend) == 42
    with pytest.raises(tg.Error, match="calls are nested more than 50 deep"):
        run(SUM, as_list(range(60)), backend=backend)


def test_a_loop_may_carry_data(backend):
    text = (
        LIST
        + """
    def @more(%s) { %n = ops.index(%s, key=[0]) %go = ops.greater(%n, 0) return %go }
    def @push(%s) { %n = ops.index(%s, key=[0]) %l = ops.index(%s, key=[1])
                    %m = ops.subtract(%n, 1) %k = Cons(%n, %l) return %m, %k }
    def @main(%n: s32) { %none = Nil %s = tuple(%n, %none) %e = while(%s, condition=@more, body=@push)
                         %l = ops.index(%e, key=[1]) return %l }"""
    )
    assert list(items_of(run(text, 4, backend=backend))) == [1, 2, 3, 4]


def test_types_that_refer_to_one_another_and_an_empty_list_of_anything(backend):
    text = (
        LIST
        + """type Rose['a] { Node('a, List[Rose['a]]) }
    def @size(%rose) {
      %n = match %rose { Node(%x, %kids) { %m = @sizes(%kids) %k = ops.add(%m, 1) return %k } }
      return %n }
    def @sizes(%list) {
      %n = match %list {
        Nil { return 0 }
        Cons(%head, %tail) { %a = @size(%head) %b = @sizes(%tail) %c = ops.add(%a, %b) return %c } }
      return %n }
    def @main(%rose: Rose[pred]) { %none = Nil %a = @size(%rose) %b = @sizes(%none) return %a, %b }"""
    )
    leaf = tg.Data("Node", True, as_list([]))
    assert run(text, tg.Data("Node", False, as_list([leaf, leaf])), backend=backend) == (3, 0)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("Nil { return 0 }", "", "match has no case for Nil"),
        ("Cons(%head, %tail) { %rest = @main(%tail)", "Cons(%head) { %rest = 1", "2 names in the case Cons, but has 1"),
        ("Nil { return 0 }", "None { return 0 }", "the constructor None, which is not defined"),
        ("Nil { return 0 }", "Nil { return 0 } Nil { return 1 }", "the case Nil can never be reached"),
        ("Nil { return 0 }", "Nil { return %list }", "Cons"),
        ("return 0", "%x = Cons(1) return 0", "2 operands for Cons, but has 1"),
        ("%list: List[s64]", "%list: List", "List takes 1 type in brackets, but has 0"),
        ("%list: List[s64]", "%list: s64", "its subject to be List"),
        ("Cons('a, List['a])", "Cons('b, List['a])", "'b is not among the variables of List"),
        ("def @main", "type Other { Nil }\ndef @main", "Nil already belongs to List"),
    ],
)
def test_errors(old, new, cause):
    with pytest.raises(tg.Error, match=cause):
        tg.check(tg.parse(SUM.replace(old, new)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([normal(3)], "not a Data of Nil or Cons"),
        (tg.Data("Cons", normal(3)), "a Cons with 1 field"),
        (as_list([normal(3), normal(3, dtype=float)]), r"%list.Cons.0 must be f32\[n\], but is f64\[3\]"),
        (as_list([normal(3), normal(4)]), r"must be f32\[n\], but has the shape \[4\]"),
    ],
)
def test_wrong_data(data, cause, backend):
    with pytest.raises(tg.Error, match=cause):
        run(MAP, data, normal(3, 2), backend=backend)


def test_data_compares_by_value():
    assert as_list([1, np.ones(2)] * 5000) == as_list([1, np.ones(2)] * 5000)
    assert as_list([1, 2]) not in (as_list([1]), as_list([1, 3]), as_list([1, 2, 3]), tg.Data("Nil"))


def test_a_size_in_a_definition_that_nothing_settles(backend):
    with pytest.raises(tg.Error, match="the size n cannot be told"):
        run("type V { V(f32[n]) } def @main(%a: f32[3]) { %x = V(%a) return %x }", normal(3), backend=backend)
