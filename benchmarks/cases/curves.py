"""Nonlinear curves against SciPy. Our time includes input checks and standard errors."""

import numpy as np
import scipy.optimize
from harness import Entrant, Race, case, cells

import lossmith as ls


def race(formula, start, x, y, curve, jacobian):
    def squares(values):
        return float(np.mean((y - curve(x, *values)) ** 2))

    def peer(jac):
        return Entrant(lambda: scipy.optimize.curve_fit(curve, x, y, [*start.values()], jac=jac)[0], squares)

    ours = Entrant(
        lambda: ls.fit_curve(formula, {"x": x, "y": y}, start=start),
        lambda fit: squares(fit.coefficients["mu"].values()),
    )
    return Race(ours, {"curve_fit": peer(None), "curve_fit, Jacobian by hand": peer(jacobian)}, tolerance=1e-9)


@case("curves: four parameters, 1M rows", target=3)
def dose_and_response():
    def curve(x, bottom, top, half, hill):
        return bottom + (top - bottom) / (1 + (half / x) ** hill)

    def jacobian(x, bottom, top, half, hill):
        logs = np.log(half / x)
        share = 1 / (1 + np.exp(hill * logs))
        slope = (bottom - top) * share * (1 - share)
        return np.array([1 - share, share, slope * (hill / half), slope * logs]).T

    random = np.random.default_rng(0)
    dose = random.lognormal(0, 1.5, size=1_000_000)
    y = curve(dose, 1, 10, 2, 1.4) + 0.5 * random.normal(size=len(dose))
    start = {"bottom": 0.0, "top": 8.0, "half": 1.0, "hill": 1.0}
    return race("y ~ bottom + (top - bottom) / (1 + (half / x)**hill)", start, dose, y, curve, jacobian)


@cells("curves: two decays and a floor, sorted rows")
def two_decays(rows):
    def curve(x, floor, a, fast, b, slow):
        return floor + a * np.exp(-fast * x) + b * np.exp(-slow * x)

    def jacobian(x, floor, a, fast, b, slow):
        first, second = np.exp(-fast * x), np.exp(-slow * x)
        return np.array([np.ones(len(x)), first, -a * x * first, second, -b * x * second]).T

    time = np.linspace(0, 12, rows)
    y = curve(time, 0.5, 6, 2.2, 3, 0.3) + 0.1 * np.random.default_rng(0).normal(size=rows)
    start = {"floor": 0.0, "a": 5.0, "fast": 1.0, "b": 1.0, "slow": 0.1}
    return race("y ~ floor + a * exp(-fast * x) + b * exp(-slow * x)", start, time, y, curve, jacobian)
