"""Rows that are streamed or kept by Dask give what the same rows give in memory."""

import itertools
import json
import os
import signal
import socket
import sys
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lossmith as ls
from lossmith.cli import main
from lossmith.model.objective import LikelihoodObjective
from lossmith.tables.files import delimited
from lossmith.tables.large import cluster as dask_parts
from lossmith.tables.large import partitions
from lossmith.tables.large.partitioned import Partitioned
from lossmith.tables.large.parts import part_of
from lossmith.tables.opening import as_table

pytestmark = pytest.mark.filterwarnings("ignore:(Dropped|Left) .* rows")

GUMBEL = "-log(sigma) - (y - mu)/sigma - exp(-(y - mu)/sigma)"
CUTS = [0, 2500, 2500, 6000, 9000]  # so one part is empty


def awkward_rows(count=9000):
    """Sorted by the response, with gaps, and with a level and a group that only the last part has."""
    random = np.random.default_rng(0)
    x, z, g = random.uniform(0, 3, count), random.normal(size=count), random.integers(3, size=count)
    table = {
        "y": np.sin(2 * x) + 0.5 * z + 0.3 * g + 0.5 * random.standard_t(6, count),
        "x": x,
        "z": np.where(random.random(count) < 0.01, np.nan, z),
        "g": np.array(["b", "c", "d"])[g],
        "school": random.integers(40, size=count),
        "w": random.integers(4, size=count),
        "seen": (random.random(count) < 0.8).astype(int),
    }
    rows = pd.DataFrame(table).sort_values("y", ignore_index=True)
    rows.loc[7000:8900:60, "g"], rows.loc[7001:8900:50, "school"] = "a", 99
    return rows.assign(count=random.poisson(np.exp(0.4 * rows["y"].clip(-3, 3))), amount=np.exp(rows["y"] / 3))


ROWS = awkward_rows()
PARTS = [ROWS[a:b] for a, b in itertools.pairwise(CUTS)]
MODELS = {
    "least squares": ("y ~ poly(x, 3) + scale(z) + g + C(school)", {}),
    "spread": ("y ~ bs(x, df=5) + z + g", {"family": "student_t", "sigma": "~ g", "weights": "w"}),
    "counts": ("count ~ z + g", {"family": "zero_inflated_poisson", "offset": "log(x + 1)"}),
    "censored": ("amount ~ z + g", {"family": "weibull", "event": "seen"}),
    "classes": ("g ~ z", {"family": "categorical"}),
    "kinked": ("y ~ x + z:g", {"family": "laplace"}),  # a level's own median need not be unique
    "smooth": ("y ~ s(x) + z + re(school)", {}),
    "lasso": ("y ~ x + z + g", {"penalty": ls.Lasso(0.02)}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    for k, part in enumerate(PARTS):
        part.to_parquet(folder / f"{k}.parquet", row_group_size=1000)
        part.to_csv(folder / f"{k}.csv", index=False)
    return folder


def streamed(folder, pattern="*.parquet"):
    return ls.File(folder / pattern, memory="100kB")


def assert_same_fit(found, expected):
    """To a millionth of a standard error."""
    ours, theirs = found.table(), expected.table()
    assert list(ours.index) == list(theirs.index)
    assert (np.abs(ours["estimate"] - theirs["estimate"]) <= 1e-6 * theirs["std_error"].fillna(0.1)).all()
    is_smooth = "s(x)" in found.model.recipe.formula.split()
    # At a penalised optimum the likelihood has a slope, so it shows that millionth at first order.
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-7 if is_smooth else 1e-9)
    assert found.notes == expected.notes


def assert_fits_alike(source, formula, options):
    found, expected = ls.fit(formula, source, **options), ls.fit(formula, ROWS, **options)
    assert_same_fit(found, expected)
    return found, expected


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.slow if k else ()) for k, n in enumerate(MODELS)])
def test_streamed_parquet(name, folder):
    assert isinstance(as_table(streamed(folder)), Partitioned)
    assert_fits_alike(streamed(folder), *MODELS[name])


def test_patterns_and_folders_that_fit_in_memory(folder):
    for source in (folder / "*.csv", str(folder)):
        assert not isinstance(as_table(source), Partitioned)
        assert_fits_alike(source, *MODELS["least squares"])


def test_streamed_text_is_parsed_once(folder, monkeypatch):
    parsed, blocks = [], delimited.Delimited._blocks
    monkeypatch.setattr(delimited.Delimited, "_blocks", lambda self: parsed.append(self.path.name) or blocks(self))
    assert_fits_alike(streamed(folder, "*.csv"), "count ~ z + g", {"family": "poisson"})
    assert parsed == ["0.csv", "2.csv", "3.csv"]


def test_what_follows_a_streamed_fit(folder):
    found, expected = assert_fits_alike(streamed(folder), "amount ~ z + g", {"family": "gamma"})
    for errors in ({"kind": "robust"}, {"kind": "HC3"}, {"cluster": "school"}):
        assert found.std_errors(**errors)["mu"] == pytest.approx(expected.std_errors(**errors)["mu"], rel=1e-6)
    assert_allclose(found.predict(), expected.predict(), rtol=1e-7)
    assert_allclose(found.predict(streamed(folder)), expected.predict(ROWS), rtol=1e-7)
    ours, theirs = found.evaluate(streamed(folder)), expected.evaluate(ROWS)
    for score in ("rows", "nll", "std_error", "crps", "coverage", "rmse", "mae"):
        assert getattr(ours, score) == pytest.approx(getattr(theirs, score), rel=1e-6)
    with pytest.raises(ls.InputError, match="write_predictions"):
        found.distribution()


@pytest.mark.slow
def test_a_streamed_comparison(folder):
    ranking = ls.compare("y ~ bs(x, df=5) + z + g", streamed(folder), ["gaussian", "student_t"], sigma="~ 1", folds=3)
    assert_same_fit(ranking.best, ls.fit("y ~ bs(x, df=5) + z + g", ROWS.dropna(), "student_t"))


def test_a_part_is_freed_without_the_garbage_collector():
    part = part_of(as_table(ROWS), ["x", "g"], "here").take(slice(9))
    watched = weakref.ref(part)
    del part
    assert watched() is None


def test_dask_is_told_of_shared_arrays_at_a_fraction_of_their_size():
    bundle = dask_parts._Bundle({0: part_of(as_table(ROWS), ["x", "g"], "here")})
    assert sys.getsizeof(bundle) == pytest.approx(16 * len(ROWS), abs=100)
    assert sys.getsizeof(dask_parts._on_each(lambda part: part, bundle)) < 3 * len(ROWS)
    assert sys.getsizeof(dask_parts._on_each(lambda part: part.numbers("x").values + 1, bundle)) > 8 * len(ROWS)


def test_codes_have_one_spelling_in_every_part(tmp_path):
    codes = np.array(["007", "12"] * 50 + ["12", "345"] * 50)
    table = pd.DataFrame({"y": np.random.default_rng(0).normal(size=200), "code": codes})
    for k in (0, 1):
        table[100 * k : 100 * k + 100].to_csv(tmp_path / f"{k}.csv", index=False)
    for memory in (None, 100):
        assert_same_fit(ls.fit("y ~ C(code)", ls.File(tmp_path / "*.csv", memory=memory)), ls.fit("y ~ C(code)", table))


@pytest.mark.parametrize("memory", [None, 100])
@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("b.parquet", b"PAR1 cut short", r"Cannot read .*b\.parquet"),
        ("b.csv", b"y,z\n1,2\n", r"b\.csv' lacks the column 'x'"),
        ("b.csv", b"y,x\n1,2\n2,3\n3,few\n", r"'few' in line 4 of .*b\.csv"),
        ("b.csv", b"y,x\n1,a\n2,b\n", r"'x' holds numbers .*a\.csv.*but text .*b\.csv"),
        ("b.csv", b"y,x\n1,2\n2,inf\n", r"infinite value in data row 2 of .*b\.csv"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_named(name, contents, message, memory, tmp_path):
    ROWS[["y", "x"]][:50].to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ls.InputError, match=message):
        ls.fit("y ~ x", ls.File(tmp_path / "*", memory=memory))


def test_what_needs_all_the_rows_is_refused_by_name_before_any_is_read(folder, monkeypatch):
    monkeypatch.setattr(partitions.Streamed, "each", None)
    for hypothesis in (ls.MLP(), ls.Boosting()):
        with pytest.raises(ls.InputError, match="network or boosted trees needs all the rows in memory"):
            ls.fit("y ~ x", streamed(folder), hypothesis=hypothesis)


@pytest.mark.parametrize(("size", "budget"), [("8GB", 8e9), ("1.5 MiB", 1.5 * 2**20), ("20k", 2e4), (4e9, 4e9)])
def test_sizes_of_memory(size, budget):
    assert ls.File("x", memory=size).budget == budget
    with pytest.raises(ls.InputError, match="such as '500MB'"):
        ls.File("x", memory="-1GB")


def test_predictions_go_to_one_file_or_to_a_part_for_each(folder, tmp_path):
    fit = ls.fit("y ~ z + g", ROWS)
    for k, source in enumerate([folder / "*.csv", streamed(folder), ROWS]):
        for target in (f"{tmp_path}/{k}.parquet", f"{tmp_path}/{k}/"):
            assert fit.write_predictions(source, target, quantiles=[0.9], keep="z") == len(ROWS)
            found = pd.read_parquet(target)
            assert_allclose(found, np.c_[ROWS["z"], fit.predict(ROWS), fit.distribution(ROWS).quantile(0.9)])
    assert sorted(path.name for path in (tmp_path / "0").iterdir()) == [f"part-0000{k}.parquet" for k in (0, 2, 3)]
    with pytest.raises(ls.InputError, match="exists already"):
        fit.write_predictions(ROWS, folder)
    with pytest.raises(ls.InputError, match="would replace"):
        fit.write_predictions(folder / "*.csv", folder / "2.csv")


def test_a_fault_in_the_last_file_leaves_no_folder(folder, tmp_path):
    fit = ls.fit("y ~ g", PARTS[0])
    with pytest.raises(ls.InputError, match=r"'a' in line 1002 of .*3\.csv"):
        fit.write_predictions(folder / "*.csv", f"{tmp_path}/out/")
    assert not list(tmp_path.iterdir())


def printed(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("way", ["--seed=1", "--group=y", "--time=x"])
def test_the_command_holds_rows_out_of_a_stream(way, folder, capsys):
    found = printed(capsys, "fit", folder / "*.parquet", "y ~ x", "--memory=100kB", "--test=0.25", way)
    assert found["rows"] + found["held_out"]["rows"] == len(ROWS)
    assert found["held_out"]["rows"] == pytest.approx(0.25 * len(ROWS), rel=0.1)


@pytest.fixture
def frame():
    frames, dask = pytest.importorskip("dask.dataframe"), pytest.importorskip("dask")
    return frames.from_delayed([dask.delayed(part) for part in PARTS], meta=ROWS[:0])


@pytest.mark.slow
def test_a_dask_frame_with_no_cluster(frame):
    assert_fits_alike(frame, *MODELS["least squares"])


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    with warnings.catch_warnings(action="ignore"):
        options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
        started = distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options)
    yield started
    with warnings.catch_warnings(action="ignore"):
        started.close()


@pytest.fixture
def client(cluster):
    with cluster.get_client() as connected:
        connected.wait_for_workers(2, timeout=60)
        yield connected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spread", "kinked", "smooth"])
def test_on_a_cluster(name, client, frame):
    assert_fits_alike(frame, *MODELS[name])


@pytest.mark.slow
def test_an_own_family_and_what_follows_the_fit_on_a_cluster(client, frame, tmp_path):
    family = ls.family_from_log_density(GUMBEL, parameters={"mu": "real", "sigma": "positive"})
    found, expected = assert_fits_alike(frame, "y ~ z + g", {"family": family})
    assert found.std_errors("robust")["mu"] == pytest.approx(expected.std_errors("robust")["mu"], rel=1e-6)
    assert found.write_predictions(frame, f"{tmp_path}/out/", keep=["g"]) == len(ROWS)
    written = pd.read_parquet(tmp_path / "out")
    assert_array_equal(written["g"], ROWS["g"])
    assert_allclose(written["mean"], expected.predict(ROWS), rtol=1e-6, atol=1e-8)


@pytest.mark.slow
def test_a_cluster_reports_progress_and_faults_and_keeps_the_order_of_its_parts(client, frame):
    counts = []
    token = partitions.watcher.set(counts.append)
    parts, rows = as_table(frame.repartition(npartitions=12)).parts(["y"])
    partitions.watcher.reset(token)
    assert (rows, max(counts)) == (len(ROWS), 12)
    held = frame.repartition(npartitions=12).persist()
    for found in (parts, as_table(held).parts(["y"])[0], as_table(held.assign(y=held["y"] + 0)).parts(["y"])[0]):
        assert_array_equal(np.concatenate(list(found.each(lambda part: part.numbers("y").values))), ROWS["y"])
    with pytest.raises(ls.InputError, match="of partition"):
        ls.fit("y ~ x", frame.assign(x=frame["x"] / (frame["g"] != "a")))


@pytest.mark.slow
def test_the_commands_on_a_cluster(cluster, folder, tmp_path, capsys):
    files, model, where = folder / "*.parquet", tmp_path / "model.json", f"--scheduler={cluster.scheduler_address}"
    expected = ls.fit("y ~ z + g", ROWS)
    printed(capsys, "fit", files, "y ~ z + g", "--save", model, where)
    assert_same_fit(ls.load(model), expected)
    assert printed(capsys, "evaluate", model, files, where)["nll"] == pytest.approx(expected.evaluate().nll)
    assert printed(capsys, "predict", model, files, "-o", f"{tmp_path}/out/", where)["rows"] == len(ROWS)
    assert_allclose(pd.read_parquet(tmp_path / "out")["mean"], expected.predict(ROWS), atol=1e-9)
    ranking = printed(capsys, "compare", files, "amount ~ z", "--families=gaussian,lognormal", "--sigma=~1", where)
    assert ranking["best"].startswith("lognormal")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")
def test_a_worker_killed_during_the_fit_changes_nothing(client, frame, monkeypatch):
    undisturbed = ls.fit("count ~ z + g", frame, "poisson")
    victim, evaluate, passes = next(iter(client.run(os.getpid).values())), LikelihoodObjective.evaluate, []

    def killing(objective, *arguments):
        if isinstance(objective.batches, partitions.PartitionedBatches):
            passes.append(arguments)
            if len(passes) == 2:
                os.kill(victim, signal.SIGKILL)
        return evaluate(objective, *arguments)

    monkeypatch.setattr(LikelihoodObjective, "evaluate", killing)
    assert ls.fit("count ~ z + g", frame, "poisson").coefficients == undisturbed.coefficients
    assert len(passes) >= 2


@pytest.mark.slow
def test_an_unreachable_scheduler(folder, capsys, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("lossmith.tables.large.cluster._CONNECT_SECONDS", 0.5)
    with socket.socket() as closed:  # ours, and not listening
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert main(["fit", str(folder), "y ~ x", "--scheduler", address]) == 1
    assert capsys.readouterr().err.startswith(f"Error: Cannot reach a Dask scheduler at '{address}'")
