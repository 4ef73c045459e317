"""The ONNX importer. Importing any of it needs the package onnx.

`reading` turns a model into a module in which each ONNX node is still one foreign node. `ops` later finds the
expansion of such a node: a definition in `families/` or `contrib/`, or else the standard's function body (`bodies`).
"""

from tensorglass.importers.dialects import extra

extra("onnx", "an ONNX model")
