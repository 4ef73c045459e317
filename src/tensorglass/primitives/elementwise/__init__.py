"""The elementwise ops, in a file for each family."""
