"""The covariance of the scores when rows depend on each other within clusters."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from lossmith.arrays import Array
from lossmith.errors import InputError, warn
from lossmith.hypotheses.designs.design import Design, Ones
from lossmith.model.fitted import Model, Training
from lossmith.model.inference.propagation import Jacobians, require_uncertainty
from lossmith.model.inference.revisit import (
    batch_jacobians,
    require_same_rows,
    require_unchanged,
    scored,
    scored_batch,
    surveyed_with,
)
from lossmith.model.inference.shrinkage import own_coordinates, row_scores
from lossmith.tables.columns import Level, Matrix, as_column
from lossmith.tables.large.partitioned import Surveyed
from lossmith.tables.table import Table
from lossmith.threads import chunks

_FEW_CLUSTERS = 10
# The most summed scores that are held at once.
_MOST_CELLS = 4_000_000


def cluster_meat(model: Model, purpose: str, training: Training, cluster: Any) -> tuple[Array, int]:
    """The sum over clusters of the outer products of their summed scores, and the number of clusters."""
    table, objective, point = training.setup.problem.table, training.setup.objective, training.point
    size = len(require_uncertainty(model).covariance)
    if isinstance(table, Surveyed):
        require_same_rows(model, purpose, training)
        sums = _streamed_sums(model, table, cluster, size)
        meat, count = sums.T @ sums, len(sums)
    else:
        batch, codes = objective.batches.first, _codes(table, cluster)
        total, scores, _ = scored_batch(objective.loss, point, 1, batch)
        require_unchanged(model, purpose, *total)
        has_groups = own_coordinates(model) > 0
        jacobians = model.predictors.jacobians(table) if has_groups else batch_jacobians(objective.loss, point, batch)
        blocks = _sums(jacobians, scores, codes, size)
        meat, count = functools.reduce(np.add, (block.T @ block for block in blocks)), int(codes.max()) + 1
    name = f" of {cluster!r}" if isinstance(cluster, str) else ""
    if count < 2:
        raise InputError(f"Every row is in the same cluster{name}. Errors by cluster need at least two.")
    if count < _FEW_CLUSTERS:
        warn(f"With only {count} clusters{name}, the standard errors are rough and tend to be too small.")
    return meat, count


def _sums(jacobians: Jacobians, scores: dict[int, Array], codes: Array, size: int) -> Iterator[Array]:
    """The summed score of each cluster in the order of their codes, a few clusters at a time."""
    count, each_row = int(codes.max()) + 1, np.arange(len(codes) + 1)
    if not all(design.blocks for _, design in jacobians.values()):
        sums = np.zeros((count, size))
        for rows, found in row_scores(jacobians, scores, size):
            np.add.at(sums, codes[rows], found)
        yield sums
        return
    step = max(_MOST_CELLS // size, 1)
    adders = {k: scipy.sparse.csc_array((scores[k], codes, each_row), (count, len(codes))) for k in jacobians}
    adders = adders if count <= step else {k: adder.tocsr() for k, adder in adders.items()}
    for clusters in chunks(slice(0, count), step):
        sums = np.zeros((clusters.stop - clusters.start, size))
        for k, (span, design) in jacobians.items():
            sums[:, span] += _added_up(adders[k] if count <= step else adders[k][clusters], design)
        yield sums


def _added_up(adder: Any, design: Design) -> Array:
    """The product of a sparse matrix and a design, no block of which is copied."""
    stored = np.empty((design.width, adder.shape[0])).T
    for block, span in zip(design.blocks, design.spans, strict=True):
        if isinstance(block, Ones):
            stored[:, span.start] = adder @ np.ones(design.rows)
        elif scipy.sparse.issparse(block):
            stored[:, span] = (adder @ block).toarray()
        elif block.flags.c_contiguous and block.dtype == float:
            stored[:, span] = adder @ block
        else:
            for place, column in enumerate(block.T, span.start):
                stored[:, place] = adder @ column
    return stored[:, design.columns]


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
    for labels, part in rows.parts.each(functools.partial(_part_sums, model.without_rows(), cluster, size)):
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
    codes, present = pd.factorize(labels.codes)
    blocks = _sums(model.predictors.jacobians(table), scored(model, table)[1], codes, size)
    return [labels.levels[code] for code in present], np.vstack(list(blocks))


def _codes(table: Table, cluster: Any) -> Array:
    """Each fitted row's cluster, numbered from 0, from a column or from an array over the rows given or fitted."""
    name = cluster if isinstance(cluster, str) else "cluster"
    column = table.column(cluster) if isinstance(cluster, str) else as_column(name, cluster)
    if isinstance(column, Matrix):
        raise InputError(f"{name!r} must be one column, with a cluster's label for each row.")
    is_whole = not isinstance(cluster, str) and np.asarray(cluster).dtype.kind in "iu"
    # As floats, long identifiers would fall together.
    codes = pd.factorize(np.ravel(cluster))[0] if is_whole else column.labels.codes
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
    return codes if np.bincount(codes).all() else pd.factorize(codes)[0]
