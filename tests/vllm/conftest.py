import os

import pytest

from kvkeeper.demo.server_process import ServerProcess

if os.environ.get("VLLM_NO_USAGE_STATS") != "1":
    pytest.exit("source tests/vllm/env.sh first, or run make test-vllm")

os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side.

from tests.vllm import models


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return models.write_dense(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    return models.write_hybrid(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="session")
def keeper():
    with ServerProcess("--device", "cpu") as process:
        yield process
