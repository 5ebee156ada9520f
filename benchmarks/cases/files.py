"""From a file: the whole command, reading, and writing predictions."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
from harness import Entrant, Race, case, correlated

import lossmith as ls
from lossmith.cli import main

SMALL_FIT = """
import sys
import numpy as np, pandas as pd, statsmodels.api as sm, statsmodels.formula.api as smf
fit = smf.glm(sys.argv[2], pd.read_csv(sys.argv[1]), family=sm.families.Poisson()).fit()
print(fit.summary(), fit.llf)
"""
FORMULA = "y ~ " + " + ".join([*(f"x{k}" for k in range(8)), "group"])


def counts_file(rows):
    """A folder that has counts.csv, and lasts as long as it is referred to."""
    X, eta, random = correlated(rows, 10)
    table = pd.DataFrame(X.round(5)).add_prefix("x")
    table = table.assign(group=random.choice(list("abcdef"), rows), y=random.poisson(np.exp(eta)))
    folder = tempfile.TemporaryDirectory()
    table.to_csv(f"{folder.name}/counts.csv", index=False)
    return folder


@case("files: whole process, Poisson on 1,000 rows of CSV", 1)
def small_process():
    folder = counts_file(1_000)

    def run(*arguments):
        command = [sys.executable, *arguments, f"{folder.name}/counts.csv", FORMULA]
        return subprocess.run(command, capture_output=True, check=True).stdout

    ours = Entrant(
        lambda: run("-m", "lossmith", "fit", "--family=poisson", "--json"),
        lambda out: -json.loads(out)["log_likelihood"],
    )
    return Race(ours, {"statsmodels": Entrant(lambda: run("-c", SMALL_FIT), lambda out: -float(out.split()[-1]))})


@case("files: Poisson from 500k rows of CSV", 2)
def from_csv():
    folder = counts_file(500_000)
    table = pd.read_csv(f"{folder.name}/counts.csv")

    def score(fit):
        mean = fit.predict(table.astype({"group": "category"}))
        return float(np.mean(mean - table["y"] * np.log(mean)))

    def peer():
        from glum import GeneralizedLinearRegressor

        used = [*(f"x{k}" for k in range(8)), "group", "y"]
        rows = pd.read_csv(f"{folder.name}/counts.csv", engine="pyarrow", usecols=used).astype({"group": "category"})
        return GeneralizedLinearRegressor(family="poisson", alpha=0, drop_first=True, formula=FORMULA).fit(rows)

    ours = Entrant(lambda: ls.fit(FORMULA, f"{folder.name}/counts.csv", "poisson"), score)
    return Race(ours, {"pandas and glum": Entrant(peer, score)})


@case("files: predict 500k rows, CSV to CSV", 2)
def predict_csv():
    import statsmodels.api as sm
    import statsmodels.formula.api as smf

    folder = counts_file(500_000)
    source, model, output = (f"{folder.name}/{name}" for name in ("counts.csv", "model.json", "out.csv"))
    training = pd.read_csv(source, nrows=2_000)
    ls.fit(FORMULA, training, "poisson").save(model)
    theirs = smf.glm(FORMULA, training, family=sm.families.Poisson()).fit()

    def ours():
        with contextlib.redirect_stdout(io.StringIO()):
            main(["predict", model, source, "-o", output])
        return float(pd.read_csv(output, nrows=100)["mean"].sum()), folder

    def peer():
        import pyarrow as pa
        import pyarrow.csv

        rows = pd.read_csv(source, engine="pyarrow")
        pyarrow.csv.write_csv(pa.table(rows.assign(mean=theirs.predict(rows))), output)
        return float(pd.read_csv(output, nrows=100)["mean"].sum()), folder

    def score(result):
        return result[0]

    return Race(Entrant(ours, score), {"statsmodels and Arrow": Entrant(peer, score)}, tolerance=1e-6)
