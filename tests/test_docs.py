"""Runs the Python blocks of each page, top to bottom, follows its links, and checks the README's figures."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FIGURE = re.compile(r"\*\*([\d.,]+)\*\*")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name == "README.md" else pytest.mark.slow)
        for page in PAGES
        if BLOCK.search(page.read_text("utf-8"))
    ],
)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback's line numbers those of the page.
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readmes_figures_stand_where_they_link_to():
    """A figure is a number in bold. Its item links to a section that must hold it, by a command that the page gives."""
    items = [item for item in re.split(r"\n(?=- |\n)", PAGES[0].read_text("utf-8")) if FIGURE.search(item)]
    assert items
    outdated = []
    for item in items:
        ((command, path, anchor),) = re.findall(r"\[`(python -m [^`]+)`\]\(([^#]+)#([^)]+)\)", item)
        page = (ROOT / path).read_text("utf-8")
        assert command in page
        (section,) = (part for part in page.split("\n## ") if part.lower().replace(" ", "-").startswith(anchor + "\n"))
        numbers = re.findall(r"\d+(?:[.,]\d+)*", section)
        outdated += [f"{figure} in {path}#{anchor}" for figure in FIGURE.findall(item) if figure not in numbers]
    assert outdated == []
