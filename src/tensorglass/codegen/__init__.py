"""Loops to code: LLVM IR for each kernel, and an executable for a whole program."""
