"""Where the search for a model with smooths begins."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from lossmith.arrays import Array
from lossmith.families.modifiers.mixture import Mixture
from lossmith.families.modifiers.recorded import underlying
from lossmith.hypotheses.designs.conditioning import Basis
from lossmith.hypotheses.linear import Linear
from lossmith.hypotheses.smooths import Smooth
from lossmith.model.assembly import has_constant_gaussian_noise
from lossmith.model.mixtures.fitting import fit_mixture
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.problem import Batch
from lossmith.model.setup import Setup, in_bases, mean_gram
from lossmith.model.smooths.setup import SmoothSetup
from lossmith.model.starts.values import start_values
from lossmith.tables.batches import Batches

# The shapes of each curve that a start may use, smoothest first, and the rows that each coefficient then needs.
_SHAPES, _ROWS_PER_COEFFICIENT, _SAMPLE_ROWS = 5, 8, 3_000


def smooth_start(setup: SmoothSetup) -> Array:
    """The start that a plain fit would take with coarse curves, unless flat ones do better.

    From flat curves, a family with shape parameters can explain the trend as skew and never recover.
    """
    problem, (flat, curved) = setup.whole.problem, np.zeros((2, len(setup.owners)))
    if isinstance(underlying(problem.family), Mixture):
        coarse, places = _coarse(setup, problem.batches)
        curved[places] = fit_mixture(coarse).require_training("A start").point
        return curved
    flat[setup.plain_places] = start_values(setup.plain.pilot)
    if len(problem.likelihood.free) == 1 or has_constant_gaussian_noise(setup.whole) or problem.family.domain.discrete:
        return flat
    coarse, places = _coarse(setup, problem.batches.sample(max(_SAMPLE_ROWS, 50 * len(setup.plain_places))))
    if coarse.objective.rows < _ROWS_PER_COEFFICIENT * np.count_nonzero(setup.leading[places]):
        return flat
    curved[places] = start_values(coarse.objective)
    if not np.isfinite(flat_loss := setup.objective.evaluate(flat, 0).value):  # in a far row that the sample missed
        flat[setup.plain_places] = start_values(setup.plain.objective)
        flat_loss = setup.objective.evaluate(flat, 0).value
    return curved if setup.objective.evaluate(curved, 0).value < flat_loss else flat


def _coarse(setup: SmoothSetup, rows: Batches[Batch]) -> tuple[Setup, Array]:
    """A plain setup in the plain columns and the smoothest shapes, and their places among the solver's coefficients."""
    problem, places, by_slot = setup.whole.problem, [], {}
    for k, slot in setup.hypothesis.used.items():
        curves = [piece for piece in setup.pieces if piece.predictor == k and isinstance(piece.feature, Smooth)]
        chosen = [
            np.sort(np.argsort(piece.roughness.sum(axis=0))[: _SHAPES * len(piece.roughness)]) for piece in curves
        ]
        plain = setup.plain_places[setup.plain.hypothesis.spans[k]]
        places.append(np.concatenate([plain, *(p.mixed.start + own for p, own in zip(curves, chosen, strict=True))]))
        picked = np.eye(setup.objective.mixing.shape[1])[:, places[-1]]
        combinations = setup.whole.bases[slot].expand(setup.objective.mixing[setup.hypothesis.spans[k]] @ picked)
        named = (p.columns.start + own for p, own in zip(curves, chosen, strict=True))
        kept = np.concatenate([setup.plain.bases[slot].kept, *named])
        by_slot[slot] = Basis(len(combinations), kept, np.arange(len(kept)), combinations)
    bases, loss = tuple(by_slot[slot] for slot in sorted(by_slot)), setup.plain.objective.loss
    batches = rows.map(functools.partial(in_bases, bases))
    grams = tuple(mean_gram(batches, j, loss.compiled, Basis.unchanged(len(b.kept))) for j, b in enumerate(bases))
    is_level = tuple(encoder.is_level[basis.kept] for encoder, basis in zip(problem.encoders, bases, strict=True))
    hypothesis = Linear(problem.slots, grams, is_level)
    objective = LikelihoodObjective(dataclasses.replace(loss, hypothesis=hypothesis), batches)
    return Setup(problem, bases, objective, objective, np.zeros(objective.size), ()), np.concatenate(places)
