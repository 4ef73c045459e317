"""How large a program may be. Each limit is far above what real ones need, and `docs/limits.md` states them all."""

MOST_NESTING = 100
"""The depth of nested loops, branches and other functions that are not inlined."""
DEEPEST_TYPE = 128
"""The depth of nested tuples, function types and data types."""
MOST_PARTS = 100_000
"""The number of types inside one type, at any depth."""
MOST_RANK = 60
"""The number of axes of a tensor. NumPy allows 64, and the interpreter adds a few."""
MOST_ELEMENTS = 1 << 56
"""The number of elements of a tensor."""
MOST_NODES = 5_000_000
"""The number of nodes after inlining, with each function counted once for each use."""
MOST_TEXT_BYTES = 4 << 30
"""The length of a program's text."""
SURELY_FREE = 64 << 20
"""The bytes that may be allocated without first asking the system how much memory is free."""
