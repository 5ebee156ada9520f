"""Where a density passes from one formula to another, and the same density with those corners rounded."""

from __future__ import annotations

import functools
from functools import cached_property

import sympy

from lossmith.families.family import Family, Parameter
from lossmith.records import record

_INEQUALITIES = (sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)


@functools.lru_cache(maxsize=256)
def switches(family: Family) -> tuple[sympy.Expr, ...]:
    """Expressions in a row's data and the parameters, at whose zeros the density may have a kink."""
    return tuple(each for each in switches_in(family.log_density) if _moves_by_row(family, each))


@functools.lru_cache(maxsize=256)
def edge_parameters(family: Family) -> tuple[str, ...]:
    """The parameters with which an end of the support moves."""
    ends = [end for end in map(family.form, ("lowest", "highest")) if end is not None]
    for choice in family.log_density.atoms(sympy.Piecewise):
        if any(piece.expr == -sympy.oo for piece in choice.args):
            ends += [piece.cond for piece in choice.args if _moves_by_row(family, piece.cond)]
    return tuple(p.name for p in family.parameters if any(end.has(p.symbol) for end in ends))


def nested(family: Family, index: int) -> set[int]:
    """The positions of the switches that lie inside one, as z does in abs(z) - 1."""
    inner = switches_in(switches(family)[index])
    return {k for k, switch in enumerate(switches(family)) if switch in inner}


def switches_in(expression: sympy.Expr) -> list[sympy.Expr]:
    found = []
    parts = expression.atoms(sympy.Abs, sympy.sign, sympy.Max, sympy.Min, *_INEQUALITIES)
    for part in sorted(parts, key=sympy.default_sort_key):
        if isinstance(part, sympy.Abs | sympy.sign):
            found.append(part.args[0])
        elif isinstance(part, _INEQUALITIES):
            found.append(part.lhs - part.rhs)
        else:
            found += [a - b for k, a in enumerate(part.args) for b in part.args[k + 1 :]]
    return list(dict.fromkeys(_bare(each)[0] for each in found))


@functools.lru_cache(maxsize=256)
def powers(family: Family) -> tuple[sympy.Pow, ...]:
    """The powers that have unbounded curvature wherever their base reaches zero."""
    found = (
        part
        for part in family.log_density.atoms(sympy.Pow)
        if not (part.exp.is_integer or part.base.is_positive or (part.exp - 2).is_nonnegative)
    )
    return tuple(sorted((part for part in found if _moves_by_row(family, part.base)), key=sympy.default_sort_key))


def _moves_by_row(family: Family, expression: sympy.Expr) -> bool:
    """Whether it is in a row's data and the parameters, and in nothing else, such as the variable of an integral."""
    used, data, parameters = expression.free_symbols, set(family.data_symbols), {p.symbol for p in family.parameters}
    return bool(used & data and used & parameters) and used <= data | parameters


def _bare(expression: sympy.Expr) -> tuple[sympy.Expr, int]:
    """The factors that can change sign, and the sign of the rest. y - mu is linear where (y - mu)/sigma is not."""
    factors = sympy.Mul.make_args(sympy.factor_terms(expression))
    bare = sympy.Mul(*(factor for factor in factors if not (factor.is_positive or factor.is_negative)))
    sign = (-1) ** sum(bool(factor.is_negative) for factor in factors)
    return (-bare, -sign) if bare.could_extract_minus_sign() else (bare, sign)


@record("rounded_family")
class Rounded(Family):
    """`base` with some of its `switches` and `powers`, given by position, rounded off. It is not normalised.

    Each gets one more parameter, the width of the rounding, in the units of that switch or of that power's base.
    """

    base: Family
    kinks: tuple[int, ...]
    cusps: tuple[int, ...]

    def __post_init__(self) -> None:
        # No user's name can hold a back-tick, so these clash with none.
        count = len(self.kinks) + len(self.cusps)
        widths = tuple(Parameter(f"`width{k}", "positive", "identity", None) for k in range(count))
        vars(self).update(
            name=self.base.name,
            support=self.base.support,
            known=self.base.known,
            parameters=(*self.base.parameters, *widths),
        )

    @cached_property
    def responses(self) -> tuple[sympy.Symbol, ...]:
        return self.base.responses

    @cached_property
    def log_density(self) -> sympy.Expr:
        widths = iter(p.symbol for p in self.parameters[len(self.base.parameters) :])
        kinks = {switches(self.base)[k]: next(widths) for k in self.kinks}
        cusps = {powers(self.base)[k]: next(widths) for k in self.cusps}
        branches = [
            piece
            for piece in self.base.log_density.atoms(sympy.Piecewise)
            if _moves_by_row(self.base, sympy.Tuple(*(pair.cond for pair in piece.args)))
        ]
        soft = {power: _soft_power(power, w, any(b.has(power) for b in branches)) for power, w in cusps.items()}
        density = self.base.log_density.xreplace(soft)
        return _soft_corners(density, kinks) if kinks else density


def _soft_power(power: sympy.Pow, width: sympy.Symbol, in_branch: bool) -> sympy.Expr:
    square = sympy.Mul(*(factor**2 for factor in sympy.Mul.make_args(power.base)))
    if not in_branch:
        return (square + width**2) ** (power.exp / 2)
    # Staying zero at zero keeps the branches joined. It flatters small exponents, unless the rounding is narrow.
    return square * (square + (width / 10) ** 2) ** (power.exp / 2 - 1)


def _soft_corners(density: sympy.Expr, widths: dict[sympy.Expr, sympy.Symbol]) -> sympy.Expr:
    def side(u: sympy.Expr) -> sympy.Expr | None:
        """A smooth sign of u, such that u times it is convex."""
        bare, sign = _bare(u)
        if bare not in widths:
            return None
        return sign * visit(bare) / (sympy.sqrt(visit(bare) ** 2 + widths[bare] ** 2) + widths[bare])

    def blend(u: sympy.Expr, above: sympy.Expr, below: sympy.Expr) -> sympy.Expr | None:
        sign = side(u)
        return None if sign is None else (1 + sign) / 2 * visit(above) + (1 - sign) / 2 * visit(below)

    @functools.cache
    def visit(part: sympy.Basic) -> sympy.Basic:
        soft = None
        if isinstance(part, sympy.sign):
            soft = side(part.args[0])
        elif isinstance(part, sympy.Abs):
            soft = blend(part.args[0], part.args[0], -part.args[0])
        elif isinstance(part, sympy.Max | sympy.Min):
            first, rest = part.args[0], part.func(*part.args[1:])
            soft = blend(first - rest if isinstance(part, sympy.Max) else rest - first, first, rest)
        elif part.is_Piecewise and len(part.args) > 1 and isinstance(test := part.args[0].cond, _INEQUALITIES):
            soft = blend(test.gts - test.lts, part.args[0].expr, sympy.Piecewise(*part.args[1:]))
        if soft is not None:
            return soft
        return part if part.is_Atom or part.is_Relational else part.func(*map(visit, part.args))

    return visit(density)
