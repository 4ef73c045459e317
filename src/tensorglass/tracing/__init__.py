"""Building graphs: the one tracer, and the library of ops that every front end is written with.

From the bottom up: `graph` makes typed nodes, `tracer` gives them operators and broadcasting, `library` has the
functions on traced tensors, and `surface` and `composites` define ops by those functions.
Importing this package registers the surface ops and the composites.
"""

from tensorglass.tracing import composites
from tensorglass.tracing.surface import SURFACE

__all__ = ["SURFACE", "composites"]
