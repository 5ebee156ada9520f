"""Firth's penalty: half the log-determinant of the Fisher information, added to the log-likelihood.

It is Jeffreys' prior. Estimates stay finite under separation and, with the canonical link, lose their leading bias.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError, InputError
from lossmith.hypotheses.designs.design import CHUNK_CELLS
from lossmith.kernels.kernel import MAX_CHUNK_ROWS, kernel_for
from lossmith.model import diagnosis
from lossmith.model.assembly import assemble
from lossmith.model.distribution import Distribution
from lossmith.model.fitted import Model, Uncertainty
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.model.problem import Batch
from lossmith.model.setup import Setup
from lossmith.model.starts.values import start_values
from lossmith.solvers import newton
from lossmith.solvers.curvature import Curvature
from lossmith.solvers.objective import Evaluation
from lossmith.threads import chunks

# The step of the differences in the predictors, all of which are free of units.
_STEP = 1e-4
# The Hessian's last term costs rows times coefficients cubed. Beyond this it is small enough to do without.
_EXACT_WORK = 2e9


def fit_firth(setup: Setup) -> Model:
    family, likelihood = setup.problem.family, setup.problem.likelihood
    if not diagnosis.has_firth(family):
        raise InputError(
            f"Firth's penalty is for the bernoulli, binomial, categorical, ordinal, poisson and geometric families, "
            f"uncensored, and not for {family.name}. A ridge also keeps estimates finite."
        )
    if any(encoder.penalised for encoder in setup.problem.encoders):
        raise InputError("Firth's penalty does not go with smooths or group effects, which have their own.")
    if not all(likelihood.unit_free[k] for k in likelihood.free):
        raise InputError(f"Firth's penalty does not go with the {likelihood.link_names[0]} link. Use the default.")
    objective = Jeffreys(setup.objective)
    found = newton.minimise(objective, start_values(setup.pilot), rough=True)
    if not found.succeeded:
        message = f"The {family.name} fit with Firth's penalty did not converge. {found.stop.value} Try fewer terms."
        raise ConvergenceError(message, diagnosis.last_iterate(setup, found.point))
    covariance = Curvature(objective.information(found.point)).inverse()
    uncertainty = Uncertainty(covariance, np.zeros(len(covariance), bool), "Fisher information, with Firth's penalty")
    return assemble(setup, found.point, [setup.objective.evaluate(found.point, 0).value], uncertainty)


class Jeffreys:
    """An objective less half the log-determinant of its Fisher information."""

    def __init__(self, objective: LikelihoodObjective) -> None:
        self.objective, self.fisher = objective, _Fisher(objective.loss)
        self.rows, self.weight, self.reach, self.drift = (
            objective.rows,
            objective.weight,
            objective.reach,
            objective.drift,
        )

    def information(self, point: Array) -> Array:
        return self.objective.batches.total(functools.partial(self.fisher.information, point))

    def evaluate(self, point: Array, order: int) -> Evaluation:
        plain, information = self.objective.evaluate(point, order), self.information(point)
        if not (np.isfinite(information).all() and (curvature := Curvature(information)).is_definite):
            return Evaluation(np.inf, plain.gradient, plain.hessian)
        value = plain.value - np.linalg.slogdet(information)[1] / 2
        if order == 0:
            return Evaluation(value, plain.gradient, plain.hessian)
        inverse = curvature.inverse()
        exact = order == 2 and self.rows * len(self.fisher.spans) * self.fisher.size**3 <= _EXACT_WORK
        gradient, hessian, slopes = self.objective.batches.total(
            functools.partial(self.fisher.traces, point, inverse, exact)
        )
        if exact:
            products = inverse @ slopes
            hessian -= np.tensordot(products, products, axes=((1, 2), (2, 1)))
        return Evaluation(
            value, plain.gradient - gradient / 2, plain.hessian - exact * hessian / 2 if order == 2 else plain.hessian
        )


class _Fisher:
    """The Fisher information of one batch. It holds no rows, so it is small enough to send to them."""

    def __init__(self, loss: RowLoss) -> None:
        self.loss, self.likelihood = loss, loss.likelihood
        self.spans, self.size = list(loss.hypothesis.spans.values()), loss.hypothesis.size

    def information(self, point: Array, batch: Batch) -> Array:
        total = np.zeros((self.size, self.size))
        for part, designs, predictors in self._chunks(point, batch):
            total += self._crossed(designs, self._by_row(part, predictors, {}))
        return total

    def traces(self, point: Array, inverse: Array, exact: bool, batch: Batch) -> tuple[Array, Array, Array]:
        """The first and second derivatives of trace(inverse @ information), and the information's own slopes."""
        count, size = len(self.spans), self.size
        gradient, hessian, slopes = np.zeros(size), np.zeros((size, size)), np.zeros((size * exact, size, size))
        for part, designs, predictors in self._chunks(point, batch):
            sides = list(zip(designs, self.spans, strict=True))
            shared = np.array([[np.einsum("ij,ij->i", x @ inverse[s, t], z) for z, t in sides] for x, s in sides])
            at = functools.partial(self._by_row, part, predictors)
            for c, (x, span) in enumerate(sides):
                slope = (at({c: _STEP}) - at({c: -_STEP})) / (2 * _STEP)
                gradient[span] += (shared * slope).sum(axis=(0, 1)) @ x
                for j in range(x.shape[1] * exact):
                    slopes[span.start + j] += self._crossed(designs, slope * x[:, j])
            if exact:
                second = np.empty_like(shared)
                for a, b in itertools.combinations_with_replacement(range(count), 2):
                    corners = (
                        i * j * at({a: (i + j) * 10 * _STEP} if a == b else {a: i * 10 * _STEP, b: j * 10 * _STEP})
                        for i, j in itertools.product((1, -1), repeat=2)
                    )
                    second[a, b] = second[b, a] = (shared * sum(corners)).sum(axis=(0, 1)) / (20 * _STEP) ** 2
                hessian += self._crossed(designs, second)
        return gradient, hessian, slopes

    def _chunks(self, point: Array, batch: Batch) -> Iterator[tuple[Batch, list[Array], list[Array]]]:
        """Some rows at a time, with the dense design of each free predictor and the values of all predictors."""
        loss = self.loss
        size = min(max(CHUNK_CELLS // (self.size + len(self.spans) ** 2), 256), MAX_CHUNK_ROWS)
        for rows in chunks(slice(0, batch.rows), size):
            part = batch.take(np.arange(rows.start, rows.stop))
            dense = [design.dense() for design in part.designs]
            designs = {k: dense[slot] for k, slot in loss.hypothesis.used.items()}
            predictors = [
                designs[k] @ point[loss.hypothesis.spans[k]] if held is None else np.full(part.rows, held)
                for k, held in enumerate(loss.held)
            ]
            predictors[0] += 0 if part.offset is None else part.offset
            yield part, list(designs.values()), predictors

    def _crossed(self, designs: Sequence[Array], by_row: Array) -> Array:
        return np.block(
            [[x.T @ (by_row[a, b, :, None] * z) for b, z in enumerate(designs)] for a, x in enumerate(designs)]
        )

    def _by_row(self, batch: Batch, predictors: Sequence[Array], moves: Mapping[int, float]) -> Array:
        """Each row's weighted information on each pair of free predictors, after some have been moved."""
        likelihood, family = self.likelihood, self.likelihood.family
        kernel = kernel_for(likelihood, (False,) * len(predictors), 1, False)
        sheet = kernel.sheet(batch.rows)
        sheet.data[:], sheet.predictors[:] = batch.data, predictors
        for c, move in moves.items():
            sheet.predictors[likelihood.free[c]] += move

        def scores(y: float) -> Array:
            sheet.data[0] = y
            kernel.run(sheet, batch.rows)
            return sheet.gradient.copy()

        with np.errstate(all="ignore"):
            if family.support in ("binary", "classes"):
                information = np.zeros((len(self.spans), len(self.spans), batch.rows))
                for y in range(len(getattr(family, "classes", (0, 1)))):
                    score, probability = scores(y), np.exp(-sheet.loss)
                    information += np.where(probability > 0, probability * score * score[:, None], 0)
            else:  # the score is linear in the count
                variance = Distribution(likelihood, tuple(sheet.predictors), batch.data[1:], batch.rows).variance()
                information = np.where(variance > 0, variance * (scores(1) - scores(0)) ** 2, 0)[None]
        return information if batch.weights is None else information * batch.weights
