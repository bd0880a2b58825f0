"""How host kernels are compiled with Numba and kept on disk.

A host kernel is a compiled function that runs on the CPU, whatever the cache's device. No kernel is
defined here. Code that defines or calls one needs only `jit.py`.
"""
