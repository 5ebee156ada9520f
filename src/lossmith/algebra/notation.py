"""Expressions set out as a textbook would: as plain text, LaTeX or MathML.

SymPy's printers order terms by name (-mu + y), pass names through unescaped, and write MathML that
browsers have dropped. Here one layout serves all three notations. Plain text is in the expression
language, so it can be typed back in.
"""

from __future__ import annotations

import html
import itertools
import re
import unicodedata
from collections.abc import Collection, Sequence

import sympy

GREEK = (  # noqa: SIM905
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
).split()

# Marks that are only ever displayed.
sum_over_rows, product_over_rows, sum_over_coefficients, conditional, slope, integral = map(
    sympy.Function, ("`sum", "`product", "`coefficients", "`p", "`slope", "`integral")
)

_BIG = {sum_over_rows: ("sum", "i"), product_over_rows: ("prod", "i"), sum_over_coefficients: ("sum", "j")}
_TYPED_NAMES = {"loggamma": "lgamma", "ceiling": "ceil", "Max": "max", "Min": "min", "Abs": "abs"}
# Each sign as text, in LaTeX and in MathML.
_SIGNS = {
    "+": (" + ", " + ", "+"),
    "-": (" - ", " - ", "\N{MINUS SIGN}"),
    "minus": ("-", "-", "\N{MINUS SIGN}"),
    "*": ("*", r" \, ", "\N{INVISIBLE TIMES}"),
    ",": (", ", ", ", ","),
    "|": (" | ", r" \mid ", "\N{DIVIDES}"),
    "=": (" = ", " = ", "="),
    "==": (" == ", " = ", "="),
    "!=": (" != ", r" \ne ", "≠"),
    "<": (" < ", " < ", "&lt;"),
    "<=": (" <= ", r" \le ", "≤"),
    ">": (" > ", " > ", "&gt;"),
    ">=": (" >= ", r" \ge ", "≥"),
    "And": (" and ", r" \wedge ", "∧"),
    "Or": (" or ", r" \vee ", "\N{LOGICAL OR}"),
}


def printable(text: str) -> str:
    """Text with control characters spelled out, so that a name cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _is_negative(term: sympy.Expr) -> bool:
    return bool(term.as_coeff_Mul()[0].is_extended_negative)


def _size(expression: sympy.Basic) -> int:
    return sum(not part.is_Number for part in sympy.preorder_traversal(expression))


def _ordered_terms(total: sympy.Expr) -> list[sympy.Expr]:
    """Added terms before subtracted ones and short before long, but y + 1 rather than 1 + y."""
    simple = all(_size(term.as_coeff_Mul()[1]) <= 1 for term in total.args)

    def place(term: sympy.Expr) -> tuple[object, ...]:
        return _is_negative(term), simple and term.is_number, not term.has(sum_over_rows), _size(term), str(term)

    return sorted(_paired(list(total.args)), key=place)


def _paired(terms: list[sympy.Expr]) -> list[sympy.Expr]:
    """With 2*y - 2*mu, which SymPy makes of 2*(y - mu), put back together."""
    for first, second in itertools.permutations(terms, 2) if len(terms) < 8 else ():
        (number, a), (opposite, b) = first.as_coeff_Mul(), second.as_coeff_Mul()
        if a.is_Symbol and b.is_Symbol and number == -opposite and 0 < number != 1:
            return [sympy.Mul(number, a - b, evaluate=False), *(t for t in terms if t not in (first, second))]
    return terms


def _response_first(difference: sympy.Expr) -> sympy.Expr:
    """Inside |...| the sign is free, and y - mu is the usual way round."""
    backwards = any((-term).is_Symbol and (-term).name == "y" for term in sympy.Add.make_args(difference))
    return -difference if backwards else difference


def _factor_order(factor: sympy.Expr) -> tuple[object, ...]:
    base = factor.as_base_exp()[0] if factor.is_Pow else factor
    return (
        not factor.is_number,
        base.is_Function,
        not base.is_Symbol,
        base.is_Add and len(base.free_symbols) > 1,
        str(base),
    )


def _digits(number: sympy.Expr) -> tuple[str, str]:
    """A numerator and a denominator. 269/200 was typed as 1.345, and reads better so."""
    decimal = f"{float(number):.12g}" if number.is_Float else repr(float(number))
    if number.is_Float or (
        number.q > 9
        and (number.p > 1 or 10**9 % number.q == 0)
        and "n" not in decimal
        and sympy.Rational(decimal) == number
    ):
        return decimal, "1"
    return str(number.p), str(number.q)


def _is_tall(base: sympy.Expr, exponent: sympy.Expr) -> bool:
    if base.is_Piecewise:
        return True
    grows = isinstance(base, sympy.exp | sympy.log) or not exponent.is_Number
    return grows and _size(base) > 5


class Notation:
    """The layout. Symbols in `indexed` get the subscript i under a sum or product over rows."""

    column: int

    def __init__(self, indexed: Collection[sympy.Symbol] = ()) -> None:
        self.indexed, self.index = indexed, ""

    def equation(self, left: sympy.Basic, right: sympy.Basic) -> str:
        return self.joined("=", [self.write(left), self.write(right)])

    def write(self, e: sympy.Basic) -> str:
        if e.is_Symbol:
            return self.symbol(e.name, self.index if e in self.indexed or self.index == "j" else "")
        if e.is_Add:
            content, whole = e.primitive()
            if 1 < content.q < 10 and all(
                t.as_coeff_Mul()[0].as_numer_denom()[1] > 1 and _size(t) <= 2 for t in e.args
            ):
                return self.product(sympy.Mul(content, whole, evaluate=False))
            first, *rest = _ordered_terms(e)
            signed = ((self.sign("-" if _is_negative(t) else "+"), self.product(t, signed=False)) for t in rest)
            return self.row([self.write(first), *(part for pair in signed for part in pair)])
        if e.is_Mul or e.is_Pow or (e.is_Number and e.is_finite):
            return self.product(e)
        if e is sympy.E:
            return self.call("exp", self.number("1"))
        if e is -sympy.oo:
            return self.row([self.sign("minus"), self.write(sympy.oo)])
        if e.is_Atom:
            return self.symbol("inf" if e is sympy.oo else str(e), "")
        if e.is_Relational:
            e = e.reversed if e.rhs.is_Symbol and e.rhs.name == "y" else e
            return self.joined(e.rel_op, [self.write(e.lhs), self.write(e.rhs)])
        if isinstance(e, sympy.ITE | sympy.Not):
            return self.write(e.to_nnf(simplify=False))
        if isinstance(e, sympy.And | sympy.Or):
            return self.joined(type(e).__name__, [self.fenced(self.write(arg)) for arg in e.args])
        return self.piecewise(e) if e.is_Piecewise else self.function(e)

    def function(self, e: sympy.Basic) -> str:
        if e.func in _BIG:
            operator, self.index = _BIG[e.func]
            body = self.fenced(self.write(e.args[0]), "[]") if e.args[0].is_Add else self.write(e.args[0])
            if _is_negative(e.args[0]):
                body = self.fenced(body, "[]")
            index, self.index = self.index, ""
            return self.big(operator, index, body)
        if e.func == conditional:
            sides = [self.joined(",", [self.write(symbol) for symbol in side]) for side in e.args if side]
            return self.call("p", self.joined("|", sides))
        if e.func == integral:
            return self.integral(*map(self.write, e.args))
        if e.func == slope:
            return self.derivative(*map(self.write, e.args))
        name = type(e).__name__
        args = self.joined(
            ",", [self.write(_response_first(arg) if name in ("Abs", "cosh") else arg) for arg in e.args]
        )
        return self.call(_TYPED_NAMES.get(name, name), args)

    def piecewise(self, e: sympy.Expr) -> str:
        (value, test), *rest = e.args
        if len(rest) == 1 and (value == 1 or value.is_Symbol) and tuple(rest[0]) == (0, sympy.true):
            indicator = self.indicator(self.write(test))
            return indicator if value == 1 else self.joined("*", [indicator, self.operand(value)])
        return self.cases([(self.write(v), None if c is sympy.true else self.write(c)) for v, c in e.args])

    def product(self, e: sympy.Expr, signed: bool = True) -> str:
        number, factors = sympy.S.One, []
        for factor in (inner for outer in sympy.Mul.make_args(e) for inner in sympy.Mul.make_args(outer)):
            if factor.is_Number and factor.is_finite:
                number *= factor
            elif factor.is_Add and (content := factor.primitive()[0]).is_Integer:
                number *= content
                factors.append(factor / content)
            else:
                factors.append(factor)
        top, bottom = _digits(abs(number))
        above, below = ([] if digits == "1" else [self.number(digits)] for digits in (top, bottom))
        split = [f.args if f.is_Pow else (f, sympy.S.One) for f in sorted(factors, key=_factor_order)]
        under, over = sympy.sift(split, lambda power: _is_negative(power[1]), binary=True)
        # A tall factor stands beside a typeset fraction, not on top of it.
        beside, over = sympy.sift(over, lambda power: bool(self.column) and _is_tall(*power), binary=True)
        below += [self.raised(base, -exponent, len(under) == 1 and bottom == "1") for base, exponent in under]
        above += [self.raised(base, exponent, len(over) == 1 and top == "1" and bool(below)) for base, exponent in over]
        after = [self.raised(base, exponent, False) for base, exponent in beside]
        if below:
            above = [self.fraction(self.joined("*", above or [self.number("1")]), below)]
        body = self.joined("*", above + after or [self.number("1")])
        return self.row([self.sign("minus"), body]) if signed and number < 0 else body

    def raised(self, base: sympy.Expr, exponent: sympy.Expr, alone: bool) -> str:
        """A power. A sum that is `alone` on one side of a fraction's bar needs no brackets."""
        if exponent == 1:
            return self.write(base) if alone and self.column else self.operand(base)
        if exponent == sympy.S.Half:
            return self.call("sqrt", self.write(base))
        return self.power(self.tight(base), self.write(exponent) if self.column else self.tight(exponent))

    def operand(self, e: sympy.Expr) -> str:
        loose = e.is_Add or _is_negative(e) or (e.is_Mul and not self.column)
        return self.fenced(self.write(e)) if loose else self.write(e)

    def tight(self, e: sympy.Expr) -> str:
        whole = e.is_Symbol or e is sympy.pi or (e.is_Function and not e.is_Piecewise) or (e.is_Integer and e >= 0)
        return self.write(e) if whole else self.fenced(self.write(e))

    def joined(self, sign: str, parts: Sequence[str]) -> str:
        return self.row([self.sign(sign).join(parts)])

    # What follows is plain text, which the typeset notations replace.

    def sign(self, name: str) -> str:
        return _SIGNS[name][self.column]

    def row(self, parts: Sequence[str]) -> str:
        return "".join(parts)

    def number(self, digits: str) -> str:
        return digits

    def symbol(self, name: str, index: str) -> str:
        return printable(name) + (f"_{index}" if index else "")

    def fenced(self, body: str, marks: str = "()") -> str:
        return f"{marks[0]}{body}{marks[1]}"

    def fraction(self, above: str, below: Sequence[str]) -> str:
        return f"{above}/{below[0] if len(below) == 1 else self.fenced(self.joined('*', below))}"

    def power(self, base: str, exponent: str) -> str:
        return f"{base}^{exponent}"

    def call(self, name: str, args: str) -> str:
        return f"{name}({args})"

    def indicator(self, test: str) -> str:
        return self.fenced(test)

    def cases(self, branches: Sequence[tuple[str, str | None]]) -> str:
        text = "nan"
        for value, test in reversed(branches):
            text = value if test is None else f"where({test}, {value}, {text})"
        return text

    def big(self, operator: str, index: str, body: str) -> str:
        return f"{operator}_{index} {body}"

    def derivative(self, of: str, by: str) -> str:
        return f"d {of}/d {by}"

    def integral(self, body: str, over: str) -> str:
        return f"integral of {body} d{over}"


class Text(Notation):
    column = 0


def _stem_and_subscript(name: str) -> tuple[str, str]:
    """mu[a], mu_a and mu1 are each mu with a subscript."""
    found = re.fullmatch(rf"({'|'.join(GREEK)}|[A-Za-z])(?:\[(.*)\]|_(.+)|(\d+))", name, re.DOTALL)
    return (found[1], found[2] or found[3] or found[4] or "") if found else (name, "")


class Latex(Notation):
    column = 1
    names = {  # noqa: RUF012
        **{name: f"\\{name}" for name in (*GREEK, "log", "exp", "max", "min", "sin", "cos", "tan", "sinh", "cosh")},
        "inf": r"\infty",
        "loss": r"\ell",
        "lgamma": r"\log\Gamma",
        "digamma": r"\psi",
        "normal_cdf": r"\Phi",
    }

    def word(self, text: str) -> str:
        if text in self.names or (text.isascii() and (text.isdigit() or (len(text) == 1 and text.isalpha()))):
            return self.names.get(text, text)
        special = {"\\": r"\backslash ", "^": r"\wedge ", "~": r"\sim ", " ": r"\ ", "<": "{<}", "`": "'"}
        letters = (f"\\{c}" if c in "{}$%&#_" else special.get(c, c) for c in printable(text))
        return rf"\mathrm{{{''.join(letters)}}}"

    def symbol(self, name: str, index: str) -> str:
        stem, subscript = _stem_and_subscript(name)
        lower = ",".join(self.word(part) for part in (index, subscript) if part)
        return self.word(stem) + (f"_{{{lower}}}" if lower else "")

    def fenced(self, body: str, marks: str = "()") -> str:
        return rf"\left{marks[0]} {body} \right{marks[1]}"

    def fraction(self, above: str, below: Sequence[str]) -> str:
        return rf"\frac{{{above}}}{{{self.joined('*', below)}}}"

    def power(self, base: str, exponent: str) -> str:
        return f"{base}^{{{exponent}}}"

    def call(self, name: str, args: str) -> str:
        if name in ("sqrt", "abs"):
            return rf"\sqrt{{{args}}}" if name == "sqrt" else self.fenced(args, "||")
        return (r"\Gamma" if name == "gamma" else self.word(name)) + self.fenced(args)

    def indicator(self, test: str) -> str:
        return r"\mathbf{1}" + self.fenced(test, "[]")

    def cases(self, branches: Sequence[tuple[str, str | None]]) -> str:
        rows = (value + (rf" & \text{{if }} {test}" if test else r" & \text{otherwise}") for value, test in branches)
        return r"\begin{cases} " + r" \\ ".join(rows) + r" \end{cases}"

    def big(self, operator: str, index: str, body: str) -> str:
        return rf"\{operator}_{{{index}}} {body}"

    def derivative(self, of: str, by: str) -> str:
        return self.fraction(rf"\partial {of}", [rf"\partial {by}"])

    def integral(self, body: str, over: str) -> str:
        return rf"\int {body} \, d{over}"


class MathML(Notation):
    column = 2
    names = {  # noqa: RUF012
        **{name: unicodedata.lookup(f"GREEK SMALL LETTER {name.replace('mbda', 'mda').upper()}") for name in GREEK},
        "inf": "∞",
        "loss": "\N{SCRIPT SMALL L}",
        "lgamma": "log\N{THIN SPACE}Γ",
        "digamma": "ψ",
        "normal_cdf": "Φ",
    }

    def word(self, text: str) -> str:
        return (
            self.number(text) if text.isdigit() else f"<mi>{html.escape(self.names.get(text) or printable(text))}</mi>"
        )

    def sign(self, name: str) -> str:
        return '<mspace width="0.17em"></mspace>' if name == "*" else f"<mo>{super().sign(name)}</mo>"

    def row(self, parts: Sequence[str]) -> str:
        return f"<mrow>{''.join(parts)}</mrow>"

    def number(self, digits: str) -> str:
        return f"<mn>{digits}</mn>"

    def symbol(self, name: str, index: str) -> str:
        stem, subscript = _stem_and_subscript(name)
        lower = [self.word(part) for part in (index, subscript) if part]
        return f"<msub>{self.word(stem)}{self.joined(',', lower)}</msub>" if lower else self.word(stem)

    def fenced(self, body: str, marks: str = "()") -> str:
        return self.row([f"<mo>{marks[0]}</mo>", body, f"<mo>{marks[1]}</mo>"])

    def fraction(self, above: str, below: Sequence[str]) -> str:
        return f"<mfrac>{above}{self.joined('*', below)}</mfrac>"

    def power(self, base: str, exponent: str) -> str:
        return f"<msup>{base}{exponent}</msup>"

    def call(self, name: str, args: str) -> str:
        if name in ("sqrt", "abs"):
            return f"<msqrt>{args}</msqrt>" if name == "sqrt" else self.fenced(args, "||")
        return self.row([self.word("Γ" if name == "gamma" else name), self.fenced(args)])

    def indicator(self, test: str) -> str:
        return self.row([self.number("\N{MATHEMATICAL BOLD DIGIT ONE}"), self.fenced(test, "[]")])

    def cases(self, branches: Sequence[tuple[str, str | None]]) -> str:
        def row(value: str, test: str | None) -> str:
            when = f"<mtext>if&#160;</mtext>{test}" if test else "<mtext>otherwise</mtext>"
            return f"<mtr><mtd>{value}</mtd><mtd>{when}</mtd></mtr>"

        return self.row(['<mo>{</mo><mtable displaystyle="true">', *(row(*branch) for branch in branches), "</mtable>"])

    def big(self, operator: str, index: str, body: str) -> str:
        return self.row([f"<munder><mo>{'∑' if operator == 'sum' else '∏'}</mo><mi>{index}</mi></munder>", body])

    def derivative(self, of: str, by: str) -> str:
        return self.fraction(self.row(["<mi>∂</mi>", of]), [self.row(["<mi>∂</mi>", by])])

    def integral(self, body: str, over: str) -> str:
        return self.row(["<mo>∫</mo>", body, self.sign("*"), self.word("d"), over])
