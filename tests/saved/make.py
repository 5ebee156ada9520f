"""Write a saved model of each kind, and what it predicts, for later releases to open.

python tests/saved/make.py           adds the kinds that have no file yet
python tests/saved/make.py --all     replaces every file, which is for a format that was never released
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import lossmith as ls
from lossmith.model.storage.file import FORMAT

FOLDER = Path(__file__).with_name(f"format{FORMAT}")
GUMBEL = "-log(sigma) - (y - mu)/sigma - exp(-(y - mu)/sigma)"


def rows(count, seed):
    random = np.random.default_rng(seed)
    x, z, group = random.uniform(1, 4, count), random.normal(size=count), random.integers(3, size=count)
    amount = random.gamma(6, np.exp(0.3 * x + 0.2 * group) / 6)
    table = {
        "x": x,
        "z": z,
        "group": np.array(["007", "F", "Süd"])[group],
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(300, size=count), "D"),
        "trials": random.integers(5, 12, count),
        "y": np.sin(2 * x) + 0.4 * z + 0.5 * group + 0.3 * random.standard_t(4, count),
        "amount": amount,
        "seen": (random.random(count) < 0.8).astype(int),
        "count": random.poisson(2 * amount) * (random.random(count) < 0.7),
        "successes": random.binomial(5, 1 / (1 + np.exp(-z))),
        "grade": np.array(["a", "b", "c"])[np.digitize(z + random.logistic(size=count), [-0.7, 0.7])],
        "twin": 4 * random.integers(2, size=count) + 0.5 * random.normal(size=count),
    }
    return pd.DataFrame(table).round(dict.fromkeys(["x", "z", "y", "amount", "twin"], 6))


def fit(formula, family="gaussian", **options):
    return ls.fit(formula, rows(150, 0), family, **options)


def arrays():
    table = rows(150, 0)
    return ls.fit_arrays(table[["x", "z"]].to_numpy(), table["y"])


KINDS = {
    "features": lambda: fit("y ~ poly(x, 2) + bs(z, df=4) + group + day + I(log(trials) * (group == 'F')):scale(x)"),
    "arrays": arrays,
    "spread": lambda: fit("amount ~ x", "gamma", sigma="~ z", weights="trials", offset="log(x)"),
    "held": lambda: fit("y ~ x + C(trials > 8)", "student_t", nu=4),
    "trials": lambda: fit("successes ~ z", "binomial", trials="trials"),
    "censored": lambda: fit("amount ~ x", "weibull", event="seen", truncate_below=0.05),
    "zero_inflated": lambda: fit("count ~ x", "zero_inflated_poisson"),
    "hurdle": lambda: fit("count ~ x", "hurdle_negative_binomial"),
    "ordinal": lambda: fit("C(grade, levels=['a', 'b', 'c']) ~ z", "ordinal"),
    "quantile": lambda: fit("y ~ x", "asymmetric_laplace", quantile=0.8),
    "classes": lambda: fit("grade ~ z", "categorical"),
    "own": lambda: fit("y ~ x", ls.family_from_log_density(GUMBEL, parameters={"mu": "real", "sigma": "positive"})),
    "from_loss": lambda: fit("y ~ x", ls.family_from_loss("log(cosh(y - mu))")),
    "mixture": lambda: fit("twin ~ 1", ls.mixture("gaussian", components=2)),
    "multivariate": lambda: fit("y + twin ~ x", "multivariate_gaussian"),
    "dirichlet": lambda: fit("I(1 / (1 + amount)) + I(amount / (1 + amount)) ~ x", "dirichlet"),
    "lasso": lambda: fit("y ~ x + z + group", penalty=ls.Lasso(0.05)),
    "ridge": lambda: fit("y ~ x + z", penalty=ls.Ridge([0.1, 0.01], choose="aic")),
    "elastic_net": lambda: fit("y ~ x + z", penalty=ls.ElasticNet(0.05)),
    "descent": lambda: fit("y ~ z", solver=ls.GradientDescent()),
    "adam": lambda: fit("y ~ z", solver=ls.Adam(steps=50)),
    "curve": lambda: fit("amount ~ a * exp(b * x)", "gamma", start={"a": 1, "b": 0.1}, bounds={"b": (0, None)}),
    "network": lambda: fit("y ~ x + group", sigma="~ z", hypothesis=ls.MLP((3,), ensemble=2, epochs=3), seed=0),
    "trees": lambda: fit("y ~ x + group", hypothesis=ls.Boosting(rounds=3, leaves=3), seed=0),
    "firth": lambda: fit("seen ~ z", "bernoulli", penalty="firth"),
    "smooths": lambda: fit("y ~ s(x, k=6) + re(group)"),
}


def predictions(fitted, new):
    if "(X)" in fitted.model.predictors.columns:
        new = new[["x", "z"]].to_numpy()
    distribution = fitted.distribution(new)
    return {"mean": distribution.mean().tolist()} | {k: v.tolist() for k, v in distribution.parameters.items()}


def new_rows():
    return pd.read_csv(Path(__file__).with_name("new.csv"), dtype={"group": str}, parse_dates=["day"])


if __name__ == "__main__":
    warnings.simplefilter("ignore", ls.LossmithWarning)
    FOLDER.mkdir(exist_ok=True)
    for kind, make in KINDS.items():
        path = FOLDER / f"{kind}.json"
        if "--all" in sys.argv or not path.exists():
            fitted = make()
            fitted.save(path)
            path.with_suffix(".expected").write_text(json.dumps(predictions(fitted, new_rows())) + "\n")
