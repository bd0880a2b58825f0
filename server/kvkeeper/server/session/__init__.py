"""What lasts as long as an engine's settings: rows, frames, the step queue and workers.

`session.py` builds the parts. Calls arrive at `scheduler_calls.py` and `worker_calls.py`, which
take the lock. `pipeline.py` takes each step through its stages, and `epochs.py` handles failures.
"""
