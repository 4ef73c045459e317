"""Composites: ops that are defined by their decomposition into others, which both back ends run."""

from tensorglass.tracing.composites import layouts, normalisation, plumbing, random_bits, scaled

__all__ = ["layouts", "normalisation", "plumbing", "random_bits", "scaled"]
