"""What a fit under a Gaussian prior keeps for its sandwich."""

from __future__ import annotations

from dataclasses import dataclass

from lossmith.arrays import Array
from lossmith.model.fitted import Training


@dataclass(frozen=True, eq=False)
class Shrunk(Training):
    """With B the Bayesian covariance and S the prior's precision, `prior_share` is B S B.

    It allows for the bias of shrinkage, which the scores know nothing of.
    """

    prior_share: Array
    weight: float = 1.0
