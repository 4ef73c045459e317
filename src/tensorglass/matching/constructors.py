"""A pattern constructor for each op, such as `add(x, y)`, and for each direction of `compare`, such as `eq`."""

import keyword
from collections.abc import Callable
from typing import Any

from tensorglass.ir.errors import Error
from tensorglass.matching.node_patterns import COMPARISONS, op
from tensorglass.matching.patterns import Pattern, all_of
from tensorglass.primitives import OPS
from tensorglass.primitives.opaque import OPAQUE_OPS


def _constructor(name: str) -> Callable[..., Pattern]:
    def construct(*operands: Any, either_order: bool = False, **attributes: Any) -> Pattern:
        # As in HLO, what these two have in their parentheses is no operand.
        if name == "parameter" and len(operands) == 1:
            return op(name, number=operands[0], **attributes)
        if name == "constant" and len(operands) == 1:
            return all_of(op(name, **attributes), operands[0])
        return op(name, *operands, either_order=either_order, **attributes)

    identifier = f"{name}_" if keyword.iskeyword(name) else name.replace("-", "_")
    construct.__name__ = construct.__qualname__ = identifier
    construct.__doc__ = f"A pattern for the op {name}. " + (OPS[name].doc if name in OPS else "")
    return construct


def _comparison(name: str, direction: str) -> Callable[..., Pattern]:
    def construct(*operands: Any, either_order: bool = False, **attributes: Any) -> Pattern:
        if "direction" in attributes:
            raise Error(f"{name} has its direction already; compare takes any")
        return op("compare", *operands, either_order=either_order, direction=direction, **attributes)

    construct.__name__ = construct.__qualname__ = name
    construct.__doc__ = f"A pattern for the op compare, with the direction {direction}."
    return construct


CONSTRUCTORS = {construct.__name__: construct for construct in map(_constructor, [*OPS, *OPAQUE_OPS])}
CONSTRUCTORS |= {name: _comparison(name, direction) for name, direction in COMPARISONS.items()}
