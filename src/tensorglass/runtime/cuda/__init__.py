"""Running executables on an NVIDIA GPU, through CuPy."""
