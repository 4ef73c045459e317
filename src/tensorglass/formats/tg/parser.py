"""The parser of a whole module of `.tg` text, and of types and sizes on their own."""

import re
from dataclasses import replace
from typing import Any, TypeVar

from tensorglass.formats.tg import syntax
from tensorglass.formats.tg.function_parser import FunctionParser
from tensorglass.formats.tg.kernel_parser import KernelParser
from tensorglass.formats.tg.values import CAPITALISED, ValueParser
from tensorglass.ir.attributes import Reference, Verbatim
from tensorglass.ir.errors import Error
from tensorglass.ir.loops import Kernel
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DataType, Type, TypeDefinition, add_definition

_CONSTANTS_SECTION = re.compile(r"^[ \t]*constants\s*\{", re.MULTILINE)

T = TypeVar("T")


def parse_tg(text: str, file: str) -> Module:
    """Parse a module. `file` is the name that errors give."""
    return _ModuleParser(text, file).module()


class _ModuleParser(FunctionParser, KernelParser):
    """Parses the top level: the version, types, functions, kernels, attributes and constants."""

    def module(self) -> Module:
        self._header()
        start = self.position
        # The constants come last, but nodes need them first.
        if section := _CONSTANTS_SECTION.search(self.text):
            self.position = section.end()
            self._constants()
            self.position = start
        items: dict[str, Function | Kernel] = {}
        types: dict[str, TypeDefinition] = {}
        attributes: dict[str, Any] = {}
        while not self.at_end() and not (section and self.position >= section.start()):
            if self.keyword("attributes"):
                self.expect("{")
                while not self.accept("}"):
                    self.entry(attributes)
            elif self.keyword("type"):
                self._type_definition(types)
            elif self.keyword("def"):
                name = self.new_name(items, "@")
                items[name] = self.function(name)
            elif self.keyword("kernel"):
                name = self.new_name(items, "@")
                items[name] = self.kernel(name)
            else:
                raise self.expected("type, def, kernel or attributes")
        return replace(self._assemble(items, attributes), types=types)

    def _header(self) -> None:
        if self.keyword("tensorglass"):
            start = self.skip()
            version = self.integer()
            if not 1 <= version <= syntax.VERSION:
                cause = f"this file is in version {version} of the format"
                raise self.error(f"{cause}, and this tensorglass reads up to version {syntax.VERSION}", start)

    def _constants(self) -> None:
        while not self.accept("}"):
            start = self.skip()
            number = self.integer()
            self.expect("=")
            if number in self.large_constants:
                raise self.error(f"constant {number} is defined twice", start)
            self.large_constants[number] = self.string(), start
        if not self.at_end():
            raise self.expected("nothing after the constants")

    def _assemble(self, items: dict[str, Function | Kernel], attributes: dict[str, Any]) -> Module:
        functions = {name: item for name, item in items.items() if isinstance(item, Function)}
        kernels = {name: item for name, item in items.items() if isinstance(item, Kernel)}
        default_entry = next(iter(functions)) if len(functions) == 1 else syntax.DEFAULT_NAME
        name = attributes.pop("name", syntax.DEFAULT_NAME)
        entry = attributes.pop("entry", Reference(default_entry))
        end = len(self.text.rstrip())
        if not (isinstance(name, str) and isinstance(entry, Reference)):
            raise self.error('the attribute name must be a "string", and entry a @function', end)
        if not isinstance(attributes.get("stack_frames", Verbatim("")), Verbatim):
            raise self.error("the attribute stack_frames must be HLO text", end)
        if entry.name not in functions:
            raise self.error(f"the text ends here without defining its entry, the function @{entry.name}", end)
        return Module(name, functions | self.lifter.functions, entry.name, kernels, attributes)

    def _type_definition(self, types: dict[str, TypeDefinition]) -> None:
        location = self.location()
        head = self.type()
        if not isinstance(head, DataType):
            raise Error("the name of a type starts with a capital letter", location)
        constructors: dict[str, tuple[Type, ...]] = {}
        self.expect("{")
        while not (constructors and self.accept("}")):
            name = self.need(CAPITALISED, "a constructor, which starts with a capital letter")
            if name[0] in constructors:
                raise self.error(f"the constructor {name[0]} is defined twice", name.start())
            constructors[name[0]] = self.items(self.type, ")") if self.accept("(") else ()
            self.accept(",")
        add_definition(types, head, constructors, location)


def parse_type(text: str) -> Type:
    """Parse a text that is one type, such as `f32[n, 4]`."""
    parser = ValueParser(text, "<type>")
    return _expect_end(parser, parser.type())


def parse_size(text: str) -> Size:
    """Parse a text that is one size, such as `2*n + 1`."""
    parser = ValueParser(text, "<size>")
    return _expect_end(parser, parser.size())


def _expect_end(parser: ValueParser, value: T) -> T:
    if not parser.at_end():
        raise parser.expected("nothing more")
    return value
