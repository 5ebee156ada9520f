"""Logistic regression on Parquet files that are streamed, and on a Dask cluster of local processes.

python benchmarks/beyond_memory.py stream 10 100     millions of rows; each size is fitted in a process of its own
python benchmarks/beyond_memory.py cluster 10        one worker, two workers, and dask-glm on the same two
python benchmarks/beyond_memory.py cluster 30 --alone    rows enough that the work outweighs the scheduling

The files take 85 MB for each million rows. They are made in a scratch folder, or kept in --folder.
"""

import argparse
import gc
import itertools
import json
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

import lossmith as ls

COLUMNS = [f"x{k}" for k in range(10)]
FORMULA = "y ~ " + " + ".join(COLUMNS)
ROWS_PER_FILE, REPEATS = 500_000, 3


def files(folder, millions):
    """A folder of links to so many rows, which are made if they are not there yet."""
    slopes = 0.6 * np.random.default_rng(0).normal(size=10) / np.sqrt(10)
    chosen = folder / f"{millions:g}M"
    chosen.mkdir(parents=True, exist_ok=True)
    for k in range(round(millions * 1e6 / ROWS_PER_FILE)):
        path = folder / f"{k:05}.parquet"
        if not path.exists():
            random = np.random.default_rng(k + 1)
            X = random.normal(size=(10, ROWS_PER_FILE)) + 0.7 * random.normal(size=ROWS_PER_FILE)
            y = (random.logistic(size=ROWS_PER_FILE) < slopes @ X).astype(np.int8)
            table = pa.table(dict(zip(COLUMNS, X, strict=True)) | {"y": y})
            pyarrow.parquet.write_table(table, path, use_dictionary=False)
        if not (chosen / path.name).exists():
            (chosen / path.name).hardlink_to(path)
    return chosen


def counted_passes(kind):
    """A list that gains the function of each pass over partitions of this kind."""
    passes, each = [], kind.each
    kind.each = lambda parts, function: passes.append(function) or each(parts, function)
    return passes


def stream_once(folder):
    from lossmith.tables.large.partitions import Streamed

    passes, start = counted_passes(Streamed), time.perf_counter()
    fit = ls.fit(FORMULA, folder, "bernoulli")
    fit.std_errors()
    seconds = time.perf_counter() - start
    # The peak of this program alone: getrusage would count that of the process which started it.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(json.dumps([fit.model.rows, seconds, len(passes), int(peak.split()[1]) / 1e3]))


def stream(folder, sizes):
    ls.fit(FORMULA, files(folder, 0.5), "bernoulli")  # fills the cache of compiled kernels
    print("| Rows | Seconds | Seconds per 10M | Passes | Peak resident MB |\n| --- | --- | --- | --- | --- |")
    for millions in sizes:
        command = [sys.executable, __file__, "once", "--folder", files(folder, millions)]
        rows, seconds, passes, peak = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print(f"| {rows:,} | {seconds:.1f} | {seconds / rows * 1e7:.2f} | {passes} | {peak:,.0f} |", flush=True)


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def evenly_held(client, workers, folder):
    """Left to itself, Dask may give one of two workers three fifths of the partitions."""
    import dask.dataframe
    import distributed

    places = zip(sorted(folder.iterdir()), itertools.cycle(workers))
    parts = [client.submit(pd.read_parquet, path, workers=[worker], pure=False) for path, worker in places]
    frame = dask.dataframe.from_delayed(parts, verify_meta=False).persist()
    distributed.wait(frame)
    return frame


def one_against_two(title, workers, sources):
    """The best time with both workers, and the fit. One and two take turns, so that they meet the same noise."""
    import dask

    seconds = {1: [], 2: []}
    for count in (1, 2) * REPEATS:
        fit = None  # or the workers would keep its rows too
        gc.collect()
        with dask.annotate(workers=workers[:count]):
            taken, fit = timed(ls.fit, FORMULA, sources[count], "bernoulli")
        seconds[count].append(taken)
    one, two = min(seconds[1]), min(seconds[2])
    print(f"lossmith, {title}: one worker {one:.2f} s, two {two:.2f} s, {one / two:.2f}x", flush=True)
    return two, fit


def cluster(folder, millions, peer):
    import dask
    import distributed

    from lossmith.tables.large.cluster import OnDask

    dask.config.set({"distributed.scheduler.work-stealing": False})  # which would make the shares uneven again
    source, passes = files(folder, millions), counted_passes(OnDask)
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(scheduler_port=0, memory_limit=0, **options) as local,
        distributed.Client(local) as client,
    ):
        workers = list(client.nthreads())
        one_against_two("reading the files", workers, dict.fromkeys((1, 2), ls.File(source, dask=True)))
        frames = {count: evenly_held(client, workers[:count], source) for count in (1, 2)}
        seconds, fit = one_against_two("rows already held", workers, frames)
        print(f"sent for a step: {len(pickle.dumps(passes[-1])):,} bytes to each worker")
        if peer:
            beside_dask_glm(frames[2], fit, seconds)


def beside_dask_glm(frame, fit, ours):
    """It too starts from rows that the workers already hold, in the form that suits it."""
    import distributed
    from dask_glm import algorithms, families

    X = frame[COLUMNS].assign(intercept=1.0).to_dask_array(lengths=True).persist()
    y = frame["y"].astype(float).to_dask_array(lengths=True).persist()
    distributed.wait([X, y])
    names = [*COLUMNS, "Intercept"]
    expected, errors = (np.array([by["mu"][name] for name in names]) for by in (fit.coefficients, fit.std_errors()))
    for solver, options in (("newton", {"tol": 1e-5}), ("lbfgs", {"tol": 1e-4, "regularizer": None})):
        solve = getattr(algorithms, solver)
        with warnings.catch_warnings(action="ignore"):
            solve(X.blocks[:2], y.blocks[:2], family=families.Logistic, max_iter=1, **options)  # the workers import it
            seconds, found = timed(solve, X, y, family=families.Logistic, **options)
        distance = np.abs((np.asarray(found) - expected) / errors).max()
        print(f"dask-glm {solver}: {seconds:.2f} s, {seconds / ours:.1f}x; {distance:.1e} standard errors from ours")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["stream", "cluster", "once"])
    parser.add_argument("millions", type=float, nargs="*", default=[10])
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--alone", action="store_true", help="without dask-glm")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        place = arguments.folder or Path(scratch)
        if arguments.what == "once":
            stream_once(place)
        elif arguments.what == "stream":
            stream(place, arguments.millions)
        else:
            cluster(place, arguments.millions[0], not arguments.alone)
