"""What followed the last release's docs still works. `make test-released` runs this file."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import RELEASED_COMMIT, ROOT, released, released_pages
from tests.docs.programs import Programs, run_readme_engine


@pytest.fixture(scope="module")
def pages():
    return released_pages()


class TestPrograms(Programs):
    pass


def test_the_readme_engine_answers(pages, monkeypatch):
    (text,) = run_readme_engine(pages, monkeypatch, runs=1)
    assert text.startswith(" Paris")


def test_the_proto_files_have_only_grown(tmp_path):
    archive = tmp_path / "proto.tar"
    archive.write_bytes(released("archive", f"{RELEASED_COMMIT}:proto"))
    buf = Path(sys.executable).with_name("buf")
    subprocess.run([buf, "breaking", ROOT / "proto", "--against", archive], check=True)
