"""Reads the README and the docs, as they are today or as they were released."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]

RELEASED_COMMIT = "461c6dd01743fdd7a33d9fb37985be5cd5ecc267"
"""The last release. Programs that follow its docs must keep working."""

Pages = dict[str, str]
"""Each page's text, by its path from the root."""


def current_pages() -> Pages:
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    return {str(path.relative_to(ROOT)): path.read_text() for path in paths}


def released_pages() -> Pages:
    paths = released("ls-tree", "--name-only", RELEASED_COMMIT, "README.md", "docs/").decode()
    return {
        path: released("show", f"{RELEASED_COMMIT}:{path}").decode()
        for path in paths.splitlines()
        if path.endswith(".md")
    }


def released(*git_arguments: str) -> bytes:
    """The output of a git command that reads the released commit."""
    git = subprocess.run(["git", *git_arguments], cwd=ROOT, capture_output=True)
    if git.returncode:
        raise RuntimeError(
            f"cannot read the released commit {RELEASED_COMMIT}: {git.stderr.decode().strip()}. "
            "This check needs a clone with its history; in a shallow one, run git fetch --unshallow"
        )
    return git.stdout


def examples(page: str, language: str = "python") -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S)


def run_examples(page: str, **names: object) -> dict[str, object]:
    """Runs a page's Python in order, from these names, and returns the names that it leaves."""
    for example in examples(page):
        exec(example, names)
    return names
