"""`why`: what became of a node, and why two nodes were or were not fused."""
