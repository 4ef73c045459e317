"""Numbers that are equal for nodes and functions which differ only in names, metadata and order."""

import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from tensorglass.ir.attributes import Reference, Verbatim, frozen, map_parts, references_in
from tensorglass.ir.loops import Kernel
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.types import Type, without_default_layouts
from tensorglass.primitives import OPS

_IGNORED = {"metadata", "nests", "origin", "original_value", "statistics", "control-predecessors"}


def meaningful(node: Node) -> dict[str, Any]:
    """Its attributes, without those that only describe it or that restate a default."""
    known = OPS[node.op].attributes if node.op in OPS else {}
    given = ((name, value) for name, value in node.attributes.items() if name not in _IGNORED)
    return {name: value for name, value in given if name not in known or frozen(value) != frozen(known[name].default)}


def predecessors(node: Node, by_name: Mapping[str, Node]) -> list[Node]:
    """Those that must run before it although it does not read them."""
    value = node.attributes.get("control-predecessors")
    return (
        [by_name[x] for x in re.findall(r"[\w.-]+", value.text) if x in by_name] if isinstance(value, Verbatim) else []
    )


class Numbering(dict[Hashable, int]):
    """Shared by the modules that are compared. Unlike hashes, these never collide."""

    def __missing__(self, key: Hashable) -> int:
        return self.setdefault(key, len(self))


class Fingerprints:
    def __init__(self, module: Module, numbering: Numbering) -> None:
        self.module, self._number = module, numbering
        # By identity, since a dump shares a few of these objects among very many nodes.
        self._types: dict[int, int] = {}
        self._attributes: dict[tuple[str, int], tuple[int, list[str]]] = {}
        self.functions: dict[str, int] = {name: numbering[anonymous_lines(x)] for name, x in module.kernels.items()}
        self.is_recursive = False
        self._of_all()

    def _of_all(self) -> None:
        """Callees first. A function that is met again on the way is recursive, and counts as equal to any."""

        def callees(function: Function) -> Iterator[str]:
            return (x for node in function.nodes for x in self.attributes(node)[1] if x in self.module.functions)

        stack, entered = [(self.module.entry, callees(self.module.entry))], {self.module.entry_name}
        while stack:
            function, names = stack[-1]
            if (name := next((x for x in names if x not in self.functions), None)) is None:
                whole = self.of_nodes(stack.pop()[0])
                key = whole[function.result], tuple(sorted(whole.values())), frozen(dict(function.attributes))
                self.functions[function.name] = self._number[key]
            elif name in entered:
                self.is_recursive = True
            else:
                entered.add(name)
                stack.append((self.module.functions[name], callees(self.module.functions[name])))

    def type(self, type: Type) -> int:
        if id(type) not in self._types:
            self._types[id(type)] = self._number[without_default_layouts(type)]
        return self._types[id(type)]

    def attributes(self, node: Node) -> tuple[int, list[str]]:
        """A number for its op and attributes, in which all functions count as equal, and their names."""
        is_plain = node.op == "parameter" and len(node.attributes) == 1  # these do not share their attributes
        key = ("", node.attributes.get("number", 0)) if is_plain else (node.op, id(node.attributes))
        if key not in self._attributes:
            own = dict(sorted(meaningful(node).items()))
            names = references_in(own)
            plain = map_parts(own, lambda x: Reference if isinstance(x, Reference) else x) if names else own
            self._attributes[key] = self._number[node.op, frozen(plain)], names
        return self._attributes[key]

    def of_nodes(self, function: Function) -> dict[Node, int]:
        """Equal for nodes that compute the same from the same parameters."""
        whole: dict[Node, int] = {}
        by_name: dict[str, Node] = {}
        for node in function.nodes:
            label, names = self.attributes(node)
            key: tuple[Hashable, ...] = label, self.type(node.type), *[whole[operand] for operand in node.operands]
            if names or "control-predecessors" in node.attributes:
                by_name = by_name or {x.name: x for x in function.nodes}
                before = frozenset(whole.get(x) for x in predecessors(node, by_name))
                key += (before, tuple(map(self.functions.get, names)))
            whole[node] = self._number[key]
        return whole


def anonymous_lines(kernel: Kernel) -> tuple[str, ...]:
    """Its text, with a number for the name of each value, buffer and loop."""
    text, numbers = str(kernel), Numbering()
    loops = set(re.findall(r"^ *for (\w+) in ", text, re.MULTILINE))

    def numbered(name: re.Match[str]) -> str:
        return f"%{numbers[name[0]]}" if name[0][0] in "%@" or name[0] in loops else name[0]

    return tuple(re.sub(r'[%@](?:[\w.-]+|"(?:[^"\\]|\\.)*")|\w+', numbered, text).split("\n"))
