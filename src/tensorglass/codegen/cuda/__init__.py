"""PTX for NVIDIA's GPUs, and the steps by which the host launches it. Compiling needs no GPU and no CuPy."""
