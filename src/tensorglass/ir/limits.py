"""How large a program may be. Each limit is far above what real ones need, and `docs/limits.md` states them all."""

MOST_NESTING = 100
"""Of loops, branches and other functions that are not inlined."""
DEEPEST_TYPE = 128
MOST_PARTS = 100_000
"""In one type, at any depth."""
MOST_RANK = 60
"""NumPy allows 64, and the interpreter adds a few."""
MOST_ELEMENTS = 1 << 56
MOST_NODES = 5_000_000
"""With each function counted once for each use."""
MOST_TEXT_BYTES = 4 << 30
SURELY_FREE = 64 << 20
"""For less than this, it is not worth asking how much memory there is."""
