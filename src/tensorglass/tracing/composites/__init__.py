"""Composites: ops that are defined by their decomposition into others."""

from tensorglass.tracing.composites import (
    attention,
    layers,
    layouts,
    normalisation,
    plumbing,
    quantised,
    random_bits,
    scaled,
)

__all__ = ["attention", "layers", "layouts", "normalisation", "plumbing", "quantised", "random_bits", "scaled"]
