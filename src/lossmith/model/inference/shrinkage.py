"""What a fit under a Gaussian prior keeps for its sandwich, and the scores of one that has group effects."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lossmith.arrays import Array
from lossmith.hypotheses.additive import AdditivePredictors, GroupTerm
from lossmith.hypotheses.designs.design import CHUNK_CELLS
from lossmith.model.fitted import Model, Training
from lossmith.model.inference.propagation import Jacobians
from lossmith.threads import chunks


@dataclass(frozen=True, eq=False)
class Shrunk(Training):
    """With B the Bayesian covariance and S the prior's precision, `prior_share` is B S B.

    It allows for the bias of shrinkage, which the scores know nothing of. The rows' loss counted `weight` times in B.
    """

    prior_share: Array
    weight: float = 1.0


def own_coordinates(model: Model) -> int:
    """How many of the covariance's last coordinates stand for what is each group's own, which no sandwich changes."""
    terms = model.predictors.terms if isinstance(model.predictors, AdditivePredictors) else ()
    return sum(1 + (term.loadings is not None) for term in terms if isinstance(term, GroupTerm))


def row_scores(jacobians: Jacobians, scores: dict[int, Array], size: int) -> Iterator[tuple[slice, Array]]:
    """The rows' scores in `size` coordinates, a few rows at a time, as slopes that are made on demand need."""
    for rows in chunks(slice(0, len(next(iter(scores.values())))), max(CHUNK_CELLS // size, 64)):
        found = np.zeros((rows.stop - rows.start, size))
        for k, (span, design) in jacobians.items():
            found[:, span] += scores[k][rows, None] * design.take(np.arange(rows.start, rows.stop)).dense()
        yield rows, found
