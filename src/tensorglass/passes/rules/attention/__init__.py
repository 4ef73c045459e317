"""Rules for attention: `recognition.py` finds it in a program, and `tiling.py` prepares its kernel for a CPU."""
