"""Reading a formula into terms. formulaic supplies the grammar, and is never asked to evaluate anything."""

from __future__ import annotations

import ast
import functools
import re
from dataclasses import dataclass

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser

from lossmith.algebra.parser import names_in, syntax_tree
from lossmith.errors import InputError

MAX_FORMULA_LENGTH = 100_000

_PARSER = DefaultFormulaParser()
_QUOTED = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*"|\{[^{}]*\}""")


@dataclass(frozen=True)
class Source:
    """One factor of a term: a column's name if `is_name`, and otherwise an expression."""

    text: str
    is_name: bool

    @property
    def tree(self) -> ast.expr:
        return ast.Name(self.text) if self.is_name else syntax_tree(self.text)

    @property
    def names(self) -> list[str]:
        return [self.text] if self.is_name else names_in(self.tree)


Terms = tuple[tuple[Source, ...], ...]


def responses_of(formula: str) -> tuple[Source, ...]:
    """What stands left of the tilde."""
    left, _ = _sides(formula)
    terms = _terms(f"0 + {left}", ()) if left.strip() else ()
    if not terms or any(len(term) != 1 for term in terms):
        raise InputError(f"The formula {formula!r} needs a response left of the ~, as in 'y ~ x'.")
    return tuple(term[0] for term in terms)


def terms_of(formula: str, available: tuple[str, ...]) -> Terms:
    """What stands right of the tilde, lowest degree first. `()` is the intercept; `.` means `available`."""
    return _terms(_sides(formula)[1], available)


def _sides(formula: str) -> tuple[str, str]:
    if not isinstance(formula, str):
        raise InputError(f"A formula is text such as 'y ~ x', not {type(formula).__name__}.")
    if len(formula) > MAX_FORMULA_LENGTH:
        raise InputError(f"The formula has {len(formula):,} characters; the limit is {MAX_FORMULA_LENGTH:,}.")
    tilde = _QUOTED.sub(lambda quoted: "_" * len(quoted[0]), formula).find("~")
    return formula[: max(tilde, 0)], formula[tilde + 1 :]


@functools.lru_cache(maxsize=256)
def _terms(text: str, available: tuple[str, ...]) -> Terms:
    _refuse_bare_power(text)
    try:
        parsed = _PARSER.get_terms(text, context={"__formulaic_variables_available__": list(available)})
        terms = [[(f.expr, f.eval_method.value) for f in term.factors] for term in parsed.root]
    except (FormulaicError, SyntaxError, AttributeError, ValueError, TypeError, RecursionError) as error:
        reason = str(error).splitlines()[0] if isinstance(error, FormulaicError) else "It is not a sum of terms."
        raise InputError(
            f"Cannot read {text.strip()!r} as part of a formula. {reason} "
            "A name with spaces or symbols goes between back-ticks."
        ) from None
    for term in terms:
        if any(method == "literal" for _, method in term) and term != [("1", "literal")]:
            raise InputError(f"A number cannot be part of a term in {text.strip()!r}. Use I(...) for arithmetic.")
    sources = (tuple(Source(expr, method == "lookup") for expr, method in t if method != "literal") for t in terms)
    return tuple(sorted(sources, key=len))


def _refuse_bare_power(text: str) -> None:
    """The grammar reads x^2 as x, which nobody means. (a + b)^2 is valid, and so is a power inside a call."""
    in_call: list[bool] = []
    previous, closed_call = "", False
    for token in re.findall(r"[\w.]+|\*\*|\S", _QUOTED.sub("x", text)):
        after_name = re.match(r"[\w.]", previous) is not None
        if token == "(":
            in_call.append(after_name or any(in_call[-1:]))
        elif token == ")" and in_call:
            closed_call = in_call.pop()
        elif token in ("^", "**") and not any(in_call[-1:]) and previous != "." and (after_name or closed_call):
            raise InputError(
                f"In {text.strip()!r} a power of one term would mean the term itself. "
                "For a square write I(x**2), or poly(x, 2)."
            )
        previous = token
