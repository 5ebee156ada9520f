"""The algebra of a derivation, by direct rules whose cost is bounded, in place of SymPy's `simplify`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import sympy
from sympy import Add, Mul, Piecewise, exp, gamma, log
from sympy.core.relational import Relational

from lossmith.algebra import graph
from lossmith.algebra.primitives import PRIMITIVES
from lossmith.algebra.symbolic import FUNCTIONS

Symbols = Collection[sympy.Symbol]
_HALF = sympy.S.Half
# Putting more operations than this over one denominator is slow, and the result no tidier.
_SMALL = 24

# Functions that exist to keep digits, in the terms in which they are defined.
_DEFINITIONS: dict[str, Any] = {
    "log1p": lambda x: log(1 + x),
    "expm1": lambda x: exp(x) - 1,
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "softplus": lambda x: log(1 + exp(x)),
    "log1mexp": lambda x: log(1 - exp(x)),
    "cexpexp": lambda x: 1 - exp(-exp(x)),
    "logsumexp": lambda *terms: log(Add(*map(exponential, terms))),
    "log_normal_cdf": lambda x: log(FUNCTIONS["normal_cdf"](x)),
    "plain": lambda x: x,
    "exprel": lambda x: (exp(x) - 1) / x,
    "exprel2": lambda x: 2 * (exp(x) - 1 - x) / x**2,
    "logrel": lambda x: log(1 + x) / x,
    "log_rising": lambda a, n: sympy.loggamma(a + n) - sympy.loggamma(a),
    "log_gamma_cdf": lambda a, x: log(FUNCTIONS["gamma_cdf"](a, x)),
    "log_gamma_sf": lambda a, x: log(FUNCTIONS["gamma_sf"](a, x)),
    "log_beta_cdf": lambda a, b, odds: log(FUNCTIONS["beta_cdf"](a, b, odds / (1 + odds))),
    "log_student_cdf": lambda nu, z: log(FUNCTIONS["student_cdf"](nu, z)),
    "log_bessel_i0e": lambda x: log(sympy.besseli(0, x)) - x,
    "log_between": lambda below, above, *_: log(exponential(above) - exponential(below)),
    "stirling": lambda x: sympy.loggamma(x) - (x - _HALF) * log(x) + x - log(2 * sympy.pi) / 2,
}


# Derivatives that the kernels find in ways that are not for reading, by name and argument.
_SLOPES: dict[tuple[str, int], Callable[..., sympy.Expr]] = {
    ("normal_cdf", 0): lambda x: exp(-(x**2) / 2) / sympy.sqrt(2 * sympy.pi),
    ("besseli", 1): lambda _, x: sympy.besseli(1, x),
    ("gamma_cdf", 1): lambda a, x: x ** (a - 1) * exp(-x) / gamma(a),
    ("gamma_sf", 1): lambda a, x: -(x ** (a - 1)) * exp(-x) / gamma(a),
    ("beta_cdf", 2): lambda a, b, x: x ** (a - 1) * (1 - x) ** (b - 1) * gamma(a + b) / (gamma(a) * gamma(b)),
    ("student_cdf", 1): lambda nu, z: (
        gamma((nu + 1) / 2) / (gamma(nu / 2) * sympy.sqrt(sympy.pi * nu)) * (1 + z**2 / nu) ** (-(nu + 1) / 2)
    ),
}


def _name(e: sympy.Basic) -> str:
    return type(e).__name__


def written_out(expression: sympy.Expr) -> sympy.Expr:
    """The expression in the functions that a reader knows, and with no scale on both sides of a comparison."""
    expression = expression.xreplace({test: _for_finite(test) for test in expression.atoms(Relational)})
    expression = expression.replace(lambda e: _name(e) in _DEFINITIONS, _defined)
    expression = expression.replace(lambda e: e.is_Relational and e.rhs == 0, _unscaled)
    for kind, rule in ((exp, _as_power), (Piecewise, _without_cases), (sympy.Pow, _unguarded), (Mul, _cancelled)):
        expression = expression.replace(lambda e, kind=kind: isinstance(e, kind), rule)
    return expression


def _for_finite(test: sympy.Basic) -> sympy.Basic:
    """A test for an infinite limit is settled as for a finite one: the formulas tend to the right value anyway."""
    if any(side.is_Number and side.is_finite and abs(side) > 1e308 for side in test.args):
        return test.func(*(side if side.is_Number else 0 for side in test.args))
    return test


def _as_power(e: sympy.Expr) -> sympy.Expr:
    """exp(a*log(u)) as u**a, and exp(a*(log(u) - log(v))) as (u/v)**a."""
    logs, power = sympy.sift(Mul.make_args(e.args[0]), _is_log_of_ratio, binary=True)
    return exp(logs[0]) ** Mul(*power) if len(logs) == 1 else e


def _is_log_of_ratio(e: sympy.Expr) -> bool:
    return not e.is_number and all(isinstance(t, log) or isinstance(-t, log) for t in Add.make_args(e))


def _without_cases(e: sympy.Expr) -> sympy.Expr:
    """|x| and |x|**a, where they were written in cases for the sake of their derivatives at zero."""
    if len(e.args) != 2 or not isinstance(test := e.args[0][1], sympy.Lt | sympy.Gt):
        return e
    (first, _), (second, _) = e.args
    gap = test.gts - test.lts
    if first + second == 0 and _small(first) and sympy.cancel(first / gap).is_positive:
        return abs(first)
    if second == 0 and gap.is_nonnegative and first.is_Pow and (first.base / gap).is_positive and first.exp.is_positive:
        return sympy.sqrt(first.base) ** (2 * first.exp)
    return e


def _unguarded(e: sympy.Expr) -> sympy.Expr:
    """sqrt(x**2 + tiny), which only keeps floating point from dividing by zero, as |x|."""
    tiny, rest = e.base.as_coeff_Add()
    return rest**e.exp if abs(e.exp) == _HALF and 0 < tiny < 1e-40 and rest.is_nonnegative else e


def _cancelled(product: sympy.Expr) -> sympy.Expr:
    """d*(a/d + b/d) as a + b."""
    for total, factor in itertools.permutations(product.args, 2):
        if total.is_Add and factor.is_Add and all(1 / factor in Mul.make_args(term) for term in total.args):
            return product / total / factor * Add(*(term * factor for term in total.args))
    return product


def _defined(call: sympy.Expr) -> sympy.Expr:
    if call.args == (0,) and _name(call) in ("exprel", "exprel2", "logrel"):
        return sympy.S.One
    return _DEFINITIONS[_name(call)](*call.args)


def _unscaled(test: sympy.Basic) -> sympy.Basic:
    side = Mul(*(factor for factor in Mul.make_args(test.lhs) if not factor.is_positive))
    minus = Add(*(term for term in Add.make_args(side) if term.could_extract_minus_sign()))
    return test.func(side - minus, -minus) if side != 1 else test


def exponential(total: sympy.Expr) -> sympy.Expr:
    """exp(total) as a density is written: logarithms become factors, and the rest stays in one exponent."""
    if total.is_Piecewise:
        return Piecewise(*((exponential(piece), test) for piece, test in total.args))
    factors, rest = [], []
    for term in Add.make_args(Add(*(_logs_freed(term) for term in Add.make_args(total)))):
        logs, power = sympy.sift(Mul.make_args(term), lambda f: isinstance(f, log | sympy.loggamma), binary=True)
        sign, cases = term.as_coeff_Mul()
        if cases.is_Piecewise and cases.has(log):
            factors.append(exponential(Piecewise(*((sign * piece, test) for piece, test in cases.args))))
            continue
        if len(logs) != 1:
            rest.append(term)
            continue
        base = logs[0].args[0] if isinstance(logs[0], log) else gamma(logs[0].args[0])
        exponent = Mul(*power)
        factors += Mul.make_args(base**exponent if abs(exponent) == 1 else sympy.Pow(base, exponent, evaluate=False))
    exponent = Add(*rest)
    return Mul(*factors, *([exp(exponent, evaluate=exponent.is_Atom)] if exponent != 0 else []), evaluate=False)


def _logs_freed(term: sympy.Expr) -> sympy.Expr:
    """a*(log(u) + b) as a*log(u) + a*b."""
    sums, others = sympy.sift(Mul.make_args(term), lambda f: f.is_Add and f.has(log, sympy.loggamma), binary=True)
    return Add(*(Mul(*others, inner) for inner in sums[0].args)) if len(sums) == 1 else term


@dataclass(frozen=True)
class Split:
    """An expression as constant + factor * loss, where the factor is positive and the same in every row."""

    constant: sympy.Expr
    factor: sympy.Expr
    loss: sympy.Expr


def split(expression: sympy.Expr, varying: Symbols, data: Symbols) -> Split:
    """Set apart what does not involve `varying`. The `data` differ by row, so they cannot be in the factor."""
    constant, terms = _separated(expression, frozenset(varying))
    factor, loss = _factored(terms, frozenset((*varying, *data)))
    return Split(constant, factor, loss)


def _separated(e: sympy.Expr, varying: frozenset[sympy.Symbol]) -> tuple[sympy.Expr, sympy.Expr]:
    """The terms that are free of `varying`, and the others."""
    constant, rest, terms = list[sympy.Expr](), list[sympy.Expr](), _terms(e, varying)
    for term in terms:
        if not term.free_symbols & varying:
            # SymPy has opened 0.8*(y - mu) by itself.
            linear = (factor for factor in Mul.make_args(term) if factor.is_Symbol)
            in_residual = any(-term / symbol * other in terms for symbol in linear for other in varying)
            (rest if in_residual else constant).append(term)
        elif term.is_Piecewise and len(term.args) == 2 and term.args[1][0] is sympy.oo:
            # Outside the support the loss is infinite, whatever is dropped inside it.
            dropped, kept = _separated(term.args[0][0], varying)
            constant.append(dropped)
            rest.append(Piecewise((kept, term.args[0][1]), term.args[1]))
        elif term.is_Piecewise and not any(test.free_symbols & varying for _, test in term.args):
            parts = [(_separated(piece, varying), test) for piece, test in term.args]
            constant.append(Piecewise(*((part[0], test) for part, test in parts)))
            rest.append(Piecewise(*((part[1], test) for part, test in parts)))
        else:
            rest.append(term)
    return Add(*constant), _collected(rest, varying)


def _terms(e: sympy.Expr, varying: frozenset[sympy.Symbol]) -> list[sympy.Expr]:
    """The terms of a sum, with brackets and logarithms opened where that frees a constant."""
    if e.is_Add:
        return [term for arg in e.args for term in _terms(arg, varying)]
    moving, still = sympy.sift(Mul.make_args(e), lambda f: bool(f.free_symbols & varying), binary=True)
    if len(moving) == 1 and moving[0].is_Piecewise and Mul(*still) == -1:
        return [Piecewise(*((-piece, test) for piece, test in moving[0].args))]
    if len(moving) == 1:
        inner = moving[0]
        opened = sympy.expand_log(inner, deep=False) if isinstance(inner, log) else inner
        if (opened.is_Add and not _is_residual(opened)) or opened != inner:
            return [Mul(*still, term) for term in _terms(opened, varying)]
    if len(moving) == 1 and moving[0].is_Pow and moving[0].base.is_Mul and any(f.is_Pow for f in still):
        base, exponent = moving[0].args
        if all(factor.as_base_exp()[0].is_nonnegative for factor in base.args):
            apart = Mul(*still, *(b ** (n * exponent) for b, n in (factor.as_base_exp() for factor in base.args)))
            return [min(e, sympy.powsimp(apart, combine="exp"), key=sympy.count_ops)]
    return [e]


def _is_residual(total: sympy.Expr) -> bool:
    """y - mu reads better whole, though its y is a constant."""
    return len(total.args) == 2 and all(term.as_coeff_Mul()[1].is_Symbol for term in total.args)


def _collected(terms: list[sympy.Expr], varying: frozenset[sympy.Symbol]) -> sympy.Expr:
    """The sum, with like terms gathered."""
    groups: dict[sympy.Expr, list[sympy.Expr]] = {}
    for term in terms:
        groups.setdefault(term.as_independent(*varying, as_Add=False)[1], []).append(term)
    total = Add(
        *(like[0] if len(like) == 1 else Add(*(t / part for t in like)) * part for part, like in groups.items())
    )
    return min(total, sympy.expand_mul(total), key=sympy.count_ops) if len(varying) > 1 and _small(total) else total


def _small(e: sympy.Expr) -> bool:
    return bool(sympy.count_ops(e) <= _SMALL)


def _factored(e: sympy.Expr, per_row: frozenset[sympy.Symbol]) -> tuple[sympy.Expr, sympy.Expr]:
    """A positive factor that is free of `per_row`, and what it multiplies."""
    if e in (0, sympy.oo):
        return sympy.S.One, e
    if not e.free_symbols & per_row:
        size = Mul(*(abs(f) if f.is_Number else f for f in Mul.make_args(e) if f.is_Number or f.is_positive))
        return size, e / size
    if e.is_Mul:
        parts = [_factored(factor, per_row) for factor in e.args]
        return Mul(*(part[0] for part in parts)), Mul(*(part[1] for part in parts))
    if e.is_Pow and e.exp.is_Integer:
        factor, base = _factored(e.base, per_row)
        return factor**e.exp, base**e.exp
    if not (e.is_Add or e.is_Piecewise or isinstance(e, sympy.Max | sympy.Min)):
        return sympy.S.One, e
    parts = [_factored(arg[0] if e.is_Piecewise else arg, per_row) for arg in e.args]
    factors = [set(Mul.make_args(factor)) for factor, rest in parts if rest not in (0, sympy.oo)]
    shared = Mul(*set.intersection(*factors or [set()]))
    if shared == 1:
        return shared, e
    pieces = [rest if rest is sympy.oo else Mul(factor / shared, rest) for factor, rest in parts]
    if e.is_Piecewise:
        return shared, Piecewise(*((piece, arg[1]) for piece, arg in zip(pieces, e.args, strict=True)))
    return shared, e.func(*pieces)


def differentiated(expression: sympy.Expr, by: sympy.Symbol) -> sympy.Expr:
    return tidied(_slope(expression, by))


def tidied(e: sympy.Expr) -> sympy.Expr:
    """Over one denominator, where that is no longer."""
    if not _small(e) or e.has(Piecewise):
        return e
    above, below = sympy.together(e).as_numer_denom()
    forms = (sympy.factor_terms(sympy.expand_mul(above)) / below, sympy.factor_terms(above) / below, e)
    return min(forms, key=sympy.count_ops)


def _slope(e: sympy.Expr, by: sympy.Symbol) -> sympy.Expr:
    # SymPy's own `diff` does not know our functions, and gives complex parts and impulses for kinks.
    if by not in e.free_symbols or e == by:
        return sympy.Integer(e == by)
    if e.is_Add:
        return Add(*(_slope(term, by) for term in e.args))
    if e.is_Mul:
        return Add(*(Mul(*e.args[:k], _slope(f, by), *e.args[k + 1 :]) for k, f in enumerate(e.args)))
    if e.is_Pow:
        through_exponent = e * log(e.base) * _slope(e.exp, by) if by in e.exp.free_symbols else 0
        if e.base.is_Mul and e.base.is_positive:
            return Mul(e.exp, e, _slope(e.base, by) / e.base) + through_exponent
        return Mul(e.exp, e.base ** (e.exp - 1), _slope(e.base, by)) + through_exponent
    if e.is_Piecewise:
        return Piecewise(*((_slope(piece, by), test) for piece, test in e.args))
    if isinstance(e, sympy.Max | sympy.Min):
        first, rest = e.args[0], e.func(*e.args[1:])
        wins = first > rest if isinstance(e, sympy.Max) else first < rest
        return Piecewise((_slope(first, by), wins), (_slope(rest, by), True))
    return Add(*(_partial(e, k) * _slope(arg, by) for k, arg in enumerate(e.args) if by in arg.free_symbols))


def _partial(call: sympy.Expr, k: int) -> sympy.Expr:
    """The derivative of a function in one argument, by the rule that the kernels use."""
    if (_name(call), k) in _SLOPES:
        return _SLOPES[_name(call), k](*call.args)
    primitive = next(PRIMITIVES[name] for name, function in FUNCTIONS.items() if function is call.func)
    rule = primitive.slopes(*map(graph.variable, call.args))[k] if primitive.slopes else None
    try:
        return written_out(_lifted(graph.as_node(rule)))  # type: ignore[arg-type]
    except (KeyError, TypeError):  # there is no rule, or it rests on an internal function
        return sympy.Function(f"D{k + 1}_{primitive.name}")(*call.args)


def _number(value: float) -> sympy.Expr:
    return sympy.Rational(value) if value * 16 % 1 == 0 else sympy.Float(value)


def _lifted(node: graph.Node) -> sympy.Expr:
    if node.op in ("input", "constant"):
        return node.label if node.op == "input" else _number(node.label)
    if node.op == "call":
        return FUNCTIONS[node.label.name](*map(_lifted, node.args))
    operations: dict[str, Callable[..., sympy.Expr]] = {
        "+": Add,
        "*": Mul,
        "-": lambda a, b: a - b,
        "/": lambda a, b: a / b,
        "negative": lambda a: -a,
    }
    return operations[node.op](*map(_lifted, node.args))
