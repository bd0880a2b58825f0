"""Installs as a user would, into fresh venvs outside the checkout."""

import os
import shutil
import sys

import pytest

from kvkeeper.demo.server_process import ServerProcess
from tests.deploy import dockerfile
from tests.deploy.programs import ROOT, run

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def install(tmp_path, kernels):
    """Returns the environment of a shell in which the new venv is active."""
    venv = tmp_path / "venv"

    def into_a_venv(requirement):
        run(sys.executable, "-m", "venv", venv)
        # This torch first, as the Makefile does: the newest may be a CUDA build of gigabytes.
        for each in "torch==2.13.0", requirement:
            run(venv / "bin/pip", "install", "--quiet", "--no-compile", each)
        path = f"{venv / 'bin'}:{os.defpath}"
        return os.environ | {"PATH": path, "NUMBA_CACHE_DIR": str(kernels)}

    yield into_a_venv
    shutil.rmtree(venv, ignore_errors=True)


def test_a_wheel_from_the_images_context_precompiles_and_runs_the_demo(install, tmp_path, kernels):
    source = tmp_path / "source"
    source.mkdir()
    run("cp", "-r", *dockerfile.CONTEXT, source, cwd=ROOT)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    env = install(wheel)

    def compiled():
        return {path: path.stat().st_mtime_ns for path in kernels.rglob("*.nb?")}

    run(*dockerfile.PRECOMPILE, env=env, cwd=tmp_path)
    before = compiled()
    ServerProcess(command=[tmp_path / "venv/bin/kvkeeper", "serve"], env=env).close()
    assert compiled() == before != {}
    run("kvkeeper", "demo", env=env, cwd=tmp_path)


def test_an_install_from_git_runs_the_demo(install, tmp_path):
    run("kvkeeper", "demo", env=install(f"git+{ROOT.as_uri()}"), cwd=tmp_path)
