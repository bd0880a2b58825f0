"""How host code is compiled: Numba, without allocation, cached on disk."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])


def _cache_folder() -> str:
    """Numba notices a change in a function's own file only, so key the folder by all of them."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(numba.config.CACHE_DIR or os.path.join(root, "kvkeeper"), digest)


CACHE_FOLDER = _cache_folder()


def jit(function: F) -> F:
    """Compiles a function that Python calls. It may not allocate, and releases the GIL."""
    # The folder is read when a function is decorated; the process's other Numba code keeps its own.
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, CACHE_FOLDER
    try:
        return cast(
            F, numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False)(function)
        )
    finally:
        numba.config.CACHE_DIR = previous


def helper(function: F) -> F:
    """Compiles a function that only compiled code calls, into its caller."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(F, numba.njit(error_model="numpy", _nrt=False, **options)(function))


def slicer(function: F) -> F:
    """A `helper` that returns a view of an array, which only inlining can do without counting."""
    return cast(F, numba.njit(inline="always")(function))


@helper
def quotient(value: int, divisor: int) -> int:
    """`value // divisor` for values of 0 to 2**32, at a third of the cost of a signed division."""
    return np.int64(np.uint32(value) // np.uint32(divisor))  # type: ignore[return-value]


def entry(function: F, *examples: object) -> F:
    """Compiles a `jit` function now, and returns a way in that skips Numba's type dispatch.

    Nothing checks later arguments: they must have the examples' types, dtypes and dimensions.
    """
    dispatcher: Any = function
    return cast(F, dispatcher.compile(tuple(map(numba.typeof, examples))))
