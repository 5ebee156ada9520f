"""Functions that take a loop to compute, such as series and continued fractions, each written once as a graph.

A loop is differentiated by carrying the derivatives of its states round with them. Whatever derivatives a
kernel needs of one call come from a single run, and only on the rows whose branch of the expression uses it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lossmith.algebra.graph import (
    ZERO,
    Node,
    Primitive,
    derivative,
    variable,
)

# Which arguments a derivative is taken in, by position and in order.
Order = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class State:
    """A value that each turn replaces by `step`. One that only steers the loop is not `differentiated`."""

    variable: Node
    start: Node
    step: Node
    differentiated: bool = True


def state_variables(kind: str, count: int) -> list[Node]:
    return [variable(("state", kind, k)) for k in range(count)]


def arguments(count: int) -> list[Node]:
    """The inputs in which a loop is written."""
    return [variable(("argument", k)) for k in range(count)]


class Loop:
    """While `go_on` holds, every state takes its step at once; then `result` is the value.

    A row that needs more than `turns` gives NaN, so that a wild trial step costs little. On NumPy's arrays a
    `shortcut` is asked first. It takes the arguments, and gives the value and its derivatives by order, or nothing.
    """

    def __init__(self, arity: int, states: Sequence[State], go_on: Node, result: Node, turns: int) -> None:
        self.turns = turns
        self.shortcut: Callable[..., dict[Order, Any]] = lambda *args: {}
        self.arguments, self.states, self.go_on, self.result = arguments(arity), states, go_on, result
        self._primitives: dict[Order, Primitive] = {}

    def __call__(self, *args: Node | float) -> Node:
        return self._primitive(())(*args)

    def _primitive(self, order: Order) -> Primitive:
        def slopes(*args: Node) -> list[Node]:
            return [self._primitive(tuple(sorted((*order, k))))(*args) for k in range(len(args))]

        if order not in self._primitives:
            self._primitives[order] = Primitive(
                "_loop", len(self.arguments), slopes, None, {}, None, loop=(self, order)
            )
        return self._primitives[order]

    def differentiated(self, orders: Sequence[Order]) -> tuple[list[State], list[Node]]:
        """The states that these derivatives of the result need, and the derivatives."""
        needed = sorted({part for o in orders for n in range(len(o) + 1) for part in itertools.combinations(o, n)})

        def carried(state: State, order: Order) -> Node:
            return variable((state.variable.label, tuple(sorted(order)))) if order else state.variable

        def along(value: Node, order: Order) -> Node:
            return functools.reduce(derivative, (self.arguments[k] for k in order), value)

        pairs = [(s, order) for s in self.states for order in needed if s.differentiated or not order]
        # The list keeps these nodes, and so the slopes set on them, alive.
        variables = [carried(*pair) for pair in pairs]
        for (state, order), each in zip(pairs, variables, strict=True):
            if state.differentiated:
                each.slopes.update({by: carried(state, (*order, k)) for k, by in enumerate(self.arguments)})
        states = [State(v, along(s.start, o), along(s.step, o)) for v, (s, o) in zip(variables, pairs, strict=True)]
        return states, [along(self.result, order) for order in orders]


def on_demand(arity: int, function: Callable[..., Node]) -> Loop:
    """A dear function that few rows need. As a loop of no turns, it is computed for those rows alone."""
    (unused,) = state_variables("unused", 1)
    return Loop(arity, [State(unused, ZERO, ZERO, False)], unused > 0, function(*arguments(arity)), turns=1)
