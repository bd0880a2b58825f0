"""A small, complete engine on kvkeeper, and the command that runs it and checks its tokens.

To write an engine, start from scheduler.py, worker.py and tiny.py.
"""

from kvkeeper.cli.demo.command import demo

__all__ = ["demo"]
