"""Predictions written to a file or a folder, a batch of rows at a time."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lossmith.api.base import FitBase
from lossmith.api.unsupervised import membership_of
from lossmith.arrays import Array
from lossmith.errors import InputError, listed
from lossmith.model.fitted import Model
from lossmith.model.inference.prediction import prediction_interval
from lossmith.model.progress import progress
from lossmith.model.reading import wanted_by
from lossmith.model.recipe import given_name
from lossmith.tables.large.partitioned import Partitioned, Surveyed
from lossmith.tables.large.partitions import reported
from lossmith.tables.table import Table
from lossmith.writing import means_folder, new_folder, require_apart


class PredictingMethods(FitBase):
    def write_predictions(
        self,
        new: Any,
        path: str | os.PathLike[str],
        *,
        quantiles: float | Sequence[float] = (),
        interval: float | None = None,
        parameters: bool = False,
        membership: bool = False,
        keep: str | Iterable[str] | None = None,
    ) -> int:
        """Write a row of predictions for each row of `new`, in order, and return their number. None is held for long.

        `path` is a .csv, .tsv or .parquet file, or else a new folder, which gets a Parquet file for each file or
        partition of `new`. Dask's workers write those themselves. The columns are those to `keep`, by default all,
        then the mean, the `quantiles`, the ends of an `interval` of that level, the `parameters` and the `membership`.
        """
        kept = None if keep is None else (keep,) if isinstance(keep, str) else tuple(keep)
        asked = tuple(quantiles) if isinstance(quantiles, Iterable) else (quantiles,)
        if not all(isinstance(probability, numbers.Real) for probability in asked):
            raise InputError(f"quantiles must be probabilities, such as [0.05, 0.95], and is {quantiles!r:.60}.")
        wanted = Predictions(self.model, tuple(map(float, asked)), interval, parameters, membership, kept)
        return wanted.write(new, path)


def mean_by_part(model: Model, table: Table) -> Array:
    """`Model.mean` for a table of any size."""
    if isinstance(table, Surveyed):
        parts: Any = table.parts
    elif isinstance(table, Partitioned):
        parts = table.parts(wanted_by(model).predictors or table.names[:1])[0]
    else:
        return model.mean(table)
    return np.concatenate(list(parts.each(model.without_rows().mean)))


@dataclass(frozen=True)
class Predictions:
    """What to predict. With `typed`, a text file's numeric predictors are copied as numbers."""

    model: Model
    quantiles: tuple[float, ...] = ()
    interval: float | None = None
    parameters: bool = False
    membership: bool = False
    keep: tuple[str, ...] | None = None
    typed: bool = False

    def write(self, source: Any, path: str | os.PathLike[str]) -> int:
        from lossmith.tables.files.reader import PARQUET_SUFFIXES
        from lossmith.tables.files.writers import write_batches
        from lossmith.tables.large.cluster import on_workers
        from lossmith.tables.large.pieces import Piece, is_on_dask, pieces_of

        needed = wanted_by(self.model).predictors
        if arrays := [option for option in ("X", *self.model.recipe.sources) if given_name(option) in needed]:
            raise InputError(
                f"This fit was given {listed(arrays)} as an array, which a table of new rows cannot supply. "
                "Use predict or distribution, or fit a formula and name the columns."
            )
        typed = means_folder(path) or Path(path).suffix.lower() in PARQUET_SUFFIXES
        light = dataclasses.replace(self, model=self.model.without_rows(), typed=typed)
        pieces = pieces_of(source)
        require_apart([path], [piece.file.path for piece in pieces if isinstance(piece, Piece)])
        with progress("Predicting"):
            if not means_folder(path):
                if is_on_dask(source):
                    raise InputError("Dask's workers write a file each. Give a new folder, such as 'predictions/'.")
                return write_batches(light.batches(pieces), path)
            with new_folder(path) as folder:
                digits = max(len(str(len(pieces))), 5)
                targets = [folder / f"part-{k:0{digits}}.parquet" for k in range(len(pieces))]
                jobs = [functools.partial(light._write_piece, target) for target in targets]
                if not is_on_dask(source):
                    return sum(job(piece) for job, piece in zip(jobs, pieces, strict=True))
                counts = on_workers(jobs, pieces)
                if not all(target.exists() for target, rows in zip(targets, counts, strict=True) if rows):
                    raise InputError(f"The workers do not see {os.fspath(path)!r} where this process does.")
                return sum(counts)

    def batches(self, pieces: Sequence[Any]) -> Iterator[Any]:
        """Arrow tables, all with the columns of the first."""
        from lossmith.tables.large.pieces import batches_of

        wanted, keep = wanted_by(self.model), self.keep
        for piece in pieces:
            for cells, table in reported(batches_of(piece, wanted, keep)):
                keep = tuple(cells)
                yield _beside(cells, self._columns(table), table, wanted.numbers if self.typed else ())

    def _write_piece(self, target: Path, piece: Any) -> int:
        from lossmith.tables.files.writers import write_batches

        batches = self.batches([piece])
        first = next(batches)
        # An empty partition of a data frame may not know the types of its columns.
        return write_batches(itertools.chain([first], batches), target) if len(first) else 0

    def _columns(self, table: Table) -> dict[str, Any]:
        model = self.model
        distribution, classes = model.distribution(table), model.inputs.classes
        if model.family.support == "classes":
            columns = _by_class(classes or (), distribution.mean())
        else:  # the mean of a response with two labels is the probability of the second
            columns = self._by_response("mean" if classes is None else f"p_{classes[-1]}", distribution.mean())
        for probability in self.quantiles:
            values = distribution.quantile(probability)
            columns |= self._by_response(f"q{probability:.12g}", values)
        if self.interval is not None:
            for name, values in zip(("lower", "upper"), prediction_interval(model, table, self.interval), strict=True):
                columns |= self._by_response(name, values)
        if self.parameters:
            columns |= distribution.parameters
        if self.membership:
            columns |= {f"component_{k}": shares for k, shares in enumerate(membership_of(model, table).T, start=1)}
        return columns

    def _by_response(self, name: str, values: Array) -> dict[str, Any]:
        if values.ndim == 1:
            return {name: values}
        return {f"{name}_{label}": part for label, part in zip(self.model.inputs.labels, values.T, strict=True)}


def _by_class(classes: tuple[object, ...], probabilities: Array) -> dict[str, Any]:
    import pyarrow as pa

    likeliest = pa.array(probabilities.argmax(axis=1), mask=np.isnan(probabilities[:, 0]))
    by_class = {f"p_{label}": values for label, values in zip(classes, probabilities.T, strict=True)}
    return {"class": pa.array(classes).take(likeliest)} | by_class


def _beside(cells: dict[str, Any], predicted: dict[str, Any], table: Table, numeric: Sequence[str]) -> Any:
    import pyarrow as pa

    parsed = {name: table.numbers(name).values for name in numeric if name in cells and cells[name].type == "string"}
    columns = cells | parsed
    for name, values in predicted.items():
        while name in columns:
            name = f"predicted_{name}"
        columns[name] = values
    return pa.table({k: pa.array(v, from_pandas=True) if isinstance(v, np.ndarray) else v for k, v in columns.items()})
