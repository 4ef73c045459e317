"""HLO's ops that are defined by how they expand to others. Both back ends run the expansion."""

from tensorglass.tracing.composites import layouts, normalisation, plumbing, random_bits, scaled

__all__ = ["layouts", "normalisation", "plumbing", "random_bits", "scaled"]
