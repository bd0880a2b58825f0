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


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings(pages):
    for path, page in pages.items():
        prose = re.sub(r"^```.*?^```", "", page, flags=re.M | re.S)
        for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose):
            target = (ROOT / path).parent / name if name else ROOT / path
            assert target.exists(), f"{path} links to {name}"
            assert not anchor or anchor in anchors_of(target.read_text()), f"{path}: #{anchor}"


def test_the_readme_engine_answers_and_then_starts_warm(pages, monkeypatch):
    cold, warm = (text.splitlines() for text in run_readme_engine(pages, monkeypatch, runs=2))
    assert cold[:2] == ["France ' Paris'", "New Zealand ' Wellington'"]
    assert cold[:-1] == warm[:-1]
    assert cold[-1] == "0 prompt tokens came from the cache"
    assert warm[-1] == "32 prompt tokens came from the cache"
