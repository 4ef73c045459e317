"""Building nodes: typed primitives, and the NumPy-like surface ops. `SURFACE` holds all of those."""

from tensorglass.tracing import arithmetic, composites, layers, movement, reductions
from tensorglass.tracing.surface import SURFACE

__all__ = ["SURFACE", "arithmetic", "composites", "layers", "movement", "reductions"]
