"""What a benchmark case is made of. `run.py` finds the cases in `cases/` and times them."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


@dataclass
class Entrant:
    """`run` is timed. `score` turns its result into a loss (lower is better) that all entrants share.

    A peer in another process times itself: its `run` returns a `Timed`.
    """

    run: Callable[[], object]
    score: Callable[[object], float]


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


CASES: list[Case] = []


def case(name, target=None):
    """Register a function that makes the data and returns a `Race`. `target` is the wanted speed-up."""

    def register(build):
        CASES.append(Case(name, target, build))
        return build

    return register


class PeerMissing(Exception):
    """An optional peer is not installed. It is listed as absent."""


def correlated(rows, columns, seed=0):
    """Columns that correlate by about 0.33, a predictor of moderate strength in them, and the generator."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, columns))
    X += 0.7 * random.normal(size=(rows, 1))
    return X, X @ (0.6 * random.normal(size=columns) / np.sqrt(columns)), random


def in_r(table, timed, score, packages=()):
    """A peer in R. `timed` sees the table as `d` and its value becomes `fit`; `score` is an expression in `fit`."""

    def run():
        rscript = os.environ.get("RSCRIPT") or shutil.which("Rscript")
        if not rscript:
            raise PeerMissing("no Rscript")
        with tempfile.TemporaryDirectory() as folder:
            table.to_csv(Path(folder, "d.csv"), index=False)
            lines = [f"if (!require({name}, quietly = TRUE)) quit(status = 3)" for name in packages]
            lines += [
                "d <- read.csv('d.csv', stringsAsFactors = TRUE)",
                f"once <- function() {{ seconds <- system.time(fit <<- {{ {timed} }})[['elapsed']]; seconds }}",
                "seconds <- once(); if (seconds < 2) seconds <- min(seconds, once(), once())",
                f"cat('\\n', seconds, format({score}, digits = 17))",
            ]
            done = subprocess.run([rscript, "-e", "\n".join(lines)], cwd=folder, capture_output=True, text=True)
        if done.returncode == 3:
            raise PeerMissing(f"R lacks one of {', '.join(packages)}")
        if done.returncode:
            raise RuntimeError(done.stderr.strip()[-300:])
        return Timed(*map(float, done.stdout.split()[-2:]))

    return Entrant(run, float)
