"""Records to the values that JSON has, and back, checked against the annotations of their fields.

A tuple is a list. Whatever else JSON lacks is an object whose key "@" says what it is: a record's tag,
"dict", "array", or "float" for a number that is not finite.
"""

from __future__ import annotations

import base64
import dataclasses
import functools
import math
import types
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.records import RECORDS, saved_fields

_DTYPES = ("bool", "int8", "uint8", "int16", "int32", "int64", "float32", "float64")
# Longer arrays are written as their bytes, which is smaller and much quicker to read.
_MOST_LISTED = 1_000
_MAX_DEPTH = 200


class Malformed(Exception):
    """A value that records cannot hold. The message starts with its place."""


def encode(value: Any, place: str = "model") -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"@": "float", "value": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [encode(item, f"{place}[{k}]") for k, item in enumerate(value)]
    if isinstance(value, np.ndarray) and value.dtype.name in _DTYPES:
        return _encode_array(value)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"@": "dict", "items": [[key, encode(item, f"{place}[{key!r}]")] for key, item in value.items()]}
    for tag, cls in RECORDS.items():
        if type(value) is cls:
            return {"@": tag} | {f.name: encode(getattr(value, f.name), f"{place}.{f.name}") for f in saved_fields(cls)}
    raise Malformed(f"{place} is a {type(value).__name__}, which is not data")


def decode(data: Any, place: str = "model", depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise Malformed(f"{place[:60]}... is nested more than {_MAX_DEPTH} deep")
    match data:
        case None | int() | float() | str():
            return data
        case list():
            return tuple(decode(item, f"{place}[{k}]", depth + 1) for k, item in enumerate(data))
        case {"@": "float", "value": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"@": "dict", "items": list(items)} if all(map(_is_item, items)):
            return {key: decode(item, f"{place}[{key!r:.40}]", depth + 1) for key, item in items}
        case {"@": "array", "dtype": str(dtype), "shape": list(shape), "order": "C" | "F" as order, "values": values}:
            return _decode_array(values, dtype, shape, order, place)
        case {"@": str(tag), **fields} if tag in RECORDS:
            decoded = {str(name): decode(item, f"{place}.{name!s:.40}", depth + 1) for name, item in fields.items()}
            return _record(RECORDS[tag], decoded, place)
    raise Malformed(f"{place} is of a kind that this version does not know ({data.get('@')!r:.40})")


def _is_item(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str)


def _encode_array(array: Array) -> dict[str, Any]:
    # The order in memory is kept, since it decides the order of sums and so the last digit of a prediction.
    order: Any = "F" if np.isfortran(array) else "C"
    cells = array.ravel(order)
    if cells.size <= _MOST_LISTED and np.isfinite(cells).all():
        values: Any = cells.tolist()
    else:
        values = base64.b64encode(cells.astype(cells.dtype.newbyteorder("<"), copy=False).data).decode()
    return {"@": "array", "dtype": array.dtype.name, "shape": list(array.shape), "order": order, "values": values}


def _decode_array(values: Any, dtype: str, shape: list[Any], order: Any, place: str) -> Array:
    if dtype not in _DTYPES or not all(type(length) is int and length >= 0 for length in shape):
        raise Malformed(f"{place} is an array with an unknown type or shape")
    allowed = {"b": (bool,), "f": (float, int)}.get(np.dtype(dtype).kind, (int,))
    try:
        if isinstance(values, str):
            cells = np.frombuffer(base64.b64decode(values, validate=True), np.dtype(dtype).newbyteorder("<"))
            return cells.astype(dtype).reshape(shape, order=order)
        if isinstance(values, list) and all(type(cell) in allowed for cell in values):
            with np.errstate(over="raise"):
                return np.array(values, dtype).reshape(shape, order=order)
    except (ValueError, ArithmeticError):
        pass
    raise Malformed(f"{place} is an array whose values do not fit its type and shape")


def _record(cls: type, values: dict[str, Any], place: str) -> Any:
    """A field that the file lacks takes its default, so a later release may add fields that have one."""
    annotations = field_types(cls)
    for name, value in values.items():
        if name not in annotations:
            raise Malformed(f"{place} has a field that this version does not know ({name!r:.40})")
        if not conforms(value, annotations[name]):
            raise Malformed(f"{place}.{name} holds the wrong kind of value")
    for field in saved_fields(cls):
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise Malformed(f"{place}.{field.name} is missing")
    return cls(**values)


@functools.cache
def field_types(cls: type) -> dict[str, Any]:
    """The annotation of each saved field. The others may name what exists only for a type checker."""
    names = {field.name for field in saved_fields(cls)}
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        own = {name: text for name, text in vars(base).get("__annotations__", {}).items() if name in names}
        found |= typing.get_type_hints(type(base.__name__, (), {"__annotations__": own, "__module__": base.__module__}))
    return found


def conforms(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (Any, object):
        return True
    if origin in (typing.Union, types.UnionType):
        return any(conforms(value, choice) for choice in arguments)
    if origin is typing.Literal:
        return isinstance(value, str | int) and value in arguments
    if origin in (int, float):
        return type(value) in (int, origin)
    if getattr(origin, "_is_protocol", False):
        return type(value) in RECORDS.values()
    if not isinstance(value, origin):
        return False
    if isinstance(value, dict) and arguments:
        return all(conforms(item, arguments[1]) for item in value.values())
    if isinstance(value, tuple) and arguments:
        kinds = arguments[:1] * len(value) if origin is not tuple or arguments[-1] is ... else arguments
        return len(kinds) == len(value) and all(map(conforms, value, kinds))
    return True
