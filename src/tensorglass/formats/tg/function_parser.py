"""Parsing graph functions, with the scopes that are nested in them."""

import re
from collections import ChainMap
from dataclasses import replace
from typing import Any

from tensorglass.formats.scanner import INTEGER
from tensorglass.formats.tg.values import CAPITALISED, ValueParser
from tensorglass.ir.attributes import Reference
from tensorglass.ir.errors import Error
from tensorglass.ir.limits import MOST_NESTING
from tensorglass.ir.nodes import Function, Names, Node, parameter
from tensorglass.ir.scopes import ANY_CONSTRUCTOR, TOO_DEEP, Body, Lifter
from tensorglass.ir.types import UNKNOWN, Type

_NUMBER = re.compile(r"(?:-?(?:[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?|inf|nan)|true|false)(?![\w.-])")
_GLOBAL_NAME = re.compile(r'@\s*(?:"([^"\n]*)"|([A-Za-z0-9_.-]+))')


class FunctionParser(ValueParser):
    """Parses `def`. The IR has no nested scopes, so each branch, case and closure is lambda-lifted."""

    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        # A lifted function must not take a name that the text uses, even further on.
        global_names = (quoted or plain for quoted, plain in _GLOBAL_NAME.findall(text))
        self.lifter = Lifter(Names().take(global_names))
        self._function_name = ""
        self._visible: ChainMap[str, Node] = ChainMap()
        """The symbol table, with the innermost scope first."""
        self._nodes: list[Node] = []
        """The nodes of the innermost scope."""
        self._used: set[Node] = set()
        """The nodes that the function has used so far, in any of its scopes."""

    def function(self, name: str) -> Function:
        """Parse what follows `def @name`."""
        self._function_name = name
        self._visible = ChainMap()
        self._nodes = []
        self._used = set()
        location = self.location()
        parameters, returns = self._signature()
        attributes: dict[str, Any] = {}
        if self.keyword("with"):
            self.expect("{")
            self.items(lambda: self.entry(attributes), "}")
        result = self._definitions(parameters)
        defined = set(self._nodes)
        not_restated = [node for node in parameters if node not in defined]
        nodes = (*not_restated, *self._nodes)
        return Function(name, tuple(parameters), nodes, result, attributes, location, returns)

    def _signature(self) -> tuple[list[Node], Type]:
        self.expect("(")
        parameters = list(self.items(self._parameter, ")"))
        returns = self.type() if self.accept("->") else UNKNOWN
        return parameters, returns

    def _parameter(self) -> Node:
        scope = self._visible.maps[0]
        location = self.location()
        name = self.new_name(scope)
        scope[name] = parameter(len(scope), self.annotation(), name, location)
        return scope[name]

    def _definitions(self, parameters: list[Node]) -> Node:
        """Parse a body in braces, and return its result. Restated `parameters` are replaced in the list."""
        self.expect("{")
        while not self.keyword("return"):
            if not self.sees("%"):
                raise self.expected("a definition or return")
            start = self.skip()
            name = self.name("%")
            type = self.annotation()
            self.expect("=")
            node = self._expression(name, type)
            if node.op == "parameter":
                node = self._restated(node, parameters)
            elif name in self._visible.maps[0]:
                raise self.error(f"%{name} is defined twice", start)
            self._visible[name] = self._add(node)
        location = self.location()
        results = [self._operand()]
        while self.accept(","):
            results.append(self._operand())
        self.expect("}", "after return")
        if len(results) == 1:
            return results[0]
        return self._add(Node("tuple", tuple(results), location=location))

    def _add(self, node: Node) -> Node:
        self._nodes.append(node)
        return node

    def _restated(self, node: Node, parameters: list[Node]) -> Node:
        """Merge a `parameter(n)` line, which gives attributes and a place in the order, with the signature's."""
        number: int = node.attributes["number"]
        declared = parameters[number] if 0 <= number < len(parameters) else node
        is_same = declared.name == node.name and node.type in (UNKNOWN, declared.type) and not node.operands
        if declared is node or not is_same or declared in self._used:
            raise Error("this must restate a parameter of the signature, before its first use", node.location)
        parameters[number] = replace(node, type=declared.type)
        self._used.add(parameters[number])
        return parameters[number]

    def _operand(self) -> Node:
        if number := self._number("", UNKNOWN):
            return self._add(number)
        node: Node = self.lookup(self._visible)
        self._used.add(node)
        return node

    def _number(self, name: str, type: Type) -> Node | None:
        """Parse a bare number or Boolean, if one comes next."""
        found = self.match(_NUMBER)
        if not found:
            return None
        location = self.location(found.start())
        return Node("literal", (), {"value": _number_value(found[0])}, type, name, location)

    def _operands(self) -> tuple[Node, ...]:
        return self.items(self._operand, ")")

    def _expression(self, name: str, type: Type) -> Node:
        """Parse what follows the `=` of a definition."""
        location = self.location()
        if node := self._number(name, type) or self._sugar() or self._nested_form():
            return replace(node, name=name, type=type, location=location)
        return self.node(name, type, self._operand)

    def _sugar(self) -> Node | None:
        """Parse `@f(...)`, `@f`, `%f(...)`, `%x` or `Constructor(...)`, if one comes next."""
        if self.sees("@"):
            function = Reference(self.name("@"))
            if self.accept("("):
                return Node("call", self._operands(), {"to_apply": function})
            return Node("closure", (), {"function": function})
        if self.sees("%"):
            value = self._operand()
            if self.accept("("):
                return Node("apply", (value, *self._operands()))
            return Node("copy", (value,))
        if constructor := self.match(CAPITALISED):
            fields = self._operands() if self.accept("(") else ()
            return Node("construct", fields, {"constructor": constructor[0]})
        return None

    def _nested_form(self) -> Node | None:
        """Parse `fn`, `if` or `match`, if one comes next, and lift its bodies."""
        if self.keyword("fn"):
            return self.lifter.closure(self._function_name, self._nested_scope(has_signature=True))
        if self.keyword("if"):
            condition = self._operand()
            then = self._nested_scope()
            self.expect("else", "after the first branch")
            otherwise = self._nested_scope()
            return self.lifter.choice(self._function_name, condition, then, otherwise)
        if self.keyword("match"):
            scrutinee = self._operand()
            return self.lifter.match(self._function_name, scrutinee, self._cases())
        return None

    def _cases(self) -> dict[str, Body]:
        cases: dict[str, Body] = {}
        self.expect("{")
        while not (cases and self.accept("}")):
            start = self.skip()
            is_wildcard = self.accept(ANY_CONSTRUCTOR)
            name = ANY_CONSTRUCTOR if is_wildcard else self.need(CAPITALISED, "a constructor or _")[0]
            if name in cases or ANY_CONSTRUCTOR in cases:
                raise self.error(f"the case {name} can never be reached", start)
            cases[name] = self._nested_scope(has_signature=self.sees("("))
        return cases

    def _nested_scope(self, has_signature: bool = False) -> Body:
        location = self.location()
        if len(self._visible.maps) > MOST_NESTING:
            raise Error(TOO_DEEP, location)
        outer_visible, outer_nodes = self._visible, self._nodes
        self._visible = outer_visible.new_child()
        self._nodes = []
        parameters, returns = self._signature() if has_signature else ([], UNKNOWN)
        result = self._definitions([])  # only the parameters of a `def` can be restated
        body = Body(parameters, self._nodes, result, location, returns)
        self._visible, self._nodes = outer_visible, outer_nodes
        return body


def _number_value(word: str) -> bool | int | float:
    if word in ("true", "false"):
        return word == "true"
    return int(word) if INTEGER.fullmatch(word) else float(word)
