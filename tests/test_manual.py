"""The manual lists every public name, and its links reach the pages and headings that they name."""

import re
from pathlib import Path

import pytest

import lossmith as ls

DOCS = Path(__file__).resolve().parents[1] / "docs"
README = DOCS.parent / "README.md"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([\w-]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))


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


@pytest.mark.parametrize("page", [README, *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_reach_their_files_and_headings(page):
    for target, anchor in links(page):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(page.parent / (target or page.name)), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in DOCS.glob("*.md")} <= {target for target, _ in links(README)}


def test_the_first_page_shows_what_its_fit_prints():
    shown = re.search(r"```text\n(.*?)```", (DOCS / "first-fit.md").read_text(), re.DOTALL)[1]
    fit = ls.fit("foodexp ~ log(income)", DOCS.parent / "examples" / "engel.csv", "gamma", sigma="~ log(income)")
    wanted, found = (re.split(r"(\d+\.\d+)", " ".join(text.split())) for text in (shown, str(fit)))
    assert found[::2] == wanted[::2]
    assert list(map(float, found[1::2])) == pytest.approx(list(map(float, wanted[1::2])), rel=1e-3)
