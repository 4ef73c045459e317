"""LLVM IR for the CPU: its kernels, and the routines that launch them."""
