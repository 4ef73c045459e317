"""Operator fusion: choosing which values reach memory, and which nodes share a kernel."""
