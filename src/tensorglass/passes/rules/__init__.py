"""The compiler's own rewrite rules. The docstring of each gives its algebra, as `before -> after`.

- `simplify.py` and `constant_folding.py` are the algebraic simplifier, which suits any compiler;
- `recognise.py` finds composite ops in graphs of primitives;
- `lowering.py` runs `decompose.py`, `canonicalize.py` and `layouts.py`, which suit only our own kernels;
- `packing.py` reorders weights for the CPU's matrix products.
"""
