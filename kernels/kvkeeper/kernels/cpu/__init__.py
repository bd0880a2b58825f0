"""The two device kernels for a cache in host memory, in Numba.

`frame.py` runs fill ops and `moves.py` runs moves. `kvkeeper.kernels.triton` has the same two for a
GPU. Neither knows of back ends.
"""
