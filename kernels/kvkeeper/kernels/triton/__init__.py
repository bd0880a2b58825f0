"""The two device kernels for a GPU, in Triton, and the code that launches them.

`frame.py` runs fill ops and `moves.py` runs moves. Each also encodes its launches as bytes, in the
format of `launches.py`. An executor runs those bytes, in the server or in a worker:
`cuda_executor.py` on a GPU, and `interpreter.py` on the CPU for tests. `launcher.py` puts all this
together for the server. None of it has run on a GPU.
"""
