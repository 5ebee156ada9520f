"""Reading a formula into terms. formulaic supplies the grammar, and is never asked to evaluate anything."""

from __future__ import annotations

import ast
import functools
import math
import re
from keyword import iskeyword
from typing import Any, NamedTuple

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser

from lossmith.algebra.parser import names_in, syntax_tree
from lossmith.errors import InputError

MAX_FORMULA_LENGTH = 100_000
MAX_TERMS = 200_000

_PARSER = DefaultFormulaParser()
_QUOTED = re.compile(r"""`[^`]*`|'[^']*'|"[^"]*"|\{[^{}]*\}""")
_NAME = re.compile(r"""'[^']*'|"[^"]*"|%in%|`(?P<quoted>[^`]+)`|(?<![\w.])(?P<word>[^\W\d]\w*(?:\.\w+)*)""")
_SYNTAX = {"and", "or", "not", "if", "else", "True", "False", "None"}


class Source(NamedTuple):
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
    if any(len(term) > 1 for term in terms):
        raise InputError(f"Left of the ~, arithmetic goes inside I(). Write I({left.strip()}).")
    if not terms or not all(terms):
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
    return _split(formula)


@functools.lru_cache(maxsize=256)
def _split(formula: str) -> tuple[str, str]:
    tilde = _QUOTED.sub(lambda quoted: "_" * len(quoted[0]), formula).find("~")
    return formula[: max(tilde, 0)], formula[tilde + 1 :]


@functools.lru_cache(maxsize=256)
def _terms(text: str, available: tuple[str, ...]) -> Terms:
    _refuse_bare_power(text)
    names = _Placeholders(text, available)
    masked = _NAME.sub(names.mask, text)
    context = {"__formulaic_variables_available__": [names.given.get(name, name) for name in available]}
    scaled = InputError(f"A number cannot be part of a term in {text.strip()!r}. Use I(...) for arithmetic.")
    try:
        if re.search(r"[*^:/]", masked) and _work(_PARSER.get_ast(masked, context=context), len(available)) > MAX_TERMS:
            raise InputError(f"{text.strip()!r:.200} expands to more than {MAX_TERMS:,} terms. Cross fewer columns.")
        parsed = _PARSER.get_terms(masked, context=context)
        terms = [[(f.expr, f.eval_method.value) for f in term.factors] for term in parsed.root]
    except InputError:
        raise
    except (FormulaicError, SyntaxError, AttributeError, ValueError, TypeError, RecursionError) as error:
        reason = str(error).splitlines()[0] if isinstance(error, FormulaicError) else "It is not a sum of terms."
        if reason.startswith("Numeric literals"):
            raise scaled from None
        if "|" in _QUOTED.sub("", text):
            raise InputError(
                f"A formula has no |, which {text.strip()!r} uses. For random intercepts write re(group), and for "
                "slopes re(group, by=x). The chance of extra zeros has a formula of its own, such as nu='~ z'."
            ) from None
        raise InputError(
            f"Cannot read {text.strip()!r} as part of a formula. {names.restore(reason)} "
            "A name with spaces or symbols goes between back-ticks. For a curve, name its parameters in start."
        ) from None
    if any(method == "literal" for term in terms if term != [("1", "literal")] for _, method in term):
        raise scaled
    sources = (tuple(names.source(expr, method) for expr, method in t if method != "literal") for t in terms)
    return tuple(sorted(sources, key=len))


class _Placeholders:
    """formulaic sends calls through Python's parser, which refuses `lambda` and turns the micro sign into mu."""

    def __init__(self, text: str, available: tuple[str, ...]) -> None:
        self.prefix, taken = "name_", " ".join((text, *available))
        while self.prefix in taken:
            self.prefix += "_"
        self.given: dict[str, str] = {}
        self.written: dict[str, tuple[str, str]] = {}

    def mask(self, token: re.Match[str]) -> str:
        name = token["quoted"] or token["word"]
        if not name or token["word"] in _SYNTAX or (name.isascii() and name.isidentifier() and not iskeyword(name)):
            return token[0]
        placeholder = self.given.setdefault(name, f"{self.prefix}{len(self.given)}_")
        self.written.setdefault(placeholder, (name, token[0]))
        return placeholder

    def restore(self, text: str) -> str:
        return re.sub(rf"{self.prefix}\d+_", lambda found: self.written[found[0]][1], text)

    def source(self, text: str, method: str) -> Source:
        if method != "lookup":
            return Source(self.restore(text), False)
        return Source(self.written[text][0] if text in self.written else self.restore(text), True)


def _work(root: Any, available: int) -> float:
    """A bound on the terms that formulaic would write out, which it does before it removes repeats."""
    nodes = [root]
    for node in nodes:
        nodes.extend(getattr(node, "args", ()))
    counts: dict[int, float] = {}
    for node in reversed(nodes):
        symbol = node.operator.symbol if hasattr(node, "operator") else ""
        sizes = [counts[id(arg)] for arg in getattr(node, "args", ())]
        if symbol in ("^", "**") and str(getattr(node.args[1], "token", "")).isdecimal():
            count = max(sizes[0], 2) ** min(int(node.args[1].token), 30)
        elif symbol in ("*", ":"):
            count = math.prod(sizes) + (sum(sizes) if symbol == "*" else 0)
        else:
            count = available if symbol == "." else sum(sizes) or 1
        counts[id(node)] = min(count, 2 * MAX_TERMS)
    return max(counts.values())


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
