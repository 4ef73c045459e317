"""Patterns on types and layouts. Tried on a node, each looks at the node's own."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from tensorglass.formats.tg.values import ValueParser
from tensorglass.ir import types
from tensorglass.ir.dtypes import DTYPES, Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import UNKNOWN, Layout, TensorType, TupleType, Type, map_tensors
from tensorglass.matching.faults import shown
from tensorglass.matching.lists import Listed, items_text
from tensorglass.matching.patterns import ANYTHING, MISSING, Binding, Part, Pattern, Test, as_pattern
from tensorglass.matching.value_patterns import value

KINDS = {
    "floating": Kind.FLOAT,
    "integer": Kind.INTEGER,
    "signed": Kind.SIGNED,
    "unsigned": Kind.UNSIGNED,
    "inexact": Kind.INEXACT,
}


def need_count(number: Any, what: str) -> None:
    if type(number) is not int or number < 0:
        raise Error(f"{what} must be a whole number from 0, not {number!r}")


def _type_of(subject: Any) -> Any:
    return subject.type if isinstance(subject, Node) else subject


def _type_words(subject: Any) -> str:
    return "no type, since the module is not checked" if _type_of(subject) is UNKNOWN else shown(_type_of(subject))


def _of_tensor(get: Callable[[TensorType], Any], otherwise: Any = MISSING) -> Callable[[Any], Any]:
    def of(subject: Any) -> Any:
        type = subject.type if isinstance(subject, Node) else subject
        return get(type) if isinstance(type, TensorType) else otherwise

    return of


def _tensor_test(text: str, wanted: str, holds: Callable[[TensorType], object], found: Any = None) -> Pattern:
    words = _of_tensor(found or str, "")
    return Test(text, "type", wanted, _of_tensor(holds, False), lambda x: words(x) or _type_words(x))


def typed(pattern: Any) -> Pattern:
    """A node whose type fits. Inside it, a capture takes the type rather than the node."""
    inner = as_pattern(pattern)
    suffix = f": {inner.within(Binding.PREFIXED)}"
    part = Part("_" + suffix, "the type", ("node", "type"), lambda x: getattr(x, "type", MISSING), inner)
    part.suffix, part.binding = suffix, Binding.TYPED
    return part


def dtype(wanted: Any) -> Pattern:
    """A name such as "f32"; "floating", "integer", "signed", "unsigned" or "inexact"; or a capture."""
    if isinstance(wanted, Pattern) and wanted.noun == "type":
        return wanted
    if isinstance(wanted, Pattern):
        return Part(f"dtype({wanted})", "the dtype", ("type", "dtype"), _of_tensor(lambda x: x.dtype), wanted)
    if (name := str(wanted)) not in DTYPES | KINDS:
        raise Error(f"{name} is not a dtype, nor one of {', '.join(KINDS)}")
    accepted = {x for x in DTYPES.values() if x.name == name or (name in KINDS and x.kind in KINDS[name])}
    words = f"the dtype {name}" if name in DTYPES else f"any {name} dtype"
    return _tensor_test(name, words, lambda x: x.dtype in accepted, lambda x: x.dtype.name)


def rank(count: int) -> Pattern:
    need_count(count, "a rank")
    return _tensor_test(f"rank({count})", f"rank {count}", lambda x: x.rank == count, lambda x: f"rank {x.rank}")


def shape(*sizes: Any) -> Pattern:
    """Each size is a number, the text of a symbolic size, a pattern such as a capture, or `...`."""
    listed = value(sizes)
    get = _of_tensor(lambda x: x.shape)
    pattern = Listed("_" + listed.text, get, listed.parts, noun="type", item="size", item_noun="size")
    pattern.suffix = listed.text
    return pattern


def scalar() -> Pattern:
    return _tensor_test("scalar", "a scalar shape", lambda x: not x.shape)


def effectively_scalar() -> Pattern:
    """Of any rank, but with one element."""
    return _tensor_test("effectively_scalar", "a shape of one element", lambda x: all(size == 1 for size in x.shape))


def array() -> Pattern:
    """Neither a tuple nor a token."""
    return _tensor_test("array", "the form of an array", lambda x: x.dtype.kind in Kind.DATA)


def dense_array() -> Pattern:
    return _tensor_test(
        "dense_array", "the form of a dense array", lambda x: x.dtype.kind in Kind.DATA and _is_dense(x)
    )


def tuple_type(*elements: Any) -> Pattern:
    """With no elements given, any tuple."""
    if not elements:
        return Test("tuple_type", "type", "the form of a tuple", lambda x: _elements(x) is not MISSING, _type_words)
    parts = list(map(as_pattern, elements))
    text = f"tuple_type({', '.join(items_text(parts))})"
    return Listed(text, _elements, parts, noun="type", item="element", item_noun="type")


def _elements(subject: Any) -> Any:
    return own.elements if isinstance(own := _type_of(subject), TupleType) else MISSING


def subtype(path: int | Sequence[int], pattern: Any) -> Pattern:
    """What is reached by taking these elements of nested tuples, one after another."""
    inner, path = as_pattern(pattern), list(path) if isinstance(path, Sequence) else [path]
    for position in path:
        need_count(position, "a position in a tuple")

    def get(subject: Any) -> Any:
        part = _type_of(subject)
        for position in path:
            if not isinstance(part, TupleType) or position >= len(part.elements):
                return MISSING
            part = part.elements[position]
        return part

    return Part(f"subtype({path}, {inner})", f"the part at {path}", ("type", "type"), get, inner)


def as_type(type: Any) -> Type:
    if isinstance(type, Type):
        return type
    if not isinstance(type, str):
        raise Error(f"expected a type or its text, not {type!r}")
    parser = ValueParser(type, "<type>")
    parsed = parser.type()
    if not parser.at_end():
        raise parser.expected("the end of the type")
    return parsed


def _comparison(name: str, words: str, type: Any, essence: Callable[[Type], Type]) -> Pattern:
    model = as_type(type)
    wanted = essence(model)

    def holds(subject: Any) -> bool:
        return isinstance(own := _type_of(subject), Type) and essence(own) == wanted

    return Test(f"{name}({model})", "type", f"{words} {model}", holds, _type_words)


def equal(type: Any) -> Pattern:
    """Layouts count. One that is not written is row-major."""
    return _comparison("equal", "exactly the type", type, lambda whole: map_tensors(whole, _laid_out))


def compatible(type: Any) -> Pattern:
    """Equal but for layouts."""
    return _comparison("compatible", "a type compatible with", type, types.without_layouts)


# Layouts


def _laid_out(tensor: TensorType) -> TensorType:
    return TensorType(tensor.dtype, tensor.shape, tensor.layout or Layout(tuple(range(tensor.rank))[::-1]))


def _layout_of(subject: Any) -> Any:
    return subject if isinstance(subject, Layout) else _of_tensor(lambda x: _laid_out(x).layout)(subject)


def _layout_words(subject: Any) -> str:
    return _type_words(subject) if (own := _layout_of(subject)) is MISSING else str(own)


def layout(wanted: Any = ANYTHING) -> Pattern:
    """Text such as "{0,1}", the axes from minor to major, or a pattern such as a capture. By default, any layout."""
    if isinstance(wanted, Pattern):
        return Part(f"layout({wanted})", "the layout", ("type", "layout"), _layout_of, wanted)
    text = "{" + ",".join(map(str, wanted)) + "}" if isinstance(wanted, list | tuple) else str(wanted)
    if not isinstance(holder := as_type(f"f32[]{text}"), TensorType) or not (model := holder.layout):
        raise Error(f"{wanted!r} is not a layout")
    test = Test(f"_{model}", "layout", f"the layout {model}", lambda x: _layout_of(x) == model, _layout_words)
    test.suffix = str(model)
    return test


def _is_dense(subject: Any) -> bool:
    """Older versions of XLA mark each axis of a sparse tensor in `D(...)`."""
    return (own := _layout_of(subject)) is not MISSING and not re.search(r"D\([^)]*[CSH]", own.details)


def dense() -> Pattern:
    return Test("dense", "layout", "a dense layout", _is_dense, _layout_words)
