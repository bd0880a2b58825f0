"""The process that owns the caches. docs/architecture.md follows a step through it.

`server.py` puts it together. A call comes in through `api/`, finds its cache in `registry.py`, and
reaches that cache's `session/`, which works on its block `store/`.
"""
