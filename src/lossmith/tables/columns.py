"""The three kinds of column that lossmith computes with, and their making from other libraries' columns."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.threads import over_spans, single_threaded_blas

Level: TypeAlias = str | float | int | bool

_THREADED_FROM_ROWS = 100_000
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
        if _are_surely_finite(self.values) or np.isfinite(self.values).all():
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
        return (self.codes < 0, np.zeros(len(self), dtype=bool)) if self.codes.min(initial=0) < 0 else None

    @property
    def labels(self) -> Labels:
        return self

    @cached_property
    def counts(self) -> Array:
        filled = self.codes if self.faults is None else self.codes[~self.faults[0]]
        return np.bincount(filled, minlength=len(self.levels))

    @property
    def present(self) -> tuple[Level, ...]:
        return tuple(level for level, count in zip(self.levels, self.counts.tolist(), strict=True) if count)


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
        if _are_surely_finite(self.values.ravel("K") if isinstance(self.values, np.ndarray) else self.values.data):
            return None
        return self._rows_where(np.isnan), self._rows_where(np.isinf)

    def _rows_where(self, test: np.ufunc) -> Array:
        if not scipy.sparse.issparse(self.values):
            return test(self.values).any(axis=1)
        found = np.searchsorted(self.values.indptr, np.flatnonzero(test(self.values.data)), side="right") - 1
        return np.bincount(found, minlength=len(self)) > 0


Column: TypeAlias = Numbers | Labels | Matrix


def _are_surely_finite(cells: Array) -> bool:
    """A sum of squares reads the cells once, at the speed of memory, and allocates nothing. It may overflow."""
    if len(cells) < 10_000:  # beyond which BLAS would wake its own threads
        return math.isfinite(np.vdot(cells, cells))
    if len(cells) < 200_000:
        return bool(np.isfinite(cells).all())
    with single_threaded_blas():
        sums = over_spans(lambda span: np.vdot(cells[span], cells[span]), len(cells), len(cells) > 500_000)
    return all(map(math.isfinite, sums))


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
    if isinstance(values, pd.Series):
        return _from_pandas(name, values)
    if not isinstance(values, np.ndarray):
        series = nw.from_native(values, series_only=True, pass_through=True)
        if isinstance(series, nw.Series):
            return _from_narwhals(name, series)
    if isinstance(values, np.ndarray | pd.DataFrame) and values.ndim == 2 and values.shape[1] == 1:
        values = np.asanyarray(values)[:, 0]
    if getattr(values, "ndim", 1) != 1 or isinstance(values, str) or not hasattr(values, "__len__"):
        raise InputError(f"Column {name!r} must be one-dimensional, with one value per row.")
    if type(values) is np.ndarray and values.dtype.kind in _KINDS:
        return Numbers(values.astype(float, copy=False), _KINDS[values.dtype.kind])
    return _from_pandas(
        name, pd.Series(values, dtype=object if getattr(values, "dtype", None) == "O" else None, copy=False)
    )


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
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in _KINDS:
        return Numbers(series.to_numpy(float), _KINDS[dtype.kind])
    if isinstance(dtype, pd.CategoricalDtype):
        return Labels(series.array.codes.astype(np.intp), _levels(dtype.categories), True)
    content = pd.api.types.infer_dtype(series, skipna=True)
    if kind := _KINDS.get(dtype.kind) or _OBJECT_KINDS.get(content):
        return Numbers(series.to_numpy(float, na_value=np.nan), kind)
    if content == "string" and isinstance(series.array, pd.arrays.ArrowExtensionArray):
        return text_labels(pa.array(series.array))
    if dtype.kind == "M" or content in ("date", "datetime", "datetime64"):
        return as_days(pd.to_datetime(series, utc=True).dt.tz_localize(None).to_numpy())
    if dtype.kind == "m" or content in ("timedelta", "timedelta64"):
        return Numbers(pd.to_timedelta(series).to_numpy() / _DAY)
    if content == "complex":
        raise InputError(f"Column {name!r} holds complex numbers. Use their real part or magnitude.")
    texts = series if content == "string" else series.map(str, na_action="ignore")
    codes, levels = pd.factorize(texts.to_numpy(object), sort=True)
    return Labels(codes, _levels(levels))


def _from_narwhals(name: str, series: nw.Series[Any]) -> Column:
    dtype = series.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        kind = "boolean" if dtype == nw.Boolean else "integer" if dtype.is_integer() else "number"
        floats = series if dtype == nw.Float64 else series.cast(nw.Float64)
        return Numbers(np.asarray(floats.to_numpy(), dtype=float), kind)
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        return _from_pandas(name, pd.Series(series.to_numpy()))
    native = series.to_native()
    text = native if isinstance(native, pa.ChunkedArray) else pa.chunked_array(series)
    if dtype == nw.Enum or (dtype == nw.Categorical and text.type.ordered):
        order = dtype.categories if isinstance(dtype, nw.Enum) else text.combine_chunks().dictionary.to_pylist()
        return dataclasses.replace(text_labels(text, order=tuple(map(str, order))), declared=True)
    return dataclasses.replace(text_labels(text), declared=dtype != nw.String)


def _as_written(texts: Any) -> list[str | None]:
    return [None if text is None else str(text) for text in texts.to_pylist()]


def text_labels(
    text: Any, read: Callable[[Any], list[str | None]] = _as_written, order: tuple[str, ...] | None = None
) -> Labels:
    """Labels from Arrow's text. `read` gives each distinct text's level, or None. Levels sort, or have `order`."""

    def encoded(span: slice) -> tuple[slice, Any, list[str | None]]:
        part = text[span].dictionary_encode()
        part = part.combine_chunks() if isinstance(part, pa.ChunkedArray) else part
        return span, part.indices, read(part.dictionary)

    parts = over_spans(encoded, len(text), len(text) >= _THREADED_FROM_ROWS)
    levels = order or tuple(sorted({level for *_, met in parts for level in met if level is not None}))
    index: dict[str | None, int] = {level: code for code, level in enumerate(levels)}
    codes = np.empty(len(text), np.intp)
    for span, indices, met in parts:
        filled = indices.cast(pa.int64()).fill_null(len(met)) if indices.null_count else indices
        np.array([*(index.get(level, -1) for level in met), -1]).take(filled.to_numpy(), out=codes[span], mode="clip")
    return Labels(codes, levels)


def as_days(moments: Array) -> Numbers:
    return Numbers((moments - _EPOCH) / _DAY, "date")


def _levels(values: Any) -> tuple[Level, ...]:
    return tuple(value if isinstance(value, Level) else str(value) for value in values.tolist())
