"""Copies, fills and prefetches at raw addresses, for compiled code."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from kvkeeper.kernels.compiler.jit import helper

_LINE_BYTES = 64
_LINE = ir.VectorType(ir.IntType(64), _LINE_BYTES // 8)


def _instruction(emit: Callable[..., None]) -> Callable[[int, int, int], None]:
    """Makes a function of (to, origin, nbytes) from one that emits its LLVM code."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        to, origin = (builder.inttoptr(value, cgutils.voidptr_t) for value in values[:2])
        emit(builder, to, origin, values[2])

    def declare(_context: Any, to: Any, origin: Any, nbytes: Any) -> Any:
        return types.void(types.int64, types.int64, types.int64), generate

    return cast(Callable[[int, int, int], None], intrinsic(declare))


@_instruction
def memmove(builder: Any, to: Any, origin: Any, nbytes: Any) -> None:
    cgutils.raw_memmove(builder, to, origin, nbytes, 1)


@_instruction
def _memzero(builder: Any, to: Any, _origin: Any, nbytes: Any) -> None:
    cgutils.memset(builder, to, nbytes, 0)


@_instruction
def _stream_lines(builder: Any, to: Any, origin: Any, nbytes: Any) -> None:
    uncached = builder.module.add_metadata([ir.IntType(32)(1)])
    with cgutils.for_range_slice(builder, nbytes.type(0), nbytes, nbytes.type(_LINE_BYTES)) as loop:
        target, source = (
            builder.bitcast(builder.gep(start, [loop[0]]), _LINE.as_pointer())
            for start in (to, origin)
        )
        store = builder.store(builder.load(source, align=1), target, align=_LINE_BYTES)
        store.set_metadata("nontemporal", uncached)
    builder.fence("seq_cst")  # Without it, other cores could see later stores before these.


@_instruction
def _prefetch(builder: Any, to: Any, _origin: Any, _nbytes: Any) -> None:
    flag = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [to, flag(0), flag(3), flag(1)])  # Read, all cache levels, data.


@helper
def prefetch(array: NDArray[Any], index: int) -> None:
    """Starts to load an element, without waiting for it. Any index is safe."""
    _prefetch(np.int64(array.ctypes.data) + index * array.itemsize, 0, 0)  # type: ignore[arg-type]


@helper
def zero(to: int, nbytes: int) -> None:
    _memzero(to, 0, nbytes)


@helper
def stream(to: int, origin: int, nbytes: int) -> None:
    """A copy without overlap that bypasses the caches, and so never reads the target's old bytes.

    The C library does the same, but only within one very long call.
    """
    head = min(-to % _LINE_BYTES, nbytes)
    tail = nbytes - (nbytes - head) % _LINE_BYTES
    memmove(to, origin, head)
    _stream_lines(to + head, origin + head, tail - head)
    memmove(to + tail, origin + tail, nbytes - tail)
