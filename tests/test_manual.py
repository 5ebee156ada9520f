"""The manual lists every public name, and its links reach the headings that they name."""

import re
from pathlib import Path

import pytest

import lossmith as ls

DOCS = Path(__file__).resolve().parents[1] / "docs"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def listed_under(prefix):
    """The names in the first column of the tables that are headed by this prefix."""
    tables = re.findall(rf"^\| `{prefix}\.` .*?(?=\n\n)", prose(DOCS / "api.md"), re.DOTALL | re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()[2:]]
    return {name for cell in cells for name in re.findall(r"`(\w+)[^`]*`", cell)}


def test_the_api_page_lists_the_public_names():
    assert listed_under("ls") == set(ls.__all__)


@pytest.mark.parametrize(("prefix", "kind"), [("fit", "Fit"), ("d", "Distribution"), ("ranking", "Comparison")])
def test_the_api_page_lists_the_methods(prefix, kind):
    public = {name for name in dir(getattr(ls, kind)) if not name.startswith("_")}
    assert listed_under(prefix) == public | ({"best"} if kind == "Comparison" else set())


@pytest.mark.parametrize("page", sorted(DOCS.glob("*.md")), ids=lambda page: page.name)
def test_links_reach_their_headings(page):
    for target, anchor in re.findall(r"\]\(([\w-]+\.md)?#([\w-]+)\)", prose(page)):
        headings = re.findall(r"^#+ (.*)", prose(DOCS / target if target else page), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
