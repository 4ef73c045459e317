"""The ATen ops, in a file for each family. `ops.py` imports every file here, which registers its definitions."""
