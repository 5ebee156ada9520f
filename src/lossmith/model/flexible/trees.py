"""Boosted trees for every parameter, grown by LightGBM from the family's own derivatives.

Trees fit their training rows too well, so a spread learned from those residuals collapses. Several models are therefore
grown side by side, each without one fold, and the further parameters see each row's first parameter as the model that
never met it predicts it. They stay constant until the first parameter has stopped improving; then all go on at once.

The models' average errs less than any one of them, so a spread that suits one is too wide for it. Some rows are
therefore held out twice, which shows how the spread falls as models are averaged.
"""

from __future__ import annotations

import math
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError
from lossmith.extras import require
from lossmith.hypotheses.flexible.learned import Forest
from lossmith.hypotheses.flexible.settings import Boosting
from lossmith.model.fitted import Model
from lossmith.model.flexible.derivatives import RowDerivatives, newton_terms
from lossmith.model.flexible.held_out import best_levels, hold_out, holders, level_step
from lossmith.model.flexible.setup import Flexible
from lossmith.model.progress import report
from lossmith.solvers.history import History
from lossmith.threads import thread_count

_ONE_FOLD_FROM_ROWS = 20_000
# From this many rows it pays to give each model a thread, and to share one tree among threads.
_MODEL_THREADS_FROM_ROWS, _TREE_THREADS_FROM_ROWS = 2_000, 20_000
# A spread or a shape is far noisier to learn than a mean, so its trees are smaller.
_FURTHER_LEAVES, _FURTHER_LEAF_ROWS = 8, 20
# The most that a leaf moves a predictor, in its units and before the learning rate.
_LONGEST_LEAF = 4.0
# Falls of the held-out loss, a row: the least that counts as progress, and the most that is not rounding error.
_PROGRESS, _MOST_GAIN = 1e-5, 25.0
_ROWS_HELD_TWICE = 1_000
# The variance about one model over that about two. At 2, endless models would have none.
_MOST_RATIO = 1.7


class _Grower:
    """The trees of one predictor in one fold's model."""

    def __init__(self, lightgbm: Any, dataset: Any, settings: dict[str, Any]) -> None:
        self.booster = lightgbm.Booster(settings, dataset)

    def grow(self, gradient: Array, hessian: Array) -> Array:
        """Add a tree, and return the sum of all so far for every row."""
        self.booster.update(fobj=lambda *_: (gradient, hessian))
        sums = []
        self.booster.eval_train(lambda scores, _: sums.append(scores) or [])  # type: ignore[func-returns-value]
        return sums[0]


def fit_boosting(flexible: Flexible, settings: Boosting, random: np.random.Generator) -> Model:
    designs, matrices = zip(*map(flexible.scaled, range(len(flexible.outputs))), strict=True)
    run = _Run(flexible, settings, matrices, _folds(flexible, settings, matrices, random), random)
    with run.pool:
        run.phase([k for k in run.growers if flexible.is_first[k]])
        if not flexible.is_first[list(run.growers)].all():
            run.phase(list(run.growers))
    run.suit_the_average()
    forests = [run.forest(own) for own in flexible.outputs]
    about = f"{sum(len(forest.roots) for forest in forests):,} boosted trees"
    trained, tested = zip(*run.losses, strict=True)
    history = History(trained, tuple(range(len(trained))), tested, int(np.nanargmin(tested)))
    unfinished = f"The held-out loss was still falling after {settings.rounds:,} rounds. Raise rounds or learning_rate."
    notes, fitted = [unfinished] if run.ran_out else [], flexible.at(run.sums.mean(axis=0) + run.shifts[:, None])
    return flexible.model(flexible.predictors(designs, [forests], about), history, notes, fitted)


def _folds(flexible: Flexible, settings: Boosting, matrices: tuple[Array, ...], random: np.random.Generator) -> Array:
    """A mask of the rows that each model does not train on."""
    rows = flexible.batch.rows
    folds = settings.folds or (5 if rows <= _ONE_FOLD_FROM_ROWS else 1)
    held = hold_out(flexible, matrices, folds, 1 / folds if folds > 1 else 0.1, random)
    if folds == 1 or not flexible.further:
        return held
    extra = min(math.ceil(_ROWS_HELD_TWICE * folds / rows), folds)
    return np.vstack([held, hold_out(flexible, matrices, extra, 1 / folds, random)])


class _Run:
    """`sums` are the trees' outputs by fold, predictor and row, and `shifts` the constants added to them."""

    def __init__(
        self,
        flexible: Flexible,
        settings: Boosting,
        matrices: tuple[Array, ...],
        held: Array,
        random: np.random.Generator,
    ) -> None:
        self.flexible, self.settings, self.held, self.matrices, self.random = flexible, settings, held, matrices, random
        self.lightgbm = require("lightgbm", "boosting", "Boosting")
        self.sums, self.shifts = np.zeros((len(held), *flexible.base.shape)), np.zeros(len(flexible.start))
        self.is_held: Array = np.asarray(held.any(axis=0))
        self.first_fold, self.last_fold = holders(held)
        self.datasets: dict[tuple[int, bool], Any] = {}
        self.slots = {k: slot for slot, own in enumerate(flexible.outputs) for k in own if matrices[slot].shape[1]}
        self.growers: dict[int, list[_Grower]] = {k: [] for k in sorted(self.slots)}
        self.trees: dict[int, list[dict[str, Array]]] = {k: [] for k in self.slots}
        self.losses: list[tuple[float, float]] = []
        self.ran_out = False
        threads = min(len(held), thread_count()) if flexible.batch.rows >= _MODEL_THREADS_FROM_ROWS else 1
        self.pool = ThreadPoolExecutor(threads, initializer=self._silence)

    def _silence(self) -> None:
        """LightGBM's verbosity belongs to a thread, and is set by whatever takes parameters there."""
        self.lightgbm.Dataset(np.zeros((1, 1)), params={"verbosity": -1}).construct()

    def phase(self, growing: list[int]) -> None:
        """Grow trees for these predictors until the held-out loss stops falling, and keep those up to its lowest."""
        self.growers |= {k: [self._grower(k) for _ in self.held] for k in growing}
        earlier, record, since = self.sums.copy(), math.inf, 0
        best = (math.inf, dict.fromkeys(growing, [0] * len(self.held)), earlier, self.shifts)
        for _ in range(self.settings.rounds + 1):
            honest = self._shift_constants()
            tested = float(honest.losses[self.is_held].sum() / self.flexible.weights[self.is_held].sum())
            if tested < best[0]:
                counts = {k: [grower.booster.num_trees() for grower in self.growers[k]] for k in growing}
                best = (tested, counts, self.sums.copy(), self.shifts)
            record, since = (tested, 0) if tested < record - _PROGRESS else (record, since + 1)
            self.ran_out = since < self.settings.patience and not self._is_exact(tested)
            if not self.ran_out:
                break
            trained = self._grow(growing, earlier)
            self.losses.append((trained, tested))
            report(f"round {len(self.losses)}, held-out loss {tested:.5g}")
        if best[0] == math.inf:
            raise ConvergenceError("The loss is not finite on the held-out rows. Try another family, or a linear fit.")
        _, counts, self.sums, self.shifts = best
        for k in growing:
            for grower, count in zip(self.growers[k], counts[k], strict=True):
                self.trees[k] += _trees_in(grower.booster.model_to_string(num_iteration=count)) if count else []

    def _is_exact(self, tested: float) -> bool:
        """Whether the spread is down to rounding error. Without noise, the loss would go on falling for ever."""
        family = self.flexible.problem.family
        gain = self.losses[0][1] - tested if self.losses and not family.domain.discrete else 0
        return gain > _MOST_GAIN * len(family.responses) and bool(self.flexible.further)

    def suit_the_average(self) -> None:
        """The variance about an average of m models is a + b / m. Find it for one and two, and set it for all."""
        twice = self.first_fold != self.last_fold
        if not twice.any() or not self.flexible.further:
            return

        def level(sums: Array) -> Array:
            return best_levels(self.flexible, twice, sums + self.shifts[:, None])

        alone = (level(self._outputs(self.first_fold)) + level(self._outputs(self.last_fold))) / 2
        ratios = np.exp(2 * (alone - level(self._unseen))).clip(1 / _MOST_RATIO, _MOST_RATIO)  # a level is a log spread
        now, wanted = (1 + (ratios - 1) * (2 * inverse - 1) for inverse in (1 - twice.mean() / 2, 1 / len(self.held)))
        self.shifts = self.shifts + np.log(wanted / now) / 2

    def _derivatives(self, sums: Array) -> RowDerivatives:
        return self.flexible.derivatives(sums + self.shifts[:, None])

    def _outputs(self, folds: Array) -> Array:
        return self.sums[folds, :, np.arange(len(folds))].T

    @property
    def _unseen(self) -> Array:
        """Each row's outputs from the folds that held it out; with one fold, most rows have only those that saw it."""
        if len(self.held) == 1:
            return self.sums[0]
        return (self._outputs(self.first_fold) + self._outputs(self.last_fold)) / 2

    def _shift_constants(self) -> RowDerivatives:
        """One step on the held-out rows for the level of each further parameter, and of any without trees."""
        flexible, found = self.flexible, self._derivatives(self._unseen)
        levels = [k for k in flexible.problem.likelihood.free if not (flexible.is_first[k] and k in self.slots)]
        if not levels:
            return found
        self.shifts = self.shifts + level_step(flexible, found, self.is_held, levels)
        return self._derivatives(self._unseen)

    def _grow(self, growing: list[int], earlier: Array) -> float:
        """One tree more for each fold and predictor. Returns the training loss before it."""
        flexible, unseen = self.flexible, self._unseen

        def grow(fold: int) -> float:
            kept, own = ~self.held[fold], self._derivatives(self.sums[fold])
            honest = own
            if len(self.held) > 1 and not flexible.is_first[growing].all():
                honest = self._derivatives(np.where(flexible.is_first[:, None], unseen, self.sums[fold]))
            for k in growing:
                found = own if flexible.is_first[k] else honest
                # Held-out rows stay in the data with no say, so that LightGBM keeps their outputs up to date too.
                gradient, hessian = (
                    line * kept for line in newton_terms(found, k, flexible.weights, flexible.units[k])
                )
                if not flexible.is_first[k]:  # its level is left to the held-out rows
                    gradient -= hessian * (gradient.sum() / hessian.sum())
                self.sums[fold, k] = earlier[fold, k] + self.growers[k][fold].grow(gradient, hessian)
            return own.losses[kept].sum() / (flexible.weights @ kept)

        return float(np.mean([*self.pool.map(grow, range(len(self.held)))]))

    def _grower(self, k: int) -> _Grower:
        settings, rows, is_first = self.settings, self.flexible.batch.rows, bool(self.flexible.is_first[k])
        least = settings.least_leaf_rows or int(np.clip(rows / 400, 2, 50))
        shared = {
            "objective": "none",
            "verbosity": -1,
            "num_threads": max(thread_count() // len(self.held), 1) if rows >= _TREE_THREADS_FROM_ROWS else 1,
            "deterministic": True,
            "force_col_wise": True,
            "feature_pre_filter": False,
            "use_missing": False,
            "min_data_in_bin": 1,
        }
        key = (self.slots[k], is_first)
        if key not in self.datasets:
            self.datasets[key] = self.lightgbm.Dataset(self.matrices[key[0]], np.zeros(rows), params=shared)
        tree = {
            "learning_rate": settings.learning_rate,
            "num_leaves": settings.leaves if is_first else min(settings.leaves, _FURTHER_LEAVES),
            "min_data_in_leaf": least if is_first else max(least, _FURTHER_LEAF_ROWS),
            "lambda_l2": 1.0,
            "max_delta_step": _LONGEST_LEAF if self.flexible.problem.likelihood.unit_free[k] else 0,
            "feature_fraction_bynode": 0.7,
            "seed": int(self.random.integers(2**31)),
        }
        return _Grower(self.lightgbm, self.datasets[key], shared | tree)

    def forest(self, own: list[int]) -> Forest:
        """The mean over folds of the trees of these predictors."""
        trees = [(place, tree) for place, k in enumerate(own) for tree in self.trees.get(k, [])]
        nodes, leaves, roots, children = 0, 0, [], [np.zeros((0, 2), np.int64)]
        for _, tree in trees:
            links = np.column_stack([tree["left_child"], tree["right_child"]]).astype(np.int64)
            roots.append(nodes if len(links) else ~leaves)
            children.append(np.where(links < 0, links - leaves, links + nodes))
            nodes, leaves = nodes + len(links), leaves + len(tree["leaf_value"])

        def column(name: str) -> Array:
            return np.concatenate([np.zeros(0), *(tree[name] for _, tree in trees)])

        return Forest(
            self.shifts[own],
            np.array(roots, np.int64),
            np.array([place for place, _ in trees], np.int64),
            column("split_feature").astype(np.int64),
            column("threshold"),
            np.concatenate(children),
            column("leaf_value") / len(self.held),
        )


def _trees_in(text: str) -> list[dict[str, Array]]:
    """The trees in LightGBM's text form, which is far quicker to get than its JSON."""
    line = re.compile(r"^(split_feature|threshold|left_child|right_child|leaf_value)=(.*)$", re.MULTILINE)
    blocks = text.partition("end of trees")[0].split("\nTree=")[1:]
    return [{name: np.array(values.split(), float) for name, values in line.findall(block)} for block in blocks]
