"""Fit every family to its own draws. No fit may end below the likelihood of the true parameters without an error.

    python benchmarks/family_sweep.py [--seeds 3] [--rows 30 1000 100000] [--ways plain censored] [family ...]

Seeds take the units 1e-9, 1 and 1e9 in turn, and each draws its own true parameters.
"""

import argparse
import collections
import dataclasses
import itertools
import sys
import warnings
import zlib

import numpy as np

import lossmith as ls
from lossmith.families.family import Declared
from lossmith.families.likelihood import Likelihood
from lossmith.families.modifiers.recorded import is_ordered, observed
from lossmith.families.registry import family_named, registered_families

UNITS = (1e-9, 1.0, 1e9)
# "searched" leaves out the declared start values, as a user's own family does.
WAYS = ("plain", "censored", "truncated", "searched")
BY_DOMAIN = {"real": (-1, 1), "positive": (0.3, 3), "unit": (0.15, 0.6), "one_to_two": (1.2, 1.8)}
BY_NAME = {
    "box_cox_normal": {"mu": (10, 20), "sigma": (0.05, 0.3), "nu": (-1, 2)},
    "box_cox_t": {"mu": (10, 20), "sigma": (0.05, 0.3), "nu": (-1, 2), "tau": (3, 15)},
    "generalized_gamma": {"sigma": (0.2, 1), "nu": (-1, 2)},
    "generalized_normal": {"nu": (1.1, 5)},
    "generalized_pareto": {"nu": (-0.3, 0.7)},
    "gev": {"nu": (-0.3, 0.6)},
    "gamma": {"sigma": (0.1, 2)},
    "sinh_arcsinh": {"tau": (0.5, 1.5)},
    "skew_normal": {"nu": (-5, 5)},
    "skew_t": {"nu": (-4, 4), "tau": (2, 10)},
    "student_t": {"nu": (1, 15)},
    "von_mises": {"mu": (-3, 3), "sigma": (0.2, 1.2)},
}


def families():
    return [family for family in registered_families() if len(family.responses) == 1]


def applies(family, way):
    return way == "plain" or (isinstance(family, Declared) if way == "searched" else is_ordered(family))


def true_predictors(family, x, random):
    """The first predictor has a slope in x, and the others are constant."""
    predictors = []
    for p, link in zip(family.parameters, Likelihood.usual(family).links, strict=True):
        low, high = BY_NAME.get(family.name, {}).get(p.name, BY_DOMAIN[p.domain])
        predictors.append(link.to_predictor(random.uniform(low, high) if p.held is None else p.held))
    return (predictors[0] + random.uniform(0.2, 1) * x, *predictors[1:])


def shortfall(family, way, rows, unit, seed):
    """How far the fit ends below the true parameters' log-likelihood. A sound fit gives a negative number."""
    family = family_named(family)
    random = np.random.default_rng([seed, rows, zlib.crc32(family.name.encode())])
    x = random.uniform(-1, 1, rows)
    predictors = true_predictors(family, x, random)
    options = {known.name: 1.0 * random.integers(1, 30, rows) for known in family.known}

    def law(family):
        likelihood = Likelihood.usual(family)
        classes = tuple(range(len(family.classes))) if family.support == "classes" else None
        return ls.Distribution(likelihood, predictors, tuple(options[k.name] for k in family.known), rows, classes)

    y = law(family).sample(seed=random).astype(float)
    if way == "censored":
        limit = random.permutation(np.maximum(y, np.quantile(y, 0.6)))
        options["event"], y = 1.0 * (y <= limit), np.minimum(y, limit)
    elif way == "truncated":
        entry = np.quantile(y, 0.15, method="lower")
        seen = y > entry
        x, y, rows, predictors = x[seen], y[seen], int(seen.sum()), (predictors[0][seen], *predictors[1:])
        options = {name: values[seen] for name, values in options.items()} | {"truncate_below": np.full(rows, entry)}
    elif way == "searched":
        family = dataclasses.replace(
            family, parameters=tuple(dataclasses.replace(p, start=None) for p in family.parameters)
        )
    truth = law(observed(family, options)).log_prob(y).sum()
    if family.support in ("real", "positive", "nonnegative"):
        truth -= np.log(unit) * np.sum((options.get("event", 1) == 1) & ~np.isin(y, family.atoms))
        y, options = y * unit, {k: v * unit if k == "truncate_below" else v for k, v in options.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ls.LossmithWarning)
        return truth - ls.fit("y ~ x", {"y": y, "x": x}, family, **options).log_likelihood


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=families())
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", default=[30, 1_000, 100_000])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["plain"])
    args = parser.parse_args()
    tally = collections.Counter()
    for family, way, rows, seed in itertools.product(args.families, args.ways, args.rows, range(args.seeds)):
        if not applies(family_named(family), way):
            continue
        unit = UNITS[seed % len(UNITS)]
        try:
            gap = shortfall(family, way, rows, unit, seed)
            outcome, detail = "sound" if gap <= 1e-6 else "BELOW THE TRUTH", f"by {gap:.3g}"
        except ls.LossmithError as error:
            outcome, detail = "error", str(error)[:130]
        except Exception as error:
            outcome, detail = "CRASH", repr(error)
        tally[rows, outcome] += 1
        if outcome != "sound":
            print(f"{family} {way}, {rows} rows, unit {unit:g}, seed {seed}: {outcome}: {detail}", flush=True)
    for (rows, outcome), count in sorted(tally.items()):
        print(f"{rows:>9,} rows: {count} {outcome}")
    return any(outcome.isupper() for _, outcome in tally)


if __name__ == "__main__":
    sys.exit(main())
