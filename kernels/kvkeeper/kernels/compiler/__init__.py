"""How host kernels are compiled with Numba, and kept on disk."""
