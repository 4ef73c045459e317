"""ONNX Runtime's contrib ops: those in `com.microsoft` that its quantisers, optimisers and model builder write.

They mean what ONNX Runtime computes on a CPU. Importing this package registers them.
"""

from tensorglass.importers.onnx.contrib import attention, blocks, experts, fused, normalisation, quantised, rotary
from tensorglass.importers.onnx.contrib.definition import CONTRIB_OPS, DOMAIN

__all__ = ["CONTRIB_OPS", "DOMAIN", "attention", "blocks", "experts", "fused", "normalisation", "quantised", "rotary"]
