"""How host code is compiled: Numba, without allocation, cached on disk."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from kvkeeper.kernels.compiler.cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])


def jit(function: F) -> F:
    """Compiles a function that Python calls. It may not allocate, and releases the GIL."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", _nrt=False)(function)
    dispatcher._cache = KernelCache(function)
    return cast(F, dispatcher)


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
