"""Training with JAX and Optax. Whole epochs are compiled.

Trained jointly from the start, a variance can grow to cover a signal that the mean has yet to learn, and then starve
those rows of gradient. So the further parameters stay constant until the first has stopped improving.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError
from lossmith.extras import require
from lossmith.families.likelihood import Likelihood
from lossmith.hypotheses.flexible.settings import MLP, JaxFunction
from lossmith.kernels.nll import row_losses
from lossmith.model.flexible.setup import Flexible
from lossmith.model.progress import report
from lossmith.solvers.history import History
from lossmith.threads import thread_count

jax, optax = (require(module, "neural", "A neural network") for module in ("jax", "optax"))
jnp = jax.numpy

# Budgets in steps, from which those in epochs follow.
_STEPS, _PATIENCE_STEPS, _AVERAGED_STEPS = 40_000, 1_500, 100
_LEAST_EPOCHS, _LEAST_PATIENCE = 100, 5
# Short epochs are run several to a call, which has a fixed cost of many steps.
_STEPS_A_CALL = 400
# A held-out loss has to fall by this much a row to count as progress.
_PROGRESS = 1e-4
_LONGEST_GRADIENT = 5.0
# Higher levels of optimisation take longer to compile, and run no faster.
_ON_A_CPU = {"xla_backend_optimization_level": 1, "xla_cpu_prefer_vector_width": 512}

# From weights, a matrix per design, and whether the further parameters may vary, to a line for each free predictor.
Outputs = Callable[[Any, list[Any], Any], dict[int, Any]]


class _State(NamedTuple):
    """One member between epochs. Its running `average` of the weights jitters far less than they do."""

    weights: Any
    moments: Any
    average: Any
    best: Any  # the average that had the `lowest` held-out loss
    lowest: Any


class _Layout(NamedTuple):
    """A tree of weights as one vector. Updating that takes XLA a few loops, where the tree would take dozens."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    def vector(self, tree: Any, xp: Any = np) -> Any:
        return xp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])

    def tree(self, vector: Any) -> Any:
        spans = itertools.pairwise(itertools.accumulate(map(math.prod, self.shapes), initial=0))
        return self.structure.unflatten(
            vector[slice(*s)].reshape(shape) for s, shape in zip(spans, self.shapes, strict=True)
        )


class _Given(NamedTuple):
    """The numbers of one fit. They are arguments, so that the next fit of the same shapes need not be compiled."""

    rows: Any
    start: Any  # of each predictor, or the value that it is held at
    units: Any
    learning_rate: Any
    decay: Any  # of each weight
    forgetting: Any  # of the running average


class _Schedule:
    """Keeps the losses, and from them decides when to free the further parameters and when to stop."""

    def __init__(self, settings: MLP | JaxFunction, steps: int, warms_up: bool) -> None:
        self.settings, self.steps, self.freed = settings, steps, not warms_up
        self.epochs = settings.epochs or max(_STEPS // steps // (1 if settings.validation else 4), _LEAST_EPOCHS)
        self.patience = settings.patience or max(_PATIENCE_STEPS // steps, _LEAST_PATIENCE)
        self.trained, self.tested, self.record, self.since = list[float](), list[float](), math.inf, 0

    def epochs_to_run(self) -> int:
        """How many can pass before there is anything to decide. It is 0 at the end."""
        done = len(self.trained)
        if not self.freed and (self.since >= self.patience or done >= self.epochs // 2):
            self.freed, self.since = True, 0
        return min(self.epochs // (1 if self.freed else 2) - done, self.patience - self.since)

    def add(self, trained: float, tested: float, lowest: float) -> None:
        self.trained.append(trained)
        self.tested.append(tested)
        if not math.isfinite(trained):
            rate = f"the learning rate {self.settings.learning_rate:g}"
            raise ConvergenceError(f"Training diverged in epoch {len(self.trained)} at {rate}. Lower it.")
        is_progress = lowest < self.record - _PROGRESS or not self.settings.validation
        self.record, self.since = (lowest, 0) if is_progress else (self.record, self.since + 1)
        report(f"epoch {len(self.trained)}, mean loss {trained:.5g}", len(self.trained) / self.epochs)

    def outcome(self) -> tuple[History, list[str]]:
        numbers = tuple(self.steps * (k + 1) for k in range(len(self.trained)))
        if not self.settings.validation:
            return History(tuple(self.trained), numbers), []
        history = History(tuple(self.trained), numbers, tuple(self.tested), int(np.nanargmin([*self.tested, math.inf])))
        note = f"The held-out loss was still falling after {self.epochs:,} epochs. More epochs may give a better fit."
        return history, [note] if self.since == 0 and self.settings.epochs is None else []


def train(
    flexible: Flexible,
    settings: MLP | JaxFunction,
    outputs: Outputs,
    starts: Sequence[Any],
    matrices: Sequence[Array],
    held: Array,
    random: np.random.Generator,
) -> tuple[list[Any], History, list[str]]:
    """The trained weights of each member of an ensemble, from its tree of arrays in `starts` and its `held` rows."""
    batch, members, (leaves, structure) = flexible.batch, len(starts), jax.tree.flatten(starts[0])
    training, tests = (np.nonzero(mask)[1].reshape(members, -1).astype(np.int32) for mask in (~held, held))
    size = min(settings.batch_size or int(np.clip(2 ** round(math.log2(batch.rows / 32)), 32, 512)), training.shape[1])
    steps = math.ceil(training.shape[1] / size)
    varying = [own for x, own in zip(matrices, flexible.outputs, strict=True) if x.shape[1]]
    warms_up = isinstance(settings, MLP) and not all(flexible.is_first[own].all() for own in varying)
    schedule, shape = _Schedule(settings, steps, warms_up), (math.ceil(_STEPS_A_CALL / steps), steps, size)
    layout, decay = _Layout(structure, tuple(leaf.shape for leaf in leaves)), getattr(settings, "weight_decay", 0)
    epochs = _epochs(flexible.problem.likelihood, outputs, layout)
    given = _Given(
        (list(matrices), batch.data, flexible.weights, batch.offset),
        flexible.start,
        flexible.units,
        float(settings.learning_rate),
        layout.vector([np.full_like(leaf, decay * (leaf.ndim == 2)) for leaf in leaves]),  # none for biases
        1 / min(_AVERAGED_STEPS, max(schedule.epochs * steps / 20, 1)),
    )
    with jax.enable_x64(True):
        states = [_State(w, _optimiser(given).init(w), w, w, np.float64(np.inf)) for w in map(layout.vector, starts)]
        states, given = jax.device_put((states, given))
        epochs(states[0], given, np.zeros(shape, np.int32), tests[0], False, 0)  # compiled here, and not by each thread

    def advance(state: _State, own: Array, test: Array, random: np.random.Generator) -> tuple[_State, Array]:
        shuffled = random.permuted(np.tile(own, (shape[0], 1)), axis=1)
        # The last batch is filled up with rows from the first.
        orders = np.hstack([shuffled, shuffled[:, : steps * size - len(own)]]).reshape(shape)
        with jax.enable_x64(True):
            state, found = epochs(state, given, orders, test, schedule.freed, count)
        return state, np.asarray(found)[:count]

    randoms = random.spawn(members)
    with ThreadPoolExecutor(min(members, thread_count())) as pool:
        while count := min(schedule.epochs_to_run(), shape[0]):
            states, found = map(list, zip(*pool.map(advance, states, training, tests, randoms), strict=True))
            for losses in np.mean(found, axis=0).tolist():
                schedule.add(*losses)
    kept = [layout.tree(np.asarray(state.best if settings.validation else state.average, float)) for state in states]
    return kept, *schedule.outcome()


def _optimiser(given: _Given) -> Any:
    adam = optax.adamw(given.learning_rate, weight_decay=given.decay)
    return optax.chain(optax.clip_by_global_norm(_LONGEST_GRADIENT), adam)


@functools.lru_cache(maxsize=16)
def _epochs(likelihood: Likelihood, outputs: Outputs, layout: _Layout) -> Any:
    """A function that gives a member's state after `count` epochs, with the losses of each for `_Schedule.add`."""

    def loss(weights: Any, given: _Given, rows: Any, freed: Any) -> Any:
        xs, data, row_weights, offset = rows
        predictors = list(given.start)
        for k, line in outputs(weights, xs, freed).items():
            predictors[k] += given.units[k] * line.astype(float)
        predictors[0] += 0 if offset is None else offset
        return jnp.mean(row_weights * row_losses(likelihood, data, predictors))

    def epoch(state: _State, given: _Given, order: Any, test: Any, freed: Any) -> Any:
        def step(carried: Any, batch: Any) -> Any:
            weights, moments, average = carried
            value, gradient = jax.value_and_grad(loss)(layout.tree(weights), given, batch, freed)
            updates, moments = _optimiser(given).update(layout.vector(gradient, jnp), moments, weights)
            weights = optax.apply_updates(weights, updates)
            return (weights, moments, optax.incremental_update(weights, average, given.forgetting)), value

        # Rows are gathered once: within a step, XLA would wake its other threads for that.
        batches, held_out = (jax.tree.map(lambda values, at=at: values[at], given.rows) for at in (order, test))
        (weights, moments, average), values = jax.lax.scan(step, state[:3], batches)
        tested = loss(layout.tree(average), given, held_out, freed) if len(test) else jnp.inf
        best, lowest = jnp.where(tested < state.lowest, average, state.best), jnp.fmin(tested, state.lowest)
        return _State(weights, moments, average, best, lowest), jnp.array([values.mean(), tested, lowest])

    def epochs(state: _State, given: _Given, orders: Any, test: Any, freed: Any, count: Any) -> Any:
        def one(k: Any, carried: Any) -> Any:
            state, losses = epoch(carried[0], given, orders[k], test, freed)
            return state, carried[1].at[k].set(losses)

        return jax.lax.fori_loop(0, count, one, (state, jnp.zeros((len(orders), 3))))

    options = _ON_A_CPU if jax.default_backend() == "cpu" else None
    return jax.jit(epochs, compiler_options=options)
