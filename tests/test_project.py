"""The docs' examples run, and the outside answers hold."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lossmith.errors.LossmithWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    scope = {"__name__": "__main__"}
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"{page.name}, example {number}", "exec"), scope)
    assert blocks
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.mark.parametrize("suite", ["cases reference", "cases hard_inputs", "nist reference", "smooth reference"])
def test_outside_answers(suite, shared):
    done = subprocess.run([sys.executable, shared / "check.py", *suite.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
