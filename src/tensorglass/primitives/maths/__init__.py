"""Mathematical functions built from plain instructions, for native code."""
