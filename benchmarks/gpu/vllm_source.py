"""vLLM's own kernels, run from a few of its files. As a script, it fetches those files."""

import builtins
import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path
from types import ModuleType
from unittest import mock

FOLDER = Path(__file__).parents[2] / ".vllm-source"
MISSING = "no vLLM source: run make gpu-peers first"
_FILES = {
    "0.36.0": [f"v1/worker/gpu/{name}" for name in ("block_table", "buffer_utils", "input_batch")],
    "0.15.0": ["v1/worker/mamba_utils"],
}
_PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (28, 31, 34, 35)]


def is_present(version):
    return all(_path(version, name).exists() for name in _FILES[version])


def _path(version, name):
    return FOLDER / version / "vllm" / f"{name}.py"


@cache
def load(version, name):
    """One of the files as a module. What it imports from the rest of vLLM is a stand-in."""

    def import_(module, globals_=None, locals_=None, names=(), level=0):
        package, _, rest = module.partition(".")
        if package != "vllm":
            return __import__(module, globals_, locals_, names, level)
        rest = rest.replace(".", "/")
        return load(version, rest) if rest in _FILES[version] else _stand_in()

    path = _path(version, name)
    module = ModuleType(f"vllm_{version.replace('.', '_')}_{path.stem}")
    module.__file__, module.__builtins__ = str(path), vars(builtins) | {"__import__": import_}
    sys.modules[module.__name__] = module
    exec(compile(path.read_text(), path, "exec"), vars(module))
    return module


def _stand_in():
    """Without UVA, its kernels read their arguments from the GPU's memory, which favours them."""
    import torch
    import triton

    from benchmarks.gpu.report import DEVICE

    return mock.MagicMock(
        triton=triton,
        tl=triton.language,
        PAD_SLOT_ID=-1,
        TORCH_DTYPE_TO_ARRAY_TYPECODE={torch.int32: "i"},
        round_up=lambda number, unit: number + -number % unit,
        is_uva_available=lambda: False,
        is_pin_memory_available=lambda: False,
        current_platform=mock.Mock(device_type=DEVICE),
    )


def _fetch(version):
    with tempfile.TemporaryDirectory() as folder:
        flags = "--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12", *_PLATFORMS
        pip = sys.executable, "-m", "pip", "download", *flags, "--dest", folder
        subprocess.run([*pip, f"vllm=={version}"], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            wheel.extractall(FOLDER / version, [f"vllm/{name}.py" for name in _FILES[version]])


if __name__ == "__main__":
    for version in _FILES:
        if not is_present(version):
            _fetch(version)
