"""Saying, in the user's own names, why a fit has no finite optimum or did not reach one."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError, SeparationError, listed
from lossmith.families.family import Family
from lossmith.families.switches import edge_parameters
from lossmith.hypotheses.curve import Curved
from lossmith.model.censored_limits import receding_step
from lossmith.model.problem import Batch
from lossmith.model.setup import Setup
from lossmith.solvers.newton import RUN_OFF, rounding
from lossmith.solvers.objective import Solution, Stop

# A change in a unit-free predictor that only a run to infinity explains, in one step.
_MOVING = 0.02
_MOST_SUSPECTS = 8
# Less curvature than this in a row means that its outcome is as good as certain.
_UNBENT = 1e-5


def with_runaways(setup: Setup, solution: Solution) -> Solution:
    """The solution as a boundary, if a coefficient of a discrete family has run off by steps too short to notice.

    Such a coefficient has next to no curvature for the size of its column, and the loss does not rise beyond it.
    """
    objective, curvature, likelihood = setup.objective, solution.curvature, setup.problem.likelihood
    applies = likelihood.family.domain.discrete and likelihood.unit_free[0] and 0 in setup.hypothesis.used
    if not applies or solution.stop is not Stop.CONVERGED or curvature is None:
        return solution
    span, sizes = setup.hypothesis.spans[0], setup.hypothesis.grams[setup.hypothesis.used[0]].diagonal()
    bends, step = np.abs(curvature.hessian.diagonal()[span]), np.zeros(len(solution.point))
    by_row = bends / (objective.weight * sizes)
    suspects = (by_row < max(_UNBENT, 0.01 * by_row.max(initial=0))).nonzero()[0]
    if not len(suspects):
        return solution
    for j in sorted(suspects, key=by_row.__getitem__)[:_MOST_SUSPECTS]:
        # From a true optimum, three standard errors would cost 4.5.
        trial = np.zeros_like(step)
        trial[j] = np.copysign(3 / math.sqrt(bends[j] or _UNBENT * sizes[j]), solution.point[j])
        if objective.evaluate(solution.point + trial, 0).value <= solution.value + rounding(objective, solution.value):
            step += trial
    return dataclasses.replace(solution, stop=Stop.BOUNDARY, step=step) if step.any() else solution


def boundaries(setup: Setup, solution: Solution, start: Array | None = None) -> tuple[Array, list[str]]:
    """The coefficients that have no standard error, and notes on why. Separation is an error."""
    undetermined = np.zeros(len(solution.point), dtype=bool)
    notes = []
    for k, span in setup.hypothesis.spans.items():
        step = receding_step(setup, solution) if k == 0 else None
        if solution.stop is Stop.BOUNDARY and setup.problem.likelihood.unit_free[k]:
            step = solution.step
        if step is not None and (moving := (movement := _run_off(setup, k, step, _MOVING)) > _MOVING).any():
            _refuse_separation(setup, k, movement, solution)
            undetermined[span] = moving
            # On a ridge the last step may point either way, but a long run from the start does not.
            moved = step if start is None else solution.point - start
            notes.append(_boundary_note(setup, k, moving, np.where(np.abs(moved) > RUN_OFF / 2, moved, step)))
    assert solution.curvature is not None
    flat = solution.curvature.flat()
    if notes:  # whatever only the rows at the boundary could inform has lost its information too
        errors = np.sqrt(solution.curvature.variances() * min(setup.objective.weight / setup.objective.rows, 1))
        for k, span in setup.hypothesis.spans.items():
            flat[span] |= setup.problem.likelihood.unit_free[k] & (_movement(setup, k, errors) > 300)
    elif flat.any():
        if flat.all():
            raise ConvergenceError(
                f"The {setup.problem.family.name} fit stopped where the data determine none of its coefficients. "
                "Either the parameters do the same job, so hold one at a number, or the loss there is lost in "
                "rounding, so give the family better start values.",
                last_iterate(setup, solution.point),
            )
        names = [
            f"{name} of {setup.problem.family.parameters[k].name}"
            for k in setup.hypothesis.spans
            for name in _names(setup, k)
        ]
        notes.append(
            f"The data do not determine {listed(np.array(names)[flat].tolist())}, which get no standard error."
        )
    return undetermined | flat, list(dict.fromkeys(notes))


def failure(setup: Setup, start: Array, solution: Solution) -> ConvergenceError:
    """The error for a solver that stopped short."""
    likelihood, moved = setup.problem.likelihood, solution.point - start
    parameters, last = likelihood.family.parameters, last_iterate(setup, solution.point)
    escaped = {}
    for k in likelihood.free:
        if likelihood.unit_free[k] and (far := (movement := _run_off(setup, k, moved, RUN_OFF)) > RUN_OFF).any():
            if likelihood.family.domain.discrete and solution.value < 1e-6 * setup.objective.weight:
                _refuse_separation(setup, k, movement, solution)
            escaped[parameters[k].name] = _limit(setup, k, far, moved)
    if escaped:
        return ConvergenceError(
            f"The likelihood is unbounded, or has no maximum within reach: {'; '.join(escaped.values())}. "
            "This happens when some rows are fitted exactly, as with tied responses or a level of one row. "
            f"Simplify the formula for {' or '.join(escaped)}, merge rare levels, or hold it at a number.",
            last,
        )
    if edges := [name for name in edge_parameters(likelihood.family) if name in last]:
        return ConvergenceError(
            f"The {likelihood.family.name} fit did not converge. An end of its support moves with {listed(edges)}, and "
            "the likelihood may be highest with that end on a row, where it has no slope to follow. Hold the threshold "
            "or the shape at a number, or choose a family whose support is fixed.",
            last,
        )
    chosen = [k for k in likelihood.free if likelihood.link_names[k] != parameters[k].link]
    leaves = [parameters[k].name for k in chosen if likelihood.feasible.has(likelihood.predictors[k])]
    remedy = (
        f"The link lets {' and '.join(leaves)} leave its range, and the best fit may lie on that edge. "
        "Use the default link."
        if leaves
        else "Try fewer terms, a family with fewer parameters, or a shape parameter held at a number."
    )
    return ConvergenceError(f"The {likelihood.family.name} fit did not converge. {solution.stop.value} {remedy}", last)


def last_iterate(setup: Setup, point: Array) -> dict[str, dict[str, float]]:
    predictors, parameters = setup.predictors(point), setup.problem.family.parameters
    return {
        parameters[k].name: dict(zip(predictors.names(k), predictors.coefficients(k).tolist(), strict=True))
        for k in predictors.spans
    }


def _names(setup: Setup, k: int, of_terms: bool = False) -> list[str]:
    slot = setup.hypothesis.used[k]
    encoder = setup.problem.encoders[slot]
    return [(encoder.terms if of_terms else encoder.names)[j] for j in setup.bases[slot].kept]


def _movement(setup: Setup, k: int, change: Array) -> Array:
    """How far each coefficient's change moves predictor k: by itself for a marker, by its spread otherwise."""
    gram = setup.hypothesis.grams[setup.hypothesis.used[k]]
    if not len(gram):
        return np.zeros(0)
    has_intercept = _names(setup, k)[0] == "Intercept"
    spread = np.sqrt(np.abs(gram.diagonal() - has_intercept * _means(gram) ** 2))
    return np.abs(change[setup.hypothesis.spans[k]]) * np.where(_is_marker(setup, k), 1, spread)


def _means(gram: Array) -> Array:
    """The first line of a dense or sparse Gram matrix: with an intercept, the mean of each column."""
    return gram @ np.eye(1, len(gram))[0]


def _run_off(setup: Setup, k: int, step: Array, least: float) -> Array:
    """`_movement` towards infinity. A column that is mostly zero may exceed `least` by the row that it moves most."""
    movement = _movement(setup, k, step)
    if k == 0 and isinstance(setup.hypothesis, Curved):  # which has no columns
        return movement
    sizeable = max(least, 0.3 * movement.max(initial=0))
    may_hide = ~_is_marker(setup, k) & (movement <= least) & (movement * math.sqrt(setup.objective.rows) > sizeable)
    for j in sorted(np.flatnonzero(may_hide), key=lambda j: -movement[j])[:_MOST_SUSPECTS]:
        alone = np.where(np.arange(len(movement)) == j, step[setup.hypothesis.spans[k]], 0)
        ends = setup.objective.batches.total(functools.partial(_ends, setup.hypothesis.used[k], alone))
        if np.ptp(ends) > sizeable:
            movement[j] = np.ptp(ends)
    return movement


def _ends(slot: int, coefficients: Array, batch: Batch) -> list[float]:
    values = batch.designs[slot] @ coefficients
    return [values.min(), values.max()] if batch.rows else []


def _is_marker(setup: Setup, k: int) -> Array:
    """The columns that mark a group of rows: levels, and numeric columns that hold only 0 and 1."""
    slot = setup.hypothesis.used[k]
    gram, is_level = setup.hypothesis.grams[slot], setup.hypothesis.is_level[slot]
    if not len(gram):
        return is_level
    return is_level | (is_level[0] & np.isclose(gram.diagonal(), _means(gram), rtol=1e-12, atol=0))


def _refuse_separation(setup: Setup, k: int, movement: Array, solution: Solution) -> None:
    family = setup.problem.family
    if family.parameters[k].option != family.parameters[0].option:
        return
    is_level = setup.hypothesis.is_level[setup.hypothesis.used[k]]
    # A 0/1 column whose ones share an outcome is a level in all but name, unless it settles every row.
    harmless = is_level if solution.value < 1e-6 * setup.objective.weight else _is_marker(setup, k)
    numeric = np.where(harmless, 0, movement)
    if numeric.max() <= max(_MOVING, 1e-3 * movement.max()):
        return
    terms = _names(setup, k, of_terms=True)
    guilty = dict.fromkeys(terms[j] for j in np.argsort(-numeric) if numeric[j] > 0.1 * numeric.max())
    raise SeparationError(
        f"Separation: {listed(guilty)} can predict {listed(setup.problem.inputs.labels)} perfectly for some or all "
        "rows, so no finite estimate exists. Leave that column out, or gather rows where the outcomes overlap."
        + (" With penalty='firth' the estimates stay finite." if has_firth(family) else ""),
        last_iterate(setup, solution.point),
    )


def _limit(setup: Setup, k: int, moving: Array, direction: Array) -> str:
    """Words for where parameter k is heading, and in which rows."""
    name, link = setup.problem.family.parameters[k].name, setup.problem.likelihood.links[k]
    names, terms = _names(setup, k), _names(setup, k, of_terms=True)
    columns = [names[j] for j in np.flatnonzero(moving) if names[j] != "Intercept"]
    if not columns:
        end = float(link.to_parameter(np.copysign(np.inf, direction[setup.hypothesis.spans[k]][0])))
        return f"{name} goes to {end:g}".replace("inf", "infinity")
    involved = dict.fromkeys(terms[j] for j in np.flatnonzero(moving) if names[j] != "Intercept")
    if (
        moving[0]
        and names[0] == "Intercept"
        and len(involved) == 1
        and setup.hypothesis.is_level[setup.hypothesis.used[k]][moving].all()
    ):
        return f"{name} goes to the end of its range in the reference level of {listed(involved)}"
    return f"{name} goes to the end of its range for {listed(columns)}"


def _boundary_note(setup: Setup, k: int, moving: Array, direction: Array) -> str:
    family = setup.problem.family
    one_outcome = family.domain.discrete and family.parameters[k].option == family.parameters[0].option
    cause = "those rows have one outcome only, or lack a class" if one_outcome else "a simpler family does as well"
    if family.predictive is not family and k == 0 and not one_outcome:
        cause = "those rows are all censored on one side"
    return (
        f"At the optimum {_limit(setup, k, moving, direction)}: {cause}. "
        "The fit is that limit, and the coefficients that reach it have no standard error."
    )


def has_firth(family: Family) -> bool:
    """Whether Firth's penalty applies: to classes, and to counts whose score is linear in the count."""
    linear_score = family.name in ("binomial", "poisson", "geometric") and family.predictive is family
    return linear_score or family.support in ("binary", "classes")
