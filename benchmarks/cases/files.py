"""From a file: the library, the commands, saved models, and whole processes."""

import contextlib
import functools
import io
import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from cases.doors import claims, fitting_peers, for_glum, formula_for, glum_fit, poisson_loss, sklearn_fit
from harness import Entrant, Race, case, cells

import lossmith as ls
from lossmith.cli import main

SMALL_FIT = """
import sys
import numpy as np, pandas as pd, statsmodels.api as sm, statsmodels.formula.api as smf
fit = smf.glm(sys.argv[2], pd.read_csv(sys.argv[1]), family=sm.families.Poisson()).fit()
print(fit.summary(), fit.llf)
"""
# Arrow's readers and writers are the quickest that pandas has.
FORMATS = {
    "CSV": (functools.partial(pd.read_csv, engine="pyarrow"), pyarrow.csv.write_csv),
    "Parquet": (pd.read_parquet, pyarrow.parquet.write_table),
}


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory()


def path_to(name):
    return str(Path(scratch().name, name))


@functools.cache
def claims_file(kind, rows):
    """The table, and the path of a file that holds it."""
    table, path = claims(rows), path_to(f"{rows}.{kind.lower()}")
    if kind == "CSV":
        pyarrow.csv.write_csv(pa.table(table), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    else:
        table.to_parquet(path)
    return table, path


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([*arguments, "--json"])
    return json.loads(printed.getvalue())


def saved_models(table):
    """The path of our model, and a function that opens glum's."""
    training = table[:2_000]
    ls.fit(formula_for(table), training, "poisson").save(path_to("model.json"))
    theirs = Path(path_to("model.pickle"))
    theirs.write_bytes(pickle.dumps(glum_fit(training)))
    return path_to("model.json"), lambda: pickle.loads(theirs.read_bytes())


def constant_part(table):
    """What the Poisson log-likelihood has beside `poisson_loss`."""
    from scipy.special import gammaln

    return float(gammaln(table["y"] + 1).mean())


def fit_file(kind, rows):
    table, path = claims_file(kind, rows)
    ours = Entrant(
        lambda: ls.fit(formula_for(table), path, "poisson"), lambda fit: poisson_loss(table["y"], fit.predict(table))
    )
    return Race(ours, fitting_peers(table, lambda: FORMATS[kind][0](path)))


def fit_command(kind, rows):
    table, path = claims_file(kind, rows)
    ours = Entrant(
        lambda: command("fit", path, formula_for(table), "--family=poisson"),
        lambda found: -found["log_likelihood"] / rows - constant_part(table),
    )
    return Race(ours, fitting_peers(table, lambda: FORMATS[kind][0](path)))


def predict_command(kind, rows):
    (table, path), (read, write) = claims_file(kind, rows), FORMATS[kind]
    (model, open_theirs), output = saved_models(table), path_to(f"out.{kind.lower()}")

    def peer():
        frame = read(path)
        write(pa.table(frame.assign(mean=open_theirs().predict(for_glum(frame)))), output)

    def score(_):
        return poisson_loss(table["y"], read(output)["mean"])

    ours = Entrant(lambda: command("predict", model, path, "-o", output), score)
    return Race(ours, {"glum and Arrow": Entrant(peer, score)}, tolerance=1e-5)


def evaluate_command(kind, rows):
    (table, path), read = claims_file(kind, rows), FORMATS[kind][0]
    model, open_theirs = saved_models(table)

    def peer():
        """The same scores: log-likelihood, CRPS in closed form, coverage, and the two errors."""
        from scipy import special, stats

        frame = read(path)
        y, mean = frame["y"].to_numpy(), open_theirs().predict(for_glum(frame))
        crps = (y - mean) * (2 * special.pdtr(y, mean) - 1) + 2 * mean * stats.poisson.pmf(y, mean)
        crps -= mean * (special.i0e(2 * mean) + special.i1e(2 * mean))
        covered = (special.pdtr(y, mean) >= 0.05) & (special.pdtrc(y - 1, mean) > 0.05)
        others = crps.mean(), covered.mean(), np.abs(y - mean).mean(), np.sqrt(np.mean((y - mean) ** 2))
        return {"nll": -stats.poisson.logpmf(y, mean).mean(), "others": others}

    def score(found):
        return found["nll"]

    ours = Entrant(lambda: command("evaluate", model, path), score)
    return Race(ours, {"glum and SciPy": Entrant(peer, score)}, tolerance=1e-5)


for kind in FORMATS:
    cells(f"files: fit from {kind}")(functools.partial(fit_file, kind))
    cells(f"files: the fit command, {kind}")(functools.partial(fit_command, kind))
    cells(f"files: the predict command, {kind} to {kind}")(functools.partial(predict_command, kind))
    cells(f"files: the evaluate command, {kind}")(functools.partial(evaluate_command, kind))


def saving_and_loading(loads):
    """No model here keeps its rows, so their number does not matter."""
    import joblib

    table = claims(2_000)
    X, fit, pipeline = table.drop(columns="y"), ls.fit(formula_for(table), table, "poisson"), sklearn_fit(table)

    def entrant(name, save, load):
        def score(model):
            return poisson_loss(table["y"], (model if loads else load(path)).predict(X))

        save(path := Path(path_to(name)))
        return Entrant(functools.partial(load if loads else save, path), score)

    peers = {
        "scikit-learn by joblib": entrant("model.joblib", functools.partial(joblib.dump, pipeline), joblib.load),
        "scikit-learn by pickle": entrant(
            "model.pickle",
            lambda path: path.write_bytes(pickle.dumps(pipeline)),
            lambda path: pickle.loads(path.read_bytes()),
        ),
    }
    return Race(entrant("model.json", fit.save, ls.load), peers)


case("files: save a model", 1)(functools.partial(saving_and_loading, False))
case("files: load a model", 1)(functools.partial(saving_and_loading, True))


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, check=True).stdout


@case("files: whole process, lossmith --help", 5)
def help_process():
    ours = Entrant(lambda: python("-m", "lossmith", "--help"), lambda _: 1)
    importing = Entrant(lambda: python("-c", "import statsmodels.formula.api"), lambda _: 1)
    return Race(ours, {"importing statsmodels.formula.api": importing})


@case("files: whole process, Poisson on 1,000 rows of CSV", 1)
def small_process():
    table, path = claims_file("CSV", 1_000)
    ours = Entrant(
        lambda: python("-m", "lossmith", "fit", path, formula_for(table), "--family=poisson", "--json"),
        lambda out: -json.loads(out)["log_likelihood"],
    )
    peer = Entrant(lambda: python("-c", SMALL_FIT, path, formula_for(table)), lambda out: -float(out.split()[-1]))
    return Race(ours, {"statsmodels": peer})
