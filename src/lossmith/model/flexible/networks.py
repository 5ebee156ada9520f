"""Networks, and users' JAX functions, as hypotheses."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.hypotheses.flexible.learned import Function, Learner, Network, forward
from lossmith.hypotheses.flexible.settings import MLP, JaxFunction
from lossmith.model.fitted import Model
from lossmith.model.flexible.held_out import best_levels, hold_out, holders
from lossmith.model.flexible.setup import Flexible, mixed
from lossmith.model.flexible.training import jax, jnp, train

# A level that is found from this many rows is as much noise as signal.
_HALF_TRUSTED_ROWS = 25
_LONGEST_MOVE = 1.0


@dataclasses.dataclass(frozen=True)
class _NetworkOutputs:
    """It is equal for fits of the same kind, which can then share their compiled code."""

    predictors: tuple[tuple[int, ...], ...]  # of each design
    is_first: tuple[bool, ...]

    def __call__(self, networks: Any, xs: list[Any], freed: Any) -> dict[int, Any]:
        lines: dict[int, Any] = {}
        for layers, x, own in zip(networks, xs, self.predictors, strict=True):
            values = forward(layers, x, jnp) * (np.take(self.is_first, own) | freed) + layers[-1][1]
            lines |= {k: values[:, place] for place, k in enumerate(own)}
        return lines


def fit_network(flexible: Flexible, settings: MLP, random: np.random.Generator) -> Model:
    if settings.ensemble > 1:
        mixed(flexible.problem.family, settings.ensemble)  # refuses, before any work, what cannot be mixed
    designs, matrices = zip(*map(flexible.scaled, range(len(flexible.outputs))), strict=True)
    shapes = [
        [x.shape[1], *(settings.hidden if x.shape[1] else ()), len(own)]
        for x, own in zip(matrices, flexible.outputs, strict=True)
    ]
    starts = [[_layers(widths, random) for widths in shapes] for _ in range(settings.ensemble)]
    outputs = _NetworkOutputs(tuple(map(tuple, flexible.outputs)), tuple(flexible.is_first.tolist()))
    held = hold_out(flexible, matrices, settings.ensemble, settings.validation, random, 2 if flexible.further else 1)
    trained, history, notes = train(flexible, settings, outputs, starts, matrices, held, random)
    members = [[Network(*zip(*layers, strict=True)) for layers in networks] for networks in trained]
    if settings.validation and flexible.further:
        flexible = _levelled(flexible, members, matrices, held)
    about = f"a network with hidden layers of {', '.join(map(str, settings.hidden)) or 'none'}"
    about += f", in an ensemble of {settings.ensemble}" if settings.ensemble > 1 else ""
    return flexible.model(flexible.predictors(designs, members, about), history, notes)


def _levelled(flexible: Flexible, members: list[list[Network]], matrices: Sequence[Array], held: Array) -> Flexible:
    """With the further parameters' levels moved to suit the rows that were held out.

    A spread is learned from training rows, under weights that jitter, and for one member alone. So in an ensemble of
    m, a row is held out by two members, and the best levels for one and for two are continued along a line in 1 / m.
    """
    is_held, outputs = np.asarray(held.any(axis=0)), np.zeros((2, *flexible.base.shape))
    for unseen, holder in zip(outputs, holders(held), strict=True):
        for member, networks in enumerate(members):
            rows = np.flatnonzero(is_held & (holder == member))
            for network, x, own in zip(networks, matrices, flexible.outputs, strict=True):
                unseen[np.array(own)[:, None], rows] = network(x[rows], len(rows)).T
    alone = np.mean([best_levels(flexible, is_held, unseen) for unseen in outputs], axis=0)
    paired = best_levels(flexible, is_held, *outputs)
    moves = np.clip(paired + (1 - 2 / len(members)) * (paired - alone), -_LONGEST_MOVE, _LONGEST_MOVE)
    trust = is_held.sum() / (is_held.sum() + _HALF_TRUSTED_ROWS)
    return dataclasses.replace(flexible, start=flexible.start + flexible.units * trust * moves)


def _layers(widths: list[int], random: np.random.Generator) -> list[tuple[Array, Array]]:
    """The last layer is zero, so that training starts at the constant model."""
    layers = [
        (random.normal(size=(a, b)) * math.sqrt(2 / max(a, 1)), random.uniform(-1, 1, b))
        for a, b in itertools.pairwise(widths)
    ]
    layers[-1] = (0 * layers[-1][0], 0 * layers[-1][1])
    return [(weights.astype(np.float32), biases.astype(np.float32)) for weights, biases in layers]


def fit_function(flexible: Flexible, settings: JaxFunction, random: np.random.Generator) -> Model:
    designs, matrices = zip(*(flexible.scaled(slot, False) for slot in range(len(flexible.outputs))), strict=True)
    if any(x.shape[1] for x in matrices[1:]):
        raise InputError("A JaxFunction sees one set of columns. Give further parameters the main formula, or none.")
    own = flexible.outputs[0]
    is_own = np.isin(np.arange(len(flexible.start)), own)  # these are the function's outputs as they stand
    flexible = dataclasses.replace(
        flexible, start=np.where(is_own, 0, flexible.start), units=np.where(is_own, 1, flexible.units)
    )

    def outputs(weights: Any, xs: list[Any], _: Any) -> Any:
        values = jnp.asarray(settings.function(weights[0], xs[0]))
        if values.shape != (len(xs[0]), len(own)) and (len(own) > 1 or values.shape != (len(xs[0]),)):
            raise InputError(
                f"For {len(xs[0])} rows the function must give {len(own)} column(s), not shape {values.shape}."
            )
        lines = dict(zip(own, values.reshape(len(xs[0]), -1).T, strict=True))
        for constants, others in zip(weights[1:], flexible.outputs[1:], strict=True):
            lines |= dict(zip(others, constants, strict=True))
        return lines

    start = [settings.start, *(np.zeros(len(others)) for others in flexible.outputs[1:])]
    start = jax.tree.map(lambda part: np.asarray(part, float), start)
    held = hold_out(flexible, matrices, 1, settings.validation, random)
    ((first, *rest),), history, notes = train(flexible, settings, outputs, [start], matrices, held, random)
    learners: list[Learner] = [Function(settings.function, first)]
    learners += [Network((np.zeros((0, len(constants))),), (constants,)) for constants in rest]
    return flexible.model(flexible.predictors(designs, [learners], "your own function"), history, notes)
