"""The types of nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tensorglass.ir.dtypes import DType
from tensorglass.ir.errors import Error
from tensorglass.ir.limits import DEEPEST_TYPE, MOST_PARTS
from tensorglass.ir.locations import Location
from tensorglass.ir.printing import printed
from tensorglass.ir.sizes import Shape, Size, product


class Type:
    """Base of all types. `==` counts layouts, and `compatible` does not."""

    __slots__ = ()

    def __repr__(self) -> str:
        return printed("type", self)

    @property
    def parts(self) -> tuple[Type, ...]:
        """The types directly inside it."""
        return ()

    def with_parts(self, parts: Sequence[Type]) -> Type:
        return self


@dataclass(frozen=True, slots=True)
class Layout:
    """How XLA lays a tensor out in memory."""

    minor_to_major: tuple[int, ...]
    details: str = ""
    """Tiles, the memory space and the like, as HLO writes them after the colon."""

    def __str__(self) -> str:
        return "{" + ",".join(map(str, self.minor_to_major)) + (self.details and ":" + self.details) + "}"


@dataclass(frozen=True, slots=True, repr=False)
class TensorType(Type):
    dtype: DType
    shape: Shape = ()
    layout: Layout | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return product(self.shape)

    @property
    def bytes(self) -> Size:
        return self.size * self.dtype.bytes


@dataclass(frozen=True, slots=True, repr=False)
class _Compound(Type):
    """Parts may be shared, so a few lines can describe a type that nothing could ever walk. None is made."""

    _measures: tuple[int, int] = field(init=False, compare=False)
    """Its depth, and the number of types in it."""

    def __post_init__(self) -> None:
        inner = [part._measures for part in self.parts if isinstance(part, _Compound)]
        depth, count = 1 + max((x for x, _ in inner), default=0), len(self.parts) + sum(x for _, x in inner)
        if depth > DEEPEST_TYPE:
            raise Error(f"types can be nested only {DEEPEST_TYPE} deep")
        if count > MOST_PARTS:
            raise Error(f"a type can have only {MOST_PARTS:,} parts")
        object.__setattr__(self, "_measures", (depth, count))


@dataclass(frozen=True, slots=True, repr=False)
class TupleType(_Compound):
    elements: tuple[Type, ...]

    @property
    def parts(self) -> tuple[Type, ...]:
        return self.elements

    def with_parts(self, parts: Sequence[Type]) -> Type:
        return TupleType(tuple(parts))


@dataclass(frozen=True, slots=True, repr=False)
class BufferType(_Compound):
    """HLO's `b(...)`: memory that custom calls change in place. It can be read and printed, but not run."""

    inner: Type

    @property
    def parts(self) -> tuple[Type, ...]:
        return (self.inner,)

    def with_parts(self, parts: Sequence[Type]) -> Type:
        return BufferType(*parts)


@dataclass(frozen=True, slots=True, repr=False)
class FunctionType(_Compound):
    parameters: tuple[Type, ...]
    result: Type

    @property
    def parts(self) -> tuple[Type, ...]:
        return *self.parameters, self.result

    def with_parts(self, parts: Sequence[Type]) -> Type:
        return FunctionType(tuple(parts[:-1]), parts[-1])


@dataclass(frozen=True, slots=True, repr=False)
class DataType(_Compound):
    """An algebraic data type of the module, with a type for each of its variables."""

    name: str
    arguments: tuple[Type, ...] = ()

    @property
    def parts(self) -> tuple[Type, ...]:
        return self.arguments

    def with_parts(self, parts: Sequence[Type]) -> Type:
        return DataType(self.name, tuple(parts))


@dataclass(frozen=True, slots=True, repr=False)
class TypeVariable(Type):
    """Stands for any one type, throughout a generic function or a type definition."""

    name: str


@dataclass(frozen=True, eq=False)
class TypeDefinition:
    name: str
    variables: tuple[TypeVariable, ...]
    constructors: Mapping[str, tuple[Type, ...]]
    """The types of the fields of each."""
    location: Location | None = None

    def __str__(self) -> str:
        return printed("definition", self)

    def fields(self, constructor: str, data: DataType) -> tuple[Type, ...]:
        values: dict[Type, Type] = dict(zip(self.variables, data.arguments, strict=True))
        return tuple(map_leaves(x, lambda leaf: values.get(leaf, leaf)) for x in self.constructors[constructor])


def add_definition(
    types: dict[str, TypeDefinition],
    head: DataType,
    constructors: Mapping[str, tuple[Type, ...]],
    location: Location | None,
) -> None:
    """Add to the definitions of a module, in which no two types or constructors may share a name."""
    variables = tuple(dict.fromkeys(x for x in head.arguments if isinstance(x, TypeVariable)))
    if variables != head.arguments:
        raise Error(f"{head} must have only distinct variables in its brackets, such as 'a", location)
    if head.name in types:
        raise Error(f"the type {head.name} is defined twice", location)
    for other in types.values():
        for name in other.constructors.keys() & constructors.keys():
            raise Error(f"the constructor {name} already belongs to {other.name}", location)
    types[head.name] = TypeDefinition(head.name, variables, constructors, location)


class UnknownType(Type):
    """The type of a node that was written without one, until `check` has inferred it."""

    __slots__ = ()

    def __reduce__(self) -> str:
        return "UNKNOWN"


UNKNOWN = UnknownType()


def tensors_in(type: Type) -> Iterator[TensorType]:
    """The tensor types inside nested tuples, from left to right."""
    if isinstance(type, TensorType):
        yield type
    elif isinstance(type, TupleType):
        for element in type.elements:
            yield from tensors_in(element)


def types_in(type: Type) -> Iterator[Type]:
    """The type itself, and every type at any depth inside it."""
    yield type
    for part in type.parts:
        yield from types_in(part)


def is_plain(type: Type) -> bool:
    """Whether it is a tensor, or tuples of those: what HLO has, and what native code can hold."""
    return isinstance(type, TensorType) or (isinstance(type, TupleType) and all(map(is_plain, type.elements)))


def is_generic(type: Type) -> bool:
    return any(part is UNKNOWN or isinstance(part, TypeVariable) for part in types_in(type))


def same_form(a: Type, b: Type) -> bool:
    """Whether two types that are not tensors are equal but for the types inside them."""
    return len(a.parts) == len(b.parts) and a.with_parts(b.parts) == b


def map_leaves(type: Type, change: Callable[[Type], Type]) -> Type:
    return type.with_parts([map_leaves(part, change) for part in type.parts]) if type.parts else change(type)


def map_tensors(type: Type, change: Callable[[TensorType], TensorType]) -> Type:
    return map_leaves(type, lambda leaf: change(leaf) if isinstance(leaf, TensorType) else leaf)


def without_layouts(type: Type) -> Type:
    return map_tensors(type, lambda t: TensorType(t.dtype, t.shape) if t.layout else t)


def with_usual_layouts_left_out(type: Type) -> Type:
    """Row-major is what a tensor without a layout has."""

    def unless_usual(tensor: TensorType) -> TensorType:
        layout = tensor.layout
        is_usual = layout and not layout.details and layout.minor_to_major == tuple(range(tensor.rank))[::-1]
        return TensorType(tensor.dtype, tensor.shape) if is_usual else tensor

    return map_tensors(type, unless_usual)


def compatible(a: Type, b: Type) -> bool:
    """Whether two types are equal apart from their layouts."""
    return a is b or without_layouts(a) == without_layouts(b)
