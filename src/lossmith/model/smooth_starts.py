"""Where the search for a model with smooths begins."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from lossmith.arrays import Array
from lossmith.families.mixture import Mixture
from lossmith.families.modifiers import underlying
from lossmith.hypotheses.conditioning import Basis
from lossmith.hypotheses.linear import Linear
from lossmith.hypotheses.smooths import Smooth
from lossmith.model.mixture_fitting import fit_mixture
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.setup import Setup, in_bases, mean_gram
from lossmith.model.smooth_setup import SmoothSetup
from lossmith.model.starts import start_values

# The shapes of each curve that a mixture's restarts are given, smoothest first.
_SHAPES = 4


def smooth_start(setup: SmoothSetup) -> Array:
    """Flat curves or, for a mixture, the best of its restarts with coarse curves and no priors."""
    start = np.zeros(len(setup.owners))
    if isinstance(underlying(setup.whole.problem.family), Mixture):
        coarse, places = _coarse(setup)
        start[places] = fit_mixture(coarse).require_training("A start").point
    else:
        start[setup.plain_places] = start_values(setup.plain.pilot)
    return start


def _coarse(setup: SmoothSetup) -> tuple[Setup, Array]:
    """A plain setup in the plain columns and the smoothest shapes, and their places among the solver's coefficients."""
    problem, places, by_slot = setup.whole.problem, [], {}
    for k, slot in setup.hypothesis.used.items():
        curves = [piece for piece in setup.pieces if piece.predictor == k and isinstance(piece.feature, Smooth)]
        chosen = [np.sort(np.argsort(piece.roughness.sum(axis=0))[:_SHAPES]) for piece in curves]
        plain = setup.plain_places[setup.plain.hypothesis.spans[k]]
        places.append(np.concatenate([plain, *(p.mixed.start + own for p, own in zip(curves, chosen, strict=True))]))
        picked = np.eye(setup.objective.mixing.shape[1])[:, places[-1]]
        combinations = setup.whole.bases[slot].expand(setup.objective.mixing[setup.hypothesis.spans[k]] @ picked)
        named = (p.columns.start + own for p, own in zip(curves, chosen, strict=True))
        kept = np.concatenate([setup.plain.bases[slot].kept, *named])
        by_slot[slot] = Basis(len(combinations), kept, np.arange(len(kept)), combinations)
    bases, loss = tuple(by_slot[slot] for slot in sorted(by_slot)), setup.plain.objective.loss
    batches = problem.batches.map(functools.partial(in_bases, bases))
    grams = tuple(mean_gram(batches, j, loss.compiled, Basis.unchanged(len(b.kept))) for j, b in enumerate(bases))
    is_level = tuple(encoder.is_level[basis.kept] for encoder, basis in zip(problem.encoders, bases, strict=True))
    hypothesis = Linear(problem.slots, grams, is_level)
    objective = LikelihoodObjective(dataclasses.replace(loss, hypothesis=hypothesis), batches)
    return Setup(problem, bases, objective, objective, np.zeros(objective.size), ()), np.concatenate(places)
