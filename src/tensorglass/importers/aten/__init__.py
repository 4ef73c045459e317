"""PyTorch's ATen ops, in a file for each family. Importing any of it needs the package torch."""

from tensorglass.importers.dialects import extra

extra("torch", "a PyTorch program")
