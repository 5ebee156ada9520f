"""Time what every family of the catalogue says of new rows, in microseconds a row, to find the slow ones.

python benchmarks/law_sweep.py [--rows 20000] [--varying 1] [family ...]
"""

import argparse
import dataclasses
import time

import numpy as np
from family_sweep import families, true_predictors

import lossmith as ls
from lossmith.families.likelihood import Likelihood
from lossmith.families.registry import family_named

LAWS = {
    "mean": lambda d, y: d.mean(),
    "quantile": lambda d, y: d.quantile(0.9),
    "cdf": lambda d, y: d.cdf(y),
    "sample": lambda d, y: d.sample(seed=0),
    "crps": lambda d, y: d.crps(y),
}


def distribution(family, rows, varying):
    """The first `varying` predictors differ by row."""
    random = np.random.default_rng(0)
    first, *others = true_predictors(family, random.uniform(-1, 1, rows), random)
    others = [value + random.uniform(-0.3, 0.3, rows) if k < varying else value for k, value in enumerate(others, 1)]
    known = tuple(1.0 * random.integers(1, 30, rows) for _ in family.known)
    classes = tuple(range(len(family.classes))) if family.support == "classes" else None
    return ls.Distribution(Likelihood.usual(family), (first, *others), known, rows, classes)


def microseconds(law, d, y):
    """The processor's time, over all threads, once some rows have had the formulas written."""
    law(d.take(slice(2_000)), y[:2_000])
    start = time.process_time()
    law(dataclasses.replace(d), y)
    return 1e6 * (time.process_time() - start) / d.rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=families())
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--varying", type=int, default=1, help="how many parameters differ by row")
    args = parser.parse_args()
    print(f"{'':<34}" + "".join(f"{name:>10}" for name in LAWS))
    for family in map(family_named, args.families):
        d = distribution(family, args.rows, args.varying)
        y = d.sample(seed=1)
        print(f"{family.name:<34}" + "".join(f"{microseconds(law, d, y):>10.3f}" for law in LAWS.values()), flush=True)


if __name__ == "__main__":
    main()
