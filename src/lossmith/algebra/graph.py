"""Expressions as graphs of shared nodes, and their derivatives.

SymPy holds a density in the form that people read. For computing, it is lowered to this graph,
where equal subexpressions are one node and the order of operations is kept. Differentiating then
costs time in proportion to the graph, however deeply families are composed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

Operand: TypeAlias = "Node | float"
ON_ARRAYS = "lossmith.algebra.on_arrays"


class Node:
    """One operation. `label` is an input's name, a constant's value or a call's primitive."""

    __slots__ = ("__weakref__", "args", "label", "op", "slopes")

    def __init__(self, op: str, args: tuple[Node, ...], label: Any) -> None:
        self.op, self.args, self.label = op, args, label
        self.slopes: dict[Node, Node] = {}

    def __add__(self, other: Operand) -> Node:
        return _arithmetic("+", self, other)

    def __radd__(self, other: Operand) -> Node:
        return _arithmetic("+", other, self)

    def __sub__(self, other: Operand) -> Node:
        return _arithmetic("-", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return _arithmetic("-", other, self)

    def __mul__(self, other: Operand) -> Node:
        return _arithmetic("*", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return _arithmetic("*", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return _arithmetic("/", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return _arithmetic("/", other, self)

    def __neg__(self) -> Node:
        if self.op == "constant":
            return constant(-self.label)
        return self.args[0] if self.op == "negative" else node("negative", self)

    def __lt__(self, other: Operand) -> Node:
        return node("<", self, other)

    def __le__(self, other: Operand) -> Node:
        return node("<=", self, other)

    def __gt__(self, other: Operand) -> Node:
        return node("<", other, self)

    def __ge__(self, other: Operand) -> Node:
        return node("<=", other, self)

    def __and__(self, other: Node) -> Node:
        return node("&", self, other)

    def __or__(self, other: Node) -> Node:
        return node("|", self, other)


@dataclass(frozen=True, eq=False)
class Primitive:
    """A function that is differentiated by rule rather than through the way it is computed.

    `slopes` gives one partial derivative per argument, None where none is known. A backend calls the
    dotted name in `native` if it has one, and otherwise computes `expansion`. `exact` is the same
    function in mpmath, for primitives that SymPy does not know. An `inline` one stands for its expansion, and is
    differentiated through it.
    """

    name: str
    arity: int | None
    slopes: Callable[..., Sequence[Operand | None]] | None
    expansion: Callable[..., Node] | None
    native: dict[str, str]
    exact: Callable[..., Any] | None
    inline: bool = False
    loop: tuple[Any, tuple[int, ...]] | None = None  # a `Loop`, and which derivative of it this is

    def __call__(self, *args: Operand) -> Node:
        if self.inline and self.expansion:
            return self.expansion(*map(as_node, args))
        return node("call", *args, label=self)


class NotDifferentiable(Exception):
    """A primitive has no derivative in an argument that varies."""


_nodes: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()


def node(op: str, *args: Operand, label: Any = None) -> Node:
    """The one node for this operation on these arguments."""
    children = tuple(map(as_node, args))
    # Keyed by id, so that the table keeps no node alive; a live node keeps its own children.
    key = (op, label, *map(id, children))
    found = _nodes.get(key)
    if found is None:
        found = _nodes[key] = Node(op, children, label)
    return found


def constant(value: float) -> Node:
    return node("constant", label=float(value) + 0.0)  # adding zero turns -0.0 into 0.0


def variable(name: object) -> Node:
    return node("input", label=name)


def as_node(value: Operand) -> Node:
    return value if isinstance(value, Node) else constant(value)


ZERO, ONE, MINUS_ONE = constant(0), constant(1), constant(-1)

_FOLD = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def _arithmetic(op: str, left: Operand, right: Operand) -> Node:
    a, b = as_node(left), as_node(right)
    if a.op == b.op == "constant" and not (op == "/" and b is ZERO):
        return constant(_FOLD[op](a.label, b.label))
    if op in "+-":
        if b is ZERO:
            return a
        if a is ZERO:
            return b if op == "+" else -b
        if b.op == "negative":
            return _arithmetic("-" if op == "+" else "+", a, b.args[0])
        return node(op, a, b)
    if a is ZERO or (op == "*" and b is ZERO):
        return ZERO
    # Signs move outwards, where sums absorb them and products that differ only in sign are shared.
    if a.op == "negative" or a is MINUS_ONE:
        return -_arithmetic(op, -a, b)
    if b.op == "negative" or b is MINUS_ONE:
        return -_arithmetic(op, a, -b)
    if b is ONE:
        return a
    return b if op == "*" and a is ONE else node(op, a, b)


def equal(a: Operand, b: Operand) -> Node:
    return node("==", a, b)


def where(condition: Node, then: Operand, otherwise: Operand) -> Node:
    """A choice by row. Both sides are computed, and NaN on the side not chosen does no harm."""
    a, b = as_node(then), as_node(otherwise)
    return a if a is b else node("where", condition, a, b)


# The same value, taken for a constant when differentiating: for choices that an exact result does not depend on.
frozen = Primitive("_frozen", 1, lambda x: [0.0], lambda x: x, {}, None)


def total(terms: Sequence[Node]) -> Node:
    """A sum, as a balanced tree so that long ones do not nest deeply."""
    if len(terms) <= 4:
        return sum(terms, ZERO)
    return total(terms[: len(terms) // 2]) + total(terms[len(terms) // 2 :])


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """For coefficients from the constant term up."""
    return _polynomial(tuple(coefficients))(x)


@functools.cache
def _polynomial(coefficients: tuple[float, ...]) -> Primitive:
    def horner(x: Node) -> Node:
        return functools.reduce(lambda value, coefficient: value * x + coefficient, reversed(coefficients), ZERO)

    # The derivative of Horner's rule would take twice its operations, and the next one three times.
    slope = [k * coefficient for k, coefficient in enumerate(coefficients)][1:]
    name = f"_polynomial_{hash(coefficients) % 10**8}"
    return Primitive(name, 1, lambda x: [polynomial(x, slope)], horner, {}, None)


def in_order(outputs: Iterable[Node], done: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """Every node under `outputs` once, arguments first, leaving out what is `done` and all below it."""
    seen: set[Node] = set()
    stack = [(output, False) for output in reversed(list(outputs))]
    while stack:
        current, ready = stack.pop()
        if ready:
            yield current
        elif current not in seen and not done(current):
            seen.add(current)
            stack.append((current, True))
            stack.extend((arg, False) for arg in reversed(current.args))


def derivative(output: Node, by: Node) -> Node:
    """The derivative of `output` with respect to the input `by`."""

    def is_known(candidate: Node) -> bool:
        if candidate.label is frozen:
            candidate.slopes[by] = ZERO
        return by in candidate.slopes

    for current in in_order([output], done=is_known):
        current.slopes[by] = ONE if current is by else _chain(current, [a.slopes[by] for a in current.args])
    return output.slopes[by]


def _chain(f: Node, inner: list[Node]) -> Node:
    if all(slope is ZERO for slope in inner):
        return ZERO
    match f.op:
        case "+" | "-":
            return _arithmetic(f.op, *inner)
        case "*" if f.args[0] is f.args[1]:
            return 2 * (f.args[0] * inner[0])
        case "*":
            return inner[0] * f.args[1] + f.args[0] * inner[1]
        case "/":
            return (inner[0] - f * inner[1]) / f.args[1]
        case "negative":
            return -inner[0]
        case "where":
            return where(f.args[0], inner[1], inner[2])
        case "call":
            outer = f.label.slopes(*f.args) if f.label.slopes else [None] * len(inner)
            pairs = [(a, b) for a, b in zip(outer, inner, strict=True) if b is not ZERO]
            if any(a is None for a, _ in pairs):
                raise NotDifferentiable(f.label.name)
            return total([a * b for a, b in pairs if a is not None])
    return ZERO  # comparisons


def substituted(output: Node, replacements: Mapping[Node, Node]) -> Node:
    new = dict(replacements)
    for current in in_order([output], done=new.__contains__):
        new[current] = node(current.op, *(new[arg] for arg in current.args), label=current.label)
    return new[output]


def self_contained(
    name: str, arity: int, expansion: Callable[..., Node], exact: Callable[..., Any] | None
) -> Primitive:
    """A function whose derivatives are those of `expansion` in its own arguments.

    The chain rule is then applied once outside it, rather than at every step inside it for every predictor.
    """
    own = [variable((name, k)) for k in range(arity)]

    @functools.cache
    def graph(order: tuple[int, ...]) -> Node:
        return derivative(graph(order[:-1]), own[order[-1]]) if order else expansion(*own)

    @functools.cache
    def partial(order: tuple[int, ...]) -> Primitive:
        return Primitive(
            f"_{name}_{''.join(map(str, order))}" if order else name,
            arity,
            lambda *args: [partial(tuple(sorted((*order, k))))(*args) for k in range(arity)],
            lambda *args: substituted(graph(order), dict(zip(own, args, strict=True))),
            {},
            None if order else exact,
        )

    return partial(())


@functools.cache
def native(backend: str, name: str) -> Primitive:
    """A call of a function, by its dotted name, that is made after all derivatives have been taken."""
    return Primitive("_native", None, None, None, {backend: name}, None)
