"""Mathematical functions for native code, built from plain instructions.

The functions here compute nothing when they are called: they take `Scalar`s and build a graph of scalar nodes. So
they cannot branch on a value. Both sides of a `select` are computed, and the one that is not chosen may be NaN.
The order of float operations decides the error, and must not be tidied.

`docs/numerics.md` gives the error bounds. `tests/primitives/test_accuracy.py` holds the real functions to them, in
ulps, and `test_special_values.py` beside it checks rounding to narrow floats and the limits of complex functions.
"""
