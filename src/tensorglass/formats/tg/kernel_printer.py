"""The printer of loop kernels."""

from collections.abc import Iterator

from tensorglass.formats.tg.spelling import Annotate, NodePrinter, name_text
from tensorglass.ir.loops import (
    Barrier,
    Block,
    Buffer,
    Clamped,
    For,
    If,
    Kernel,
    Local,
    Prefetch,
    Shuffle,
    Store,
    loop_variable,
    mask_of,
)
from tensorglass.ir.nodes import Names, Node
from tensorglass.ir.sizes import Atom, Size, leaves, substitute


class KernelPrinter(NodePrinter):
    """Prints kernels, a statement to a line."""

    def __init__(self, annotate: Annotate | None = None) -> None:
        super().__init__(annotate)
        self._printed_variables: dict[Atom, Size] = {}
        """Each loop variable as the parser will know it, so that indices read back just as they are printed."""
        self._names = Names()
        self._size_names: set[str] = set()
        """The symbolic sizes of the kernel, which no loop variable may shadow."""

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        """The lines of a kernel. An output that is also an input is not declared again."""
        self._names = Names()
        self._size_names = set()
        for buffer in kernel.buffers:
            self._declare(buffer)
            self._size_names.update(str(atom) for extent in buffer.type.shape for atom in leaves(extent))
        inputs = ", ".join(map(self.typed, kernel.inputs))
        outputs = ", ".join(
            self.operand_text[buffer] if buffer in kernel.inputs else self.typed(buffer) for buffer in kernel.outputs
        )
        yield f"kernel @{name_text(kernel.name)}({inputs}) -> ({outputs}) {{"
        yield from self._block(kernel.body, "  ")
        yield "}"

    def _declare(self, item: Node | Buffer) -> None:
        self.give_name(item, self._names.fresh(item.name))

    def statement_text(self, node: Node) -> str:
        """The line of a node in a kernel, where `load` and `index` have a syntax of their own."""
        if node.op == "load" and isinstance(node.attributes.get("buffer"), Buffer):
            element = self._element(node.attributes["buffer"], node.attributes["index"])
            mask = mask_of(node)
            condition = f" if {self.operand_text[mask]}" if mask else ""
            return f"{self.typed(node)} = load {element}{condition}{self.comment(node)}"
        if node.op == "index" and list(node.attributes) == ["index"]:
            return f"{self.typed(node)} = index({self._index(node.attributes['index'])}){self.comment(node)}"
        return self.definition(node)

    def _block(self, block: Block, indent: str) -> Iterator[str]:
        for statement in block:
            match statement:
                case Node():
                    self._declare(statement)
                    yield indent + self.statement_text(statement)
                case Store(buffer, index, value):
                    yield f"{indent}store {self._element(buffer, index)} = {self.operand_text[value]}"
                case Prefetch(buffer, index):
                    yield f"{indent}prefetch {self._element(buffer, index)}"
                case Local(buffer, space):
                    self._declare(buffer)
                    yield f"{indent}{space} {self.typed(buffer)}"
                case Barrier():
                    yield f"{indent}barrier"
                case Shuffle(target, source, distance):
                    yield f"{indent}shuffle {self.operand_text[target]} = {self.operand_text[source]}, {distance}"
                case For(variable, extent, mode):
                    name = f"{variable.name}_loop" if variable.name in self._size_names else variable.name
                    printed_extent = substitute(extent, self._printed_variables)
                    self._printed_variables[variable] = loop_variable(name, printed_extent).size
                    yield f"{indent}for {name} in {mode}({self._index(extent)}) {{"
                case If(condition):
                    yield f"{indent}if {self.operand_text[condition]} {{"
            if isinstance(statement, For | If):
                yield from self._block(statement.body, indent + "  ")
                yield indent + "}"

    def _element(self, buffer: Buffer, index: Size) -> str:
        return f"{self.operand_text[buffer]}[{self._index(index)}]"

    def _index(self, index: Size) -> str:
        """An index expression, with the printed names of its loop variables and clamped values."""
        renamed = dict(self._printed_variables)
        for atom in leaves(index):
            if isinstance(atom, Clamped):
                stand_in = Node("", name=self.operand_text[atom.node].removeprefix("%"))
                renamed[atom] = Clamped(stand_in, atom.highest).size
        return str(substitute(index, renamed))
