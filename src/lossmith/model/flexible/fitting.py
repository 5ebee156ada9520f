"""The choice between a network, a user's function and trees."""

from __future__ import annotations

import numpy as np

from lossmith.hypotheses.flexible.settings import MLP, Boosting, hypothesis_named
from lossmith.model.fitted import Model
from lossmith.model.flexible.setup import set_up_flexible
from lossmith.model.flexible.trees import fit_boosting
from lossmith.model.problem import Problem


def fit_flexible(problem: Problem) -> Model:
    settings = hypothesis_named(problem.recipe.methods["hypothesis"])
    flexible, random = set_up_flexible(problem), np.random.default_rng(problem.recipe.methods.get("seed", 0))
    if isinstance(settings, Boosting):
        return fit_boosting(flexible, settings, random)
    from lossmith.model.flexible import networks as network_fitting  # imports JAX

    if isinstance(settings, MLP):
        return network_fitting.fit_network(flexible, settings, random)
    return network_fitting.fit_function(flexible, settings, random)
