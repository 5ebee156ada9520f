"""The covariance of the scores when rows depend on each other within clusters."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lossmith.arrays import Array
from lossmith.errors import InputError, warn
from lossmith.hypotheses.designs.design import CHUNK_CELLS
from lossmith.model.fitted import Model, Training
from lossmith.model.inference.propagation import Jacobians
from lossmith.model.inference.revisit import batch_jacobians, scored, surveyed_with, without_rows
from lossmith.tables.columns import Level, Matrix, as_column
from lossmith.tables.large.partitioned import Surveyed
from lossmith.tables.table import Table
from lossmith.threads import chunks

_FEW_CLUSTERS = 10


def cluster_meat(model: Model, training: Training, cluster: Any) -> tuple[Array, int]:
    """The sum over clusters of the outer products of their summed scores, and the number of clusters."""
    table, objective, point = training.setup.problem.table, training.setup.objective, training.point
    if isinstance(table, Surveyed):
        sums = _streamed_sums(model, table, cluster, len(point))
        meat, count = sums.T @ sums, len(sums)
    else:
        batch, codes = objective.batches.first, _codes(table, cluster)
        jacobians, scores = batch_jacobians(objective.loss, point, batch), objective.loss.by_row(point, 1, batch)[1]
        blocks = _sums(jacobians, scores, codes, len(point))
        meat, count = functools.reduce(np.add, (block.T @ block for block in blocks)), int(codes.max()) + 1
    name = f" of {cluster!r}" if isinstance(cluster, str) else ""
    if count < 2:
        raise InputError(f"Every row is in the same cluster{name}. Errors by cluster need at least two.")
    if count < _FEW_CLUSTERS:
        warn(f"With only {count} clusters{name}, the standard errors are rough and tend to be too small.")
    return meat, count


def _sums(jacobians: Jacobians, scores: Mapping[int, Array], codes: Array, size: int) -> Iterator[Array]:
    """The summed score of each cluster in the order of their codes, a few clusters at a time."""
    order = np.argsort(codes, kind="stable")
    unfinished, last = np.zeros((0, size)), -1
    for part in chunks(slice(0, len(order)), max(CHUNK_CELLS // (size + 1), 64)):
        rows = order[part]
        by_row = np.zeros((len(rows), size))
        for k, (span, design) in jacobians.items():
            by_row[:, span] += design.take(rows).dense() * scores[k][rows, None]
        sums = np.add.reduceat(by_row, np.flatnonzero(np.diff(codes[rows], prepend=-1)))
        if codes[rows[0]] == last:
            sums[:1] += unfinished
        else:
            yield unfinished
        yield sums[:-1]
        unfinished, last = sums[-1:], codes[rows[-1]]
    yield unfinished


def _streamed_sums(model: Model, table: Surveyed, cluster: Any, size: int) -> Array:
    """A cluster may have rows in any part, so the sums of all are kept to the end."""
    if not isinstance(cluster, str):
        raise InputError("With rows that are streamed or on a cluster of machines, cluster= must name a column.")
    rows = surveyed_with(model, table, [cluster])
    if rows.tally.rows != model.rows:
        raise InputError(
            f"The cluster {cluster!r} is missing in {model.rows - rows.tally.rows:,} rows. Fill it in, or leave "
            "such rows out of the fit."
        )
    places, sums = dict[Level, int](), np.zeros((0, size))
    for labels, part in rows.parts.each(functools.partial(_part_sums, without_rows(model), cluster, size)):
        found = [places.setdefault(label, len(places)) for label in labels]
        # A label in the dict costs about as much as twelve numbers.
        if 8 * len(places) * (2 * size + 12) > table.whole.budget:
            raise InputError(
                f"The scores of over {len(places):,} clusters of {cluster!r} do not fit in the memory allowed. "
                "Allow more, as in ls.File(path, memory='16GB'), or use larger clusters."
            )
        if len(places) > len(sums):
            sums = np.pad(sums, ((0, 2 * len(places) - len(sums)), (0, 0)))
        sums[found] += part
    return sums[: len(places)]


def _part_sums(model: Model, cluster: str, size: int, table: Table) -> tuple[list[Level], Array]:
    labels = table.column(cluster).labels  # type: ignore[union-attr]
    blocks = _sums(model.predictors.jacobians(table), scored(model, table)[1], labels.codes, size)
    return list(labels.present), np.vstack(list(blocks))


def _codes(table: Table, cluster: Any) -> Array:
    """Each fitted row's cluster, numbered from 0, from a column or from an array over the rows given or fitted."""
    name = cluster if isinstance(cluster, str) else "cluster"
    column = table.column(cluster) if isinstance(cluster, str) else as_column(name, cluster)
    if isinstance(column, Matrix):
        raise InputError(f"{name!r} must be one column, with a cluster's label for each row.")
    if not isinstance(cluster, str) and np.asarray(cluster).dtype.kind in "iu":
        codes = pd.factorize(np.ravel(cluster))[0]  # as floats, long identifiers would fall together
    else:
        codes = column.labels.codes
    if len(codes) != table.rows:
        if table.positions is None or len(codes) != table.given_rows:
            raise InputError(
                f"cluster has {len(codes):,} values for {table.given_rows:,} rows. Give one for each row of the "
                "table that was fitted, or the name of a column."
            )
        codes = codes[table.positions]
    if (codes < 0).any():
        raise InputError(
            f"The cluster {name!r} is missing in {table.describe_row(int(np.argmax(codes < 0)))}. "
            "Fill it in, or leave such rows out of the fit."
        )
    return pd.factorize(codes)[0]
