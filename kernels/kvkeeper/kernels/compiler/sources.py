"""The source files that a module's compiled code can depend on.

Numba freezes the globals and inlines the helpers that a function uses, and they can only have come
through its module's imports. So following the imports needs no list that someone must keep.
"""

import ast
import functools
import hashlib
import os
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

import kvkeeper


class _Source(NamedTuple):
    digest: bytes
    imports: list[tuple[str, Path]]


def sources_of(module: str, file: Path) -> dict[str, bytes]:
    """The digests of this module and of all kvkeeper's modules that it imports, at any depth."""
    digests, modules = {}, [(module, file)]
    for name, path in modules:
        if name not in digests:
            digests[name], imports = _read(name, path)
            modules += imports
    return digests


@functools.cache
def _read(module: str, file: Path) -> _Source:
    """Reads a file once, because what this process has imported does not change with the file."""
    text = file.read_bytes()
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    imports = [(name, path) for name in _imports(text, package) if (path := _find(name))]
    return _Source(hashlib.sha256(text).digest(), imports)


@functools.cache
def _find(name: str) -> Path | None:
    """The file of one of kvkeeper's modules. Unlike `find_spec`, it imports nothing."""
    if not name.startswith("kvkeeper."):
        return None
    stem = name.removeprefix("kvkeeper.").replace(".", "/")
    files = (f"{root}/{stem}{end}" for root in kvkeeper.__path__ for end in ("/__init__.py", ".py"))
    return next(map(Path, filter(os.path.isfile, files)), None)


def _imports(text: bytes, package: str) -> Iterator[str]:
    """Every imported name in full, as any of them may be a module."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)
