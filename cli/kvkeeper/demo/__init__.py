"""A small, complete engine on kvkeeper, and the driver that runs it and checks its tokens.

To write an engine, start from scheduler.py, worker.py and tiny.py.
"""
