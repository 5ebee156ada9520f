"""Start values for several responses, from a regression of each. For the Gaussian they are usually the optimum."""

from __future__ import annotations

import functools

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError
from lossmith.families.catalogue.multivariate import Dirichlet, MultivariateGaussian
from lossmith.model.least_squares import Target, regress, regress_jointly
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.problem import Batch

# A residual this much smaller than what it was left from is rounding error.
_ROUNDING = 1e-13


def joint_start(objective: LikelihoodObjective) -> Array:
    family, hypothesis = objective.loss.likelihood.family, objective.loss.hypothesis
    first = [k for k, p in enumerate(family.parameters) if p.option == "mu"]
    targets: list[Target] = [functools.partial(_linked_response, objective, k) for k in first]
    point, slots = np.zeros(objective.size), {hypothesis.slots[k] for k in first}
    is_plain = isinstance(family, Dirichlet) or {objective.loss.likelihood.link_names[k] for k in first} == {"identity"}
    found = None
    if is_plain and len(slots) == 1 and 0 in hypothesis.used:
        found = regress_jointly(objective, hypothesis.used[0], lambda batch: [target(batch) for target in targets])
    if found:
        point[: found[0].size], root = found[0].ravel(), found[2]
    else:
        for k, target in zip(first, targets, strict=True):
            if k in hypothesis.used:
                point[hypothesis.spans[k]] = regress(objective, hypothesis.used[k], target).point
        # The triangle of a QR factorisation keeps digits that the covariance itself would square away.
        triangles = objective.batches.total(functools.partial(_triangle, objective, point, targets))
        root = _upper(np.vstack([np.zeros((len(first), len(first))), *triangles])).T / np.sqrt(objective.weight)
    if isinstance(family, MultivariateGaussian):
        _refuse_exact_relation(objective, family, root)
        values = list(np.concatenate(family.from_root(root)))
    else:
        # The log of a ratio of shares with means near 1 / n has a variance near 2 n / precision.
        values = [np.clip(1 + 2 * len(family.responses) * len(root) / (root**2).sum(), 1.5, 1e12) ** -0.5]
    for k, value in enumerate(values, len(first)):
        if k in hypothesis.used:
            level = float(objective.loss.likelihood.links[k].to_predictor(value))
            point[hypothesis.spans[k]] = level * _ones(objective, hypothesis.used[k])
    return point


def _upper(matrix: Array) -> Array:
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def _ones(objective: LikelihoodObjective, slot: int) -> Array:
    design = objective.batches.first.designs[slot]
    return np.ones(design.size) if design.is_constant else regress(objective, slot, lambda b: np.ones(b.rows)).point


def _linked_response(objective: LikelihoodObjective, k: int, batch: Batch) -> Array:
    likelihood = objective.loss.likelihood
    values = batch.data[k + 1] / batch.data[0] if isinstance(likelihood.family, Dirichlet) else batch.data[k]
    if likelihood.link_names[k] == "identity":
        return values
    return np.nan_to_num(likelihood.links[k].to_predictor(values), posinf=0, neginf=0)


def _triangle(objective: LikelihoodObjective, point: Array, targets: list[Target], batch: Batch) -> list[Array]:
    loss, columns = objective.loss, []
    for k, target in enumerate(targets):
        slot = loss.hypothesis.slots[k]
        fitted = loss.held[k] if slot is None else batch.designs[slot] @ point[loss.hypothesis.spans[k]]
        if isinstance(loss.likelihood.family, Dirichlet) or loss.likelihood.link_names[k] == "identity":
            columns.append(target(batch) - fitted)
        else:
            columns.append(batch.data[k] - loss.likelihood.links[k].to_parameter(fitted))
    residuals = np.array(columns) if batch.weights is None else np.array(columns) * np.sqrt(batch.weights)
    return [_upper(residuals.T)]


def _refuse_exact_relation(objective: LikelihoodObjective, family: MultivariateGaussian, root: Array) -> None:
    for j, label in enumerate(family.outcomes):
        size = np.abs(objective.batches.first.data[j][:1_000]).max()
        if not abs(root[j, j]) > _ROUNDING * size:
            raise ConvergenceError(
                f"The response {label!r} is an exact linear function of the predictors and the responses before it, "
                "so the covariance is singular and the likelihood unbounded. Leave it out or, for shares of a "
                "whole, use the dirichlet family."
            )
