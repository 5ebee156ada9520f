"""Formulas give the columns that formulaic gives, and refuse what it would get silently wrong."""

import datetime

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lossmith as ls
from lossmith.hypotheses.designs.products import Levels
from lossmith.hypotheses.formulas.encoder import learn_encoder
from lossmith.hypotheses.formulas.parsing import terms_of
from lossmith.tables.opening import as_table

random = np.random.default_rng(1)
DATA = pd.DataFrame(
    {
        "y": random.normal(size=80),
        "x": random.uniform(1, 5, 80),
        "z": random.normal(size=80),
        "a": random.choice(list("pqr"), 80),
        "b": random.choice(list("uv"), 80),
        "k": random.integers(1, 4, 80),
        "flag": random.random(80) < 0.5,
        "floor area": random.uniform(1, 2, 80),
    }
)
FACTORS = ["x", "z", "a", "b", "C(k)", "flag", "`floor area`", "log(x)", "I(z**2)", "poly(z, 2)", "bs(x, df=5)"]
FACTORS += ["scale(z)", "center(x)", "I(z > 0)", "np.log(`floor area`)", "poly(x, 2, raw=True)", "bs(z, degree=2)"]


def encoded(right, train, new):
    encoder = learn_encoder(terms_of(right, tuple(train)), as_table(train))
    matrix, coefficients = encoder.design(as_table(new)).dense(), np.sin(np.arange(encoder.size))
    assert_allclose(encoder.times(as_table(new), coefficients), matrix @ coefficients, atol=1e-9)
    return encoder.names, matrix


@given(st.booleans(), st.lists(st.lists(st.sampled_from(FACTORS), min_size=1, max_size=3), min_size=1, max_size=4))
def test_columns_and_names_are_formulaics(intercept, terms):
    right = " + ".join([str(int(intercept)), *map(":".join, terms)])
    expected = formulaic.model_matrix(right, DATA)
    names, matrix = encoded(right, DATA, DATA.iloc[::-7])
    assert names == list(expected.columns)
    assert_allclose(matrix, expected.to_numpy(float)[::-7], atol=1e-10)


@pytest.mark.parametrize("right", ["a * b * x", "a / b", "(a + b + x)^2", "a:b", "0 + a:b", "a:b:C(k)", "x - 1"])
def test_operators_are_formulaics(right):
    expected = formulaic.model_matrix(right, DATA)
    names, matrix = encoded(right, DATA, DATA)
    assert names == list(expected.columns)
    assert_allclose(matrix, expected)


def test_a_factor_of_many_levels_has_a_block_to_itself():
    rows = DATA.sample(1200, replace=True, random_state=0).assign(town=[f"t{k // 2}" for k in range(1200)])
    assert_allclose(encoded("a + x + town + x:b", rows, rows)[1], formulaic.model_matrix("a + x + town + x:b", rows))
    design = learn_encoder(terms_of("a + x + town", ()), as_table(rows)).design(as_table(rows))
    assert [block.shape[1] for block in design.blocks if isinstance(block, Levels)] == [600]


@pytest.mark.parametrize(("right", "is_shared"), [("b + c + d", True), ("a + b + d", False), ("d + c + b", False)])
def test_many_rows_are_copied_only_where_their_columns_do_not_lie_side_by_side(right, is_shared):
    rows = pd.DataFrame(np.asfortranarray(np.arange(1.2e6).reshape(-1, 4)), columns=list("abcd"), copy=False)
    (block,) = learn_encoder(terms_of(f"0 + {right}", ()), as_table(rows)).design(as_table(rows)).blocks
    assert (block == rows[right.split(" + ")].to_numpy()).all()
    assert np.may_share_memory(block, rows["b"]) == is_shared


@pytest.mark.parametrize("make", [pa.table, pl.from_pandas, lambda rows: rows, lambda rows: rows.astype(object)])
def test_long_text_has_the_same_levels_in_every_span(make):
    rows = pd.DataFrame({"g": pd.array(["é", None, "b"] * 20_000 + ["a", "b"] * 30_000, "string")})
    labels = as_table(make(rows)).column("g")
    assert labels.levels == ("a", "b", "é")
    assert (labels.codes == [2, -1, 1] * 20_000 + [0, 1] * 30_000).all()


def test_ordered_categories_keep_their_order_in_arrow_and_polars():
    order = ["r", "unused", "p", "q"]
    arrow = pa.table(DATA.assign(a=pd.Categorical(DATA.a, order, ordered=True)))
    for rows in (arrow, pl.from_pandas(DATA).cast({"a": pl.Enum(order)})):
        assert list(ls.fit("y ~ a", rows).coefficients["mu"]) == ["Intercept", "a[T.p]", "a[T.q]"]


def test_new_rows_may_be_single_values_records_or_one_row_of_a_frame():
    fit = ls.fit("y ~ x + a", DATA)
    expected = fit.predict({"x": [2, 3], "a": ["q", "q"]})
    assert_allclose(fit.predict({"a": "q", "x": [2, 3]}), expected)
    assert_allclose(fit.predict({"x": 2, "a": "q"}), expected[:1])
    assert_allclose(fit.predict([{"x": 2, "a": "q"}, {"a": "q", "x": 3}]), expected)
    assert_allclose(fit.predict(DATA.iloc[4]), fit.predict(DATA)[4:5])
    with pytest.raises(ls.InputError, match="one value per row"):
        ls.fit("y ~ x", {"y": DATA["y"], "x": 2})
    with pytest.raises(ls.InputError, match="swap the two"):
        ls.fit(DATA, "y ~ x")


@pytest.mark.parametrize("term", ["day", "log(day)", "s(day, k=5)", "poly(day, 2)", "C(day)", "day:a"])
def test_dates_and_a_spreadsheets_serial_numbers_are_never_taken_for_each_other(term, tmp_path):
    days = np.arange(80) % 8
    tables = DATA.assign(day=np.datetime64("2024-01-20") + days), DATA.assign(day=45311 + days)
    for training, new in (tables, tables[::-1]):
        fit = ls.fit(f"y ~ {term}", training)
        new.to_csv(tmp_path / "new.csv")
        for rows in (new, tmp_path / "new.csv"):
            with pytest.raises(ls.InputError, match=r"'day' (held|has the value)"):
                fit.predict(rows)


def test_a_dot_leaves_out_the_response_and_the_columns_of_options():
    fit = ls.fit("log(x) ~ . - k", DATA, sigma="~ . - a", weights="floor area", offset="y")
    assert list(fit.coefficients["mu"]) == ["Intercept", "z", "a[T.q]", "a[T.r]", "b[T.v]", "flag"]
    assert list(fit.coefficients["sigma"]) == ["Intercept", "z", "b[T.v]", "k", "flag"]


@pytest.mark.parametrize("name", ["lambda", "beta", "E", "I", "C", "pi", "log", "Sepal.Length", "µg", "größe", "v0"])
def test_any_word_can_name_a_column(name):
    fit = ls.fit(f"y ~ {name} + I(`{name}`**2)", DATA.rename(columns={"x": name}))
    assert fit.log_likelihood == ls.fit("y ~ x + I(x**2)", DATA).log_likelihood


def test_the_reference_level_can_be_chosen():
    declared = DATA.assign(a=pd.Categorical(DATA.a, categories=["r", "unused", "p", "q"]))
    expected = list(ls.fit("y ~ a", declared).coefficients["mu"].items())
    assert [name for name, _ in expected] == ["Intercept", "a[T.p]", "a[T.q]"]
    for term in ["C(a, reference='r')", "C(a, levels=['r', 'p', 'q'])"]:
        assert list(ls.fit(f"y ~ {term}", DATA).coefficients["mu"].values()) == [value for _, value in expected]


def test_a_label_can_be_compared_in_an_expression():
    assert ls.fit("y ~ I(b == 'v')", DATA).log_likelihood == pytest.approx(ls.fit("y ~ b", DATA).log_likelihood)


def test_a_spline_continues_as_a_line_and_says_so():
    fit = ls.fit("y ~ bs(x, df=5)", DATA)
    with pytest.warns(ls.LossmithWarning, match="3 value.* outside"):
        near, middle, far = fit.predict({"x": [6, 7, 8]})
    assert far - middle == pytest.approx(middle - near)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x^2", r"I\(x\*\*2\)"),
        ("y ~ log(x)**2", r"I\(x\*\*2\)"),
        ("y ~ I(x - x.mean())", r"center\(x\)"),
        ("y ~ 2*x", "I\\(...\\)"),
        ("y ~ x +", "Cannot read"),
        ("y ~ (x", "Cannot read"),
        ("y ~ x | a", "nu='~ z'"),
        ("y ~ x + (1 | a)", r"re\(group\)"),
        ("y ~ C(a, Treatment('q'))", "reference="),
        ("y/x ~ z", r"I\(y/x\)"),
        ("y ~ floor area", "back-ticks"),
        ("y ~ top / (1 + (half / x)^hill)", "name its parameters in start"),
        ("x + z", "needs a response"),
        ("y ~ x + y", "also a predictor"),
        ("y + z ~ x", "one response"),
        ("y ~ lg(x)", "Did you mean 'log'"),
        ("y ~ bs(x, dff=4)", "Did you mean 'df'"),
        ("y ~ poly(k, 3)", "distinct values"),
        ("y ~ log(a)", "'a' should hold numbers"),
        ("y ~ I(a == 'pp')", "Did you mean 'p'"),
        ("a ~ x", "'a' should hold numbers"),
    ],
)
def test_a_mistaken_formula_says_what_to_write(formula, message):
    with pytest.raises(ls.InputError, match=message):
        ls.fit(formula, DATA)


DAYS = [datetime.date(2020, 1, 1) + datetime.timedelta(days=3 * k) for k in range(80)]
COLUMNS = {**DATA.to_dict("list"), "day": DAYS}
COLUMNS["x"][4] = COLUMNS["a"][9] = None


def saved(path):
    (pl.DataFrame.write_csv if path.suffix == ".csv" else pl.DataFrame.write_parquet)(pl.DataFrame(COLUMNS), path)
    return path


@pytest.mark.parametrize(
    "make",
    [
        lambda _: COLUMNS,
        lambda _: pd.DataFrame(COLUMNS),
        lambda _: pd.DataFrame(COLUMNS).convert_dtypes().assign(day=pd.to_datetime(DAYS).tz_localize("UTC")),
        lambda _: pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
        lambda _: pl.DataFrame(COLUMNS),
        lambda _: pl.LazyFrame(COLUMNS).with_columns(pl.col("a").cast(pl.Categorical)),
        lambda _: pa.table(COLUMNS),
        lambda folder: saved(folder / "rows.csv"),
        lambda folder: str(saved(folder / "rows.parquet")),
    ],
)
def test_every_kind_of_table_gives_the_same_fit(make, tmp_path):
    clean = DATA.assign(day=18262.0 + 3 * np.arange(80)).drop([4, 9])
    expected, table = ls.fit("y ~ x + a + C(k) + flag + day", clean), make(tmp_path)
    with pytest.warns(ls.LossmithWarning, match="Dropped 2 of 80"):
        fit = ls.fit("y ~ x + a + C(k) + flag + day", table)
    assert fit.coefficients["mu"] == pytest.approx(expected.coefficients["mu"], rel=1e-9)
    assert_allclose(fit.predict(table), np.insert(expected.predict(), [4, 8], np.nan), atol=1e-9)
