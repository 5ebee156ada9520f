import base64
import json
import os
import pickle
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import lossmith as ls

NAME, LEVEL = "<script>alert(1)</script> $x^$", 'Z"><img src=x onerror=alert(1)> 東京'

# The report forbids scripts, so a page around it does the measuring.
MEASURING = """<!doctype html>
<iframe src="report.html" width="1200" height="800"></iframe>
<iframe src="report.html" width="360" height="800"></iframe>
<script>
onload = () => {
  const found = [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    broken: [...page.images].filter(image => !image.naturalWidth).length,
    narrowest: Math.min(...[...page.images].map(image => image.clientWidth)),
    columns: new Set([...page.querySelectorAll(".gallery img")].map(image => image.offsetLeft)).size,
    stacked: [...page.querySelectorAll("mfrac")].map(({children: [over, under]}) =>
      over.getBoundingClientRect().top < under.getBoundingClientRect().top),
    text: page.body.innerText,
  }));
  document.body.textContent = btoa(String.fromCharCode(...new TextEncoder().encode(JSON.stringify(found))));
};
</script>"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    @property
    def images(self):
        return [attributes for tag, attributes in self.tags if tag == "img"]


@pytest.fixture(scope="module")
def rows():
    random = np.random.default_rng(0)
    x = random.normal(size=400)
    return {NAME: x, "town": random.choice(["Bath", LEVEL], 400), "cost": random.gamma(4, np.exp(x / 2))}


@pytest.fixture(scope="module")
def report(rows, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    ranking = ls.compare(f"cost ~ `{NAME}` + town", rows, ["gamma", "gaussian", "beta"], sigma="~ 1")
    ranking.report(path)
    return ranking, path


def test_the_page_has_verdict_ranking_plots_coefficients_and_derivation(report):
    ranking, path = report
    page = Page(path)
    assert ranking.verdict in page.text
    assert ranking.failures["beta"] in page.text
    assert f"{ranking.best.coefficients['mu'][NAME]:.6g}" in page.text
    assert {"math", "mfrac", "table"} <= {tag for tag, _ in page.tags}
    titles = " ".join(image["alt"] for image in page.images)
    for title in ("Held-out", "Data and", "QQ", "Worm", "PIT", "Rootogram", "Coverage", "Effect of town", "The loss"):
        assert title in titles


def test_the_page_needs_nothing_else_and_names_stay_text(report):
    page = Page(report[1])
    assert NAME in page.text
    assert f"town[T.{LEVEL}]" in page.text
    for tag, attributes in page.tags:
        assert tag not in ("script", "link", "iframe", "object")
        assert not any(name.startswith("on") for name in attributes)
        assert attributes.get("href", "#").startswith("#")
    for image in page.images:
        kind, _, encoded = image["src"].partition(",")
        assert kind == "data:image/svg+xml;base64"
        assert not any(part.tag.endswith("script") for part in ElementTree.fromstring(base64.b64decode(encoded)).iter())


def test_held_out_rows_are_checked_and_a_wrong_model_is_told_so(rows, tmp_path):
    ls.fit("cost ~ 1", rows).report(tmp_path / "report.html", test={"cost": rows["cost"][:300]})
    text = " ".join(Page(tmp_path / "report.html").text.split())
    assert "misses something in the 300 held-out rows" in text
    assert "The shape is off" in text


def test_a_fit_without_its_rows_still_has_a_report(rows, tmp_path):
    pickle.loads(pickle.dumps(ls.fit("cost ~ town", rows))).report(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert "keeps no rows" in page.text
    assert f"town[T.{LEVEL}]" in page.text


def test_an_exact_fit_has_nothing_to_check(tmp_path):
    with pytest.warns(ls.LossmithWarning, match="residuals are all zero"):
        ls.fit("y ~ x", {"x": [1, 2, 3, 4], "y": [3, 5, 7, 9]}).report(tmp_path / "report.html")
    assert "no noise to check" in Page(tmp_path / "report.html").text


def test_a_report_that_fails_leaves_the_old_one(rows, tmp_path):
    fit, path = ls.fit("cost ~ town", rows), tmp_path / "report.html"
    path.write_text("old")
    with pytest.raises(ls.InputError, match="no column 'cost'"):
        fit.report(path, test={"town": ["Bath"]})
    with pytest.raises(ls.InputError, match="no folder"):
        fit.report(tmp_path / "absent" / "report.html")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.slow
def test_a_browser_lays_the_page_out_wide_and_narrow(report, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    ranking, path = report
    (frames := path.with_name("frames.html")).write_text(MEASURING)
    flags = ["--headless", "--no-first-run", "--allow-file-access-from-files", f"--user-data-dir={tmp_path}"]
    flags += [f"--disable-{what}" for what in ("gpu", "quic", "background-networking", "component-update", "sync")]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    done = subprocess.run([browser, *flags, "--dump-dom", frames.as_uri()], capture_output=True, text=True, timeout=120)
    wide, narrow = json.loads(base64.b64decode(re.search(r"<body>([\w+/=]+)", done.stdout)[1]))
    assert (wide["columns"], narrow["columns"]) == (2, 1)
    for seen in (wide, narrow):
        assert (seen["overflow"], seen["broken"]) == (0, 0)
        assert seen["narrowest"] > 280
        assert set(seen["stacked"]) == {True}
        assert ranking.verdict in seen["text"]
        assert NAME in seen["text"]


@pytest.mark.parametrize(
    ("formula", "options", "line"),
    [
        ("n ~ 1", {"family": "zip", "offset": "log(t)"}, "Given       offset = log(t)"),
        ("n ~ 1", {"family": "zip"}, "sigma is the probability of an extra zero"),
        ("n ~ 1", {"weights": [1, 2, 1, 2, 1, 2]}, "Given       weights as an array"),
        ("state ~ 1", {"family": "bernoulli"}, "the probability of 'well', against 'ill'"),
        ("C(t) ~ 1", {"family": "ordinal"}, "Classes     1 < 2 < 3"),
    ],
)
def test_the_summary_says_how_to_read_the_coefficients(formula, options, line):
    table = {"n": [0, 0, 0, 3, 5, 4], "t": [1, 2, 3] * 2, "state": ["ill", "well"] * 3}
    assert line in str(ls.fit(formula, table, **options))


def test_a_verdict_on_few_rows_says_how_little_it_means(tmp_path):
    ls.fit("y ~ x", {"x": [1, 2, 3, 4, 5], "y": [1, 3, 2, 5, 4]}).report(tmp_path / "few.html")
    assert "With so few rows" in (tmp_path / "few.html").read_text(encoding="utf-8")
