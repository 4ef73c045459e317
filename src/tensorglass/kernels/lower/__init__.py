"""Lowering: from a fused function and its schedule to a loop kernel."""
