"""Surface ops: NumPy's vocabulary as nodes, for the builder, `Tensor`, users' rules and `.tg` text.

They are named `ops.add` and so on, after the Python functions that make them. Each is a schema of attributes and
a call of the library under a plain tracer. That expansion is also the type rule.
"""

from tensorglass.tracing.surface import elementwise, layers, movement, reductions, subscripts
from tensorglass.tracing.surface.definition import PREFIX, SURFACE, expand
from tensorglass.tracing.surface.literals import default_dtype, literal

__all__ = [
    "PREFIX",
    "SURFACE",
    "default_dtype",
    "elementwise",
    "expand",
    "layers",
    "literal",
    "movement",
    "reductions",
    "subscripts",
]
