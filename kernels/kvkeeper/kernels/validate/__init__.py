"""Validates a step on the host and, only if all of it is sound, applies it to the tables.

The cost follows what the step changes, never the context length or the number of layers. Nothing
here depends on the context-parallel rank, so the ranks of one model always agree.
"""
