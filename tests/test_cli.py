import io
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lossmith as ls
from lossmith.cli import main
from lossmith.families.registry import registered_families
from lossmith.tables.files import delimited

COMMAND = [sys.executable, "-m", "lossmith"]


def rows(count=120):
    random = np.random.default_rng(0)
    x, group = random.uniform(1, 4, count), random.integers(3, size=count)
    table = {
        "y": random.gamma(8, np.exp(0.4 * x + 0.3 * group) / 8),
        "x": x,
        "g": np.array(["a", "b", "c"])[group],
        "w": random.integers(1, 9, count),
        "seen": (random.random(count) < 0.8).astype(int),
    }
    return pd.DataFrame(table)


ROWS = rows()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ROWS.to_csv("rows.csv", index=False)

    def ran(*arguments, status=0):
        found, (out, err) = main(list(arguments)), capsys.readouterr()
        assert found == status, err
        return SimpleNamespace(out=out, err=err)

    return ran


@pytest.fixture
def as_json(run):
    return lambda *arguments: json.loads(run(*arguments, "--json").out, parse_constant=pytest.fail)


@pytest.fixture
def saved(run):
    run("fit", "rows.csv", "y ~ x + g", "--family", "gamma", "--sigma", "~ x", "--save", "model.json")
    return ls.fit("y ~ x + g", ROWS, "gamma", sigma="~ x")


def test_fit_prints_what_python_does(run):
    printed = run("fit", "rows.csv", "y ~ x", "--family", "gamma", "--sigma", "~ x")
    assert (printed.out, printed.err) == (f"{ls.fit('y ~ x', ROWS, 'gamma', sigma='~ x')}\n", "")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--family=t --nu=4 --set=sigma=~g", {"family": "student_t", "nu": 4, "sigma": "~ g"}),
        ("--link=log --link=sigma=softplus", {"link": {"mu": "log", "sigma": "softplus"}}),
        ("--family=gamma --weights=w --offset=log(w)", {"family": "gamma", "weights": "w", "offset": "log(w)"}),
        (
            "--family=weibull --event=seen --truncate-below=0.1",
            {"family": "weibull", "event": "seen", "truncate_below": 0.1},
        ),
        ("--family=quantile --quantile=0.8", {"family": "asymmetric_laplace", "quantile": 0.8}),
        ("--loss=abs(y-mu)", {"family": "laplace"}),
        ("--log-density=-y/mu-log(mu) --support=positive --parameter=mu=positive", {"family": "exponential"}),
        ("--penalty=elastic_net --strength=0.1 --l1-ratio=0.3", {"penalty": ls.ElasticNet(0.1, 0.3)}),
        ("--solver=gradient_descent --learning-rate=0.5", {"solver": ls.GradientDescent(0.5)}),
    ],
)
def test_flags_are_the_options_of_fit(flags, options, as_json):
    found, expected = as_json("fit", "rows.csv", "y ~ x", *flags.split()), ls.fit("y ~ x", ROWS, **options)
    assert found["log_likelihood"] == pytest.approx(expected.log_likelihood, rel=1e-10)
    assert found["coefficients"]["mu"] == pytest.approx(expected.coefficients["mu"], rel=1e-8)


@pytest.mark.filterwarnings("ignore:With only 8 clusters")
def test_errors_choose_the_standard_errors(as_json):
    fit = ls.fit("y ~ x", ROWS)
    for flag, errors in [("--errors=HC3", fit.std_errors("HC3")), ("--cluster=W", fit.std_errors(cluster="w"))]:
        assert as_json("fit", "rows.csv", "y ~ x", flag)["std_errors"]["mu"] == pytest.approx(errors["mu"])


def test_a_curve_whose_parameter_is_spelled_like_a_column(as_json):
    found = as_json("fit", "rows.csv", "y ~ a * exp(W * x)", "--start", "a,W=0.1", "--bounds", "W=:5")
    expected = ls.fit_curve("y ~ a * exp(W * x)", ROWS, {"a": 1, "W": 0.1})
    assert found["coefficients"]["mu"] == pytest.approx(expected.coefficients["mu"])


def test_a_mixture_and_its_membership(run, as_json):
    pd.DataFrame({"y": np.random.default_rng(0).normal([0, 9] * 20)}).to_csv("two.csv", index=False)
    run("fit", "two.csv", "y ~ 1", "--components", "2", "--save", "model.json")
    found = as_json("predict", "model.json", "two.csv", "--membership")
    assert [round(row["component_2"]) for row in found] == [0, 1] * 20


@pytest.mark.slow
def test_boosted_trees(as_json):
    pytest.importorskip("lightgbm")
    found = as_json("fit", "rows.csv", "y ~ x + g", "--hypothesis=boosting", "--seed=0", "--save=model.json")
    assert "std_errors" not in found
    predicted = [row["mean"] for row in as_json("predict", "model.json", "rows.csv")]
    assert np.corrcoef(predicted, ROWS["y"])[0, 1] > 0.5


def test_several_responses_have_a_column_each(run, as_json):
    run("fit", "rows.csv", "y + w ~ x", "--family", "multivariate_gaussian", "--save", "model.json")
    first = as_json("predict", "model.json", "rows.csv", "--keep=", "--quantiles=0.5")[0]
    mean = ls.fit("w ~ x", ROWS).predict()[0]
    assert list(first) == ["mean_y", "mean_w", "q0.5_y", "q0.5_w"]
    assert (first["mean_w"], first["q0.5_w"]) == pytest.approx((mean, mean))


@pytest.mark.slow
def test_reports(run, saved, tmp_path):
    run("fit", "rows.csv", "y ~ x", "--test=0.3", "--report=fit.html")
    run("evaluate", "model.json", "rows.csv", "--report=evaluate.html")
    run("compare", "rows.csv", "y ~ x", "--family=gamma", "--folds=2", "--report=compare.html")
    assert [path.read_text(encoding="utf-8").count("</html>") for path in tmp_path.glob("*.html")] == [1, 1, 1]


def test_held_out_rows_are_scored_beside_the_training_rows(run, as_json):
    training, test = ls.split(ROWS, 0.25, seed=3)
    fit, found = ls.fit("y ~ x", training), as_json("fit", "rows.csv", "y ~ x", "--test=0.25", "--seed=3")
    assert (found["training"]["nll"], found["held_out"]["nll"]) == pytest.approx(
        (fit.evaluate().nll, fit.evaluate(test).nll)
    )
    assert re.search(r"training +held out\nrows +100 +20\n", run("fit", "rows.csv", "y ~ x", "--test=20").out)


def test_a_level_that_only_held_out_rows_have_does_not_sink_the_fit(run):
    ROWS.assign(g=ROWS["g"].mask(ROWS["x"] == ROWS["x"].max(), "rare")).to_csv("rare.csv", index=False)
    printed = run("fit", "rare.csv", "y ~ g", "--test=20", "--time=x")
    assert "Left 1 of 20 held-out rows" in printed.err
    assert re.search(r"rows +100 +19", printed.out)


def test_warnings_are_plain_lines_and_json_has_no_nan(run):
    pd.DataFrame({"y": [2, 4, 6, 8, None], "x": range(1, 6)}).to_csv("exact.csv", index=False)
    printed = run("fit", "exact.csv", "y ~ x", "--json")
    assert [line[:16] for line in printed.err.splitlines()] == ["Warning: Dropped", "Warning: The res"]
    assert json.loads(printed.out, parse_constant=pytest.fail)["log_likelihood"] is None


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("fit absent.csv y~x", 1, "no file 'absent.csv'"),
        ("fit . y~x", 1, "is a folder"),
        ("fit rows.csv y~xx", 1, "Did you mean 'x'"),
        ("fit rows.csv y~x --family gama", 1, "Did you mean 'gamma'"),
        ("fit rows.csv y~x --famly gamma", 2, "--family"),
        ("fit rows.csv", 2, "FORMULA"),
        ("fti", 2, "fit"),
        ("fit rows.csv y~x --sigma x", 1, "formula such as '~ x'"),
        ("fit rows.csv y~x --set sigma", 1, "NAME=VALUE"),
        ("fit rows.csv y~x --set family=gamma", 1, "--family"),
        ("fit rows.csv y~x --test 2.5", 1, "share between 0 and 1"),
        ("fit rows.csv y~x --test 0.2 --seed -1", 2, "--seed"),
        ("fit rows.csv y~x --group g", 1, "--test"),
        ("fit rows.csv y~x --strength 1", 1, "--penalty"),
        ("fit rows.csv y~x --family gamma --loss y", 1, "only one"),
        ("fit rows.csv y~a*x --start a=one", 1, "needs a number"),
        ("fit rows.csv y~x --encoding none", 1, "no encoding"),
        ("fit rows.csv y~x --save rows.csv", 1, "would replace"),
        ("fit rows.csv y~x --save absent/model.json", 1, "no folder"),
        ("predict rows.csv rows.csv", 1, "not a lossmith model"),
        ("derive", 1, "Name a family"),
        ("derive gaussian --format latx", 1, "Did you mean 'latex'"),
    ],
)
def test_a_mistake_is_one_line(arguments, status, message, run):
    printed = run(*arguments.split(), status=status)
    assert printed.out == ""
    assert re.fullmatch(f"Error: .*{message}.*\n", printed.err)


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.parquet"])
def test_predictions_are_streamed_in_order_with_gaps_in_place(name, run, saved, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 2000)
    new = ROWS.assign(x=ROWS["x"].mask(ROWS.index % 7 == 0), mean=range(len(ROWS)))
    new.to_csv("new.csv", index=False)
    flags = ["--quantiles", "0.05,0.95", "--interval", "0.8", "--parameters", "-o", name]
    assert run("predict", "model.json", "new.csv", *flags).err == f"Done: wrote 120 rows to {name}\n"
    found = pd.read_parquet(name) if "parquet" in name else pd.read_csv(name, sep="\t" if "tsv" in name else ",")
    assert list(found) == [*new, "predicted_mean", "q0.05", "q0.95", "lower", "upper", "mu", "sigma"]
    assert_array_equal(found["mean"].astype(int), new["mean"])
    assert_allclose(found["x"], new["x"])
    assert_allclose(found["predicted_mean"], saved.predict(new))
    assert_allclose(found[["q0.05", "q0.95"]], saved.distribution(new).quantile([0.05, 0.95]))
    assert_allclose(found[["lower", "upper"]].T, saved.interval(new, 0.8))


def test_predictions_are_printed_as_csv_or_json(run, as_json, saved):
    new = pd.DataFrame({"x": [1.0, None, 2.0], "g": "a", "id": [7, 8, 9]})
    new.to_parquet("new.parquet")
    found = pd.read_csv(io.StringIO(run("predict", "model.json", "new.parquet", "--keep", "").out))
    assert_allclose(found.squeeze(), saved.predict(new))
    assert as_json("predict", "model.json", "new.parquet", "--keep", "ID")[1] == {"id": 8, "mean": None}
    new[:0].to_csv("none.csv", index=False)
    assert run("predict", "model.json", "none.csv").out == "x,g,id,mean\n"
    assert as_json("predict", "model.json", "none.csv") == []


def test_a_fault_in_a_late_batch_names_its_line_and_leaves_no_output(run, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 1000)
    ROWS.assign(g=ROWS["g"].mask(ROWS.index == 110, "z")).to_csv("new.csv", index=False)
    before = set(tmp_path.iterdir())
    assert "'z' in line 112" in run("predict", "model.json", "new.csv", "-o", "out.csv", status=1).err
    assert set(tmp_path.iterdir()) == before


def test_names_and_levels_stay_text(run):
    levels = ["=1+1", "[red]\x1b[2J", '-a;"b"']
    ROWS.assign(g=ROWS["g"].map(dict(zip("abc", levels, strict=True))), **{"@n": -ROWS["w"]}).to_csv("odd.csv")
    printed = run("fit", "odd.csv", "g ~ x", "--family", "categorical", "--save", "model.json").out
    assert r"[red]\x1b[2J" in printed
    assert "\x1b" not in printed
    run("predict", "model.json", "odd.csv", "-o", "out.csv")
    found = pd.read_csv("out.csv")
    assert set(found["class"]) <= set(found["g"]) == {"'=1+1", levels[1], "'" + levels[2]}
    assert_array_equal(found["'@n"], -ROWS["w"])
    assert_allclose(found.filter(like="p_").sum(axis=1), 1)


def test_evaluate(run, as_json, saved):
    assert as_json("evaluate", "model.json", "rows.csv", "--level=0.5") == pytest.approx(
        saved.evaluate(ROWS, level=0.5).as_dict()
    )
    assert run("evaluate", "model.json", "rows.csv").out == f"{saved.evaluate(ROWS)}\n"


def test_compare(run):
    expected = ls.compare("y ~ x", ROWS, ["gaussian", "gamma"], folds=3, sigma="~ 1")
    flags = ["--families=gaussian,gamma", "--folds=3", "--sigma=~ 1", "--save=best.json"]
    assert run("compare", "rows.csv", "y ~ x", *flags).out == f"{expected}\n"
    assert ls.load("best.json").aic == pytest.approx(expected.best.aic)


def test_derive(run, as_json):
    expected = ls.derive("gaussian", ["mu", "sigma"])
    assert run("derive", "normal", "--estimate", "mu,sigma").out == f"{expected}\n"
    assert run("derive", "laplace", "--format", "latex").out == f"{ls.derive('laplace').latex()}\n"
    assert as_json("derive", "gaussian", "--sigma", "2") == ls.derive("gaussian", sigma=2).as_dict()


def test_families(run, as_json):
    assert [row["name"] for row in as_json("families")] == [family.name for family in registered_families()]
    assert re.search(r"^gaussian .*loss: squared error", run("families", "normal").out, re.DOTALL)


@pytest.mark.slow
def test_the_commands_in_the_manual_run(run, root):
    shutil.copytree(root / "examples", "examples")
    commands = re.findall(r"^lossmith (.*)", (root / "docs" / "command-line.md").read_text(), re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        assert any(vars(run(*shlex.split(command))).values())


def test_help_and_version_do_not_load_numpy():
    script = """
import sys
from lossmith.cli import main
commands = ("fit", "predict", "evaluate", "compare", "derive", "families")
assert not any(main(arguments) for arguments in ([], ["--version"], *([name, "--help"] for name in commands)))
assert "numpy" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert f"lossmith {ls.__version__}" in done.stdout


def test_a_small_fit_from_standard_input_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "lossmith", "fit", "-", "y ~ x", "--family", "gamma"]
    done = subprocess.run(command, input=ROWS.to_csv(), capture_output=True, text=True)
    assert done.stdout.startswith("Assumption"), done.stderr[-500:]
    assert not re.search(r"\| +(numba|matplotlib|scipy\.stats|rich)$", done.stderr, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_no_file(stop, saved, tmp_path):
    (tmp_path / "many.csv").write_text("x,g\n" + "1.5,a\n" * 3_000_000)
    before = set(tmp_path.iterdir())
    arguments = ["predict", "model.json", "many.csv", "--quantiles", "0.1,0.5,0.9", "-o", "out.csv"]
    with subprocess.Popen(
        [*COMMAND, *arguments], stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while set(tmp_path.iterdir()) == before and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(stop)
        assert (process.communicate()[1], process.returncode) == (b"", 130)
    assert set(tmp_path.iterdir()) == before
