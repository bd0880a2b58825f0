"""Compiled host kernels on disk. Whatever is wrong with the folder costs only a compilation.

Numba's own cache notices a change in a function's own file only, runs whatever bytes it finds, and
cannot read a folder that it cannot write to.
"""

import functools
import hashlib
import logging
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import numba
import numpy as np
from numba.core import caching, serialize

from kvkeeper.kernels.compiler.folders import writing_kernels
from kvkeeper.kernels.compiler.sources import sources_of
from kvkeeper.v1.errors import FailedPrecondition

logger = logging.getLogger(__name__)

CACHE_FOLDER: str = numba.config.CACHE_DIR or os.path.join(
    os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kvkeeper"
)


def _cache_key(function: Callable[..., Any]) -> str:
    """A digest of the compiler and the sources. Numba adds the argument types, the processor and
    Python's version.
    """
    compiler = numba.__version__, np.__version__, int(numba.config.OPT), numba.config.BOUNDSCHECK
    sources = sources_of(function.__module__, Path(function.__code__.co_filename))
    return hashlib.sha256(repr((compiler, sources)).encode()).hexdigest()[:32]


class _Locator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    """Gives each key a folder. Unlike its base class, it does not need to write there."""

    def __init__(self, function: Callable[..., Any], file: str) -> None:
        super().__init__(function, file)
        self._key = _cache_key(function)

    def get_cache_path(self) -> str:
        return os.path.join(CACHE_FOLDER, self._key)

    def get_source_stamp(self) -> str:
        return self._key

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> Self:
        return cls(function, file)


class _Format(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes: ClassVar = [_Locator]


class _CheckedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Machine code is stored with a checksum. It is also stored with its key, since two processes
    that save at once can leave the index pointing at the other's file.
    """

    def save(self, key: object, code: object) -> None:
        data = serialize.dumps((key, code))
        super().save(key, (hashlib.sha256(data).digest(), data))

    def load(self, key: object) -> object:
        try:
            checksum, data = super().load(key)
            if hashlib.sha256(data).digest() != checksum:
                return None
            stored_key, code = pickle.loads(data)
        except Exception:  # It is missing, or damaged: unpickling can then raise anything.
            return None
        return code if stored_key == key else None

    def _load_index(self) -> dict[object, str]:
        """Leaves out what is damaged, so that the next `save` replaces it."""
        try:
            index = dict(super()._load_index())
        except Exception:
            return {}
        names = {self._data_name(number) for number in range(1, len(index) + 1)}
        return {key: name for key, name in index.items() if name in names}


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Format

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: object, result: object) -> None:
        try:
            with writing_kernels(CACHE_FOLDER, "NUMBA_CACHE_DIR"):
                super().save_overload(signature, result)
        except FailedPrecondition as error:
            _warn_once(str(error))


@functools.cache
def _warn_once(problem: str) -> None:
    logger.warning("%s, or every start compiles them again", problem)
