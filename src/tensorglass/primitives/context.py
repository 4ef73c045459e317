"""A node as its op sees it: the types of its operands, and its attributes with defaults filled in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorglass.ir import sizes
from tensorglass.ir.attributes import Enclosed, Reference, Verbatim, map_parts, references_in
from tensorglass.ir.dtypes import Array, Kind
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.loops import Kernel
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import (
    UNKNOWN,
    DataType,
    FunctionType,
    TensorType,
    TupleType,
    Type,
    TypeDefinition,
    same_form,
)
from tensorglass.primitives.attributes import REQUIRED, Form
from tensorglass.primitives.op import OPS


@dataclass(frozen=True)
class Condition:
    """A guard `low <= high` that a node needs, and that only the sizes of a call can decide."""

    low: Size
    high: Size
    need: str
    node: Node


class OpContext:
    """A node as the rules of its op see it. `ctx[name]` is an attribute, with its default and its functions resolved.

    A type rule states its requirements through the `need` methods, which raise an `Error` for one that is false.
    What cannot be decided about symbolic sizes is collected in `conditions`.
    """

    def __init__(self, node: Node, module: Module | None = None) -> None:
        self.node = node
        self.op = OPS[node.op]
        self.module = module
        self.conditions: list[Condition] = []

    def __getitem__(self, name: str) -> Any:
        attribute = self.op.attributes[name]
        value = self.node.attributes.get(name, attribute.default)
        if attribute.form in (Form.FUNCTIONS, Form.CASES):
            return map_parts(value, self._resolve)
        return self._resolve(value) if isinstance(value, Reference) else value

    def _resolve(self, reference: Reference) -> Any:
        if isinstance(reference, Enclosed):
            return reference.function
        assert self.module, f"{self.op.name} needs its module"
        table = self.module.kernels if self.op.name == "launch" else self.module.functions
        if reference.name not in table:
            raise self.error(f"refers to @{reference.name}, which is not defined")
        return table[reference.name]

    @property
    def types(self) -> tuple[Type, ...]:
        return tuple(operand.type for operand in self.node.operands)

    @property
    def tensors(self) -> tuple[TensorType, ...]:
        """The types of the operands, for an op that takes only tensors."""
        for type in self.types:
            if not isinstance(type, TensorType) or type.dtype.kind is Kind.OPAQUE:
                raise self.error(f"needs tensors, but is given {type}")
        return tuple(operand.tensor for operand in self.node.operands)

    @property
    def declared(self) -> Type:
        """The type written on the node, for an op whose operands do not settle it."""
        self.need(self.node.type is not UNKNOWN, "its result type to be written")
        return self.node.type

    @property
    def result(self) -> TensorType:
        """The type of the result, for an op that gives one tensor."""
        if not isinstance(self.declared, TensorType):
            raise self.error(f"gives a tensor, not {self.declared}")
        return self.declared

    def error(self, complaint: str) -> Error:
        return Error(f"{self.op.name} {complaint}")

    def need(self, holds: bool, what: str) -> None:
        """Require something, where `what` completes the sentence "the op needs ..."."""
        if not holds:
            raise self.error(f"needs {what}")

    def verify_use(self) -> None:
        """Check the attributes and the number of operands, on which the type rule relies."""
        given = self.node.attributes
        for name, attribute in self.op.attributes.items():
            if name not in given:
                self.need(attribute.default is not REQUIRED, f"the attribute {name}")
                continue
            self.need(attribute.form.admits(given[name]), f"{name} to be {attribute.form.value}")
            if attribute.choices and given[name] not in attribute.choices:
                raise self.error(f"needs {name} to be one of {', '.join(attribute.choices)}, not {given[name]}")
        for name, value in given.items():
            # What HLO carries besides is kept as it was written. Anything else is misspelt.
            if not (name in self.op.attributes or isinstance(value, Verbatim) or references_in({name: value})):
                raise self.error(f"has no attribute {name}")
        if self.op.arity is not None:
            self.need_operands(self.op.arity)

    def need_operands(self, count: int, why: str = "") -> None:
        given = len(self.node.operands)
        self.need(given == count, f"{counted(count, 'operand')}{why}, but has {given}")

    def need_at_most(self, low: Size, high: Size, what: str) -> None:
        """Require `low <= high`. If that can be neither proved nor refuted, it becomes a condition."""
        if not sizes.at_most(low, high):
            self.need(not sizes.at_most(high + 1, low), what)
            self.conditions.append(Condition(low, high, what, self.node))

    def need_equal(self, a: Sequence[Size], b: Sequence[Size], what: str) -> None:
        """Require two lists of sizes to agree. `what` names them, as in "equal shapes"."""
        if tuple(a) != tuple(b):
            what = f"{what}, but they are {list(a)} and {list(b)}"
            self.need(len(a) == len(b), what)
            self._need_same_sizes(a, b, what)

    def _need_same_sizes(self, a: Sequence[Size], b: Sequence[Size], what: str) -> None:
        for first, second in zip(a, b, strict=True):
            self.need_at_most(first, second, what)
            self.need_at_most(second, first, what)

    def need_type(self, actual: Type, expected: Type, what: str) -> None:
        """Require the value that `what` names to have the expected type, in any layout."""
        if actual == expected:
            return
        need = f"{what} to be {expected}, but it is {actual}"
        if actual.parts and same_form(actual, expected):
            for position, pair in enumerate(zip(actual.parts, expected.parts, strict=True)):
                self.need_type(*pair, f"element {position} of {what}")
        elif isinstance(actual, TensorType) and isinstance(expected, TensorType):
            self.need(actual.dtype is expected.dtype and actual.rank == expected.rank, need)
            self._need_same_sizes(actual.shape, expected.shape, need)
        else:
            raise self.error(f"needs {need}")

    def need_kind(self, tensor: TensorType, kinds: Kind) -> None:
        if tensor.dtype.kind not in kinds:
            raise self.error(f"is not defined on {tensor.dtype}")

    def need_axes(self, axes: Sequence[int], rank: int, what: str) -> None:
        valid = len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)
        self.need(valid, f"{what} to be distinct axes of a tensor of rank {rank}, but has {list(axes)}")

    def need_each(self, entries: Sequence[object], count: int, what: str) -> None:
        """Require one entry for each of `count` axes."""
        self.need(len(entries) == count, f"{what} for each of {count} axes, but has {len(entries)}")

    # Inference overrides `need_type` and the next four, so one rule both infers and verifies.

    def known(self, type: Type) -> Type:
        """A type with all that inference has found out about it so far."""
        return type

    def type_of(self, function: Function) -> FunctionType:
        return function.type

    def as_function(self, type: Type, count: int) -> FunctionType:
        if not isinstance(type, FunctionType) or len(type.parameters) != count:
            raise self.error(f"needs a function of {counted(count, 'parameter')}, but is given {type}")
        return type

    def as_data(self, type: Type, definition: TypeDefinition) -> DataType:
        if not isinstance(type, DataType) or type.name != definition.name:
            raise self.error(f"needs a {definition.name}, but is given {type}")
        return type

    def need_arguments(self, function: Function, types: Sequence[Type]) -> Type:
        """Require a function to accept these types, and return the type of its result."""
        name = function.name
        count = len(function.parameters)
        if count != len(types):
            raise self.error(f"gives @{name} {counted(len(types), 'argument')}, but it takes {count}")
        signature = self.type_of(function)
        for position, (type, wanted) in enumerate(zip(types, signature.parameters, strict=True)):
            self.need_type(type, wanted, f"argument {position} of @{name}")
        return signature.result

    def need_signature(self, function: Function, parameters: Sequence[Type], result: Type) -> None:
        self.need_type(self.need_arguments(function, parameters), result, f"the result of @{function.name}")


class Jump(NamedTuple):
    """A request that the driver call a function, so that references never recurse.

    `then` turns its result into a value or a further jump.
    """

    function: Function
    arguments: Sequence[Any]
    then: Callable[[Any], Any] | None = None


class Evaluation(OpContext, ABC):
    """A node while it is interpreted. All its sizes are integers."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return tuple(map(int, self.result.shape))  # type: ignore[arg-type]

    @abstractmethod
    def launch(self, kernel: Kernel, *arguments: Any) -> Any:
        """Run a loop kernel, and return its outputs."""

    @abstractmethod
    def call(self, function: Function, *arguments: Any) -> Any:
        """Run a function to its end, and return its result."""

    @abstractmethod
    def map(self, function: Function, *arrays: Array) -> tuple[Array, ...]:
        """The results of a function of scalars at each position of equally shaped arrays."""


def one_or_tuple(types: Iterable[Type]) -> Type:
    """The type of an op with a variable number of results: HLO wraps them only if there are several."""
    types = tuple(types)
    return types[0] if len(types) == 1 else TupleType(types)


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes another."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def other_axes(rank: int, *taken: Sequence[int]) -> list[int]:
    """The axes that are in none of the lists, in ascending order."""
    return [axis for axis in range(rank) if not any(axis in axes for axes in taken)]


def pick(values: Sequence[Any], axes: Iterable[int]) -> tuple[Any, ...]:
    """The values at some axes, in the order of those axes."""
    return tuple(values[axis] for axis in axes)


def place(*parts: tuple[Iterable[int], Iterable[Any]]) -> tuple[Any, ...]:
    """The inverse of `pick`: assemble a tuple from (axes, values) pairs that cover each axis once."""
    found = {axis: value for axes, values in parts for axis, value in zip(axes, values, strict=True)}
    return tuple(found[axis] for axis in range(len(found)))
