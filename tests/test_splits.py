import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lossmith.assess.splits import split
from lossmith.errors import InputError
from lossmith.tables.folds import folds, holdout
from lossmith.tables.opening import as_table

WAYS = [{}, {"strata": "kind"}, {"strata": "size"}, {"group": "shop"}, {"group": "shop", "strata": "kind"}]


def shops(rows, seed=0):
    rng = np.random.default_rng(seed)
    kind = np.where(np.arange(rows) % 10 == 0, "rare", "usual")
    shop, day = rng.permutation(rows) % 12, rng.permutation(rows) // 3
    return pd.DataFrame({"kind": kind, "shop": shop, "day": day, "size": rng.lognormal(size=rows)}, index=[7] * rows)


@given(st.integers(24, 200), st.floats(0.01, 0.99), st.sampled_from([*WAYS, {"time": "day"}]), st.integers(0, 9))
def test_every_row_is_on_exactly_one_side(rows, share, way, seed):
    train, test = holdout(as_table(shops(rows)), share, seed=seed, **way)
    assert len(train) > 0
    assert len(test) > 0
    assert sorted([*train, *test]) == list(range(rows))


@given(st.integers(24, 200), st.integers(2, 6), st.sampled_from(WAYS))
def test_folds_test_each_row_once(rows, count, way):
    found = folds(as_table(shops(rows)), count, **way)
    assert sorted(np.concatenate([test for _, test in found])) == list(range(rows))
    assert all(len(test) and len(train) + len(test) == rows for train, test in found)


def test_a_seed_fixes_the_split():
    first, again, other = (split(shops(100), 20, seed=seed)[1] for seed in (1, 1, 2))
    assert len(first) == 20
    assert first.equals(again)
    assert not first.equals(other)


def test_strata_keep_their_shares():
    for seed in range(5):
        assert (split(shops(200), 0.2, strata="kind", seed=seed)[1].kind == "rare").sum() == 4
    assert all((test % 10 == 0).sum() == 4 for _, test in folds(as_table(shops(200)), 5, strata="kind"))


def test_groups_stay_together():
    table = shops(120)
    train, test = split(table, 0.25, group="shop")
    assert len(test) == 30
    assert not set(train.shop) & set(test.shop)
    for train, test in folds(as_table(table), 4, group="shop"):
        assert not set(table.shop.iloc[train]) & set(table.shop.iloc[test])


def test_nothing_trains_on_the_future():
    table = shops(100).assign(day=lambda t: pd.Timestamp("2020-01-01") + pd.to_timedelta(t.day, unit="D"))
    train, test = split(table, 0.2, time="day")
    assert train.day.max() < test.day.min()
    for train, test in folds(as_table(table), 4, time="day"):
        assert table.day.iloc[train].max() < table.day.iloc[test].min()


@pytest.mark.parametrize("library", ["polars", "pyarrow", "dict", "path"])
def test_every_kind_of_table_splits_alike(library, tmp_path):
    frame = shops(40).reset_index(drop=True)
    if library == "path":
        frame.to_csv(table := tmp_path / "shops.csv", index=False)
    elif library == "dict":
        table = frame.to_dict("list")
    else:
        module = pytest.importorskip(library)
        table = (module.DataFrame if library == "polars" else module.table)(frame.to_dict("list"))
    test = split(table, group="shop")[1]
    assert type(test) is (pd.DataFrame if library == "path" else type(table))
    assert np.asarray(test["day"]).tolist() == split(frame, group="shop")[1].day.tolist()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"test": 1.5}, "share"),
        ({"test": 30}, "below 30"),
        ({"group": "shops"}, "Did you mean 'shop'"),
        ({"time": "kind"}, "numbers"),
        ({"time": "day", "group": "shop"}, "time alone"),
        ({"group": "one"}, "at least 2 distinct values of 'one'"),
        ({"group": "gappy"}, "missing in row 0"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(InputError, match=words):
        split(shops(30).assign(one=1, gappy=np.nan), **options)
