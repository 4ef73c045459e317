"""Writing `.tg` text."""

import base64
from collections.abc import Iterator, Mapping, Sequence

from tensorglass.formats.tg import syntax
from tensorglass.formats.tg.kernel_printer import KernelPrinter
from tensorglass.formats.tg.spelling import Annotate, listed, name_text, type_text, value_text
from tensorglass.ir.attributes import Elided, Reference, references_in
from tensorglass.ir.loops import Kernel
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Names, Node
from tensorglass.ir.printing import prints
from tensorglass.ir.scopes import NESTING_OPS
from tensorglass.ir.types import UNKNOWN, DataType, TypeDefinition

__all__ = ["definition_text", "function_text", "kernel_text", "module_text", "node_text", "type_text"]


@prints("module")
def module_text(module: Module, constants: bool = False, annotate: Annotate | None = None) -> str:
    nested = _nested_functions(module)
    printer = _Printer(annotate, nested)
    parts = [
        f"tensorglass {syntax.VERSION}",
        *(definition_text(module.types[x]) for x in sorted(module.types)),
    ]
    items: dict[str, Function | Kernel] = {**module.functions, **module.kernels}
    for item in (items[name] for name in sorted(items.keys() - nested.keys())):
        parts.append("\n".join(printer.function(item) if isinstance(item, Function) else printer.kernel(item)))
    attributes = dict(module.attributes)
    if module.name != syntax.DEFAULT_NAME:
        attributes["name"] = module.name
    if module.entry_name != syntax.DEFAULT_NAME:
        attributes["entry"] = Reference(module.entry_name)
    parts += _section("attributes", {name_text(key): value_text(attributes[key]) for key in sorted(attributes)})
    if constants:
        arrays = {str(number): x for number, x in enumerate(printer.large_constants) if not isinstance(x, Elided)}
        parts += _section(
            "constants", {key: f'"{base64.b64encode(x.tobytes()).decode()}"' for key, x in arrays.items()}
        )
    return "\n\n".join(parts) + "\n"


@prints("definition")
def definition_text(definition: TypeDefinition) -> str:
    each = definition.constructors.items()
    lines = [f"  {name}({listed(fields)})" if fields else f"  {name}" for name, fields in each]
    return "\n".join([f"type {DataType(definition.name, definition.variables)} {{", *lines, "}"])


@prints("function")
def function_text(function: Function) -> str:
    return "\n".join(_Printer().function(function))


@prints("kernel")
def kernel_text(kernel: Kernel) -> str:
    return "\n".join(_Printer().kernel(kernel))


@prints("node")
def node_text(node: Node) -> str:
    printer, names = _Printer(), Names({operand.name for operand in node.operands})
    for item in dict.fromkeys([*node.operands, node]):
        printer.give_name(item, item.name or names.fresh(""))
    for operand in filter(_is_bare_literal, node.operands):
        printer.spelled[operand] = printer.expression(operand)
    if buffer := node.attributes.get("buffer") if node.op == "load" else None:
        printer.give_name(buffer, buffer.name)
    return printer.statement_text(node)


def _section(title: str, entries: Mapping[str, str]) -> list[str]:
    lines = "".join(f"  {key} = {value}\n" for key, value in entries.items())
    return [f"{title} {{\n{lines}}}"] if entries else []


def _is_bare_literal(node: Node) -> bool:
    return node.op == "literal" and not node.name and node.type is UNKNOWN


def _nested_functions(module: Module) -> dict[str, Function]:
    """The local functions that can be written where they are used, and so need no definition."""
    local = {name: function for name, function in module.functions.items() if function.is_local}
    if not local:
        return {}
    holders = [(node, references_in(node.attributes)) for f in module.functions.values() for node in f.nodes]
    nested = {name: local[name] for _, names in holders for name in names if name in local}
    while apart := [n for node, names in holders if not _nests(node, nested) for n in names if n in nested]:
        nested = {name: function for name, function in nested.items() if name not in apart}
    return nested


def _nests(node: Node, nested: Mapping[str, Function]) -> bool:
    names = references_in(node.attributes) if node.op in NESTING_OPS else []
    return bool(names) and all(name in nested for name in names)


class _Printer(KernelPrinter):
    def __init__(self, annotate: Annotate | None = None, nested: Mapping[str, Function] | None = None) -> None:
        super().__init__(annotate)
        self.nested = nested or {}

    def function(self, function: Function) -> Iterator[str]:
        names = self._name_nodes(function, (), None)
        parameters = function.parameters
        signature = f"def @{name_text(function.name)}{self._signature(function, parameters)}"
        signature += f" with {value_text(dict(function.attributes))}" if function.attributes else ""
        # A parameter gets a line only to add to the signature: its attributes, or its place in the order.
        is_in_order = function.nodes[: len(parameters)] == parameters
        is_implied = is_in_order and all(len(node.attributes) == 1 for node in parameters)
        yield signature + " {" + self._comments(parameters if is_implied else ())
        yield from self._body(function, function.nodes[len(parameters) * is_implied :], names, "  ")
        yield "}"

    def _comments(self, parameters: Sequence[Node]) -> str:
        comments = ((node, self.comment(node).removeprefix("  # ")) for node in parameters)
        text = "; ".join(f"{self.spelled[node]}: {comment}" for node, comment in comments if comment)
        return text and f"  # {text}"

    def _signature(self, function: Function, parameters: Sequence[Node]) -> str:
        returns = function.type.result
        arrow = "" if returns is UNKNOWN else f" -> {type_text(returns)}"
        return f"({', '.join(map(self.typed, parameters))}){arrow}"

    def _name_nodes(self, function: Function, captured: Sequence[Node], outer: Names | None) -> Names:
        """The first parameters of a local function go by the names of what it captures."""
        names = Names({node.name for node in function.nodes}, outer)
        inherited = {inner: self.spelled[x] for inner, x in zip(function.parameters, captured, strict=False)}
        for node in dict.fromkeys(function.parameters + function.nodes):
            if node in inherited:
                self.spelled[node] = inherited[node]
            elif _is_bare_literal(node) and self._is_used_once(node, function):
                self.spelled[node] = self.expression(node)
            else:
                self.give_name(node, names.fresh(node.name))
        return names

    def _is_used_once(self, node: Node, function: Function) -> bool:
        users = function.users[node]
        is_operand = not any(
            _nests(user, self.nested) or (user.op == "apply" and user.operands[0] is node) for user in users
        )
        return is_operand and len(users) + (node is function.result) == 1

    def _body(self, function: Function, nodes: Sequence[Node], names: Names, indent: str) -> Iterator[str]:
        for node in nodes:
            if _nests(node, self.nested):
                yield from self._nesting(node, names, indent)
            elif self.spelled[node].startswith("%"):
                yield indent + self.definition(node)
        yield f"{indent}return {self.spelled[function.result]}"

    def _nesting(self, node: Node, names: Names, indent: str) -> Iterator[str]:
        start, comment = f"{indent}{self.typed(node)} = ", self.comment(node)
        captured = node.operands if node.op == "closure" else node.operands[1:]

        def scope(reference: Reference, indent: str) -> tuple[Function, Sequence[Node], Iterator[str]]:
            function = self.nested[reference.name]
            inner = self._name_nodes(function, captured, names)
            nodes = [x for x in function.nodes if x.op != "parameter"]
            return (
                function,
                function.parameters[len(captured) :],
                self._body(function, nodes, inner, indent + "  "),
            )

        if node.op == "closure":
            function, parameters, lines = scope(node.attributes["function"], indent)
            yield f"{start}fn{self._signature(function, parameters)} {{{comment}"
            yield from lines
        elif node.op == "if":
            yield f"{start}if {self.spelled[node.operands[0]]} {{{comment}"
            yield from scope(node.attributes["then"], indent)[2]
            yield indent + "} else {"
            yield from scope(node.attributes["else"], indent)[2]
        else:
            yield f"{start}match {self.spelled[node.operands[0]]} {{{comment}"
            for constructor, reference in node.attributes["cases"].items():
                _, fields, lines = scope(reference, indent + "  ")
                pattern = f"{constructor}({', '.join(map(self.typed, fields))})" if fields else constructor
                yield from (f"{indent}  {pattern} {{", *lines, indent + "  }")
        yield indent + "}"
