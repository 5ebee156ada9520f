"""A formula through each kind of table: fitting, and predicting."""

import functools

import numpy as np
import pandas as pd
import pyarrow as pa
from harness import Entrant, Race, case, cells, correlated

import lossmith as ls

NUMBERS, FACTORS = [f"x{k}" for k in range(8)], ["town", "plan"]


def claims(rows, factors=FACTORS, towns=20):
    """Counts, from skewed numbers and from text whose levels are far from equally common."""
    X, eta, random = correlated(rows, len(NUMBERS), seed=8)
    X[:, 0] = np.exp(X[:, 0] / 2)
    table = pd.DataFrame(X.round(5), columns=NUMBERS)
    for name, count in zip(factors, (towns, 4), strict=False):
        shares = 1 / np.arange(5, count + 5) ** 0.5
        codes = random.choice(count, rows, p=shares / shares.sum())
        table[name] = np.array([f"{name} {k:04}" for k in range(count)])[codes]
        eta = eta + 0.2 * random.normal(size=count)[codes]
    return table.assign(y=random.poisson(np.exp(1 + eta)))


def formula_for(table):
    return "y ~ " + " + ".join(table.columns.drop("y"))


def factors_of(table):
    return [name for name in FACTORS if name in table.columns]


def poisson_loss(y, mean):
    return float(np.mean(np.asarray(mean) - np.asarray(y) * np.log(mean)))


def glum_fit(rows):
    """Its quickest door: no formula, and text as categories."""
    from glum import GeneralizedLinearRegressor

    X = for_glum(rows)
    return GeneralizedLinearRegressor(family="poisson", alpha=0, drop_first=True, gradient_tol=1e-6).fit(X, rows["y"])


def for_glum(rows):
    return rows.drop(columns="y").astype(dict.fromkeys(factors_of(rows), "category"))


def sklearn_fit(rows):
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import PoissonRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    model = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-6)
    if factors := factors_of(rows):
        encoder = make_column_transformer((OneHotEncoder(drop="first"), factors), remainder="passthrough")
        model = make_pipeline(encoder, model)
    return model.fit(predictors(rows), rows["y"])


def predictors(rows):
    return rows.drop(columns="y") if isinstance(rows, pd.DataFrame) else rows.drop("y")


def statsmodels_fit(rows):
    import statsmodels.api as sm
    import statsmodels.formula.api as smf

    return smf.glm(formula_for(rows), rows, family=sm.families.Poisson()).fit()


# Each peer's fit to a pandas frame, and what its predict method takes of one.
PEERS = {
    "glum": (glum_fit, for_glum),
    "scikit-learn": (sklearn_fit, predictors),
    "statsmodels formula": (statsmodels_fit, lambda rows: rows),
}


def fitting_peers(table, read):
    """Each fits what `read` returns. statsmodels can be the fastest only on few rows."""
    return {
        name: Entrant(
            lambda fit=fit: fit(read()),
            lambda model, taken=taken: poisson_loss(table["y"], model.predict(taken(table))),
        )
        for name, (fit, taken) in PEERS.items()
        if len(table) < 20_000 or fit is not statsmodels_fit
    }


def to_polars(table):
    import polars

    return polars.from_pandas(table)


def with_text_as(dtype):
    return lambda table: table.astype(dict.fromkeys(factors_of(table), dtype))


def to_dict(table):
    return {name: column.to_numpy() for name, column in table.items()}


def unchanged(table):
    return table


# How to make each kind of table from pandas, and the way back for peers that need it.
DOORS = {
    "pandas": (unchanged, unchanged),
    "Polars": (to_polars, lambda frame: frame.to_pandas()),
    "Arrow": (pa.table, lambda frame: frame.to_pandas()),
    "a dict": (to_dict, functools.partial(pd.DataFrame, copy=False)),
}
TEXT_DOORS = {
    "pandas objects": (with_text_as(object), unchanged),
    "pandas strings": (with_text_as("string"), unchanged),
    "pandas categories": (with_text_as("category"), unchanged),
} | {name: ways for name, ways in DOORS.items() if name != "pandas"}


def fitting(factors, make, back, rows):
    table = claims(rows, factors)
    given, formula = make(table), formula_for(table)
    ours = Entrant(lambda: ls.fit(formula, given, "poisson"), lambda fit: poisson_loss(table["y"], fit.predict(table)))
    return Race(ours, fitting_peers(table, lambda: back(given)))


def predicting(factors, make, back, rows, towns=20):
    training = claims(max(rows, 100 * towns), factors, towns)
    table, training = training[:rows], training[: 100 * towns]
    score = functools.partial(poisson_loss, table["y"])
    fit, peers = ls.fit(formula_for(table), training, "poisson"), {}
    given = make(table.drop(columns="y"))
    is_native = type(given).__module__.startswith("polars")  # which scikit-learn takes as it is
    model = sklearn_fit(make(training) if is_native else back(make(training)))
    peers["scikit-learn"] = Entrant(lambda: model.predict(given if is_native else back(given)), score)
    other, as_categories = glum_fit(training), with_text_as("category")
    if factors:
        peers["glum"] = Entrant(lambda: other.predict(as_categories(back(given))), score)
    return Race(Entrant(lambda: fit.predict(given), score), peers, tolerance=1e-5)


for verb, race in (("fit", fitting), ("predict", predicting)):
    for door, ways in DOORS.items():
        cells(f"doors: {verb} numbers from {door}")(functools.partial(race, [], *ways))
    for door, ways in TEXT_DOORS.items():
        cells(f"doors: {verb} with text from {door}")(functools.partial(race, FACTORS, *ways))

case("doors: predict one row of numbers from pandas", 1)(functools.partial(predicting, [], unchanged, unchanged, 1))
case("doors: predict one row with text from pandas", 1)(functools.partial(predicting, FACTORS, unchanged, unchanged, 1))


@case("doors: encode text of 5,000 levels, 1M rows", 2)
def many_levels():
    from lossmith.hypotheses.formulas.encoder import learn_encoder
    from lossmith.hypotheses.formulas.parsing import terms_of
    from lossmith.tables.opening import as_table

    table = claims(1_000_000, ["town"], towns=5_000)[["town"]]
    effects = np.random.default_rng(0).normal(size=5_000)

    def ours():
        rows = as_table(table)
        return learn_encoder(terms_of("~ 0 + town", ()), rows).design(rows)

    def by_tabmat():
        import tabmat

        return tabmat.from_df(table.astype("category"))

    def by_sklearn():
        from sklearn.preprocessing import OneHotEncoder

        return OneHotEncoder().fit_transform(table)

    def score(design):
        return float(np.mean((design @ effects) ** 2))

    return Race(Entrant(ours, score), {"tabmat": Entrant(by_tabmat, score), "scikit-learn": Entrant(by_sklearn, score)})
