"""The Python in the README and the docs runs as it is printed."""

import re

import pytest

from tests.docs.pages import ROOT, current_pages
from tests.docs.programs import Programs, run_readme_engine


@pytest.fixture(scope="module")
def pages():
    return current_pages()


class TestPrograms(Programs):
    pass


def test_links_lead_to_files(pages):
    for path, page in pages.items():
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page):
            assert ((ROOT / path).parent / target).exists(), f"{path} links to {target}"


def test_the_readme_engine_answers_and_then_starts_warm(pages, monkeypatch):
    cold, warm = (text.splitlines() for text in run_readme_engine(pages, monkeypatch, runs=2))
    assert cold[:2] == ["France ' Paris'", "New Zealand ' Wellington'"]
    assert cold[:-1] == warm[:-1]
    assert cold[-1] == "0 prompt tokens came from the cache"
    assert warm[-1] == "32 prompt tokens came from the cache"
