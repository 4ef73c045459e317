"""Value numbering across modules: nodes and functions that differ only in names, metadata and order get one number."""

import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from tensorglass.ir.attributes import Reference, Verbatim, frozen, map_parts, references_in
from tensorglass.ir.loops import Kernel
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.types import Type, without_default_layouts
from tensorglass.primitives import OPS

_IGNORED = {"metadata", "nests", "origin", "original_value", "statistics", "control-predecessors"}
_WORD_OR_NAME = re.compile(r'[%@](?:[\w.-]+|"(?:[^"\\]|\\.)*")|\w+')


def meaningful_attributes(node: Node) -> dict[str, Any]:
    """A node's attributes, without those that only describe it or that restate a default."""
    known = OPS[node.op].attributes if node.op in OPS else {}
    given = ((name, value) for name, value in node.attributes.items() if name not in _IGNORED)
    return {name: value for name, value in given if name not in known or frozen(value) != frozen(known[name].default)}


def without_callee_names(value: Any) -> Any:
    """An attribute's value with one placeholder for every reference to a function or kernel."""
    return map_parts(value, lambda part: Reference if isinstance(part, Reference) else part)


def control_predecessors(node: Node, by_name: Mapping[str, Node]) -> list[Node]:
    """The nodes that must run before a node although it does not read them."""
    value = node.attributes.get("control-predecessors")
    if not isinstance(value, Verbatim):
        return []
    return [by_name[name] for name in re.findall(r"[\w.-]+", value.text) if name in by_name]


class Numbering(dict[Hashable, int]):
    """A table that gives each new key the next number. Unlike hashes, these numbers never collide."""

    def __missing__(self, key: Hashable) -> int:
        return self.setdefault(key, len(self))


class Head(NamedTuple):
    """What a node does, apart from its type and its operands."""

    number: int
    """Stands for the op and its attributes, in which all callees count as equal."""
    callees: list[str]


class Fingerprints:
    """The value numbers of one module. Those of two modules are comparable if they share a `Numbering`."""

    def __init__(self, module: Module, numbering: Numbering) -> None:
        self.module = module
        self.numbering = numbering
        # These caches go by identity, since a dump shares a few such objects among very many nodes.
        self._types: dict[int, int] = {}
        self._heads: dict[tuple[str, int], Head] = {}
        self.functions = {name: numbering[anonymous_lines(kernel)] for name, kernel in module.kernels.items()}
        """The number of each kernel, and of each function that the entry reaches."""
        self.is_recursive = False
        self._number_functions()

    def _number_functions(self) -> None:
        """Number callees before their callers. The callee of a recursive call counts as equal to any."""
        entry = self.module.entry
        stack = [(entry, self._callees(entry))]
        entered = {entry.name}
        while stack:
            function, callees = stack[-1]
            name = next((name for name in callees if name not in self.functions), None)
            if name is None:
                stack.pop()
                self.functions[function.name] = self._function_number(function)
            elif name in entered:
                self.is_recursive = True
            else:
                entered.add(name)
                callee = self.module.functions[name]
                stack.append((callee, self._callees(callee)))

    def _callees(self, function: Function) -> Iterator[str]:
        functions = self.module.functions
        return (name for node in function.nodes for name in self.head(node).callees if name in functions)

    def _function_number(self, function: Function) -> int:
        numbers = self.value_numbers(function)
        body = tuple(sorted(numbers.values()))
        return self.numbering[numbers[function.result], body, frozen(dict(function.attributes))]

    def type(self, type: Type) -> int:
        """The number of a type. Writing out a default layout makes no difference."""
        number = self._types.get(id(type))
        if number is None:
            number = self._types[id(type)] = self.numbering[without_default_layouts(type)]
        return number

    def head(self, node: Node) -> Head:
        """The number of a node's op and attributes, and the names of its callees."""
        if node.op == "parameter" and len(node.attributes) == 1:  # parameters share no attributes
            key = "", node.attributes.get("number", 0)
        else:
            key = node.op, id(node.attributes)
        head = self._heads.get(key)
        if head is None:
            attributes = dict(sorted(meaningful_attributes(node).items()))
            callees = references_in(attributes)
            if callees:
                attributes = without_callee_names(attributes)
            head = self._heads[key] = Head(self.numbering[node.op, frozen(attributes)], callees)
        return head

    def value_numbers(self, function: Function) -> dict[Node, int]:
        """A number for each node, which is equal for nodes that compute the same from the same parameters."""
        numbers: dict[Node, int] = {}
        by_name: dict[str, Node] = {}
        for node in function.nodes:
            head = self.head(node)
            operands = [numbers[operand] for operand in node.operands]
            key: tuple[Hashable, ...] = head.number, self.type(node.type), *operands
            if head.callees or "control-predecessors" in node.attributes:
                by_name = by_name or {each.name: each for each in function.nodes}
                predecessors = frozenset(map(numbers.get, control_predecessors(node, by_name)))
                key += (predecessors, tuple(map(self.functions.get, head.callees)))
            numbers[node] = self.numbering[key]
        return numbers


def anonymous_lines(kernel: Kernel) -> tuple[str, ...]:
    """The lines of a kernel's text, with a number for the name of each value, buffer and loop."""
    text = str(kernel)
    loops = set(re.findall(r"^ *for (\w+) in ", text, re.MULTILINE))
    numbers = Numbering()

    def numbered(match: re.Match[str]) -> str:
        word = match[0]
        is_name = word[0] in "%@" or word in loops
        return f"%{numbers[word]}" if is_name else word

    return tuple(_WORD_OR_NAME.sub(numbered, text).split("\n"))
