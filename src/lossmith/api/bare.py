"""Values and matrices that are given in place of a table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np

from lossmith.errors import InputError, listed
from lossmith.tables.columns import Matrix, as_matrix
from lossmith.tables.opening import as_table
from lossmith.tables.table import Table


def is_bare(values: Any) -> bool:
    """Whether these are values, rather than a table with named columns."""
    series = nw.from_native(values, series_only=True, pass_through=True) if hasattr(values, "dtype") else None
    return isinstance(values, np.ndarray | list | tuple | range) or isinstance(series, nw.Series)


def table_of(values: Any, names: Sequence[str] | None = None) -> Table:
    """A table from a vector or a matrix of responses. Unless `names` are given they are y, or y1, y2 and so on."""
    if not is_bare(values):
        return as_table(values)
    try:
        dimensions = np.ndim(values)
    except ValueError:  # rows of unequal length
        dimensions = 0
    if dimensions not in (1, 2):
        raise InputError("Give the values as a vector, or as a matrix with a row per observation.")
    columns = [values] if dimensions == 1 else list(np.asanyarray(values).T)
    names = names or (["y"] if len(columns) == 1 else [f"y{j + 1}" for j in range(len(columns))])
    if len(names) != len(columns):
        raise InputError(f"The fit has {len(names)} response(s), and the values have {len(columns)} column(s).")
    return as_table(dict(zip(names, columns, strict=True)))


def column_names(values: Any) -> tuple[str, ...]:
    """Those of a data frame whose columns all have a name. Other matrices have none."""
    names = () if isinstance(values, np.ndarray) else getattr(values, "column_names", getattr(values, "columns", ()))
    return tuple(map(str, names)) if all(isinstance(name, str) for name in names) else ()


def matrix_like(fitted: tuple[str, ...], option: str, values: Any) -> Matrix:
    """A matrix for new rows. Where both it and the one `fitted` name their columns, those are matched by name."""
    names = column_names(values) if fitted else ()
    if not names or names == fitted:
        return as_matrix(option, values)
    if lacking := [name for name in fitted if name not in names]:
        raise InputError(
            f"{option} had the column {listed(lacking)} when the model was fitted, and now lacks it. "
            "To match columns by position, give an array."
        )
    if len(set(fitted)) < len(fitted) or len(set(names)) < len(names):
        raise InputError(f"{option} has columns of the same name, which cannot be matched. Give an array.")
    return as_matrix(option, nw.from_native(values).select(*fitted).to_native())


def are_same(one: Matrix, other: Matrix) -> bool:
    first, second = one.values, other.values
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.array_equal(first, second, equal_nan=True)
    return first.shape == second.shape and not (first != second).sum()
