"""Sizes and indices as LLVM instructions."""

from collections.abc import Mapping
from functools import reduce

from tensorglass.codegen.llvm.writer import Value, Writer, integer
from tensorglass.ir import sizes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.loops import Clamped
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Apply, Atom, Monomial, Size, Symbol


class Indices:
    def __init__(self, writer: Writer, nodes: Mapping[Node, Value] | None = None) -> None:
        self.writer = writer
        self.nodes = {} if nodes is None else nodes
        self.symbols: dict[Atom, Value] = {}
        self.fixed: dict[Atom, Size] = {}
        """The variables of unrolled loops, at the iteration that is being written."""
        self.extents: dict[Atom, Size] = {}
        """Those of the same loops."""

    def settled(self, index: Size) -> Size:
        return sizes.substitute(index, self.fixed)

    def varies(self, atom: Atom) -> bool:
        """Whether a symbol or a clamped value differs from lane to lane."""
        return bool((self.nodes[atom.node] if isinstance(atom, Clamped) else self.symbols[atom]).lanes)

    def value(self, index: Size, element: str = "i64") -> Value:
        """Sums and products may wrap on the way, as long as the whole fits `element`."""
        # The terms of the outer loops come first, so that their sum can leave the inner loops.
        order = {symbol: position for position, symbol in enumerate(self.symbols)}

        def depth(term: tuple[Monomial, int]) -> tuple[int, str]:
            leaves = (leaf for atom in term[0] for leaf in atom.size.leaves)
            return max((order.get(leaf, -1) for leaf in leaves), default=len(order)), str(term)

        terms = [self._term(*term, element) for term in sorted(sizes.terms(self.settled(index)).items(), key=depth)]
        return reduce(lambda a, b: self.writer.binary("add", a, b), terms) if terms else integer(0, element)

    def offset(self, index: Size) -> Value:
        return self.narrowest(index)[0] if self.writer.is_for_gpu else self.value(index)

    def narrowest(self, *indices: Size) -> list[Value]:
        """In 32 bits if they vary and all fit, since vectors of those take half the work."""
        fits = all(max(map(abs, sizes.interval(index))) < 2**30 for index in indices)
        varies = any(self.varies(leaf) for index in indices for leaf in sizes.leaves(self.settled(index)))
        return [self.value(index, "i32" if fits and (varies or self.writer.is_for_gpu) else "i64") for index in indices]

    def _term(self, monomial: Monomial, coefficient: int, element: str) -> Value:
        factors = [self._resized(self._atom(atom), element) for atom in monomial]
        factors += [integer(coefficient, element)] if coefficient != 1 or not factors else []
        return reduce(lambda a, b: self.writer.binary("mul", a, b), factors)

    def _resized(self, value: Value, element: str) -> Value:
        return self.writer.cast("sext" if element == "i64" else "trunc", value, element)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Clamped):
            return self._clamped(atom)
        if not isinstance(atom, Apply):
            return self.symbols[atom]
        if all(isinstance(leaf, Symbol) and leaf.extent is None for leaf in atom.size.leaves):  # no loop changes it
            return self.writer.once(str(atom), lambda: self._applied(atom))
        return self._applied(atom)

    def _applied(self, atom: Apply) -> Value:
        writer, arguments = self.writer, self.narrowest(*atom.arguments)
        element = arguments[0].element
        if atom.function in ("min", "max"):
            return reduce(lambda a, b: writer.call(f"llvm.s{atom.function}", element, a, b), arguments)
        if atom.function == "bit_length":
            positive = writer.call("llvm.smax", element, arguments[0], integer(0, element))
            leading = writer.call("llvm.ctlz", element, positive, flags=", i1 false")
            return writer.binary("sub", integer(int(element[1:]), element), leading)
        return self._division(atom, *arguments)

    def _division(self, atom: Apply, dividend: Value, divisor: Value) -> Value:
        """It rounds down, and gives 0 for a divisor that is not positive."""
        writer, element = self.writer, dividend.element
        is_positive = sizes.at_most(1, atom.arguments[1])
        safe = divisor if is_positive else writer.call("llvm.smax", element, divisor, integer(1, element))
        if sizes.at_most(0, atom.arguments[0]):
            result = writer.binary("udiv", dividend, safe)
        else:
            # Below zero, flipping every bit before and after the division makes it round down.
            sign = writer.binary("ashr", dividend, int(element[1:]) - 1)
            result = writer.binary("xor", writer.binary("udiv", writer.binary("xor", dividend, sign), safe), sign)
        if atom.function == "%":
            result = writer.binary("sub", dividend, writer.binary("mul", result, safe))
        return (
            result if is_positive else writer.select(writer.binary("icmp sgt", divisor, 0), result, integer(0, element))
        )

    def _clamped(self, atom: Clamped) -> Value:
        writer, value = self.writer, self.nodes[atom.node]
        if atom.node.dtype.kind is Kind.SIGNED:
            value = writer.call("llvm.smax", value.element, value, integer(0, value.element))
        highest = self.value(sizes.maximum(atom.highest, 0))
        return writer.call("llvm.umin", "i64", writer.cast("zext", value, "i64"), highest)
