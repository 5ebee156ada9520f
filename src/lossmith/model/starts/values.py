"""Start values for any family."""

from __future__ import annotations

from lossmith.arrays import Array
from lossmith.families.modifiers.mixture import Mixture
from lossmith.families.modifiers.recorded import underlying
from lossmith.model.mixtures.search import mixture_start
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.starts.single import single_start


def start_values(objective: LikelihoodObjective) -> Array:
    """Coefficients from which to minimise. The objective may be on a sample."""
    is_mixture = isinstance(underlying(objective.loss.likelihood.family), Mixture)
    return mixture_start(objective) if is_mixture else single_start(objective)
