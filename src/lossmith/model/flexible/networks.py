"""Training networks, or a user's function, with JAX and Optax. A whole epoch of a whole ensemble is one compiled call.

Trained jointly from the start, a variance can grow to cover a signal that the mean has yet to learn, and then starve
those rows of gradient. So the further parameters stay constant until the first has stopped improving.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError, InputError
from lossmith.extras import require
from lossmith.families.nll import row_losses
from lossmith.hypotheses.flexible.learned import Function, Learner, Network, forward
from lossmith.hypotheses.flexible.settings import MLP, JaxFunction
from lossmith.model.fitted import Model
from lossmith.model.flexible.setup import Flexible, mixed
from lossmith.model.progress import report
from lossmith.solvers.history import History

jax, optax = (require(module, "neural", "A neural network") for module in ("jax", "optax"))
jnp = jax.numpy

# Budgets in steps, from which those in epochs follow.
_STEPS, _PATIENCE_STEPS, _AVERAGED_STEPS = 40_000, 1_500, 100
_LEAST_EPOCHS, _LEAST_PATIENCE = 100, 5
# A held-out loss has to fall by this much a row to count as progress.
_PROGRESS = 1e-4

# From weights, a matrix per design, and how far the further parameters may vary (0 or 1), to a line per predictor.
Outputs = Callable[[Any, list[Any], Any], Any]


def fit_network(flexible: Flexible, settings: MLP, random: np.random.Generator) -> Model:
    if settings.ensemble > 1:
        mixed(flexible.problem.family, settings.ensemble)  # refuses, before any work, what cannot be mixed
    designs, matrices = zip(*map(flexible.scaled, range(len(flexible.outputs))), strict=True)
    weights = [
        _layers([x.shape[1], *(settings.hidden if x.shape[1] else ()), len(own)], settings.ensemble, random)
        for x, own in zip(matrices, flexible.outputs, strict=True)
    ]

    def outputs(networks: Any, xs: list[Any], freed: Any) -> Any:
        lines: dict[int, Any] = {}
        for layers, x, own in zip(networks, xs, flexible.outputs, strict=True):
            values = forward(layers, x, jnp) * jnp.maximum(flexible.is_first[own], freed) + layers[-1][1]
            lines |= {k: values[:, place] for place, k in enumerate(own)}
        return {k: flexible.start[k] + flexible.units[k] * line.astype(float) for k, line in lines.items()}

    optimiser = optax.adamw(settings.learning_rate, weight_decay=settings.weight_decay, mask=_is_matrix)
    warms_up = any(
        x.shape[1] and not flexible.is_first[own].all() for x, own in zip(matrices, flexible.outputs, strict=True)
    )
    with jax.enable_x64(True):
        trained, history, notes = _train(flexible, settings, optimiser, outputs, weights, matrices, warms_up, random)
    members = [
        [
            Network(*(tuple(np.asarray(part[member], float) for part in parts) for parts in zip(*layers, strict=True)))
            for layers in trained
        ]
        for member in range(settings.ensemble)
    ]
    about = f"a network with hidden layers of {', '.join(map(str, settings.hidden)) or 'none'}"
    about += f", in an ensemble of {settings.ensemble}" if settings.ensemble > 1 else ""
    return flexible.model(flexible.predictors(designs, members, about), history, notes)


def _is_matrix(weights: Any) -> Any:
    return jax.tree.map(lambda part: part.ndim == 2, weights)


def _layers(widths: list[int], members: int, random: np.random.Generator) -> list[tuple[Array, Array]]:
    """The last layer is zero, so that training starts at the constant model."""
    layers = [
        (random.normal(size=(members, a, b)) * math.sqrt(2 / max(a, 1)), random.uniform(-1, 1, (members, b)))
        for a, b in itertools.pairwise(widths)
    ]
    layers[-1] = (0 * layers[-1][0], 0 * layers[-1][1])
    return [(weights.astype(np.float32), biases.astype(np.float32)) for weights, biases in layers]


def fit_function(flexible: Flexible, settings: JaxFunction, random: np.random.Generator) -> Model:
    designs, matrices = zip(*(flexible.scaled(slot, False) for slot in range(len(flexible.outputs))), strict=True)
    if any(x.shape[1] for x in matrices[1:]):
        raise InputError("A JaxFunction sees one set of columns. Give further parameters the main formula, or none.")
    own = flexible.outputs[0]

    def outputs(weights: Any, xs: list[Any], _: Any) -> Any:
        values = jnp.asarray(settings.function(weights[0], xs[0]))
        if values.shape != (len(xs[0]), len(own)) and (len(own) > 1 or values.shape != (len(xs[0]),)):
            raise InputError(
                f"For {len(xs[0])} rows the function must give {len(own)} column(s), not shape {values.shape}."
            )
        lines = dict(zip(own, values.reshape(len(xs[0]), -1).T, strict=True))
        for constants, others in zip(weights[1:], flexible.outputs[1:], strict=True):
            lines |= {k: flexible.start[k] + flexible.units[k] * constants[place] for place, k in enumerate(others)}
        return lines

    with jax.enable_x64(True):
        start = [settings.start, *(np.zeros(len(others)) for others in flexible.outputs[1:])]
        weights = jax.tree.map(lambda part: np.asarray(part, float)[None], start)
        optimiser = optax.adam(settings.learning_rate)
        trained, history, notes = _train(flexible, settings, optimiser, outputs, weights, matrices, False, random)
    first, *rest = jax.tree.map(lambda part: np.asarray(part[0]), trained)
    learners: list[Learner] = [Function(settings.function, first)]
    learners += [Network((np.zeros((0, len(constants))),), (constants,)) for constants in rest]
    predictors = flexible.predictors(designs, [learners], "your own function")
    is_own = np.isin(np.arange(len(flexible.start)), own)
    direct = dataclasses.replace(
        predictors, start=np.where(is_own, 0, flexible.start), units=np.where(is_own, 1, flexible.units)
    )
    return flexible.model(direct, history, notes)


def _train(
    flexible: Flexible,
    settings: MLP | JaxFunction,
    optimiser: Any,
    outputs: Outputs,
    weights: Any,
    matrices: tuple[Array, ...],
    warms_up: bool,
    random: np.random.Generator,
) -> tuple[Any, History, list[str]]:
    """`weights` has a leading axis of members. Those returned are running averages, which jitter far less."""
    batch, members = flexible.batch, len(jax.tree.leaves(weights)[0])
    held = (
        flexible.held_out(members, settings.validation, random)
        if settings.validation
        else np.zeros((members, batch.rows), bool)
    )
    training, test = (np.nonzero(mask)[1].reshape(members, -1).astype(np.int32) for mask in (~held, held))
    size = min(settings.batch_size or int(np.clip(2 ** round(math.log2(batch.rows / 32)), 32, 512)), training.shape[1])
    steps = math.ceil(training.shape[1] / size)
    epochs = settings.epochs or max(_STEPS // steps // (1 if settings.validation else 4), _LEAST_EPOCHS)
    patience = settings.patience or max(_PATIENCE_STEPS // steps, _LEAST_PATIENCE)
    optimiser = optax.chain(optax.clip_by_global_norm(5.0), optimiser)
    epoch = _compiled_epoch(flexible, optimiser, outputs, min(_AVERAGED_STEPS, max(epochs * steps / 20, 1)))
    rows = jax.device_put((list(matrices), batch.data, flexible.weights, batch.offset))
    state = (weights, jax.vmap(optimiser.init)(weights), weights, weights, np.full(members, np.inf))
    losses: list[tuple[float, float]] = []
    freed, record, since = not warms_up, math.inf, 0
    while len(losses) < epochs and (since < patience or not freed):
        if not freed and (since >= patience or len(losses) >= epochs // 2):
            freed, since = True, 0
        # The last batch is filled up with rows from the first.
        order = random.permuted(training, axis=1).take(np.arange(steps * size), axis=1, mode="wrap")
        state, (trained, tested) = epoch(state, order.reshape(members, steps, size), test, rows, np.float32(freed))
        losses.append((float(np.mean(trained)), float(np.mean(tested))))
        if not math.isfinite(losses[-1][0]):
            raise ConvergenceError(
                f"Training diverged in epoch {len(losses)} at the learning rate {settings.learning_rate:g}. Lower it."
            )
        best = float(np.mean(state[-1]))
        record, since = (best, 0) if best < record - _PROGRESS or not settings.validation else (record, since + 1)
        report(f"epoch {len(losses)}, mean loss {losses[-1][0]:.5g}", len(losses) / epochs)
    trained, tested = zip(*losses, strict=True)
    numbers = tuple(steps * (k + 1) for k in range(len(losses)))
    if not settings.validation:
        return state[2], History(trained, numbers), []
    unfinished = f"The held-out loss was still falling after {epochs:,} epochs. More epochs may give a better fit."
    notes = [unfinished] if since == 0 and settings.epochs is None else []
    return state[3], History(trained, numbers, tested, int(np.nanargmin([*tested, math.inf]))), notes


def _compiled_epoch(flexible: Flexible, optimiser: Any, outputs: Outputs, averaged_steps: float) -> Any:
    problem = flexible.problem

    def loss(weights: Any, chosen: Any, rows: Any, freed: Any) -> Any:
        xs, data, row_weights, offset = jax.tree.map(lambda values: values[chosen], rows)
        lines = outputs(weights, xs, freed)
        predictors = [lines[k] if held is None else jnp.asarray(held) for k, held in enumerate(problem.held)]
        predictors[0] += 0 if offset is None else offset
        return jnp.mean(row_weights * row_losses(problem.likelihood, data, predictors))

    def epoch(state: Any, order: Any, test: Any, rows: Any, freed: Any) -> Any:
        def step(carried: Any, chosen: Any) -> Any:
            weights, moments, averages = carried
            value, gradient = jax.value_and_grad(loss)(weights, chosen, rows, freed)
            updates, moments = optimiser.update(gradient, moments, weights)
            weights = optax.apply_updates(weights, updates)
            return (weights, moments, optax.incremental_update(weights, averages, 1 / averaged_steps)), value

        carried, values = jax.lax.scan(step, state[:3], order)
        tested = loss(carried[2], test, rows, freed) if len(test) else jnp.inf
        is_better = tested < state[4]
        best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), (carried[2], tested), state[3:])
        return (*carried, *best), (values.mean(), tested)

    def in_turn(state: Any, order: Any, test: Any, rows: Any, freed: Any) -> Any:
        return jax.lax.map(lambda member: epoch(member[0], member[1], member[2], rows, freed), (state, order, test))

    # On a CPU, plain matrix products are much quicker than batched ones.
    return jax.jit(in_turn if jax.default_backend() == "cpu" else jax.vmap(epoch, in_axes=(0, 0, 0, None, None)))
