"""Scores, comparison and plots on rows that are never in memory together."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import lossmith as ls
from lossmith.assess import validation
from lossmith.tables.large.partitioned import Partitioned
from lossmith.tables.large.partitions import Streamed
from lossmith.tables.large.parts import joined, part_of
from lossmith.tables.opening import as_table


class Sent(Streamed):
    """Parts whose functions and results make the trip that they would to a worker and back."""

    def each(self, function):
        sent = pickle.loads(pickle.dumps(function))
        return (pickle.loads(pickle.dumps(result)) for result in super().each(sent))


def in_parts(frame, cuts=(0, 700, 700, 703, 2_000, None)):
    def opened(names):
        pieces = [(start, as_table(frame[start:stop])) for start, stop in itertools.pairwise(cuts)]
        return Sent(lambda: (part_of(piece, names, "the table", start) for start, piece in pieces)), len(frame)

    return Partitioned(list(frame), opened, budget=10**6)


@pytest.fixture
def rows(rng):
    x = np.sort(rng.normal(size=3_000))
    columns = {"g": rng.choice(list("abc"), 3_000), "w": rng.integers(0, 3, 3_000), "site": np.arange(3_000) % 60}
    return pd.DataFrame({"x": x, "cost": rng.gamma(3, np.exp(x / 2)), "day": rng.permutation(3_000), **columns})


@pytest.fixture
def trained_on(monkeypatch):
    tables, fit_model = [], validation.fit_model
    monkeypatch.setattr(validation, "fit_model", lambda recipe, table: tables.append(table) or fit_model(recipe, table))
    return lambda name: [joined(list(t.parts([name])[0].each(lambda part: part))).column(name).values for t in tables]


def test_scores_equal_those_in_memory(rows):
    fit = ls.fit("cost ~ x + g", rows, "gamma", weights="w")
    rows.loc[699:702, "x"] = np.nan  # which empties a part
    with pytest.warns(ls.LossmithWarning, match="4 of 3,000 rows"):
        whole, parted = fit.evaluate(rows), fit.evaluate(in_parts(rows))
    assert parted.as_dict() == pytest.approx(whole.as_dict())


def test_a_file_over_its_budget_is_scored_without_being_gathered(rows, tmp_path):
    pd.concat([rows] * 10).to_parquet(tmp_path / "rows.parquet", row_group_size=4_000)
    fit = ls.fit("cost ~ x + g", rows, "gamma")
    scores = fit.evaluate(ls.File(tmp_path / "rows.parquet", memory="1MB"))
    assert (scores.rows, scores.nll) == (30_000, pytest.approx(fit.evaluate().nll))


def test_a_fit_to_parts_is_scored_on_all_of_them_and_plotted_from_a_sample(rows, monkeypatch):
    fit = ls.fit("g ~ x", in_parts(rows), "categorical")
    assert fit.evaluate().as_dict() == pytest.approx(ls.fit("g ~ x", rows, "categorical").evaluate().as_dict())
    monkeypatch.setattr("lossmith.api.plots.PLOTTED_ROWS", 300)
    dots = ls.fit("cost ~ x", in_parts(rows)).plot.fan(ax=Figure().add_subplot()).collections[-1].get_offsets()
    assert len(dots) == pytest.approx(300, abs=3)
    assert np.median(dots.data[:, 0]) == pytest.approx(0, abs=0.1)


def test_a_comparison_agrees_with_that_in_memory(rows):
    rows.loc[5, "g"], rows.loc[9, "x"] = "alone", np.nan
    with pytest.warns(ls.LossmithWarning, match="Dropped 1 of 3000 rows"):
        whole, parted = (
            ls.compare("cost ~ x + g", table, ["gamma", "lognormal", "beta"], sigma="~ 1")
            for table in (rows, in_parts(rows))
        )
    assert parted.verdict.startswith("Choose gamma. It predicts held-out rows clearly better")
    assert list(parted.table.nll) == pytest.approx(list(whole.table.nll), abs=0.002)
    for column in ("std_error", "crps", "coverage"):
        assert list(parted.table[column]) == pytest.approx(list(whole.table[column]), rel=0.05)
    assert parted.best.log_likelihood == pytest.approx(whole.best.log_likelihood)
    assert (parted.notes, list(parted.failures)) == (whole.notes, ["beta"])


def test_groups_stay_together_across_parts(rows, trained_on):
    ls.compare("cost ~ x", in_parts(rows), "gamma", group="site", sigma="~ 1")
    counts = np.array([np.bincount(sites.astype(int), minlength=60) for sites in trained_on("site")])
    assert set(counts.flat) == {0, 50}
    assert set((counts == 0).sum(axis=0)) == {1}


def test_time_order_holds_across_parts(rows, trained_on):
    ranking = ls.compare("cost ~ x", in_parts(rows), "gamma", time="day", folds=2, sigma="~ 1")
    first, second = (sorted(days) for days in trained_on("day"))
    assert (first, second) == (list(range(len(first))), list(range(len(second))))
    assert (len(first), len(second)) == pytest.approx((1_000, 2_000), rel=0.05)
    assert f"{3_000 - len(first):,} held-out rows" in str(ranking)


def test_a_mass_is_not_ranked_against_a_density_in_parts_either(rows):
    with pytest.raises(ls.InputError, match="gives a probability"):
        ls.compare("w ~ x", in_parts(rows), ["poisson", "gaussian"], folds=2, sigma="~ 1")
