"""Operator fusion: choosing which values are materialised in memory, and which nodes share a kernel.

A node is a *producer* for the nodes that use it, which are its *consumers*. The pass has three steps:

- `roots.py` chooses the *fusion roots*, which are computed once. Every other node is inlined into its consumers;
- `grouping.py` puts roots into one kernel where a consumer can be an *epilogue*, or can run a row at a time;
- `outline.py` moves each group into a function of its own, and leaves a `fusion` node that calls it.

`elements.py` does the inlining itself, and `decisions.py` is the record that `tensorglass why` reads.
"""
