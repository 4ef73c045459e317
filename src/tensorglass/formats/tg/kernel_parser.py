"""The parser of loop kernels. It also verifies them: every value is in scope, scalar, and of the right dtype."""

import re
from dataclasses import replace

from tensorglass.formats.tg.values import WORD, ValueParser
from tensorglass.ir import sizes
from tensorglass.ir.dtypes import Kind, pred
from tensorglass.ir.errors import Error
from tensorglass.ir.loops import (
    Barrier,
    Block,
    Buffer,
    Clamped,
    For,
    If,
    Kernel,
    Local,
    Mode,
    Prefetch,
    Shuffle,
    Space,
    Statement,
    Store,
    loop_variable,
    nodes_in,
)
from tensorglass.ir.loops import index_value as make_index
from tensorglass.ir.loops import load as make_load
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Size, Symbol
from tensorglass.ir.types import UNKNOWN, TensorType, Type

_IF_STATEMENT = re.compile(r'if\s*%(?:"[^"\n]*"|[\w.-]+)(?:\s|#[^\n]*+)*+\{')
_MODE = re.compile("|".join(Mode))


class KernelParser(ValueParser):
    """Parses `kernel`. Sizes here may also use loop variables, and `clamp(%value, highest)`."""

    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        self._scope: dict[str, Node | Buffer] = {}
        self._variables: dict[str, Symbol] = {}
        self._read_only: set[Buffer] = set()

    def kernel(self, name: str) -> Kernel:
        """Parse what follows `kernel @name`."""
        location = self.location()
        self.expect("(")
        inputs = self.items(self._buffer, ")")
        self.expect("->")
        self.expect("(")
        outputs = self.items(self._output, ")")
        if len(set(outputs)) < len(outputs) or not outputs:
            raise Error("a kernel needs outputs, each named once", location)
        self._read_only = set(inputs) - set(outputs)
        body = self._block()
        self._scope = {}
        return Kernel(name, inputs, outputs, body, location)

    def _buffer(self) -> Buffer:
        name = self.new_name(self._scope)
        self.expect(":", "and the type of the buffer")
        start = self.skip()
        type = self._uncached_type()  # a word in it may be a loop variable here, and a symbol elsewhere
        if not isinstance(type, TensorType) or not all(map(_is_loop_invariant, type.shape)):
            raise self.error(f"a buffer cannot have the type {type}", start)
        buffer = self._scope[name] = Buffer(name, type)
        return buffer

    def _output(self) -> Buffer:
        """Parse a new buffer, or the name of an input that is updated in place."""
        start = self.skip()
        is_declared = self.name("%") in self._scope
        self.position = start
        buffer: Buffer = self.lookup(self._scope, Buffer) if is_declared else self._buffer()
        return buffer

    def _block(self) -> Block:
        self.expect("{")
        outer = dict(self._scope)
        statements = []
        while not self.accept("}"):
            statements.append(self._statement())
        self._scope = outer
        return tuple(statements)

    def _statement(self) -> Statement:
        if self.keyword("for"):
            return self._loop()
        if self.keyword("if"):
            condition = self._scalar(TensorType(pred))
            return If(condition, self._block())
        for space in Space:
            if self.keyword(space):
                return Local(self._buffer(), space)
        if self.keyword("barrier"):
            return Barrier()
        if self.keyword("shuffle"):
            return self._shuffle()
        if self.keyword("prefetch"):
            return self._prefetch()
        if self.keyword("store"):
            return self._store()
        if not self.sees("%"):
            raise self.expected("a statement or '}'")
        return self._definition()

    def _prefetch(self) -> Prefetch:
        start = self.skip()
        buffer, index = self._element()
        if nodes_in(index):
            raise self.error("a prefetch cannot depend on data", start)
        return Prefetch(buffer, index)

    def _store(self) -> Store:
        start = self.skip()
        buffer, index = self._element()
        self._check_writable(buffer, start)
        self.expect("=")
        value = self._scalar(TensorType(buffer.type.dtype))
        return Store(buffer, index, value, self.location(start))

    def _check_writable(self, buffer: Buffer, start: int) -> None:
        if buffer in self._read_only:
            raise self.error(f"%{buffer.name} is only an input, so it cannot be stored to", start)

    def _shuffle(self) -> Shuffle:
        start = self.skip()
        target = self.lookup(self._scope, Buffer)
        self._check_writable(target, start)
        self.expect("=")
        source = self.lookup(self._scope, Buffer)
        self.expect(",")
        distance = self.size()
        if not (isinstance(distance, int) and distance in (1, 2, 4, 8, 16)):
            raise self.error("the distance of a shuffle is 1, 2, 4, 8 or 16", start)
        are_two_matrices = target is not source and target.type == source.type and source.type.rank == 2
        if not are_two_matrices or source.type.shape[0] % (2 * distance):
            raise self.error(f"a shuffle takes two matrices of one type, with a multiple of {2 * distance} rows", start)
        return Shuffle(target, source, distance)

    def _loop(self) -> For:
        word = self.need(WORD, "a loop variable")
        if word[0] in self._variables:
            raise self.error(f"{word[0]} is already the variable of an enclosing loop", word.start())
        self.expect("in")
        mode = Mode(self.need(_MODE, f"one of {', '.join(Mode)}")[0])
        self.expect("(")
        extent = self.size()
        self.expect(")")
        variable = self._variables[word[0]] = loop_variable(word[0], extent)
        body = self._block()
        del self._variables[word[0]]
        return For(variable, extent, mode, body)

    def _definition(self) -> Node:
        name = self.new_name(self._scope)
        start = self.skip()
        type = self.annotation()
        if not isinstance(type, TensorType) or type.rank:
            raise self.error("a value in a kernel needs a scalar type, such as `: f32`", start)
        self.expect("=")
        location = self.location()
        if self.keyword("load"):
            buffer, index = self._element()
            node = make_load(buffer, index, self._mask())
            if node.type != type:
                raise self.error(f"%{buffer.name} holds {node.dtype}, not {type.dtype}", start)
        elif self.keyword("index"):
            if type.dtype.name not in ("s32", "s64"):
                raise self.error("an index is s32 or s64", start)
            self.expect("(")
            node = make_index(self.size(), type.dtype)
            self.expect(")")
        else:
            node = self.node(name, type, self._scalar)
        node = self._scope[name] = replace(node, name=name, location=location)
        return node

    def _mask(self) -> Node | None:
        """Parse the `if %mask` of a masked load. An `if` with a block after it is the next statement instead."""
        if _IF_STATEMENT.match(self.text, self.skip()) or not self.keyword("if"):
            return None
        return self._scalar(TensorType(pred))

    def _element(self) -> tuple[Buffer, Size]:
        """Parse `%buffer[index]`."""
        buffer = self.lookup(self._scope, Buffer)
        self.expect("[")
        index = self.size()
        self.expect("]")
        return buffer, index

    def _scalar(self, type: Type = UNKNOWN) -> Node:
        start = self.skip()
        node: Node = self.lookup(self._scope)
        if type is not UNKNOWN and node.type != type:
            raise self.error(f"%{node.name} is {node.type}, but {type} is needed here", start)
        return node

    def symbol(self, word: re.Match[str]) -> Size:
        return self._variables[word[0]].size if word[0] in self._variables else super().symbol(word)

    def size_function(self, word: re.Match[str]) -> Size:
        if word[0] != "clamp":
            return super().size_function(word)
        node = self._scalar()
        self.expect(",")
        highest = self.size()
        self.expect(")")
        if node.dtype.kind not in Kind.INTEGER or not _is_loop_invariant(highest):
            raise self.error("clamp takes an integer value and a size that no loop changes", word.start())
        return Clamped(node, highest).size


def _is_loop_invariant(size: Size) -> bool:
    """Whether a size depends on no loop variable and no data. A negative number is no size at all."""
    if isinstance(size, int):
        return size >= 0
    return all(isinstance(atom, Symbol) and atom.extent is None for atom in sizes.leaves(size))
