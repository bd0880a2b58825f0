"""The Python in the README and the docs runs as it is printed."""

import re

import pytest

from kvkeeper.client import Step
from tests.docs.pages import ROOT, current_pages, run_examples
from tests.docs.programs import Programs, run_readme_engine
from tests.support.harness import attention, config, new_request


@pytest.fixture(scope="module")
def pages():
    return current_pages()


class TestPrograms(Programs):
    OWN_PAGES = frozenset({"docs/architecture.md"})

    def test_the_worked_step(self, pages, rig):
        dense = rig(config(attention()))
        dense.run(new_request("a", 20, [5, 9]))
        names = {"Step": Step, "scheduler": dense.scheduler, "worker": dense.worker}
        assert run_examples(pages["docs/architecture.md"], **names)["pending"].done()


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
