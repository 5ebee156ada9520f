"""The predictive distribution: one member of a family per row."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sympy

from lossmith.arrays import Array
from lossmith.errors import InputError, unknown, warn
from lossmith.families.family import Family
from lossmith.families.likelihood import Likelihood
from lossmith.families.modifiers.mixture import component_likelihood, mixture_in
from lossmith.families.numerics import laws
from lossmith.families.numerics.members import Members
from lossmith.families.numerics.sampling import draw
from lossmith.families.numerics.structure import has_atom
from lossmith.tables.folds import generator


@dataclass(frozen=True, eq=False)
class Distribution:
    """Methods take one value for all rows, or an array with one per row, and return an array with one per row.

    Where all rows are alike, as after `fit_distribution`, they take any number of values.
    A row that could not be predicted gives NaN. For classes, `classes` orders the columns of `mean()`, and the
    CDF. With several responses, values have a last axis with one entry for each; `log_prob` and `sample` are
    joint, and the rest describe each response alone. What the family has no closed form for is computed from
    its density, to about 1e-8.
    """

    likelihood: Likelihood
    predictors: tuple[Array, ...]
    known: tuple[Array, ...]
    rows: int
    classes: tuple[object, ...] | None = None

    def __len__(self) -> int:
        return self.rows

    def __repr__(self) -> str:
        return f"<{self.family.name} distribution for {self.rows:,} rows>"

    @property
    def family(self) -> Family:
        return self.likelihood.family

    @cached_property
    def parameters(self) -> dict[str, Array]:
        """Each parameter on its natural scale."""
        values = {p.name: functools.partial(Members.evaluate, expression=p.symbol) for p in self.family.parameters}
        return {name: self._answer(law) for name, law in values.items()}

    def take(self, rows: Any) -> Distribution:
        """The distribution of the rows that a slice, a mask or an array of positions picks."""
        members = self._members.take(np.atleast_1d(np.arange(self.rows)[rows]))
        count = len(self.predictors)
        return dataclasses.replace(
            self, predictors=members.values[:count], known=members.values[count:], rows=members.rows
        )

    def marginal(self, response: int) -> Distribution:
        """The distribution of one of the responses, by its position in the formula."""
        if response not in range(self._responses):
            raise InputError(f"The responses are numbered from 0 to {self._responses - 1}, so not {response!r}.")
        if self._responses == 1:
            return self
        part = self.family.marginal(self._members, response)  # type: ignore[attr-defined]
        return Distribution(part.likelihood, part.values, (), self.rows)

    def component(self, index: int) -> Distribution:
        """One component of a mixture, counted from 0."""
        family = mixture_in(self.family)
        if index not in range(family.components):
            raise InputError(f"The components are numbered from 0 to {family.components - 1}, so not {index!r}.")
        likelihood = component_likelihood(self.likelihood, truncated=True)
        return dataclasses.replace(self, likelihood=likelihood, predictors=self.predictors[family.span(index)])

    def shares(self) -> Array:
        """The probability of each component of a mixture before the response is seen, a column for each."""
        family = mixture_in(self.family)
        return self._answer(family.shares, width=family.components)

    def covariance(self) -> Array:
        """The covariance matrix of the responses, for each row."""
        count = self._responses
        if count == 1:
            return self.variance()[:, None, None]

        def entries(members: Members) -> Array:
            matrices = self.family.covariance(members)  # type: ignore[attr-defined]
            return np.broadcast_to(matrices, (members.rows, count, count)).reshape(members.rows, -1).copy()

        return self._answer(entries, width=count * count).reshape(self.rows, count, count)

    def mean(self) -> Array:
        """E[y]; for classes, a column of probabilities per class. Infinite if it diverges, and NaN if undefined."""
        if self.family.support == "classes":
            return self._answer(laws.class_probabilities, width=len(self.classes or ()))
        return self._each(Distribution.mean) if self._responses > 1 else self._answer(laws.mean)

    def variance(self) -> Array:
        """Infinite if it diverges, and NaN where the mean is undefined."""
        if self.family.support == "classes":
            raise InputError("Classes have no variance. mean() gives the probability of each.")
        return self._each(Distribution.variance) if self._responses > 1 else self._answer(laws.variance)

    def std(self) -> Array:
        return np.sqrt(self.variance())

    def log_prob(self, y: Any) -> Array:
        """The log-density, or log-probability, of `y`. It is minus infinity outside the support."""
        return self._answer(laws.log_density, *self._columns(y))

    def mass(self, y: Any) -> Array:
        """P(Y = y), which is 0 wherever the family has a density."""
        if self._responses > 1:
            return self._each(Distribution.mass, y)
        (values,), log_prob = self._columns(y), self.log_prob(y)
        is_mass = self.family.domain.discrete | ((values == 0) & has_atom(self.family))
        return np.exp(np.where(is_mass | np.isnan(log_prob), log_prob, -np.inf))

    def cdf(self, y: Any) -> Array:
        """P(Y <= y)."""
        if self._responses > 1:
            return self._each(Distribution.cdf, y)
        return self._checked(laws.probability, self._columns(y)[0], np.greater_equal)

    def sf(self, y: Any) -> Array:
        """P(Y > y), which keeps its digits where it is tiny."""
        if self._responses > 1:
            return self._each(Distribution.sf, y)
        return self._checked(functools.partial(laws.probability, above=True), self._columns(y)[0], np.less)

    def crps(self, y: Any) -> Array:
        """The continuous ranked probability score of `y`, in its units; for classes, the ranked probability score."""
        if self._responses > 1:
            return self._each(Distribution.crps, y)
        return self._checked(laws.crps, self._columns(y)[0], lambda y, point: np.abs(y - point))

    def quantile(self, probability: Any) -> Array:
        """The smallest y with P(Y <= y) >= probability.

        A list or tuple gives a column per probability. An array is one probability per row, as it is for `cdf`.
        """
        if isinstance(probability, list | tuple):
            return np.stack([self.quantile(each) for each in probability], axis=1)
        if self._responses > 1:
            return self._each(lambda each: each.quantile(probability))
        probability = self._per_row(probability)
        if np.count_nonzero((probability < 0) | (probability > 1)):
            raise InputError("A quantile's probability must lie between 0 and 1; for the 95th centile give 0.95.")
        return self._labelled(self._checked(laws.quantile, probability, lambda _, point: point))

    def median(self) -> Array:
        return self.quantile(0.5)

    def sample(self, size: int | None = None, seed: int | np.random.Generator | None = None) -> Array:
        """One draw per row or, with `size`, an array of shape (size, rows). Classes come as their labels."""
        if size is not None and not (isinstance(size, int | np.integer) and size >= 0):
            raise InputError(f"size is the number of draws for each row, a whole number; it is {size!r:.60}.")
        random, shape = (
            seed if isinstance(seed, np.random.Generator) else generator(seed),
            () if size is None else (size, self.rows),
        )
        width = self._responses if self._responses > 1 else None
        return self._labelled(self._answer(lambda members: draw(members, random), shape=shape, width=width))

    @property
    def _responses(self) -> int:
        return len(self.family.responses)

    @cached_property
    def _members(self) -> Members:
        arrays = [np.asarray(values, dtype=float) for values in (*self.predictors, *self.known)]
        return Members(self.likelihood, tuple([a.reshape(()) if a.size == 1 else a for a in arrays]), self.rows)

    @cached_property
    def _valid(self) -> Array:
        """The rows whose parameters exist: a link such as the identity can leave their domain at new rows."""
        valid = ~functools.reduce(np.logical_or, map(np.isnan, self._members.values))
        if self.likelihood.feasible.free_symbols:
            valid = valid & (self._members.evaluate_composed(self.likelihood.feasible) == 1)
        return np.asarray(valid)

    @cached_property
    def _is_whole(self) -> bool:
        """Whether there are rows, and all have parameters."""
        if self.likelihood.feasible is not sympy.true:
            return self.rows > 0 and bool(self._valid.all())
        return self.rows > 0 and not any(map(_has_nan, self._members.values))

    def _usable(self, *arguments: Array) -> Array:
        return functools.reduce(np.logical_and, (~np.isnan(each) for each in arguments), self._valid)

    def _answer(
        self, law: Callable[..., Array], *arguments: Array, shape: tuple[int, ...] = (), width: int | None = None
    ) -> Array:
        """Apply a law to the cells that have parameters and arguments, in the shape that those broadcast to.

        A law that gives several numbers for each cell has their `width`.
        """
        if not shape and self._is_whole and all(a.shape in ((), (self.rows,)) and not _has_nan(a) for a in arguments):
            return _quietly(law, self._members, *arguments)
        shape = np.broadcast_shapes(shape, *(each.shape for each in arguments))
        shape = np.broadcast_shapes(shape, (self.rows,)) if shape[-1:] in ((), (1,)) else shape
        members, usable = self._members, self._usable(*arguments)
        cells = None if usable.all() else np.flatnonzero(np.broadcast_to(usable, shape))

        def flat(values: Array) -> Array:
            if values.size == 1:
                return values.reshape(())
            whole = np.broadcast_to(values, shape).reshape(-1)
            return whole if cells is None else whole[cells]

        count, last = math.prod(shape) if cells is None else len(cells), () if width is None else (width,)
        if not count:
            return np.full((*shape, *last), np.nan)
        found = _quietly(law, Members(self.likelihood, tuple(map(flat, members.values)), count), *map(flat, arguments))
        if cells is not None:
            found, some = np.full((math.prod(shape), *last), np.nan), found
            found[cells] = some
        return found.reshape(*shape, *last)

    def _checked(self, law: Callable[..., Array], argument: Array, certain: Callable[[Array, Array], Array]) -> Array:
        """The same, for a quantity that every distribution has. `certain` gives it where all mass is at one point."""
        found = self._answer(law, argument)
        if not _has_nan(found):
            return found
        usable = self._usable(argument)
        if self.family.form("variance") is not None:
            found = np.where(usable & (self.variance() == 0), certain(argument, self.mean()), found)
        if failed := int((np.isnan(found) & usable).sum()):
            warn(
                f"{failed:,} of {found.size:,} values are NaN: the parameters of the {self.family.name} family are "
                "at a limit there, or its density could not be integrated to one."
            )
        return found

    def _each(self, method: Callable[..., Array], *y: Any) -> Array:
        """A method of every marginal, along a last axis."""
        columns = [self._columns(values) for values in y]
        return np.stack([method(self.marginal(j), *(c[j] for c in columns)) for j in range(self._responses)], axis=-1)

    def _labelled(self, values: Array) -> Array:
        if self.family.support != "classes":
            return values
        labels = np.array([*(self.classes or ()), None], dtype=object)
        return labels[np.nan_to_num(values, nan=-1).astype(int)]

    def _columns(self, y: Any) -> tuple[Array, ...]:
        """Each response as numbers."""
        if self._responses > 1:
            values = _numbers(y)
            if values.shape[-1:] != (self._responses,):
                raise InputError(f"Give a column for each of the {self._responses} responses, not {values.shape}.")
            return tuple(self._per_row(values[..., j]) for j in range(self._responses))
        if self.classes is None or (self.family.support == "binary" and np.asarray(y).dtype.kind in "biuf"):
            return (self._per_row(y),)
        index = {label: k for k, label in enumerate(self.classes)}
        labels = np.asarray(y, dtype=object)
        for label in set(labels.flat) - set(index):
            raise unknown("class", label, map(str, self.classes))
        return (self._per_row(np.vectorize(index.__getitem__, otypes=[float])(labels)),)

    def _per_row(self, values: Any) -> Array:
        array = _numbers(values)
        if array.ndim and array.shape[-1] not in (1, self.rows) and any(v.ndim for v in self._members.values):
            raise InputError(
                f"Got {array.shape[-1]:,} values for {self.rows:,} rows. Give one value, one per row, "
                "or a column of shape (k, 1) to use each of k values for every row."
            )
        return array


@np.errstate(all="ignore")
def _quietly(law: Callable[..., Array], members: Members, *arguments: Array) -> Array:
    return law(members, *arguments)


def _has_nan(values: Array) -> bool:
    return bool(np.count_nonzero(np.isnan(values))) if values.ndim else math.isnan(values)


def _numbers(values: Any) -> Array:
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"Expected a number or an array of numbers, and got {values!r:.60}.") from None
