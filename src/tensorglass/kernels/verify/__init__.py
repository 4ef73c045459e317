"""Making kernels that users wrote safe to run: bounds checks, and proofs that loops have no races."""
