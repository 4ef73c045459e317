"""The back end for NVIDIA's GPUs. Only `device.py` touches CuPy, so all else works on any machine."""
