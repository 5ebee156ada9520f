"""What a benchmark case is made of. `run.py` finds the cases in `cases/` and times them."""

import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

SIZES = (500, 20_000, 1_000_000)


@dataclass
class Entrant:
    """`run` is timed. `score` turns its result into a loss (lower is better) that all entrants share.

    A peer in another process `times_itself`: its `run` takes the seconds that it may use, and returns a `Timed`.
    """

    run: Callable[..., object]
    score: Callable[[object], float]
    times_itself: bool = False


@dataclass
class Timed:
    seconds: float
    result: object


@dataclass
class Race:
    """A peer counts only if its score is within `tolerance` (relative) of ours; ours must be no worse than that.

    With `same_optimum` off, as for held-out losses, a peer with a worse score counts too.
    """

    ours: Entrant
    peers: dict[str, Entrant]
    tolerance: float = 1e-7
    same_optimum: bool = True
    input_bytes: int = 0
    remarks: list[str] = field(default_factory=list)


@dataclass
class Case:
    name: str
    target: float | None
    build: Callable[[], Race]
    rows: int | None = None  # the column of the matrix, for a case that is one of its cells
    resize: Callable[[int], Race] | None = None


CASES: list[Case] = []


def case(name, target=None):
    """Register a function that makes the data and returns a `Race`. `target` is the wanted speed-up."""

    def register(build):
        CASES.append(Case(name, target, build))
        return build

    return register


def cells(name, sizes=SIZES):
    """Register a function from a number of rows to a `Race`, as one line of the matrix.

    The target is to be level with the fastest peer at 500 rows, and twice as fast from 20,000.
    """

    def register(build):
        for rows in sizes:
            CASES.append(Case(name, 1 if rows < 20_000 else 2, functools.partial(build, rows), rows, build))
        return build

    return register


class PeerMissing(Exception):
    """An optional peer is not installed. It is listed as absent."""


class OutOfTime(BaseException):
    """A peer was stopped, far behind. It is no `Exception`, so that the peer's own handlers let it through."""


def frame(X, **columns):
    return pd.DataFrame(X).add_prefix("x").assign(**columns)


def correlated(rows, columns, seed=0):
    """Columns that correlate by about 0.33, a predictor of moderate strength in them, and the generator."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, columns))
    X += 0.7 * random.normal(size=(rows, 1))
    return X, X @ (0.6 * random.normal(size=columns) / np.sqrt(columns)), random


R_START_SECONDS = 6
R_TIMING = """
once <- function() {{
  began <- Sys.time()
  setTimeLimit(elapsed = {limit})
  fit <<- tryCatch({{ {timed} }}, error = function(e) {{
    if (difftime(Sys.time(), began, units = "secs") >= {limit}) quit(status = 4) else stop(e)
  }})
  setTimeLimit()
  as.numeric(difftime(Sys.time(), began, units = "secs"))
}}
times <- once()
while (sum(times) < 0.5 && length(times) < 20) times <- c(times, once())
cat("\\n", min(times), format({score}, digits = 17))
"""


def in_r(table, timed, score, packages=(), setup=""):
    """A peer in R. `timed` sees the table as `d` and its value becomes `fit`; `score` is an expression in `fit`.

    `setup` runs first, untimed. Columns of text become factors, and booleans 0 and 1.
    """

    def run(limit):
        rscript = os.environ.get("RSCRIPT") or shutil.which("Rscript")
        if not rscript:
            raise PeerMissing("no Rscript")
        with tempfile.TemporaryDirectory() as folder:
            lines = [f"if (!require({name}, quietly = TRUE)) quit(status = 3)" for name in packages] + ["d <- list()"]
            for name, column in table.items():
                is_number = pd.api.types.is_numeric_dtype(column)
                np.asarray(column if is_number else pd.factorize(column, sort=True)[0], float).tofile(
                    Path(folder, name)
                )
                lines.append(f"d${name} <- {'' if is_number else 'factor'}(readBin('{name}', 'double', {len(table)}))")
            lines += ["d <- as.data.frame(d)", setup, R_TIMING.format(timed=timed, score=score, limit=limit)]
            Path(folder, "peer.R").write_text("\n".join(lines))
            # Some packages catch R's own time limit and carry on.
            options = {"capture_output": True, "text": True, "timeout": limit + R_START_SECONDS}
            try:
                done = subprocess.run([rscript, "peer.R"], cwd=folder, **options)
            except subprocess.TimeoutExpired:
                raise OutOfTime from None
        if done.returncode == 3:
            raise PeerMissing(f"R lacks one of {', '.join(packages)}")
        if done.returncode == 4:
            raise OutOfTime
        if done.returncode:
            raise RuntimeError(done.stderr.strip()[-300:])
        return Timed(*map(float, done.stdout.split()[-2:]))

    return Entrant(run, float, times_itself=True)
