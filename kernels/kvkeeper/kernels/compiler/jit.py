"""Marks functions for Numba, which compiles them without allocation and caches them on disk.

Marking a function does not import Numba. Workers and the planner import modules that define
kernels, for the layouts that those modules also declare, but they never compile one.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from kvkeeper.kernels.compiler.sources import sources_of

F = TypeVar("F", bound=Callable[..., Any])

_NO_ALLOCATION = {"error_model": "numpy", "_nrt": False}
_HELPER = {
    **_NO_ALLOCATION,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "forceinline": True,
}

_unregistered: list[Callable[..., Any]] = []
"""The functions given to `jitable` that Numba has not been told of yet."""


class Marked:
    """Stands for a Numba dispatcher, and creates it on first use.

    Numba treats it as that dispatcher because of `py_func`, `targetoptions` and `_numba_type_`.
    """

    def __init__(
        self, function: Callable[..., Any], options: dict[str, Any], cached: bool = False
    ) -> None:
        functools.update_wrapper(self, function)
        self.py_func, self.targetoptions, self._cached = function, options, cached
        self._dispatcher: Any = None

    @property
    def dispatcher(self) -> Any:
        import numba
        from numba.core.compiler_lock import global_compiler_lock
        from numba.extending import register_jitable

        from kvkeeper.kernels.compiler.cache import KernelCache

        with global_compiler_lock:
            while _unregistered:
                register_jitable(**_HELPER)(_unregistered.pop())
            if self._dispatcher is None:
                dispatcher = numba.njit(**self.targetoptions)(self.py_func)
                if self._cached:
                    dispatcher._cache = KernelCache(self.py_func)
                self._dispatcher = dispatcher
        return self._dispatcher

    @property
    def _numba_type_(self) -> Any:
        return self.dispatcher._numba_type_

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return (self._dispatcher or self.dispatcher)(*arguments, **keywords)


def jit(function: F) -> F:
    """Marks a kernel that Python calls, best through `entry`. It releases the GIL."""
    # Read the files for the cache key now: an upgrade may replace them before the first call.
    sources_of(function.__module__, Path(function.__code__.co_filename))
    return cast(F, Marked(function, {**_NO_ALLOCATION, "nogil": True}, cached=True))


def helper(function: F) -> F:
    """Marks a function that only compiled code calls. It is compiled into its caller."""
    return cast(F, Marked(function, _HELPER))


def slicer(function: F) -> F:
    """Marks a helper that returns a view of an array.

    Returning a view takes reference counting, which our kernels lack. So Numba inlines such a
    function before it infers types.
    """
    return cast(F, Marked(function, {"inline": "always"}))


def jitable(*functions: Callable[..., Any]) -> None:
    """Lets compiled code call these plain functions, which may call each other, as they are."""
    _unregistered.extend(functions)


def entry(function: F, *examples: object) -> F:
    """Compiles a `jit` function now, and returns a callable that skips Numba's type dispatch.

    Nothing checks later arguments: they must have the examples' types, dtypes and dimensions.
    """
    import numba

    dispatcher = cast(Marked, function).dispatcher
    return cast(F, dispatcher.compile(tuple(map(numba.typeof, examples))))


@helper
def quotient(value: int, divisor: int) -> int:
    """`value // divisor` for values of 0 to 2**32, at a third of the cost of a signed division."""
    return np.int64(np.uint32(value) // np.uint32(divisor))  # type: ignore[return-value]
