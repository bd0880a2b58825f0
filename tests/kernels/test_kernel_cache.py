"""Compiled kernels on disk: never stale, and never a reason for the server not to start."""

import ast
import errno
import importlib
import inspect
import os
import pkgutil
import sys
from pathlib import Path

import numba
import pytest

import kvkeeper.kernels
import kvkeeper.server
from kvkeeper.kernels.compiler import sources
from kvkeeper.kernels.compiler.jit import Marked
from kvkeeper.kernels.triton.cache import CheckedFiles
from kvkeeper.v1.errors import FailedPrecondition

KERNEL = """
from kvkeeper.kernels.compiler.jit import jit
from kvkeeper.trial.between import scaled

@jit
def kernel(x):
    return scaled(x)
"""
BETWEEN = """
from kvkeeper.kernels.compiler.jit import helper
from . import values

@helper
def scaled(x):
    return values.FACTOR * x
"""


class Trial:
    """A kernel in a package of its own, which freezes a value from two imports away."""

    def __init__(self, root):
        self.package, self.folder = root / "kvkeeper/trial", root / "compiled"
        self.package.mkdir(parents=True)
        self.write(__init__="", kernel=KERNEL, between=BETWEEN, values="FACTOR = 2", other="")

    def write(self, **files):
        for name, text in files.items():
            (self.package / f"{name}.py").write_text(text)

    def forget(self):
        for name in [name for name in sys.modules if name.startswith("kvkeeper.trial")]:
            del sys.modules[name]
        sources._read.cache_clear()
        sources._find.cache_clear()

    def start(self, argument=10):
        """As a new process would. Returns the kernel's answer, and where its code came from."""
        self.forget()
        kernel = importlib.import_module("kvkeeper.trial.kernel").kernel
        return kernel(argument), "disk" if kernel.dispatcher.stats.cache_hits else "compiler"


@pytest.fixture
def trial(tmp_path, monkeypatch):
    trial = Trial(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("kvkeeper.kernels.compiler.cache.CACHE_FOLDER", str(trial.folder))
    assert trial.start() == (20, "compiler")
    yield trial
    trial.forget()


def test_a_kernel_is_compiled_again_for_what_it_imports_and_nothing_else(trial):
    trial.write(other="FACTOR = 4")
    assert trial.start() == (20, "disk")
    trial.write(values="FACTOR = 3")
    assert trial.start() == (30, "compiler")
    trial.write(values="from kvkeeper.trial.other import FACTOR")
    assert trial.start() == (40, "compiler")
    trial.write(other="FACTOR = 5")
    assert trial.start() == (50, "compiler")


def test_a_file_that_changes_between_import_and_first_call_leaves_no_stale_code(trial):
    trial.forget()
    kernel = importlib.import_module("kvkeeper.trial.kernel").kernel
    trial.write(values="FACTOR = 3")
    assert kernel(0.25) == 0.5
    assert trial.start(0.25) == (0.75, "compiler")


def test_a_kernel_calls_plain_functions_that_call_each_other(trial):
    trial.write(
        values="def inner(x): return x + 1\ndef outer(x): return 3 * inner(x)",
        between="from kvkeeper.kernels.compiler.jit import jitable\n"
        "from .values import inner, outer as scaled\n"
        "jitable(inner, scaled)",
    )
    assert [trial.start(), trial.start()] == [(33, "compiler"), (33, "disk")]


def test_kernels_with_and_without_bounds_checks_are_kept_apart(trial, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(numba.config, "BOUNDSCHECK", not numba.config.BOUNDSCHECK)
        assert trial.start() == (20, "compiler")
    assert trial.start() == (20, "disk")


def modules_with_kernels():
    for package in kvkeeper.kernels, kvkeeper.server:
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            module = importlib.import_module(found.name)
            if any(isinstance(value, Marked) for value in vars(module).values()):
                yield module


def constants_of(module):
    statements = ast.parse(inspect.getsource(module)).body
    assignments = (each for each in statements if isinstance(each, ast.Assign | ast.AnnAssign))
    names = (node for each in assignments for node in ast.walk(each) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def test_every_kernels_key_covers_the_modules_that_define_what_it_can_use():
    """Goes by the objects in each module, where the key goes by the text of its imports."""
    modules = list(modules_with_kernels())
    ours = {n: m for n, m in sys.modules.items() if n.startswith("kvkeeper.") and m.__file__}
    constants = {name: constants_of(module) for name, module in ours.items()}
    keys = {m.__name__: sources.sources_of(m.__name__, Path(m.__file__)).keys() for m in modules}
    for module in modules:
        for name, value in vars(module).items():
            if isinstance(value, Marked):
                assert type(value.dispatcher._cache).__name__ in ("KernelCache", "NullCache"), name
            home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
            homes = {home} & ours.keys() or {
                n for n in ours if name in constants[n] and vars(ours[n]).get(name) is value
            }
            assert not homes or homes & keys[module.__name__], f"{module.__name__}.{name}"
    assert "kvkeeper.config.limits" in keys["kvkeeper.kernels.validate.step"]
    assert "kvkeeper.ipc.frame_layout" in keys["kvkeeper.kernels.batch"]
    assert "kvkeeper.v1.step_pb2" in keys["kvkeeper.server.session.step"]
    assert "kvkeeper.kernels.triton.frame" not in keys["kvkeeper.kernels.cpu.frame"]


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def test_a_damaged_file_is_compiled_again_and_replaced(trial):
    for pattern, damage in (
        ("*.nbi", lambda _: b""),
        ("*.nbi", lambda data: data.replace(b".nbc", b"\0nbc")),
        ("*.nbc", lambda data: data[:100]),
        ("*.nbc", flipped),
    ):
        (file,) = trial.folder.rglob(pattern)
        file.write_bytes(damage(file.read_bytes()))
        assert [trial.start(), trial.start()] == [(20, "compiler"), (20, "disk")]


def test_an_index_that_leads_to_the_code_for_other_types_is_not_believed(trial):
    assert trial.start(0.25) == (0.5, "compiler")
    for_integers, for_floats = sorted(trial.folder.rglob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())
    assert trial.start(0.25) == (0.5, "compiler")


def refuse_writes(monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "makedirs", refuse)


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=errno.errorcode.get)
def test_an_unwritable_folder_is_read_and_costs_one_warning(trial, monkeypatch, caplog, code):
    refuse_writes(monkeypatch, code)
    assert (trial.start(), caplog.messages) == ((20, "disk"), [])
    trial.write(values="FACTOR = 3")
    assert trial.start() == trial.start() == (30, "compiler")
    (warning,) = caplog.messages
    assert f"({os.strerror(code)}): set NUMBA_CACHE_DIR" in warning


def test_tritons_damaged_files_count_as_missing_and_a_full_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    files = CheckedFiles("key")
    group = {"k.cubin": files.put(b"code", "k.cubin"), "k.json": files.put("{}", "k.json")}
    files.put_group("k.json", group)
    assert (files.get_group("k.json"), files.get_file("k.cubin")) == (group, group["k.cubin"])
    Path(group["k.cubin"]).write_bytes(b"coda")
    assert (files.get_group("k.json"), files.get_file("k.cubin")) == (None, None)
    refuse_writes(monkeypatch, errno.ENOSPC)
    with pytest.raises(FailedPrecondition, match=r"No space left.*set TRITON_CACHE_DIR"):
        files.put(b"code", "k.cubin")
