"""From untrusted JSON to the dataclasses of PyTorch's export schema, with every value checked.

PyTorch's own conversion checks no types, so a string could stand where a number goes to SymPy. Here each value must
have the type that the schema declares. Each string must be an identifier, since `torch.fx` splices names into the
Python source that it runs, unless `Validator` has a rule for its field.
"""

import dataclasses
import enum
import keyword
import re
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any

import sympy
import torch
from torch._export.serde import schema
from torch._export.serde.union import _Union

from tensorglass.formats.pt2.archive import needs_trust
from tensorglass.formats.pt2.expressions import parse_expression
from tensorglass.formats.pt2.operators import check_call, check_op, is_custom
from tensorglass.ir.errors import Error

_UNUSED: dict[str, Callable[[], Any]] = {
    "ExportedProgram.guards_code": list,
    "ExportedProgram.opset_version": dict,
    "ExportedProgram.torch_version": str,
    "GraphModule.metadata": dict,
    "GraphModule.module_call_graph": list,
    "GraphModule.treespec_namedtuple_fields": dict,
}
"""Fields that are never read, each with what makes its empty value. They hold source code and names of modules."""
_FREE_KEYS = ("ExportedProgram.range_constraints", "Node.metadata", "PayloadConfig.config")
"""Dictionaries whose keys are only looked up, and so need not be identifiers."""
_KEPT_METADATA = ("stack_trace", "nn_module_stack")
_NON_FINITE = ("Infinity", "-Infinity", "NaN")
_ATTRIBUTE = re.compile(r"(?!__)\w+", re.ASCII)


class Validator:
    """Converts the JSON of one archive, and remembers what the reader needs to know of it."""

    def __init__(self) -> None:
        self.original_names: dict[str, str] = {}
        """The name of each weight in the file, by the name that PyTorch is given for it."""
        self.has_custom_ops = False
        self._aliases: dict[str, str] = {}
        self._expressions: dict[str, Any] = {}
        self._graph_module = torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph())
        self._string_rules: dict[str, Callable[[str], Any]] = {
            "SymExpr.expr_str": self._expression,
            "Node.target": self._target,
            "Node.metadata": _without_triple_quotes,
            "Argument.as_operator": self._operator,
            "Argument.as_string": str,  # torch.fx writes an argument with repr
            "Argument.as_strings": str,
            "GraphArgument.name": self._subgraph_name,
            "CustomObjArgument.class_fqn": _refuse_object,
            "PayloadMeta.path_name": str,
            "ConstantValue.as_string": _without_triple_quotes,
            "InputToParameterSpec.parameter_name": self._weight_name,
            "InputToBufferSpec.buffer_name": self._weight_name,
            "InputToTensorConstantSpec.tensor_constant_name": self._weight_name,
            "BufferMutationSpec.buffer_name": self._weight_name,
            "ParameterMutationSpec.parameter_name": self._weight_name,
            "GradientToParameterSpec.parameter_name": self._weight_name,
        }

    def program(self, data: Any) -> Any:
        """A `schema.ExportedProgram` whose size expressions are already SymPy's."""
        self._check_version(data)
        program = self.convert(schema.ExportedProgram, data, "the graph")
        self._check_weight_names()
        return program

    def expressions_by_text(self) -> dict[str, Any]:
        """Each size expression of the graph and each part of one, by the text that a range constraint names it with."""
        return {str(part): part for whole in self._expressions.values() for part in sympy.preorder_traversal(whole)}

    def convert(self, declared: Any, value: Any, field: str) -> Any:
        """`value` as an instance of the type that the schema declares for `field`."""
        origin, parameters = _type_parts(declared)
        if origin in (typing.Union, types.UnionType):  # the schema has only `T | None`
            return None if value is None else self.convert(parameters[0], value, field)
        if origin is list and isinstance(value, list):
            return [self.convert(parameters[0], item, field) for item in value]
        if origin is dict and isinstance(value, dict):
            keys = value if field in _FREE_KEYS else [_identifier(key, field) for key in value]
            return {key: self.convert(parameters[1], value[key], field) for key in keys}
        if declared is str and isinstance(value, str):
            rule = self._string_rules.get(field)
            return rule(value) if rule else _identifier(value, field)
        if declared in (int, bool) and isinstance(value, int):
            return value
        if declared is float and (isinstance(value, int | float) or value in _NON_FINITE):
            return float(value)
        if isinstance(declared, enum.EnumType) and isinstance(value, int) and value in list(declared):
            return declared(value)
        if dataclasses.is_dataclass(declared) and isinstance(value, dict):
            record = self._record(declared, value)
            if declared is schema.Node:
                _screen_node(record)
            elif declared is schema.Graph:
                _screen_inputs(record)
            return record
        raise Error(f"{field} cannot be {value!r:.80}")

    def _record(self, record: Any, data: dict[str, Any]) -> Any:
        """Convert one dataclass. As in PyTorch, fields that a later version has added are left out."""
        fields = {}
        for name, declared in _field_types(record).items():
            field = f"{record.__name__}.{name}"
            if field in _UNUSED:
                fields[name] = _UNUSED[field]()
            elif name in data:
                fields[name] = self.convert(declared, data[name], field)
        if issubclass(record, _Union):
            if len(fields) != 1:
                raise Error(f"{record.__name__} must have one known field, and has {list(data)!r:.80}")
            return record.create(**fields)
        try:
            return record(**fields)
        except TypeError:
            missing = [name for name in _field_types(record) if name not in fields]
            raise Error(f"{record.__name__} lacks {', '.join(missing)}") from None

    def _expression(self, text: str) -> Any:
        if text not in self._expressions:
            self._expressions[text] = parse_expression(text)
        return self._expressions[text]

    def _target(self, target: str) -> str:
        self.has_custom_ops |= is_custom(target)
        return target

    def _operator(self, target: str) -> str:
        check_op(target)
        return self._target(target)

    def _is_free_attribute(self, name: str) -> bool:
        """Whether `self.name` is safe in generated source, and finds what we put there rather than a method."""
        is_plain = _ATTRIBUTE.fullmatch(name) and not keyword.iskeyword(name)
        return bool(is_plain) and not hasattr(self._graph_module, name)

    def _subgraph_name(self, name: str) -> str:
        if not (name.isidentifier() and self._is_free_attribute(name)):
            raise Error(f"a subgraph cannot be named {name!r:.80}")
        return name

    def _weight_name(self, name: str) -> str:
        """A weight may have any name, so PyTorch is given an alias for each step of its path that is not plain."""
        steps = [step if self._is_free_attribute(step) else self._alias(step) for step in name.split(".")]
        safe_name = ".".join(steps)
        if self.original_names.setdefault(safe_name, name) != name:
            raise Error(f"the weights {name!r:.80} and {self.original_names[safe_name]!r:.80} cannot be told apart")
        return safe_name

    def _alias(self, step: str) -> str:
        return self._aliases.setdefault(step, f"tensorglass_alias_{len(self._aliases)}")

    def _check_weight_names(self) -> None:
        """A path that led through another weight would name an attribute of a tensor."""
        for safe_name, name in self.original_names.items():
            owner = safe_name
            while owner := owner.rpartition(".")[0]:
                if owner in self.original_names:
                    raise Error(f"the weight {name!r:.80} is inside another weight")

    def _check_version(self, data: Any) -> None:
        found = data.get("schema_version") if isinstance(data, dict) else None
        major = self.convert(schema.SchemaVersion, found, "schema_version").major
        if major != schema.SCHEMA_VERSION[0]:
            raise Error(f"its schema has version {major}, and this PyTorch reads version {schema.SCHEMA_VERSION[0]}")


@cache
def _field_types(record: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(record, vars(schema))
    return {field.name: hints[field.name] for field in dataclasses.fields(record)}


@cache
def _type_parts(declared: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(declared), typing.get_args(declared)


def _screen_node(node: Any) -> None:
    node.metadata = {key: text for key, text in node.metadata.items() if key in _KEPT_METADATA}
    check_call(node)


def _screen_inputs(graph: Any) -> None:
    """The value of a constant input becomes the metadata of its placeholder, and has no other use."""
    for argument in graph.inputs:
        if argument.type == "as_string":
            argument.as_string = _without_triple_quotes(argument.as_string)


def _identifier(text: str, field: str) -> str:
    """An argument that has only a position has an empty name."""
    if text and not text.isidentifier():
        raise Error(f"{field} must be an identifier, and is {text!r:.80}")
    return text


def _without_triple_quotes(text: str) -> str:
    """With `FX_GRAPH_SHOW_META` set, `torch.fx` puts metadata between triple quotes in the source that it runs."""
    return text.replace('"""', "'''")


def _refuse_object(class_name: str) -> typing.NoReturn:
    raise needs_trust(f"it needs an object of the class {class_name:.80}, which is a pickle in data/constants")
