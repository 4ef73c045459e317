"""Writing one LLVM function as text. llvmlite's own builder is several times slower."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType


class Value(NamedTuple):
    text: str
    element: str
    lanes: int = 0
    """0 for a scalar, which stands for the same value in every lane."""

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def type(self) -> str:
        return type_text(self.element, self.lanes)


def type_text(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def element_type(dtype: DType) -> str:
    """Narrow floats and complex numbers are held as their bits."""
    bits = 8 * dtype.bytes if dtype.is_float else dtype.bits
    return {dtypes.f32: "float", dtypes.f64: "double"}.get(dtype, f"i{bits}")


def integer(number: int, element: str = "i64") -> Value:
    return Value(str(number), element)


def vector(numbers: Iterable[int], element: str = "i32") -> Value:
    parts = [f"{element} {number}" for number in numbers]
    return Value(f"<{', '.join(parts)}>", element, len(parts))


def zeros(element: str, lanes: int) -> Value:
    return Value("zeroinitializer", element, lanes)


def constant(value: Array, dtype: DType) -> Value:
    element = element_type(dtype)
    bits = int.from_bytes(value.tobytes(), sys.byteorder)
    if element.startswith("i"):
        return integer(bits % 2 ** int(element[1:]), element)
    if math.isfinite(value):
        return Value(re.sub(r"^(-?\d+)e", r"\1.0e", repr(float(value))), element)
    return Value(f"bitcast (i{dtype.bits} {bits} to {element})", element)


def identifier(name: str) -> str:
    """A user's name with nothing left in it that means something to LLVM or to an assembler."""
    return re.sub(r"\W", "_", name, flags=re.ASCII)[:80]


class Writer:
    def __init__(self, is_for_gpu: bool = False) -> None:
        self.is_for_gpu = is_for_gpu
        """That has no C library and no masked vectors, and takes several instructions for an index of 64 bits."""
        self.declarations: set[str] = set()
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._numbers = count()
        self._label = "entry"
        self._computed: dict[str, Value] = {}

    def function(self, signature: str, attributes: str = "", result: str = "void") -> str:
        body = "\n".join(self._allocations + self._lines)
        return f"define {signature} nounwind {attributes}{{\nentry:\n{body}\n  ret {result}\n}}"

    def name(self, hint: str = "v") -> str:
        return f"{'_' * hint[:1].isdigit()}{identifier(hint)}.{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def fresh(self, element: str, lanes: int, instruction: str) -> Value:
        """An instruction whose result may differ each time, such as a load of memory that changes."""
        value = Value(f"%v{next(self._numbers)}", element, lanes)
        self.do(f"{value.text} = {instruction}")
        return value

    def pure(self, element: str, lanes: int, instruction: str) -> Value:
        """An instruction that is not written again. Unrolled loops repeat most of theirs."""
        if instruction not in self._computed:
            self._computed[instruction] = self.fresh(element, lanes, instruction)
        return self._computed[instruction]

    def once(self, key: str, make: Callable[[], Value]) -> Value:
        """For several pure instructions, which take long to work out again."""
        if key not in self._computed:
            self._computed[key] = make()
        return self._computed[key]

    def allocate(self, hint: str, element: str, length: int) -> Value:
        pointer = Value(f"%{self.name(hint)}", "ptr")
        self._allocations.append(f"  {pointer.text} = alloca [{length} x {element}], align 64")
        return pointer

    # Instructions. Where some operands are vectors, the scalars are spread over the lanes.

    def spread(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.text.startswith("%"):
            return Value(f"splat ({value})", value.element, lanes)
        return self.shuffle(self.insert(Value("poison", value.element, lanes), value, 0), [0] * lanes)

    def alike(self, *values: Value) -> list[Value]:
        lanes = max(value.lanes for value in values)
        return [self.spread(value, lanes) for value in values]

    def binary(self, operation: str, a: Value, b: Value | int) -> Value:
        a, b = self.alike(a, integer(b, a.element) if isinstance(b, int) else b)
        element = "i1" if operation[1:4] == "cmp" else a.element
        return self.pure(element, a.lanes, f"{operation} {a}, {b.text}")

    def select(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        lanes = max(condition.lanes, chosen.lanes, otherwise.lanes)
        chosen, otherwise = self.spread(chosen, lanes), self.spread(otherwise, lanes)
        return self.pure(chosen.element, lanes, f"select {condition}, {chosen}, {otherwise}")

    def cast(self, operation: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        return self.pure(element, value.lanes, f"{operation} {value} to {type_text(element, value.lanes)}")

    def call(self, function: str, element: str, *operands: Value, flags: str = "") -> Value:
        """Of a function without effects that works on each lane."""
        alike = self.alike(*operands)
        arguments, lanes = ", ".join(map(str, alike)) + flags, alike[0].lanes
        return self.pure(element, lanes, f"call {type_text(element, lanes)} @{function}({arguments})")

    def shuffle(self, value: Value, order: Sequence[int]) -> Value:
        """A position past the last lane gives zero."""
        if list(order) == list(range(value.lanes)):
            return value
        return self.mix(value, zeros(value.element, value.lanes), order)

    def mix(self, a: Value, b: Value, order: Sequence[int]) -> Value:
        """The lanes of `b` are counted after those of `a`."""
        return self.pure(a.element, len(order), f"shufflevector {a}, {b}, {vector(order)}")

    def extract(self, value: Value, lane: int) -> Value:
        return self.pure(value.element, 0, f"extractelement {value}, i32 {lane}") if value.lanes else value

    def insert(self, into: Value, value: Value, lane: int) -> Value:
        return self.pure(into.element, into.lanes, f"insertelement {into}, {value}, i32 {lane}")

    def offset(self, pointer: Value, element: str, distance: Value | int) -> Value:
        if distance == 0:
            return pointer
        distance = integer(distance) if isinstance(distance, int) else distance
        return self.pure("ptr", distance.lanes, f"getelementptr {element}, {pointer}, {distance}")

    # Control flow

    def begin(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._label = label

    def return_if(self, condition: Value, result: str = "void") -> None:
        with self.when(condition):
            self.do(f"ret {result}")
            self.begin(self.name("unreachable"))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """For code that may not run, whose values must not be used after it."""
        known = len(self._computed)
        yield
        while len(self._computed) > known:
            self._computed.popitem()

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, after = self.name("then"), self.name("after")
        self.do(f"br {condition}, label %{then}, label %{after}")
        self.begin(then)
        with self.scope():
            yield
        self.do(f"br label %{after}")
        self.begin(after)

    @contextmanager
    def loop(self, hint: str, extent: Value) -> Iterator[Value]:
        name = self.name(hint)
        variable = Value(f"%{name}", "i64")
        with self.when(self.binary("icmp sgt", extent, 0)):
            before = self._label
            self.do(f"br label %{name}.body")
            self.begin(f"{name}.body")
            self.do(f"%{name} = phi i64 [0, %{before}], [%{name}.next, %{name}.latch]")
            yield variable
            self.do(f"br label %{name}.latch")
            self.begin(f"{name}.latch")
            self.do(f"%{name}.next = add nuw nsw {variable}, 1")
            more = self.binary("icmp slt", Value(f"%{name}.next", "i64"), extent)
            self.do(f"br {more}, label %{name}.body, label %{name}.end")
            self.begin(f"{name}.end")
