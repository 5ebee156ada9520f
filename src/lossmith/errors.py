"""The errors and warnings that lossmith raises on purpose."""

from __future__ import annotations

import difflib
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_PACKAGE = str(Path(__file__).parent)


class LossmithError(Exception):
    """Something the user can mend. The message names the cause and the remedy."""


class InputError(LossmithError, ValueError):
    """A table, formula, expression or option cannot be used as given."""


class ConvergenceError(LossmithError, RuntimeError):
    """No maximum was found. `last` holds the coefficients that the solver had reached."""

    def __init__(self, message: str, last: Any = None) -> None:
        super().__init__(message)
        self.last = last


class SeparationError(ConvergenceError):
    """A numeric column predicts the response perfectly, so no finite estimate exists."""


class LossmithWarning(UserWarning):
    """The result stands, but the user should know how it was reached."""


def warn(message: str) -> None:
    """Warn at the line of the caller's own code."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, LossmithWarning, stacklevel=level)


def listed(names: Iterable[object], most: int = 12) -> str:
    """Quoted names for a message, cut short when there are many."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def unknown(kind: str, word: object, choices: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest real one or else all of them."""
    by_folded = {choice.casefold(): choice for choice in choices}
    near = difflib.get_close_matches(str(word).casefold(), by_folded, n=1)
    hint = f"Did you mean {by_folded[near[0]]!r}?" if near else f"Choose from {listed(by_folded.values())}."
    return InputError(f"There is no {kind} {word!r}. {hint}")
