"""One expression language for formulas, curves, losses and densities.

Text is read by Python's `ast` and translated against an allow-list, so nothing in it is ever run.
Any word may name a value (`beta`, `E`, `lambda`, `Sepal.Length`, or anything between back-ticks).
`^` is a power, and a comparison used as a number counts 1 or 0.
"""

from __future__ import annotations

import ast
import contextlib
import math
import operator
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
from sympy.logic.boolalg import Boolean

from lossmith.algebra.budget import bounded
from lossmith.algebra.masses import OVER_A_VARIABLE
from lossmith.algebra.primitives import PRIMITIVES
from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.errors import InputError, unknown

MAX_LENGTH = 5_000
MAX_DEPTH = 100
# Exact arithmetic on numbers with more bits than this would seem to hang.
_MAX_BITS = 4_096
_MAX_ROOT = 16

_TOKEN = re.compile(
    r"""(?P<literal>'[^']*'|"[^"]*"|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"""
    r"|`(?P<quoted>[^`]*)`|(?P<word>[^\W\d]\w*(?:\.\w+)*)|(?P<caret>\^)"
)
_KEYWORDS = {"and", "or", "not", "if", "else", "True", "False", "None"}
_ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "tanh")},
    **dict.fromkeys(("loggamma", "gammaln"), "lgamma"),
    "Abs": "abs",
    "comb": "choose",
    "expit": "sigmoid",
    "ln": "log",
    "maximum": "max",
    "minimum": "min",
}
_EXPLOSIVE = {"exp", "expm1", "sinh", "cosh", "gamma", "lgamma", "beta", "lbeta", "factorial", "choose"}
_CONSTANTS = {"pi": sympy.pi, "inf": sympy.oo, "nan": sympy.nan}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_COMPARISONS = {
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
}
_SHORTHANDS: dict[str, tuple[int | None, Callable[..., sympy.Expr]]] = {
    "I": (1, lambda x: x),
    # SymPy writes its own erfc(-x) as 2 - erfc(x), which has no digits in the tail.
    "erfc": (1, lambda x: 2 * FUNCTIONS["normal_cdf"](-sympy.sqrt(2) * x)),
    "i0": (1, lambda x: sympy.exp(FUNCTIONS["log_bessel_i0e"](abs(x)) + abs(x))),
    "choose": (2, lambda n, k: sympy.exp(sympy.loggamma(n + 1) - sympy.loggamma(k + 1) - sympy.loggamma(n - k + 1))),
    "log2": (1, lambda x: sympy.log(x) / sympy.log(2)),
    "log10": (1, lambda x: sympy.log(x) / sympy.log(10)),
    "logit": (1, lambda p: sympy.log(p) - sympy.log(1 - p)),
    "lbeta": (2, lambda a, b: sympy.loggamma(a) + sympy.loggamma(b) - sympy.loggamma(a + b)),
    "beta": (2, lambda a, b: sympy.exp(_call("lbeta", [a, b]))),
    "factorial": (1, lambda n: FUNCTIONS["gamma"](n + 1)),
    "max": (None, sympy.Max),
    "min": (None, sympy.Min),
}
_COMMONEST = "log exp sqrt abs min max where log1p sigmoid lgamma normal_cdf sin"
# Functions that people bring from R and statsmodels, and what takes their place.
_INSTEAD = {
    "offset": "An offset is an option, as in offset='log(exposure)'.",
    "Surv": "Put the time left of the ~, and name the event as an option, as in event='died'.",
    "cbind": "Put the successes left of the ~, and give the option trials. For several responses, write a + b ~ x.",
    "Q": "A name with spaces or symbols goes between back-ticks.",
    "relevel": "Write C(g, reference='b').",
    "ifelse": "Write where(test, a, b).",
    **dict.fromkeys(("ns", "cr", "cs", "pb", "lo"), "Write s(x) for a smooth, or bs(x, df=5) for a fixed spline."),
    **dict.fromkeys(("mean", "sum"), "An expression is of one row. To centre a column in a formula, write center(x)."),
}

Resolver = Callable[[ast.expr], "sympy.Basic | None"]


def syntax_tree(text: str) -> ast.expr:
    """The tree of an expression, with every name as it was written. Nothing is evaluated."""
    if not isinstance(text, str):
        raise InputError(f"An expression is text, such as 'abs(y - mu)', not {type(text).__name__}.")
    if len(text) > MAX_LENGTH:
        raise InputError(f"The expression has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
    words: list[str] = []

    def mask(token: re.Match[str]) -> str:
        if token["caret"]:
            return "**"
        if token["literal"] or token["word"] in _KEYWORDS:
            return token[0]
        words.append(token["word"] or token["quoted"])
        return f" _{len(words) - 1} "

    try:
        with warnings.catch_warnings(action="error"):
            tree = ast.parse(f"({_TOKEN.sub(mask, text)}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(
            f"Cannot read the expression {text!r}. Check its brackets and operators, write 2*x rather "
            "than 2x, and put a name with spaces between back-ticks."
        ) from None
    for node, depth in _walk(tree):
        if depth > MAX_DEPTH:
            raise InputError(f"The expression nests more than {MAX_DEPTH} levels deep, which is the limit.")
        if isinstance(node, ast.Name):
            node.id = _unmasked(node.id, words, text)
        elif isinstance(node, ast.keyword):
            node.arg = _unmasked(node.arg or "", words, text)
    return tree


def _walk(tree: ast.AST) -> Iterator[tuple[ast.AST, int]]:
    stack = [(tree, 0)]
    while stack:
        node, depth = stack.pop()
        yield node, depth
        stack.extend((child, depth + 1) for child in ast.iter_child_nodes(node))


def _unmasked(mask: str, words: list[str], text: str) -> str:
    if not re.fullmatch(r"_\d+", mask) or int(mask[1:]) >= len(words):
        raise InputError(f"Cannot read the expression {text!r}. Put unusual names between back-ticks.")
    return words[int(mask[1:])]


def names_in(tree: ast.expr) -> list[str]:
    """The names that an expression uses as values, in order of first use."""
    called = {id(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and id(node) not in called]
    return list(dict.fromkeys(node.id for node in sorted(names, key=lambda n: (n.lineno, n.col_offset))))


def called_name(node: ast.expr) -> str | None:
    """The name of the function that `node` calls, without a prefix such as `np.`."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return None
    name = re.sub(r"^(np|numpy|math|(scipy\.)?special|torch|jnp)\.", "", node.func.id)
    return _ALIASES.get(name, name)


def parse(text: str, names: Mapping[str, sympy.Expr]) -> sympy.Expr:
    """The SymPy expression for `text`, in which only `names` may appear."""
    return translate(syntax_tree(text), names)


def translate(tree: ast.expr, names: Mapping[str, sympy.Expr], resolve: Resolver | None = None) -> sympy.Expr:
    """The SymPy expression for a tree. `resolve` sees each node first and may supply its meaning."""
    try:
        with contextlib.nullcontext() if _is_plain(tree) else bounded():
            return _Translator(names, resolve).number(tree)
    except InputError:
        raise
    except (TypeError, ValueError, ArithmeticError) as error:  # SymPy met, say, a comparison with NaN
        raise InputError(f"The expression {ast.unparse(tree)!r} is not a real number: {error}.") from None


def _is_plain(tree: ast.expr) -> bool:
    """Whether SymPy is sure to be quick, so that counting its steps, which doubles their time, can be spared."""
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    nested = any(isinstance(inner, ast.Call) and inner is not call for call in calls for inner in ast.walk(call))
    branches = any(isinstance(node, ast.Compare | ast.IfExp | ast.BoolOp | ast.Mod | ast.Not) for node in nodes)
    return len(nodes) < 200 and not nested and not branches and {*map(called_name, calls)} <= {"log", "exp", "lgamma"}


def is_constant_name(name: str) -> bool:
    return name in _CONSTANTS


class _Translator:
    def __init__(self, names: Mapping[str, sympy.Expr], resolve: Resolver | None) -> None:
        self.names, self.resolve = names, resolve

    def number(self, node: ast.expr) -> sympy.Expr:
        value = self.any(node)
        return _checked(value, node) if isinstance(value, sympy.Expr) else sympy.Piecewise((1, value), (0, True))

    def condition(self, node: ast.expr) -> Boolean:
        value = self.any(node)
        return sympy.Ne(_checked(value, node), 0) if isinstance(value, sympy.Expr) else value

    def any(self, node: ast.expr) -> sympy.Basic:
        if self.resolve is not None and (resolved := self.resolve(node)) is not None:
            return resolved
        match node:
            case ast.Constant(value=int() | float() as value):
                exact = int(value) if isinstance(value, int) else repr(value)
                return sympy.oo if value == math.inf else sympy.Rational(exact)
            case ast.Name(id=name) if name in self.names or name in _CONSTANTS:
                return self.names[name] if name in self.names else _CONSTANTS[name]
            case ast.Name(id=name):
                raise unknown("name", name, self.names)
            case ast.BinOp(left, ast.Pow(), right):
                return _power(self.number(left), self.number(right))
            case ast.BinOp(left, ast.Mod(), right):
                a, b = self.number(left), self.number(right)
                return a - b * _call("floor", [a / b])
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as op, right):
                join = sympy.And if isinstance(op, ast.BitAnd) else sympy.Or
                return join(self.condition(left), self.condition(right))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](self.number(left), self.number(right))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as op, operand):
                return -self.number(operand) if isinstance(op, ast.USub) else self.number(operand)
            case ast.UnaryOp(_, operand):
                return sympy.Not(self.condition(operand))
            case ast.BoolOp(op, values):
                return (sympy.And if isinstance(op, ast.And) else sympy.Or)(*map(self.condition, values))
            case ast.Compare(left, ops, rest) if all(type(op) in _COMPARISONS for op in ops):
                sides = [self.number(side) for side in (left, *rest)]
                return sympy.And(*(_COMPARISONS[type(op)](*sides[k : k + 2]) for k, op in enumerate(ops)))
            case ast.IfExp(test, then, otherwise):
                return self.choice(test, then, otherwise)
            case ast.Call(args=[test, then, otherwise], keywords=[]) if called_name(node) == "where":
                return self.choice(test, then, otherwise)
            case ast.Call() if (function := called_name(node)) in _INSTEAD:
                raise InputError(f"There is no function {function!r}. {_INSTEAD[function]}")
            case ast.Call(args=[ast.Constant(value=0), x], keywords=[]) if called_name(node) == "besseli":
                return _call("i0", [self.number(x)])
            case ast.Call(args=args, keywords=[]) if function := called_name(node):
                return _call(function, [self.number(arg) for arg in args])
        raise InputError(
            f"{ast.unparse(node)!r} is not allowed in an expression. "
            "Use numbers, names, + - * / **, comparisons, where(test, a, b) and functions such as log."
        )

    def choice(self, test: ast.expr, then: ast.expr, otherwise: ast.expr) -> sympy.Expr:
        return sympy.Piecewise((self.number(then), self.condition(test)), (self.number(otherwise), True))


def _bits(expression: sympy.Expr) -> int:
    return max((abs(n.p).bit_length() + n.q.bit_length() for n in expression.atoms(sympy.Rational)), default=0)


def _largest(expression: sympy.Expr) -> sympy.Expr:
    return max([sympy.S.One, *map(abs, expression.atoms(sympy.Rational))])


def _require_small(power: sympy.Expr, bits: int) -> None:
    if power * bits > _MAX_BITS:
        raise InputError("A power in the expression is too large to compute. Use a smaller exponent.")


def _power(base: sympy.Expr, exponent: sympy.Expr) -> sympy.Expr:
    coefficient, rest = base.as_coeff_Mul()
    if exponent.is_number and exponent.is_finite:
        _require_small(abs(exponent.evalf()), _bits(base) or 2)
        # SymPy would look for an exact root, and 12**0.123456789 has a billionth one to look for.
        if exponent.is_Rational and exponent.q > _MAX_ROOT and coefficient.is_Rational and abs(coefficient) != 1:
            size = sympy.Rational(repr(float(abs(coefficient)) ** float(exponent)))
            return size * (sympy.sign(coefficient) * rest) ** exponent
    else:
        # The names in an exponent may cancel, or be replaced by numbers.
        for root, inner in (factor.as_base_exp() for factor in sympy.Mul.make_args(base)):
            _require_small(_largest(exponent) * _largest(inner) / _MAX_ROOT, _bits(root) if root.is_number else 0)
    return base**exponent


def _checked(value: sympy.Expr, node: ast.expr) -> sympy.Expr:
    """A part of an expression, unless it holds a number that floating point cannot."""
    if value.has(sympy.I, sympy.zoo, sympy.AccumBounds) or (value.is_number and value.is_extended_real is False):
        raise InputError(f"{ast.unparse(node)!r} is not a real number.")
    if _bits(value) > _MAX_BITS or (value.is_number and value.is_finite and abs(value.evalf(5)) > sys.float_info.max):
        raise InputError(f"{ast.unparse(node)!r:.80} holds a number that is out of range.")
    return value


def _call(name: str, args: list[sympy.Expr]) -> sympy.Expr:
    function: Callable[..., Any]
    if name in _SHORTHANDS:
        arity, function = _SHORTHANDS[name]
    elif name in FUNCTIONS and name not in OVER_A_VARIABLE:
        arity, function = PRIMITIVES[name].arity, _power if name == "pow" else FUNCTIONS[name]
    elif name == "where":
        arity, function = 3, sympy.Piecewise
    else:
        known = [*_COMMONEST.split(), *_SHORTHANDS, *(f for f in FUNCTIONS if f not in OVER_A_VARIABLE)]
        raise unknown("function", name, known)
    if not args or arity not in (None, len(args)):
        raise InputError(f"{name} takes {arity or 'one or more'} argument(s), and was given {len(args)}.")
    # SymPy would work out gamma(10**9) or floor(exp(10**9)) digit by digit.
    if name in _EXPLOSIVE and any(a.is_number and a.is_finite and abs(a.evalf()) > 700 for a in args):
        raise InputError(f"{name} of a number beyond 700 is out of range. Write its value instead.")
    if name in ("floor", "ceil") and args[0].is_number and not args[0].is_Number:
        args = [args[0].evalf()]
    if name in ("exp", "expm1"):  # SymPy turns exp(n*log(3)) into 3**n
        for product in args[0].atoms(sympy.Mul):
            bits = (_bits(inner) for inner in product.atoms(sympy.log))
            _require_small(_largest(product.as_coeff_Mul()[0]) / _MAX_ROOT, max(bits, default=0))
    return function(*args)
