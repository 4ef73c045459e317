"""The command line: argument parsing and presentation only.

Each command is the function of its name, in the module of its name, and its docstring is its `--help`.
They share `console.py`, `options.py` and `outputs.py`.
"""
