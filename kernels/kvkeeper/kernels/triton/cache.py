"""Triton's compiled kernels on disk, with checksums. `kvkeeper serve` makes Triton use them.

It is tested with kernels that were compiled for a GPU, and has not run on one.
"""

import hashlib
import os
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

from kvkeeper.kernels.compiler.folders import writing_kernels

_SUFFIX = ".sha256"


class CheckedFiles(FileCacheManager):  # type: ignore[misc]
    """A damaged file counts as missing, so Triton builds it again."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        with writing_kernels(knobs.cache.dir, "TRITON_CACHE_DIR"):
            super().__init__(key, override, dump)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        with writing_kernels(knobs.cache.dir, "TRITON_CACHE_DIR"):
            path: str = super().put(data, filename, binary)
            super().put(_checksum(path), filename + _SUFFIX)
        return path

    def has_file(self, filename: str) -> bool:
        return _is_intact(os.path.join(self.cache_dir, filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        paths: dict[str, str] | None = super().get_group(filename)
        return paths if paths and all(map(_is_intact, paths.values())) else None


def _checksum(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _is_intact(path: str) -> bool:
    try:
        return Path(path + _SUFFIX).read_bytes() == _checksum(path)
    except OSError:
        return False
