"""Cells of text as a column of numbers, dates or levels. What could be read in two ways is never guessed."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.tables.columns import Codes, Labels, Level, Numbers, as_days, text_labels
from lossmith.tables.disguises import CURRENCIES, NUMBER, disguised_numbers, first_of
from lossmith.tables.files.description import File, flag
from lossmith.tables.files.wanted import folded
from lossmith.threads import over_spans

_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!", "#NV")
MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "\\N", *_ERRORS)
_USUAL_GAPS = pa.array(MISSING)
# Among numbers and dates these are missing too. Among words they may be levels. A dash may mean zero.
_ALSO_MISSING = r"(?i:na|n/a|n\.a\.?|nan|nat|null|missing)|None|\.|\?"

_TIME = r"(?:(?:T|,? +)\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[AaPp][Mm])? ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)?)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_DAY_AND_MONTH = rf"(?i:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?:\d\d?[a-z.]*[ -]{_MONTH}|{_MONTH}[ -]\d\d?[a-z]*)"
_DATE = rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|{_DAY_AND_MONTH},?[ -]\d{{4}}){_TIME}"
_DATE_WITHOUT_CENTURY = rf"(?:\d\d?/\d\d?/|\d\d[-.]\d\d[-.]|{_DAY_AND_MONTH},?[ -])\d\d{_TIME}"
_QUOTED = re.compile('"[^"]*"')
_EITHER_ORDER = re.compile(r"(\d\d?)([-/.])(\d\d?)[-/.]\d{4}")
# No factor may have so many levels.
_MOST_COMPARED = 20_000
_GLANCED = 300

Place = Callable[[int], str]


class _Doubt(Exception):
    """Why a column that looks like numbers or dates was left as text."""


class Cells:
    """The reading of one file's columns. `opening` is its first cells, which show how it writes decimals."""

    def __init__(self, file: File, opening: Iterable[str], separator: str | None) -> None:
        self.file = file
        given = [file.missing] if isinstance(file.missing, str) else file.missing
        self.missing = pa.array(MISSING if given is None else ["", *map(str, given)], pa.string())
        self.mark = file.decimal or _usual_mark(list(opening), separator)
        self.points_are_decimal = self.mark == "." or (self.mark == "" and separator != ";")
        self.day_first: dict[str, bool] = {}  # by column, so that a later batch of rows need not show it again

    def column(self, name: str, cells: Any, place: Place, levels: tuple[Level, ...] = ()) -> Numbers | Labels:
        """`levels` are those that a fitted model knows for this column."""
        if any(isinstance(level, str) for level in levels):
            return self._known_levels(name, cells, place, levels)
        try:
            found = self._plain_numbers(cells) or self._converted(name, self._labels(cells), place)
        except _Doubt as doubt:
            if levels:
                raise InputError(str(doubt)) from None
            return dataclasses.replace(self._labels(cells), doubt=str(doubt))
        if isinstance(found, Numbers) and found.kind == "integer" and not levels and _are_codes(cells, found.values):
            return Codes(found.values, found.kind, written=self._labels(cells))
        return found

    def _plain_numbers(self, cells: Any) -> Numbers | None:
        quick = self.points_are_decimal and not self.file.date_format
        missing = None if self.file.missing is None else self.missing
        values = plain_floats(cells, missing, len(cells) > 100_000) if quick else None
        return None if values is None else _numbers(values)

    def _labels(self, cells: Any, kept: Iterable[str] = ()) -> Labels:
        """Distinct texts, trimmed and in one Unicode form. Those `kept` are not taken for missing."""
        gaps = set(self.missing.to_pylist()).difference(kept)

        def cleaned(written: Any) -> list[str | None]:
            trimmed = pc.utf8_trim_whitespace(pc.utf8_rtrim(written, "\0"))  # fixed-width exports pad with NUL
            # Quotes survive the reader where a space stands before them.
            texts = (text[1:-1] if _QUOTED.fullmatch(text) else text for text in trimmed.to_pylist())
            return [None if text in gaps else _one_spelling(text) for text in texts]

        return text_labels(cells, cleaned)

    def _known_levels(self, name: str, cells: Any, place: Place, levels: tuple[Level, ...]) -> Numbers | Labels:
        known = {_one_spelling(str(level).strip()): level for level in levels}
        known |= {level: level for level in levels if isinstance(level, str)}
        labels = self._labels(cells, kept=filter(None, known))
        if not known.keys() & set(labels.levels):  # the levels may be dates, spelled another way
            found = self.column(name, cells, place)
            if isinstance(found, Numbers) and found.kind == "date":
                return found
        return Labels(labels.codes, tuple(known.get(str(text), text) for text in labels.levels))

    def _converted(self, name: str, labels: Labels, place: Place) -> Numbers | Labels:
        texts = pa.array(labels.levels, pa.string())
        filled = ~_matching(texts, _ALSO_MISSING) if self.file.missing is None else np.ones(len(texts), dtype=bool)
        codes = np.append(np.where(filled, filled.cumsum() - 1, -1), -1)[labels.codes]
        texts = texts.filter(filled)
        values = Labels(codes, tuple(texts.to_pylist()))
        for convert in (self._formatted_dates, self._written_numbers, _truths, self._dates):
            if (found := convert(name, texts, values, place)) is not None:
                return Numbers(np.append(found.values, np.nan)[codes], found.kind)
        advice = f", or if it marks a gap give {flag('missing', 'TEXT')}"
        if doubt := disguised_numbers(name, values, place, advice) or _lookalikes(name, labels, place):
            raise _Doubt(doubt)
        return labels

    def _written_numbers(self, name: str, texts: Any, column: Labels, place: Place) -> Numbers | None:
        """Numbers as people write them: grouped, with either decimal mark, or all with one currency or percent sign."""
        for pattern, plain in ((r"\pZ", " "), ("\N{MINUS SIGN}", "-"), ("\N{RIGHT SINGLE QUOTATION MARK}", "'")):
            texts = pc.replace_substring_regex(texts, pattern, plain)
        signs = [sign for sign in f"%{CURRENCIES}" if len(texts) and sign in texts[0].as_py()]
        if signs and pc.all(pc.equal(pc.count_substring(texts, signs[0]), 1)).as_py():
            texts = pc.replace_substring_regex(texts, f"^([+-]?)[{signs[0]}] ?| ?[{signs[0]}]$", r"\1")
        fits = {mark: _matching(texts, pattern) for mark, pattern in NUMBER.items()}
        if not (fits["."] | fits[","]).all():
            return None
        marks = [mark for mark in self.file.decimal or ".," if fits[mark].all()]
        if not marks:
            mark = self.file.decimal or max(".,", key=lambda mark: column.counts[fits[mark]].sum())
            raise _Doubt(
                f"Column {name!r} has {first_of(~fits[mark], column, place)}, which is not a number where the "
                f"decimal mark is {mark!r}. Correct it, so that the column has one mark throughout."
            )
        if len(marks) == 2 and (marked := _matching(texts, ".*[.,].*")).any():
            has_commas = _matching(texts, ".*,.*").any()
            marks = [self.mark or ("." if self.points_are_decimal and not has_commas else "?")]
            if marks == ["?"]:
                raise _Doubt(
                    f"Column {name!r} has {first_of(marked, column, place)}, where the mark could be a decimal "
                    f"or a thousands separator. Give {flag('decimal', 'point', 'comma')}."
                )
        digits = pc.replace_substring_regex(texts, "[, ']" if marks[0] == "." else "[. ']", "")
        values = pc.replace_substring(digits, ",", ".").cast(pa.float64()).to_numpy()
        return _numbers(values / 100 if signs == ["%"] else values)

    def _formatted_dates(self, name: str, texts: Any, column: Labels, place: Place) -> Numbers | None:
        if not self.file.date_format or not len(texts):
            return None
        days = _days(texts, self.file.date_format)
        read = ~np.isnan(days.values)
        if read.all():
            return days
        if 2 * column.counts[read].sum() > column.counts.sum():
            raise _Doubt(_not_dates(name, ~read, column, place))
        return None

    def _dates(self, name: str, texts: Any, column: Labels, place: Place) -> Numbers | None:
        full, short = _matching(texts, _DATE), _matching(texts, _DATE_WITHOUT_CENTURY)
        if 2 * column.counts[full | short].sum() <= column.counts.sum():
            return None
        if short.any():
            raise _Doubt(
                f"Column {name!r} has the date {first_of(short, column, place)}, whose year could be read in "
                f"""several ways. Give its format, such as {flag("date_format", '"%d/%m/%y"')}."""
            )
        if not full.all():
            raise _Doubt(_not_dates(name, ~full, column, place))
        days = _days(pa.array(self._year_first(name, column, place), pa.string()), "mixed")
        if np.isnan(days.values).any():
            raise _Doubt(_not_dates(name, np.isnan(days.values), column, place))
        return days

    def _year_first(self, name: str, column: Labels, place: Place) -> list[str]:
        """The dates, with those that could have day or month first rewritten in the one order that fits them all."""
        texts = list(map(str, column.levels))
        matches = [_EITHER_ORDER.match(text) for text in texts]
        first, second = (np.array([int(match[k]) if match else 0 for match in matches]) for k in (1, 3))
        dotted = any(match and match[2] == "." for match in matches)
        if name not in self.day_first and (dotted or (first > 12).any() or (second > 12).any()):
            self.day_first[name] = (first > 12).sum() >= (second > 12).sum()
        if name not in self.day_first and (first != second).any():
            raise _Doubt(
                f"Column {name!r} has the date {first_of(first != second, column, place)}, which could have the day "
                f"""or the month first. Give {flag("date_format", '"%d/%m/%Y"', '"%m/%d/%Y"')}."""
            )
        days, months = (first, second) if self.day_first.get(name) else (second, first)
        if (months > 12).any():
            raise _Doubt(_not_dates(name, months > 12, column, place))
        return [
            f"{match[0][-4:]}-{month:02}-{day:02}{text[match.end() :]}" if match else text
            for text, match, month, day in zip(texts, matches, months, days, strict=True)
        ]


def plain_floats(cells: Any, missing: Any = None, threaded: bool = False) -> Array | None:
    """The cells as floats if they are all numbers as programs write them, which is quick to tell; else None.

    `missing` are the marks of a gap, if they are not the usual ones, and so may themselves be numbers.
    """

    def floats(span: slice) -> Array:
        part = cells[span]
        if missing is None:
            with contextlib.suppress(pa.ArrowInvalid):  # most columns have no gaps, so the search can be spared
                part[:_GLANCED].cast(pa.float64())
                return part.cast(pa.float64()).to_numpy()
        return (
            pc.if_else(pc.is_in(part, _USUAL_GAPS if missing is None else missing), None, part)
            .cast(pa.float64())
            .to_numpy()
        )

    try:
        floats(slice(_GLANCED))  # a failure is slow, so most are found on a few cells
        return np.concatenate(over_spans(floats, len(cells), threaded))
    except pa.ArrowInvalid:
        return None


def _one_spelling(text: str) -> str:
    """Texts that look the same: accents joined to their letters, and plain spaces."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def _usual_mark(cells: list[str], separator: str | None) -> str:
    """The decimal mark of the cells that can be read in one way only: "" if there are none, "?" if they disagree."""

    def is_shown(mark: str, other: str) -> bool:
        marked = (cell.strip() for cell in cells if mark in cell)
        return any(re.fullmatch(NUMBER[mark], cell) and not re.fullmatch(NUMBER[other], cell) for cell in marked)

    # Those who separate by commas seldom write decimals with them.
    shown = [mark for mark, other in (".,", ",.") if (mark, separator) == (".", ",") or is_shown(mark, other)]
    return "?" if len(shown) > 1 else "".join(shown)


def _matching(texts: Any, pattern: str) -> Array:
    return pc.match_substring_regex(texts, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def _numbers(values: Array) -> Numbers:
    def whole(part: Array) -> bool:
        return bool((np.isnan(part) | (np.isfinite(part) & (part == np.floor(part)))).all())

    return Numbers(values, "integer" if whole(values[:100]) and whole(values) else "number")


def _are_codes(cells: Any, values: Array) -> bool:
    """Whether distinct whole numbers would be confused: by leading zeros, or by more digits than a float holds."""
    longer = cells.filter(pc.and_(pc.starts_with(cells, "0"), pc.not_equal(cells, "0")))
    padded = len(longer) and _matching(longer, r"0\d+").any()
    return bool(padded or (np.abs(values) >= 2**53).any())


def _truths(name: str, texts: Any, column: Labels, place: Place) -> Numbers | None:
    if not _matching(texts, "(?i:true|false)").all():
        return None
    return Numbers(_matching(texts, "(?i:true)").astype(float), "boolean")


def _days(texts: Any, date_format: str) -> Numbers:
    try:
        moments = pd.to_datetime(pd.Series(texts.to_pylist()), format=date_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(f"Cannot use the date format {date_format!r}: {error}.") from None
    return as_days(moments.dt.tz_localize(None).to_numpy())


def _not_dates(name: str, stray: Array, column: Labels, place: Place) -> str:
    found = first_of(stray, column, place)
    return f"Column {name!r} should hold dates, but has {found}, which does not read like the others. Correct it."


def _lookalikes(name: str, column: Labels, place: Place) -> str | None:
    """The same word typed in two ways would be two levels."""
    if len(column.levels) > _MOST_COMPARED:
        return None
    seen: dict[str, int] = {}
    for code in np.argsort(-column.counts, kind="stable"):
        usual = seen.setdefault(folded(str(column.levels[code])).rstrip("."), code)
        if usual != code:
            found = first_of(np.arange(len(column.levels)) == code, column, place)
            return f"Column {name!r} has {found}, and elsewhere {column.levels[usual]!r:.80}. Spell them alike."
    return None
