"""Patterns on nodes, types and layouts, which describe themselves and can say why they miss.

There is a constructor for every op, such as `add` or `get_tuple_element`, with a final underscore where
the name is a keyword of Python's, and for each direction of `compare`, such as `eq`. Wherever a pattern
is wanted, its text will do.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tensorglass.matching.constructors import CONSTRUCTORS
from tensorglass.matching.lists import many
from tensorglass.matching.node_patterns import (
    attribute,
    effectively_scalar_constant,
    is_node,
    named,
    one_use,
    one_user,
    op,
    operand,
    operand_count,
    operands,
    scalar_constant,
    through,
)
from tensorglass.matching.parser import parse
from tensorglass.matching.patterns import Pattern, all_of, any_of, anything, capture, satisfies
from tensorglass.matching.type_patterns import (
    array,
    compatible,
    dense,
    dense_array,
    dtype,
    effectively_scalar,
    equal,
    layout,
    rank,
    scalar,
    shape,
    subtype,
    tuple_type,
    typed,
)
from tensorglass.matching.value_patterns import containing, field, hlo, value

__all__ = [
    "Pattern", "all_of", "any_of", "anything", "array", "attribute", "capture", "compatible", "containing", "dense",
    "dense_array", "dtype", "effectively_scalar", "effectively_scalar_constant", "equal", "field", "hlo", "is_node",
    "layout", "many", "named", "one_use", "one_user", "op", "operand", "operand_count", "operands", "parse", "rank",
    "satisfies", "scalar", "scalar_constant", "shape", "subtype", "through", "tuple_type", "typed",
    "value",
]  # fmt: skip
__all__ += sorted(CONSTRUCTORS)
globals().update(CONSTRUCTORS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Pattern]: ...
