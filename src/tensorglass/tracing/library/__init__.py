"""The functions on traced tensors, written once for surface ops, composites, rules and both importers.

A function of several steps computes on narrow floats in f32, and rounds once at its end.
"""
