"""How often the verdict of `compare` names the family that the data were drawn from.

python benchmarks/verdicts.py [--seeds 50] [--rows 3000] [FAMILY ...]
"""

import argparse
import warnings
from collections import Counter

import numpy as np

import lossmith as ls

# Each takes the generator and a linear predictor, and uses NumPy's own samplers.
DRAWS = {
    "gaussian": lambda random, eta: random.normal(eta, 1),
    "student_t": lambda random, eta: eta + random.standard_t(3, len(eta)),
    "laplace": lambda random, eta: random.laplace(eta, 1),
    "gamma": lambda random, eta: random.gamma(4, np.exp(eta) / 4),
    "lognormal": lambda random, eta: random.lognormal(eta, 0.5),
    "poisson": lambda random, eta: random.poisson(np.exp(eta)),
    "negative_binomial": lambda random, eta: random.negative_binomial(2, 2 / (2 + np.exp(eta))),
    "zero_inflated_poisson": lambda random, eta: random.poisson(np.exp(eta)) * (random.random(len(eta)) > 0.25),
}
FORMULA = "y ~ x + z + group"


def simulate(family, rows, seed):
    random = np.random.default_rng(seed)
    x, z, group = random.normal(size=rows), random.uniform(-1, 1, rows), random.choice(["a", "b"], rows)
    eta = 1 + 0.4 * x - 0.3 * z + 0.25 * (group == "b")
    return {"y": DRAWS[family](random, eta), "x": x, "z": z, "group": group}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(DRAWS))
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--rows", type=int, default=3_000)
    args = parser.parse_args()
    warnings.simplefilter("ignore", ls.LossmithWarning)
    print("| True family | Picked | Picked instead | Candidates that failed |\n| --- | --- | --- | --- |")
    for family in args.families:
        picked, failed = Counter(), Counter()
        for seed in range(args.seeds):
            ranking = ls.compare(FORMULA, simulate(family, args.rows, seed))
            picked[ranking.best.family.name] += 1
            failed.update(list(ranking.failures))
        hits = picked.pop(family, 0)
        others, failures = ("; ".join(f"{name}: {n}" for name, n in counts.items()) for counts in (picked, failed))
        print(f"| {family} | {hits} of {args.seeds} | {others} | {failures} |", flush=True)


if __name__ == "__main__":
    main()
