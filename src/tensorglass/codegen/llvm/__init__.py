"""LLVM IR for the statements of a kernel, on any target."""
