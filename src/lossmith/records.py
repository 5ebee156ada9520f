"""The frozen dataclasses that a saved model is made of.

A record's fields hold numbers, text, None, NumPy arrays, other records, and tuples or text-keyed
dicts of those. Its tag and field names are part of the saved format. A field made by `transient` is
neither saved nor pickled.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")

RECORDS: dict[str, type] = {}


def _fields_only(self: Any) -> dict[str, Any]:
    # Cached properties may hold generated functions, which do not pickle.
    return {field.name: getattr(self, field.name) for field in saved_fields(self)}


def _remembered(hash_of: Callable[[Any], int]) -> Callable[[Any], int]:
    # Families are the keys of many caches, and hashing all their text again would slow every small fit.
    def remembered(self: Any) -> int:
        known = vars(self)
        return known["_hash"] if "_hash" in known else known.setdefault("_hash", hash_of(self))

    return remembered


def transient() -> Any:
    """A field that is None in a record that was loaded or unpickled."""
    return dataclasses.field(default=None, compare=False, repr=False, metadata={"transient": True})


def saved_fields(cls: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(cls) if not field.metadata.get("transient")]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record(tag: str) -> Callable[[type[T]], type[T]]:
    """Make a class a frozen dataclass that may be saved under `tag`."""

    def register(cls: type[T]) -> type[T]:
        cls.__getstate__ = _fields_only  # type: ignore[method-assign]
        RECORDS[tag] = dataclasses.dataclass(frozen=True)(cls)
        cls.__hash__ = _remembered(cls.__hash__)  # type: ignore[method-assign, assignment]
        return cls

    return register
