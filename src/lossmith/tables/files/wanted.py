"""What the caller knows of a file before it is read: the names of some columns, and perhaps their levels."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from lossmith.tables.columns import Level

# A name in back-ticks, or a bare one that is neither called, nor a keyword, nor within quotes.
_NAME = re.compile(r"""`([^`]+)`|'[^']*'|"[^"]*"|(?<![\w.])([^\W\d][\w.]*+)(?!\s*(?:\(|=(?!=)))""")
_EVERY_COLUMN = re.compile(r"(?<![\w.])\.(?![\w.])")


@dataclass(frozen=True)
class Wanted:
    """`names` may hold words that are not columns. The rest is known from a fitted model.

    Of its `predictors`, it takes those in `numbers` as such. Where they are given, every row is to be predicted.
    """

    names: tuple[str, ...] = ()
    every_column: bool = False
    levels: Mapping[str, tuple[Level, ...]] = field(default_factory=dict)
    numbers: tuple[str, ...] = ()
    predictors: tuple[str, ...] = ()

    @cached_property
    def _by_folded(self) -> dict[str, str]:
        return {folded(name): name for name in self.names}

    def found_in(self, cells: Sequence[str]) -> int:
        """How many of the names are among these cells."""
        return len(self._by_folded.keys() & map(folded, cells))

    def is_header(self, cells: Sequence[str]) -> bool:
        """Whether no other row could have a better claim to be the header."""
        return self.found_in(cells) == len(self._by_folded) > 1

    def respelled(self, header: Sequence[str]) -> list[str]:
        """The header, with the wanted spelling of each name that differs from it only in case or spacing."""
        cleaned = [unicodedata.normalize("NFC", " ".join(name.split())) for name in header]
        names = [given if given in self.names else name for given, name in zip(header, cleaned, strict=True)]
        absent = {key: name for key, name in self._by_folded.items() if name not in names}
        return [name if name in self.names else absent.get(folded(name), name) for name in names]


def named_in(*arguments: object) -> Wanted:
    """The columns that formulas and options name. Lists and dicts are searched, and what is not text is ignored."""
    texts = _texts(arguments)
    whole = [text for text in texts if "~" not in text]  # an option may name a column without back-ticks
    words = [quoted or bare for text in texts for quoted, bare in _NAME.findall(text)]
    starts = [
        each["start"] for each in arguments if isinstance(each, Mapping) and isinstance(each.get("start"), Mapping)
    ]
    # A curve's parameter k must not claim the column K.
    names = (name for name in dict.fromkeys([*words, *whole]) if name and not any(name in start for start in starts))
    return Wanted(tuple(names), any(map(_EVERY_COLUMN.search, texts)))


def _texts(value: object) -> list[str]:
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key not in ("family", "link", "penalty", "hypothesis")]
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts(item)]
    return [value] if isinstance(value, str) else []


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
