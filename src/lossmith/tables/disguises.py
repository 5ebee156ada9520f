"""Recognising text that was meant to hold numbers or to name rows, so that it never quietly becomes a factor."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from lossmith.arrays import Array
from lossmith.tables.columns import Labels

# Thousands may be grouped by the other mark, a space or an apostrophe, and in India's twos.
_NUMBER = (
    "[+-]?(?:(?:[0-9]+|[1-9][0-9]{0,2}(?:[GROUP '][0-9]{3})+|[1-9][0-9]?(?:[GROUP][0-9]{2})+[GROUP][0-9]{3})"
    "(?:[MARK][0-9]*)?|[MARK][0-9]+)(?:[eE][+-]?[0-9]+)?|[+-]?(?i:inf|infinity)"
)
NUMBER = {mark: _NUMBER.replace("MARK", mark).replace("GROUP", group) for mark, group in (".,", ",.")}
CURRENCIES = "$€£¥₹₩₽₺₪"

_ANY_NUMBER = re.compile("|".join(NUMBER.values()))
_WITH_UNIT = re.compile(
    rf"([<>~({CURRENCIES}]*|[A-Z]{{3}} )\s?[-+\N{{MINUS SIGN}}]?\d[\d.,\s]{{0,30}}(\D{{0,12}}[23]?)"
)
# From this many distinct values, numbers are measurements and not the names of a few groups.
_MANY = 10
_FEWEST_IDENTIFIERS = 60


def disguised_numbers(name: str, column: Labels, describe_row: Callable[[int], str], advice: str = "") -> str | None:
    """Why this text is probably numbers, or None. Whole numbers throughout are codes, such as "007"."""
    texts = [str(level).strip() for level in column.levels]
    plain = is_number(column)
    if _mostly(plain, column.counts):
        if plain.all() and all(text.lstrip("+-").isdigit() for text in texts):
            return None
        return not_numbers(name, column, describe_row, advice)
    matches = [_WITH_UNIT.fullmatch(text) for text in texts]
    units = Counter(match.groups() for match in matches if match)
    for unit, distinct in units.most_common(1):
        same = np.array([bool(match and match.groups() == unit) for match in matches])
        varied = distinct > _MANY or (distinct > 2 and 2 * distinct > len(column))
        if varied and unit[1] != "th" and _mostly(same | plain, column.counts):
            is_negative = unit in (("(", ")"), ("", "-"))  # as accountants write them
            remedy = "Write a negative number with a minus before it" if is_negative else "Remove the unit"
            return (
                f"Column {name!r} should hold numbers, but has text beside them, as in "
                f"{first_of(same, column, describe_row)}. {remedy}, or convert the column to numbers."
            )
    return None


def identifier(name: str, column: Labels) -> str | None:
    """A factor with a level for each row would fit every row exactly, and take a long time about it."""
    distinct = np.count_nonzero(column.counts)
    if distinct < _FEWEST_IDENTIFIERS or distinct < 0.9 * len(column):
        return None
    return (
        f"Column {name!r} has {distinct:,} different values in {len(column):,} rows, like an identifier, and each "
        f"would take a coefficient. Leave it out, as in 'y ~ . - {name}'."
    )


def not_numbers(name: str, column: Labels, describe_row: Callable[[int], str], advice: str = "") -> str:
    words = ~is_number(column)
    if not words.any():
        found = first_of(~words, column, describe_row)
        return f"Column {name!r} should hold numbers, but has them as text, such as {found}. Convert it to numbers."
    found = first_of(words, column, describe_row)
    return f"Column {name!r} should hold numbers, but has the text {found}. Correct that value{advice}."


def is_number(column: Labels) -> Array:
    """Which levels read as numbers, with either decimal mark."""
    return np.array([bool(_ANY_NUMBER.fullmatch(str(level).strip())) for level in column.levels], dtype=bool)


def first_of(chosen: Array, column: Labels, describe_row: Callable[[int], str]) -> str:
    """The first of the chosen levels and its place. It has none if its rows were left out."""
    rows = np.append(chosen, False)[column.codes]
    if not rows.any():
        return f"{column.levels[int(np.argmax(chosen))]!r:.80}"
    row = int(np.argmax(rows))
    return f"{column.levels[column.codes[row]]!r:.80} in {describe_row(row)}"


def _mostly(chosen: Array, counts: Array) -> bool:
    """By rows, or by distinct values, since one word for "none" may fill most rows."""
    return bool(2 * counts[chosen].sum() > counts.sum() or chosen.sum() > max(_MANY / 2, len(chosen) / 2))
