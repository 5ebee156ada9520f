"""Training with JAX and Optax. A whole epoch is one compiled call.

Trained jointly from the start, a variance can grow to cover a signal that the mean has yet to learn, and then starve
those rows of gradient. So the further parameters stay constant until the first has stopped improving.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError
from lossmith.extras import require
from lossmith.families.nll import row_losses
from lossmith.hypotheses.flexible.settings import MLP, JaxFunction
from lossmith.model.flexible.setup import Flexible
from lossmith.model.progress import report
from lossmith.solvers.history import History
from lossmith.threads import thread_count

jax, optax = (require(module, "neural", "A neural network") for module in ("jax", "optax"))
jnp = jax.numpy

# Budgets in steps, from which those in epochs follow.
_STEPS, _PATIENCE_STEPS, _AVERAGED_STEPS = 40_000, 1_500, 100
_LEAST_EPOCHS, _LEAST_PATIENCE = 100, 5
# A held-out loss has to fall by this much a row to count as progress.
_PROGRESS = 1e-4
_LONGEST_GRADIENT = 5.0

# From weights, a matrix per design, and how far the further parameters may vary (0 or 1), to a line per predictor.
Outputs = Callable[[Any, list[Any], Any], Any]


class _State(NamedTuple):
    """One member between epochs. Its running `average` of the weights jitters far less than they do."""

    weights: Any
    moments: Any
    average: Any
    best: Any  # the average that had the `lowest` held-out loss
    lowest: Any


class _Layout:
    """A tree of weights as one vector. Updating that takes XLA a few loops, where the tree would take dozens."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._shapes = [leaf.shape for leaf in leaves]
        self._spans = list(itertools.pairwise(itertools.accumulate((leaf.size for leaf in leaves), initial=0)))

    def vector(self, tree: Any, xp: Any = np) -> Any:
        return xp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])

    def tree(self, vector: Any) -> Any:
        parts = zip(self._spans, self._shapes, strict=True)
        return self._structure.unflatten(vector[start:stop].reshape(shape) for (start, stop), shape in parts)


def train(
    flexible: Flexible,
    settings: MLP | JaxFunction,
    outputs: Outputs,
    starts: Sequence[Any],
    matrices: Sequence[Array],
    warms_up: bool,
    random: np.random.Generator,
) -> tuple[list[Any], History, list[str]]:
    """The trained weights of each member of an ensemble, from its tree of NumPy arrays in `starts`."""
    batch, members, layout = flexible.batch, len(starts), _Layout(starts[0])
    held = (
        flexible.held_out(members, settings.validation, random)
        if settings.validation
        else np.zeros((members, batch.rows), bool)
    )
    training, tests = (np.nonzero(mask)[1].reshape(members, -1).astype(np.int32) for mask in (~held, held))
    size = min(settings.batch_size or int(np.clip(2 ** round(math.log2(batch.rows / 32)), 32, 512)), training.shape[1])
    steps = math.ceil(training.shape[1] / size)
    epochs = settings.epochs or max(_STEPS // steps // (1 if settings.validation else 4), _LEAST_EPOCHS)
    patience = settings.patience or max(_PATIENCE_STEPS // steps, _LEAST_PATIENCE)
    optimiser = _optimiser(settings, layout, starts[0])
    epoch = _epoch(flexible, outputs, layout, optimiser, min(_AVERAGED_STEPS, max(epochs * steps / 20, 1)))
    with jax.enable_x64(True):
        rows = jax.device_put((list(matrices), batch.data, flexible.weights, batch.offset))
        states = [_State(w, optimiser.init(w), w, w, np.float64(np.inf)) for w in map(layout.vector, starts)]
        compiled = epoch.lower(states[0], np.zeros((steps, size), np.int32), tests[0], rows, np.float32(0)).compile()

    def advance(state: _State, order: Array, test: Array) -> tuple[_State, Array]:
        # The last batch is filled up with rows from the first.
        with jax.enable_x64(True):
            state, found = compiled(state, np.resize(order, (steps, size)), test, rows, np.float32(freed))
        return state, np.asarray(found)

    losses: list[tuple[float, float]] = []
    freed, record, since = not warms_up, math.inf, 0
    with ThreadPoolExecutor(min(members, thread_count())) as pool:
        while len(losses) < epochs and (since < patience or not freed):
            if not freed and (since >= patience or len(losses) >= epochs // 2):
                freed, since = True, 0
            states, found = zip(*pool.map(advance, states, random.permuted(training, axis=1), tests), strict=True)
            trained, tested, best = np.mean(found, axis=0).tolist()
            losses.append((trained, tested))
            if not math.isfinite(trained):
                rate = f"the learning rate {settings.learning_rate:g}"
                raise ConvergenceError(f"Training diverged in epoch {len(losses)} at {rate}. Lower it.")
            record, since = (best, 0) if best < record - _PROGRESS or not settings.validation else (record, since + 1)
            report(f"epoch {len(losses)}, mean loss {trained:.5g}", len(losses) / epochs)
    trained, tested = zip(*losses, strict=True)
    numbers = tuple(steps * (k + 1) for k in range(len(losses)))
    kept = [layout.tree(np.asarray(state.best if settings.validation else state.average, float)) for state in states]
    if not settings.validation:
        return kept, History(trained, numbers), []
    unfinished = f"The held-out loss was still falling after {epochs:,} epochs. More epochs may give a better fit."
    notes = [unfinished] if since == 0 and settings.epochs is None else []
    return kept, History(trained, numbers, tested, int(np.nanargmin([*tested, math.inf]))), notes


def _optimiser(settings: MLP | JaxFunction, layout: _Layout, start: Any) -> Any:
    """AdamW, with no decay of biases."""
    rate = settings.weight_decay if isinstance(settings, MLP) else 0
    decay = layout.vector(jax.tree.map(lambda leaf: np.full_like(leaf, rate * (leaf.ndim == 2)), start))
    adam = optax.adamw(settings.learning_rate, weight_decay=decay)
    return optax.chain(optax.clip_by_global_norm(_LONGEST_GRADIENT), adam)


def _epoch(flexible: Flexible, outputs: Outputs, layout: _Layout, optimiser: Any, averaged_steps: float) -> Any:
    """A function that gives a member's next state, and its training, held-out and lowest held-out losses."""
    problem = flexible.problem

    def loss(weights: Any, rows: Any, freed: Any) -> Any:
        xs, data, row_weights, offset = rows
        lines = outputs(weights, xs, freed)
        predictors = [lines[k] if held is None else jnp.asarray(held) for k, held in enumerate(problem.held)]
        predictors[0] += 0 if offset is None else offset
        return jnp.mean(row_weights * row_losses(problem.likelihood, data, predictors))

    def epoch(state: _State, order: Any, test: Any, rows: Any, freed: Any) -> Any:
        def step(carried: Any, batch: Any) -> Any:
            weights, moments, average = carried
            value, gradient = jax.value_and_grad(loss)(layout.tree(weights), batch, freed)
            updates, moments = optimiser.update(layout.vector(gradient, jnp), moments, weights)
            weights = optax.apply_updates(weights, updates)
            return (weights, moments, optax.incremental_update(weights, average, 1 / averaged_steps)), value

        # Rows are gathered once: within a step, XLA would wake its other threads for that.
        batches, held_out = (jax.tree.map(lambda values, at=at: values[at], rows) for at in (order, test))
        (weights, moments, average), values = jax.lax.scan(step, state[:3], batches)
        tested = loss(layout.tree(average), held_out, freed) if len(test) else jnp.inf
        best, lowest = jnp.where(tested < state.lowest, average, state.best), jnp.fmin(tested, state.lowest)
        return _State(weights, moments, average, best, lowest), jnp.array([values.mean(), tested, lowest])

    return jax.jit(epoch)
