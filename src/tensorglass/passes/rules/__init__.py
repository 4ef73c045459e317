"""Rewrite rules: the simplifier, constant folding, canonical forms, layouts and weight packing."""
