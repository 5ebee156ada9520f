"""The three kinds of column that lossmith computes with, and their making from other libraries' columns."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
import pandas as pd
import scipy.sparse

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.threads import over_spans

Level: TypeAlias = str | float | int | bool

_DAY = np.timedelta64(1, "D")
_EPOCH = np.datetime64("1970-01-01")


@dataclass(frozen=True)
class Numbers:
    """Floats, NaN where missing. `kind` is what they were: number, integer, boolean or date (in days)."""

    values: Array
    kind: str = "number"

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Array | slice) -> Numbers:
        return Numbers(self.values[rows], self.kind)

    @cached_property
    def faults(self) -> tuple[Array, Array] | None:
        """Masks of the missing and the infinite rows, or None if every row is finite."""
        if np.isfinite(self.values).all():
            return None
        return np.isnan(self.values), np.isinf(self.values)

    @cached_property
    def labels(self) -> Labels:
        codes, values = pd.factorize(self.values, sort=True)
        return Labels(codes, tuple(map(self.as_level, values)))

    def as_level(self, value: float) -> Level:
        if self.kind == "date":
            moment = _EPOCH + np.timedelta64(round(value * 86_400_000), "ms")
            return str(np.datetime_as_string(moment, unit="auto"))
        return {"integer": int, "boolean": bool, "number": float}[self.kind](value)


@dataclass(frozen=True)
class Labels:
    """Codes into `levels`, -1 where missing. `declared` says that the user typed the column as categories.

    `doubt` says why text from a file that looks like numbers or dates could not be read as such.
    """

    codes: Array
    levels: tuple[Level, ...]
    declared: bool = False
    doubt: str | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: Array | slice) -> Labels:
        return Labels(self.codes[rows], self.levels, self.declared, self.doubt)

    @cached_property
    def faults(self) -> tuple[Array, Array] | None:
        missing = self.codes < 0
        return (missing, np.zeros_like(missing)) if missing.any() else None

    @property
    def labels(self) -> Labels:
        return self

    @cached_property
    def counts(self) -> Array:
        return np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:]

    @property
    def present(self) -> tuple[Level, ...]:
        return tuple(level for level, count in zip(self.levels, self.counts, strict=True) if count)


@dataclass(frozen=True)
class Codes(Numbers):
    """Whole numbers such as 007, which as the levels of a factor keep the way that they were `written`."""

    written: Labels = field(kw_only=True)

    def take(self, rows: Array | slice) -> Codes:
        return Codes(self.values[rows], self.kind, written=self.written.take(rows))

    @cached_property
    def labels(self) -> Labels:
        return self.written


@dataclass(frozen=True)
class Matrix:
    """Many columns of numbers under one name, dense or CSR, used where they lie."""

    values: Any

    def __len__(self) -> int:
        return self.values.shape[0]

    def take(self, rows: Array | slice) -> Matrix:
        return Matrix(self.values[rows])

    @cached_property
    def faults(self) -> tuple[Array, Array] | None:
        sparse = scipy.sparse.issparse(self.values)
        cells = self.values.data if sparse else self.values.ravel(order="K")
        # A sum of squares reads the cells once, at the speed of memory, and allocates nothing.
        with np.errstate(all="ignore"):
            sums = over_spans(lambda span: np.vdot(cells[span], cells[span]), len(cells), len(cells) > 1e6)
        if np.isfinite(sums).all():
            return None
        return self._rows_where(np.isnan), self._rows_where(np.isinf)

    def _rows_where(self, test: np.ufunc) -> Array:
        if not scipy.sparse.issparse(self.values):
            return test(self.values).any(axis=1)
        found = np.searchsorted(self.values.indptr, np.flatnonzero(test(self.values.data)), side="right") - 1
        return np.bincount(found, minlength=len(self)) > 0


Column: TypeAlias = Numbers | Labels | Matrix


def as_matrix(name: str, values: Any) -> Matrix:
    """A float matrix. One that is already contiguous, in either order, is not copied."""
    if scipy.sparse.issparse(values):
        return Matrix(scipy.sparse.csr_array(values, dtype=float))
    try:
        array = np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else np.asarray(values)
        if array.dtype.kind in "cmM":
            raise TypeError(f"it holds {array.dtype}")
        if array.dtype not in (np.float32, np.float64):
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold real numbers only ({error}). For factors, use a formula.") from None
    if array.ndim not in (1, 2):
        raise InputError(f"{name} has {array.ndim} dimensions. Give a matrix with a row per observation.")
    array = array[:, None] if array.ndim == 1 else array
    return Matrix(array if array.flags.forc else np.ascontiguousarray(array))


def as_column(name: str, values: Any) -> Column:
    """A column from a series of any supported library, an array or a list."""
    if isinstance(values, Numbers | Labels | Matrix):
        return values
    if not isinstance(values, pd.Series | np.ndarray):
        series = nw.from_native(values, series_only=True, pass_through=True)
        if isinstance(series, nw.Series):
            return _from_narwhals(name, series)
    if isinstance(values, np.ndarray | pd.DataFrame) and values.ndim == 2 and values.shape[1] == 1:
        values = np.asanyarray(values)[:, 0]
    if getattr(values, "ndim", 1) != 1 or isinstance(values, str) or not hasattr(values, "__len__"):
        raise InputError(f"Column {name!r} must be one-dimensional, with one value per row.")
    if type(values) is np.ndarray and values.dtype.kind in _KINDS:
        return Numbers(values.astype(float, copy=False), _KINDS[values.dtype.kind])
    return _from_pandas(name, values if isinstance(values, pd.Series) else pd.Series(values))


def as_series(column: Column) -> pd.Series:
    """The inverse of `as_column`."""
    if isinstance(column, Labels):
        series = pd.Series(pd.Categorical.from_codes(column.codes, list(column.levels)))
        return series if column.declared else series.astype(object)
    series = pd.Series(column.values)
    kind = column.kind if isinstance(column, Numbers) else "number"
    if kind == "date":
        return pd.to_datetime((series * 86_400_000).round(), unit="ms")
    if kind == "number" or (series.abs() >= 2**53).any():
        return series
    gapless, nullable = {"integer": ("int64", "Int64"), "boolean": ("bool", "boolean")}[kind]
    return series.astype(nullable if series.hasnans else gapless)


_KINDS = {"f": "number", "i": "integer", "u": "integer", "b": "boolean"}
_OBJECT_KINDS = {
    **dict.fromkeys(("floating", "mixed-integer-float", "decimal", "empty"), "number"),
    "integer": "integer",
    "boolean": "boolean",
}


def _from_pandas(name: str, series: Any) -> Column:
    if isinstance(series.dtype, pd.CategoricalDtype):
        return Labels(series.cat.codes.to_numpy().astype(np.intp), _levels(series.cat.categories), True)
    content = pd.api.types.infer_dtype(series, skipna=True)
    if kind := _KINDS.get(series.dtype.kind) or _OBJECT_KINDS.get(content):
        if isinstance(series.dtype, np.dtype) and series.dtype.kind in _KINDS:
            return Numbers(series.to_numpy(float), kind)
        return Numbers(series.to_numpy(float, na_value=np.nan), kind)
    if series.dtype.kind == "M" or content in ("date", "datetime", "datetime64"):
        return as_days(pd.to_datetime(series, utc=True).dt.tz_localize(None).to_numpy())
    if series.dtype.kind == "m" or content in ("timedelta", "timedelta64"):
        return Numbers(pd.to_timedelta(series).to_numpy() / _DAY)
    if content == "complex":
        raise InputError(f"Column {name!r} holds complex numbers. Use their real part or magnitude.")
    codes, levels = pd.factorize(series if content == "string" else series.map(str, na_action="ignore"), sort=True)
    return Labels(codes, _levels(levels))


def _from_narwhals(name: str, series: nw.Series[Any]) -> Column:
    dtype = series.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        kind = "boolean" if dtype == nw.Boolean else "integer" if dtype.is_integer() else "number"
        return Numbers(np.asarray(series.cast(nw.Float64).to_numpy(), dtype=float), kind)
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        return _from_pandas(name, pd.Series(series.to_numpy()))
    text = series.cast(nw.String)
    levels = list(dtype.categories) if isinstance(dtype, nw.Enum) else sorted(text.unique().drop_nulls())
    if not levels:
        return Labels(np.full(len(text), -1), ())
    codes = text.replace_strict(levels, list(range(len(levels))), default=-1, return_dtype=nw.Int64)
    return Labels(codes.fill_null(-1).to_numpy(), tuple(levels), dtype != nw.String)


def as_days(moments: Array) -> Numbers:
    return Numbers((moments - _EPOCH) / _DAY, "date")


def _levels(values: Any) -> tuple[Level, ...]:
    return tuple(value if isinstance(value, Level) else str(value) for value in values.tolist())
