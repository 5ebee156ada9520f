"""Where censored rows leave the likelihood without a finite maximum."""

from __future__ import annotations

import functools
import math

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError, listed
from lossmith.families.family import Family
from lossmith.families.modifiers.recorded import Censored
from lossmith.model.problem import Batch, Problem
from lossmith.model.setup import Setup
from lossmith.solvers.newton import rounding
from lossmith.solvers.objective import Solution


def refuse_one_sided(problem: Problem) -> None:
    """Rows that all say "more than this", or all "less than this", are best fitted at infinity."""
    family = problem.family
    if not isinstance(family, Censored) or 0 not in problem.likelihood.free:
        return
    bounded = functools.partial(_bounded_rows, family)
    if bounded(problem.batches.first.take(np.arange(min(problem.batches.first.rows, 100)))).all():
        return
    for count, side in zip(problem.batches.total(bounded), ("left", "right"), strict=True):
        if not count:
            raise InputError(
                f"Every row of {listed(problem.inputs.labels)} is {side}-censored, so nothing shows where the response "
                f"lies. Check {' and '.join(family.added)}{': 1 marks an observed event' * ('event' in family.added)}."
            )


def _bounded_rows(family: Family, batch: Batch) -> Array:
    """How many rows have a lower bound, and how many an upper one."""
    low, high = family.bounds(batch.data)
    return np.array([np.count_nonzero((low == high) | (low > family.ends(batch.data)[0])), np.sum(high < math.inf)])


def receding_step(setup: Setup, solution: Solution) -> Array | None:
    """The last step, in units of the noise, if the loss goes on falling along it as censored rows recede.

    The solver sees such a run for itself only in a predictor that is free of units.
    """
    likelihood, hypothesis, objective = setup.problem.likelihood, setup.hypothesis, setup.objective
    if not isinstance(likelihood.family, Censored) or likelihood.unit_free[0] or 0 not in hypothesis.used:
        return None
    assert solution.curvature is not None
    span, gram = hypothesis.spans[0], hypothesis.grams[hypothesis.used[0]]
    precision = np.max(solution.curvature.hessian.diagonal()[span] / gram.diagonal(), initial=0) / objective.weight
    step = np.zeros_like(solution.step)
    step[span] = solution.step[span]
    if hypothesis.typical_change(step, 0) * math.sqrt(precision * objective.rows) < 0.02:
        return None
    further = objective.evaluate(solution.point + 100 * step, 0).value
    # Under Gaussian tails a step is a tenth of the noise, where under exponential ones it is the whole of it.
    return 10 * step * math.sqrt(precision) if further <= solution.value + rounding(objective, further) else None
