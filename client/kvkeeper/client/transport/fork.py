"""Keeps a forked child away from its parent's connections.

A child shares its parent's sockets and leases, and has none of its threads. Whatever it sent,
read or shut down would happen to the parent's connection.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable

from kvkeeper.v1.errors import FailedPrecondition


class ForkGuard:
    """An object calls `check` before each use, and closes nothing once it `is_inherited`."""

    is_inherited = False

    def __init__(self, what: str, in_child: Callable[[], object] | None = None) -> None:
        """`what` names the object in the error. `in_child` runs in a child as soon as it exists.

        It may close the child's copies of descriptors, which would hide the parent's death.
        """
        self._what, self._in_child, self._pid = what, in_child, os.getpid()
        _guards.add(self)

    def check(self) -> None:
        if self.is_inherited:
            raise FailedPrecondition(
                f"this {self._what} belongs to process {self._pid}, and a forked child cannot use "
                "it: start the child with 'spawn', or fork before making a Client"
            )


_guards: weakref.WeakSet[ForkGuard] = weakref.WeakSet()

grpc_calls: set[object] = set()
"""One item for each gRPC call in flight. gRPC survives a fork only while there is none."""
_has_lost_grpc = False


def check_grpc() -> None:
    """Raises in a process where a new gRPC channel could hang, or take the parent's events."""
    if _has_lost_grpc:
        raise FailedPrecondition(
            "this process was forked during a gRPC call, such as a remote scheduler's stream, and "
            "gRPC cannot run in it: start it with 'spawn', or fork before making a Client"
        )


_background_calls: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_BACKGROUND_CALL_SECONDS = 5
"""How long a fork waits for each. Only a server that does not answer takes that long."""


def call_in_background(call: Callable[[], None]) -> None:
    """Makes a gRPC call that the program knows nothing of, so a fork waits for it to end."""
    thread = threading.Thread(target=call, daemon=True)
    _background_calls.add(thread)
    thread.start()


def _finish_background_calls() -> None:
    for thread in threading.enumerate():
        if thread in _background_calls and thread.is_alive():
            thread.join(_BACKGROUND_CALL_SECONDS)


def leak(kept: object) -> None:
    """Keeps an object's finalizers from ever running, even when the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))


def _inherit() -> None:
    global _has_lost_grpc
    if grpc_calls:
        _has_lost_grpc = True
        leak(grpc_calls)
    guards = list(_guards)
    _guards.clear()
    for guard in guards:
        guard.is_inherited = True
    for guard in guards:
        if guard._in_child:
            guard._in_child()


os.register_at_fork(before=_finish_background_calls, after_in_child=_inherit)
