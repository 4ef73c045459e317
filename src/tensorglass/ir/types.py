"""The types of nodes.

    type = TensorType | TupleType | BufferType        those of HLO
         | FunctionType | DataType | TypeVariable     for closures, algebraic data and generic functions
         | UNKNOWN                                    before inference

Types are immutable and compare by value. `parts` and `with_parts` let one traversal serve every kind.
"""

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
    """The base class of all types. `==` takes layouts into account, and `compatible` does not."""

    __slots__ = ()

    def __repr__(self) -> str:
        return printed("type", self)

    @property
    def parts(self) -> tuple[Type, ...]:
        """The types directly inside this one."""
        return ()

    def with_parts(self, parts: Sequence[Type]) -> Type:
        """A type of the same kind, with other types directly inside it."""
        return self


@dataclass(frozen=True, slots=True)
class Layout:
    """How XLA lays a tensor out in memory."""

    minor_to_major: tuple[int, ...]
    """The axes, from the one that varies fastest. Row-major order for a matrix is `(1, 0)`."""
    details: str = ""
    """Tiles, the memory space and the like, as HLO writes them after the colon."""

    def __str__(self) -> str:
        axes = ",".join(map(str, self.minor_to_major))
        details = f":{self.details}" if self.details else ""
        return "{" + axes + details + "}"


@dataclass(frozen=True, slots=True, repr=False)
class TensorType(Type):
    """The type of a dense array, such as `f32[n, 4]`. A scalar is a tensor of rank 0."""

    dtype: DType
    """The type of its elements."""
    shape: Shape = ()
    """The extent of each axis, as an integer or a symbolic size."""
    layout: Layout | None = None
    """The layout that HLO gave it. None means row-major."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return product(self.shape)

    @property
    def bytes(self) -> Size:
        """The size in memory, without padding."""
        return self.size * self.dtype.bytes


@dataclass(frozen=True, slots=True, repr=False)
class _Compound(Type):
    """A type with other types inside it, which checks its own size against the limits.

    Parts may be shared, so a few lines could describe a type that is exponentially large to walk. Since no such
    type can be constructed, traversals of types may simply recurse.
    """

    _measures: tuple[int, int] = field(init=False, compare=False)
    """Its depth, and the number of types inside it at any depth."""

    def __post_init__(self) -> None:
        parts = self.parts
        depth = 1
        count = len(parts)
        for part in parts:
            if isinstance(part, _Compound):
                part_depth, part_count = part._measures
                depth = max(depth, part_depth + 1)
                count += part_count
        if depth > DEEPEST_TYPE:
            raise Error(f"types can be nested only {DEEPEST_TYPE} deep")
        if count > MOST_PARTS:
            raise Error(f"a type can have only {MOST_PARTS:,} parts")
        object.__setattr__(self, "_measures", (depth, count))


@dataclass(frozen=True, slots=True, repr=False)
class TupleType(_Compound):
    """The type of a fixed number of values, which is how an op or a function gives several results."""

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
    """The signature of a function or a closure. What a closure has captured is not among its parameters."""

    parameters: tuple[Type, ...]
    result: Type

    @property
    def parts(self) -> tuple[Type, ...]:
        return *self.parameters, self.result

    def with_parts(self, parts: Sequence[Type]) -> Type:
        return FunctionType(tuple(parts[:-1]), parts[-1])


@dataclass(frozen=True, slots=True, repr=False)
class DataType(_Compound):
    """An instance of an algebraic data type, such as `List[f32[4]]`."""

    name: str
    """The key of its definition in `Module.types`."""
    arguments: tuple[Type, ...] = ()
    """A type for each variable of that definition."""

    @property
    def parts(self) -> tuple[Type, ...]:
        return self.arguments

    def with_parts(self, parts: Sequence[Type]) -> Type:
        return DataType(self.name, tuple(parts))


@dataclass(frozen=True, slots=True, repr=False)
class TypeVariable(Type):
    """A type parameter such as `'a`, which is the same type throughout a generic function or a definition."""

    name: str


@dataclass(frozen=True, eq=False)
class TypeDefinition:
    """The definition of an algebraic data type: a tagged union, which may be generic and recursive."""

    name: str
    variables: tuple[TypeVariable, ...]
    """Its type parameters, which the types of the fields may mention."""
    constructors: Mapping[str, tuple[Type, ...]]
    """The types of the fields of each constructor, by the constructor's name."""
    location: Location | None = None

    def __str__(self) -> str:
        return printed("definition", self)

    def fields(self, constructor: str, data: DataType) -> tuple[Type, ...]:
        """The types of a constructor's fields in the instance `data`, whose arguments replace the variables."""
        arguments: dict[Type, Type] = dict(zip(self.variables, data.arguments, strict=True))
        declared = self.constructors[constructor]
        return tuple(map_leaves(type, lambda leaf: arguments.get(leaf, leaf)) for type in declared)


def add_definition(
    types: dict[str, TypeDefinition],
    head: DataType,
    constructors: Mapping[str, tuple[Type, ...]],
    location: Location | None,
) -> None:
    """Add a data type to the definitions of a module, in which no two types or constructors may share a name."""
    variables = tuple(dict.fromkeys(part for part in head.arguments if isinstance(part, TypeVariable)))
    if variables != head.arguments:
        raise Error(f"{head} must have only distinct variables in its brackets, such as 'a", location)
    if head.name in types:
        raise Error(f"the type {head.name} is defined twice", location)
    for other in types.values():
        for name in constructors:
            if name in other.constructors:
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
    """Whether a type is a tensor or nested tuples of tensors: what HLO has, and what native code can hold."""
    return isinstance(type, TensorType) or (isinstance(type, TupleType) and all(map(is_plain, type.elements)))


def is_generic(type: Type) -> bool:
    """Whether a type still contains a type variable or `UNKNOWN`."""
    return any(part is UNKNOWN or isinstance(part, TypeVariable) for part in types_in(type))


def same_form(a: Type, b: Type) -> bool:
    """Whether two types that are not tensors are equal but for the types inside them."""
    return len(a.parts) == len(b.parts) and a.with_parts(b.parts) == b


def map_leaves(type: Type, change: Callable[[Type], Type]) -> Type:
    """The type with `change` applied to each type inside it that has no parts."""
    return type.with_parts([map_leaves(part, change) for part in type.parts]) if type.parts else change(type)


def map_tensors(type: Type, change: Callable[[TensorType], TensorType]) -> Type:
    """The type with `change` applied to each tensor type inside it."""
    return map_leaves(type, lambda leaf: change(leaf) if isinstance(leaf, TensorType) else leaf)


def without_layouts(type: Type) -> Type:
    """The type with the layout of every tensor removed."""
    return map_tensors(type, _without_layout)


def _without_layout(tensor: TensorType) -> TensorType:
    return TensorType(tensor.dtype, tensor.shape) if tensor.layout else tensor


def without_default_layouts(type: Type) -> Type:
    """The type without its row-major layouts, which say no more than the default does."""

    def unless_row_major(tensor: TensorType) -> TensorType:
        layout = tensor.layout
        if layout and not layout.details and layout.minor_to_major == tuple(range(tensor.rank))[::-1]:
            return _without_layout(tensor)
        return tensor

    return map_tensors(type, unless_row_major)


def compatible(a: Type, b: Type) -> bool:
    """Whether two types are equal apart from their layouts."""
    return a is b or without_layouts(a) == without_layouts(b)
