"""Reading one module of HLO text.

Dumps run to hundreds of thousands of lines but repeat a few types and attribute lists. So each
distinct text of those is read once, and a line as XLA prints it takes a single regular expression.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tensorglass.formats.hlo.attributes import callee_form, read_attribute
from tensorglass.formats.hlo.lexicon import BLANK, NAME, Lexicon
from tensorglass.formats.hlo.order import with_order
from tensorglass.ir.attributes import Reference, Verbatim
from tensorglass.ir.errors import Error
from tensorglass.ir.locations import Location
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.types import UNKNOWN
from tensorglass.primitives.attributes import Form

Progress = Callable[[int], object]
"""It is told how many characters have been read."""

HEADER = re.compile(r"HloModule(?![\w.-])")
_NAME = re.compile(rf"%?({NAME}):?")
_ENTRY = re.compile(r"ENTRY(?![\w.-])")
_TABLE = r"(?:FileNames|FunctionNames|FileLocations|StackFrames)(?![\w.-])"
_TABLES = re.compile(rf'(?:{_TABLE}(?:{BLANK}\d++\s*+(?:"(?:[^"\\]|\\.)*+"|\{{[^}}]*+\}}))*+\s*+)++')
_DEFINED = rf"(ROOT(?![\w.-]){BLANK})?%?({NAME}):?{BLANK}="
_DEFINITION = re.compile(_DEFINED)
_NESTED_COMPUTATION = re.compile(rf"\{{{BLANK}{_DEFINED}")
COMPUTATION = re.compile(rf"ENTRY\s|%?{NAME}:?{BLANK}(?:\((?:[^\n]*\)\s*->|{BLANK}%?{NAME}:)|\{{{BLANK}{_DEFINED})")
_OPCODE = re.compile(rf"({NAME}){BLANK}\(")
_ATTRIBUTE_NAME = re.compile(r"([\w.-]+)\s*=")
_INDEX_COMMENT = re.compile(r"/\*index=\d+\*/")
_PLAIN_LINE = re.compile(
    rf"(\s*+)(ROOT )?%?({NAME}) = (\((?:[^()\n]++|\([^()\n]*+\))*+\)|\w++\[\S++) ([a-z][\w-]*+)"
    r"\(((?:[\w%., -]++|/\*index=\d++\*/)*+)\)((?:,[^\n]*+)?)(?=\n\s*+[^\s,/])"
)
_PLAIN_ATTRIBUTE = re.compile(r""", (\w++)=([\w%.>-]++|\{(?:[^{}()\[\]"'/]++|"[^"\\]*+"|\[[\d:]*+\])*+\})(?=,|$)|(.)""")


class Reader(Lexicon):
    def __init__(self, text: str, file: str, progress: Progress | None = None) -> None:
        super().__init__(text, file)
        self._progress = progress
        self._attribute_lists: dict[tuple[str, str], Mapping[str, Any]] = {}
        self._literals: dict[tuple[str, str], Any] = {}
        self._functions: dict[str, Function] = {}
        self._anonymous: dict[str, int] = {}
        self.module_end = 0
        """Where the last module that was read ends, before any blanks and comments."""

    def module(self) -> Module:
        """It ends where the text does or, once it has its entry, at whatever is not a computation."""
        self._functions, self._anonymous = {}, {}
        name, attributes, entry = "", {}, None
        if self.match(HEADER):
            name, attributes = self.need(_NAME, "the name of the module")[1], self._attributes("")
        if tables := self.match(_TABLES):
            attributes["stack_frames"] = Verbatim("\n".join(map(str.rstrip, tables[0].rstrip().split("\n"))))
        while not self._functions or self._goes_on(has_entry=entry is not None):
            start, is_entry = self.skip(), self.match(_ENTRY)
            if is_entry and entry:
                raise self.error(f"a second ENTRY, after %{entry}", start)
            last = self._computation()
            self.module_end = self.position
            entry = last if is_entry else entry
        # As in XLA, the last computation is the entry. But a dump that was cut between two also lacks its ENTRY.
        if not entry and "entry_computation_layout" in attributes and not self._fits(last, attributes):
            raise self.truncated("the ENTRY computation that the header describes")
        entry = entry or last
        return with_order(Module(name or f"module_{entry}", self._functions, entry, attributes=attributes))

    def _goes_on(self, has_entry: bool) -> bool:
        if self.at_end() or HEADER.match(self.text, self.position):
            return False
        return not has_entry or bool(COMPUTATION.match(self.text, self.position))

    def _fits(self, name: str, attributes: Mapping[str, Any]) -> bool:
        """Whether a computation has the types that the header gives for the entry."""
        type = self._functions[name].type
        shapes = re.compile(r"\w+\[[^\]]*\]")
        written = shapes.findall(attributes["entry_computation_layout"].text.replace(" ", ""))
        return written == shapes.findall(str(type).replace(" ", "")) or type.result is UNKNOWN

    def _computation(self) -> str:
        location, name = self.location(), self.need(_NAME, "a computation")[1]
        if self.sees("("):
            self.skip_brackets()  # the instructions say all that the signature does
            self.expect("->")
            self.type()
        function = self._body(name, location)
        if name in self._functions:
            raise Error(f"the computation %{name} is defined twice", location)
        self._functions[name] = replace(function, attributes=self._attributes(""))
        return name

    def _body(self, name: str, location: Location) -> Function:
        self.expect("{", f"to begin the computation %{name}")
        nodes: dict[str, Node] = {}
        roots: list[Node] = []
        while True:
            self._plain_lines(nodes, roots)
            if nodes and self.accept("}"):
                break
            head = self.need(_DEFINITION, f"an instruction or the end of the computation %{name}")
            node = self._instruction(head[2], nodes)
            if head[2] in nodes:
                raise self.error(f"%{head[2]} is defined twice", head.start())
            nodes[head[2]] = node
            roots += [node] if head[1] else []
        if len(roots) > 1:
            raise Error("a second ROOT", roots[1].location)
        parameters = sorted((x for x in nodes.values() if x.op == "parameter"), key=lambda x: x.attributes["number"])
        for number, parameter in enumerate(parameters):
            if parameter.attributes["number"] != number:
                raise Error(f"%{name} must number its parameters from 0 without gaps or repeats", parameter.location)
        ordered = tuple(nodes.values())
        return Function(name, tuple(parameters), ordered, roots[0] if roots else ordered[-1], {}, location)

    def _plain_lines(self, nodes: dict[str, Node], roots: list[Node]) -> None:
        """Read lines as long as they are as XLA prints them, and their types and constants have been seen."""
        text, file, types, lists = self.text, self.file, self.types, self._attribute_lists
        position, line = self.position, self.location(self.position).line
        while found := _PLAIN_LINE.match(text, position):
            indent, root, name, type, op, inside, rest = found.groups()
            names = (_INDEX_COMMENT.sub("", inside) if "/" in inside else inside).replace("%", "").split(", ")
            attributes = lists[op, rest] if (op, rest) in lists else self._plain_attributes(op, rest)
            if type not in types or attributes is None or name in nodes or "\n" not in indent:
                break
            if op == "parameter" and inside.isdecimal() and len(inside) < 10:
                operands, attributes = (), {"number": int(inside), **attributes}
            elif op == "constant" and (type, inside) in self._literals:
                operands, attributes = (), {**attributes, "value": self._literals[type, inside]}
            elif op in ("parameter", "constant") or None in (operands := tuple(map(nodes.get, names))):  # type: ignore[assignment]
                break
            line += indent.count("\n")
            column = found.start(5) - position - indent.rfind("\n")
            nodes[name] = Node(op, operands, attributes, types[type], name, Location(file, line, column, text))
            if root:
                roots.append(nodes[name])
            position = found.end()
        self.position = position
        if self._progress:
            self._progress(position)

    def _plain_attributes(self, op: str, text: str) -> Mapping[str, Any] | None:
        attributes = {}
        for name, value, other in _PLAIN_ATTRIBUTE.findall(text):
            if other or name in attributes or name in ("number", "value") or ("=" in value and callee_form(op, name)):
                return None
            attributes[name] = read_attribute(op, name, value)
        return self._attribute_lists.setdefault((op, text), attributes)

    def _instruction(self, name: str | None, nodes: dict[str, Node]) -> Node:
        """One without a name is an operand of another, and has no attributes."""
        start, type = self.skip(), self.optional_type()
        self.types[written_type := self.text[start : self.position]] = type
        opcode = self.need(_OPCODE, "an op, with its operands in parentheses")
        op, location = opcode[1], self.location(opcode.start())
        operands, first = tuple[Node, ...](), dict[str, Any]()
        if op not in ("parameter", "constant"):
            operands = self.items(lambda: self._operand(nodes), ")")
        elif type is UNKNOWN:
            raise Error(f"a {op} needs its type", location)
        else:
            first = {"number": self.integer()} if op == "parameter" else {"value": self.literal(type)}
            if op == "constant" and self.position - opcode.end() < 30:
                self._literals[written_type, self.text[opcode.end() : self.position]] = first["value"]
            self.expect(")")
        attributes = self._shared_attributes(op) if name else {}
        return Node(op, operands, {**attributes, **first} if first else attributes, type, name or "", location)

    def _operand(self, nodes: dict[str, Node]) -> Node:
        start = self.skip()
        self.optional_type()
        if _OPCODE.match(self.text, self.skip()):
            self.position = start
            node = self._instruction(None, nodes)
            name = self._invented(f"{node.op}.anon", nodes)
            return nodes.setdefault(name, replace(node, name=name))
        found = self.need(_NAME, "an operand")
        if found[1] not in nodes and self.at_end():
            raise self.truncated("the end of the operands")
        if found[1] not in nodes:
            raise self.error(f"%{found[1]} is not defined before this use", found.start())
        return nodes[found[1]]

    def _invented(self, stem: str, taken: Mapping[str, object]) -> str:
        """The name that XLA gives to what was written without one."""
        while True:
            number = self._anonymous[stem] = self._anonymous.get(stem, -1) + 1
            if (name := f"{stem}.{number}" if number else stem) not in taken:
                return name

    def _shared_attributes(self, op: str) -> Mapping[str, Any]:
        start, known = self.position, len(self._functions)
        attributes = self._attributes(op)
        written = self.text[start : self.position]
        line = written.partition("\n")[0]
        if written.rstrip() == line.rstrip() and len(self._functions) == known:
            return self._attribute_lists.setdefault((op, line), attributes)
        return attributes

    def _attributes(self, op: str) -> dict[str, Any]:
        attributes, end = {}, self.position
        while self.accept(","):
            name = self.need(_ATTRIBUTE_NAME, "an attribute")
            if name[1] in attributes or (op, name[1]) in (("parameter", "number"), ("constant", "value")):
                raise self.error(f"the attribute {name[1]} is given twice", name.start())
            attributes[name[1]], end = self._attribute(op, name[1]), self.position
        self.position = end
        return attributes

    def _attribute(self, op: str, name: str) -> Any:
        form, start = callee_form(op, name), self.skip()
        if form is Form.FUNCTION and _NESTED_COMPUTATION.match(self.text, start):
            return self._callee()
        if form is Form.FUNCTIONS and "=" in (text := self.value_text()) and text.startswith("{"):
            self.position = start + 1
            return self.items(self._callee, "}")
        self.position = start
        return read_attribute(op, name, self.value_text())

    def _callee(self) -> Reference:
        """A computation may be written where it is used."""
        if not self.sees("{"):
            return Reference(self.need(_NAME, "a computation")[1])
        function = self._body("_", self.location())
        name = self._invented("_", self._functions)
        self._functions[name] = replace(function, name=name)
        return Reference(name)
