"""The frame and move kernels for the CPU, in Numba."""
