"""The elementwise ops, in a file for each family. Start with `definition.py`.

Each op is defined twice over, and the tests compare the two: by a *reference* on NumPy arrays, for the interpreter,
and by a *recipe* on `Scalar`s, for native code.
"""
