"""The client for the process that runs the model: a cache's tensors, and a frame for each step.

`worker.py` is the interface. It maps the cache's memory with `mapping.py`, talks to the server with
`channel.py`, and presents each step's metadata with `frame.py`. Nothing here imports Numba.
"""
