"""The intermediate representation: immutable data that every other package reads and builds.

A program is a `Module` (`modules.py`), which holds code at two levels:

    graphs   `nodes.py`: a `Function` is a list of `Node`s in SSA form, and each node is one op on whole tensors
    loops    `loops.py`: a `Kernel` is a tree of loops, loads and stores over flat buffers

Between the two lies the `Algorithm` of `nests.py`, which says what a kernel computes but not in what order.

Read `dtypes.py`, `sizes.py`, `types.py` and `nodes.py` first. Nothing here knows what an op means: a node only
names its op, and `primitives` has the definitions.
"""
