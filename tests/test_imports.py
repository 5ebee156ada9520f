"""Imports run one way: between packages, and between the modules of a package."""

import ast
import graphlib
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[1] / "src"
LAYERS = (
    "errors loading arrays records threads extras writing "
    "algebra families kernels tables hypotheses solvers model assess api"
)
PATHS = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def imported(source, package="lossmith"):
    """The modules of lossmith that some source imports, anywhere in it and in any spelling.

    The top package stands for the API that it exports, unless nothing but its version is wanted.
    """
    nodes, names = list(ast.walk(ast.parse(source))), set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            above = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            module = ".".join(filter(None, [*above, node.module]))
            wanted = [f"{module}.{alias.name}" for alias in node.names if alias.name != "__version__"]
            names |= {name if name in PATHS else module for name in wanted}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "lossmith"}
    if used == {"__version__"}:
        names.discard("lossmith")
    return {"api.public" if name == "lossmith" else name.removeprefix("lossmith.") for name in names & set(PATHS)}


@pytest.fixture(scope="module")
def imports():
    return {
        name.removeprefix("lossmith."): imported(path.read_text(), ".".join(path.parent.relative_to(SOURCE).parts))
        for name, path in PATHS.items()
    }


@pytest.mark.parametrize(
    ("source", "modules"),
    [
        ("import lossmith.model.fitted as fitted", {"model.fitted"}),
        ("from lossmith import model, __version__", {"model"}),
        ("from lossmith import fit", {"api.public"}),
        ("import lossmith as ls", {"api.public"}),
        ("def later():\n    from lossmith.model import fitted, fitting", {"model.fitted", "model.fitting"}),
        ("from ..model.fitted import Model; from . import parser", {"model.fitted", "algebra.parser"}),
        ("import numpy, lossmith; lossmith.__version__", set()),
    ],
)
def test_every_spelling_of_an_import_is_seen(source, modules):
    assert imported(source, "lossmith.algebra") == modules


def test_a_package_imports_only_from_those_before_it(imports):
    def rank(module):
        return [*LAYERS.split(), layer := module.partition(".")[0]].index(layer)

    def is_allowed(module, used):
        is_hidden = rank(module) == rank("solvers") and rank("algebra") <= rank(used) < rank("solvers")
        return rank(used) <= rank(module) and not is_hidden

    assert [(module, used) for module in imports for used in imports[module] if not is_allowed(module, used)] == []


def test_no_modules_import_each_other(imports):
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(imports)
