"""ONNX's ops, in a file for each family. Importing any of it needs the package onnx."""

from tensorglass.importers.dialects import extra

extra("onnx", "an ONNX model")
