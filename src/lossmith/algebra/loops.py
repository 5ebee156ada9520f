"""Functions that take a loop to compute, such as series and continued fractions, each written once as a graph.

A loop is differentiated by carrying the derivatives of its states round with them. Whatever derivatives a
kernel needs of one call come from a single run, and only on the rows whose branch of the expression uses it.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lossmith.algebra.graph import (
    ONE,
    ZERO,
    Node,
    Primitive,
    derivative,
    equal,
    in_order,
    native,
    node,
    variable,
    where,
)

# Which arguments a derivative is taken in, by position and in order.
Order = tuple[int, ...]
# Conditions and the values that they must have.
Branch = frozenset[tuple[Node, bool]]

_RUNS: dict[int, Run] = {}
_run_numbers = itertools.count()
SOURCES: dict[str, str] = {}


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


class Run:
    """A loop together with the derivatives that are asked of it, for NumPy and for Numba."""

    def __init__(self, loop: Loop, orders: tuple[Order, ...]) -> None:
        self.loop, self.orders, self.number = loop, orders, next(_run_numbers)
        self.states, self.results = loop.differentiated(orders)
        self.inputs = [*loop.arguments, *(state.variable for state in self.states)]
        _RUNS[self.number] = self

    def call(self, backend: str, wanted: Node, args: Sequence[Node]) -> Node:
        """The node for the tuple of results."""
        if backend == "numba":
            return native(backend, f"loop_maths.{self._compiled_name}")(wanted, *args)
        return native(backend, f"{__name__}.run")(self.number, wanted, *args)

    @cached_property
    def _compiled_name(self) -> str:
        from lossmith.algebra.emit import emit

        names = {each: f"x{k}" for k, each in enumerate(self.inputs)}
        listed = ", ".join(names[state.variable] for state in self.states)
        failed = f"return {'numpy.nan, ' * len(self.results)}"

        def block(outputs: Sequence[Node], last: str, depth: int) -> list[str]:
            code = emit(outputs, names, "numba")
            return ["    " * depth + line for line in (*code.lines, last.format(", ".join(code.results)))]

        lines = [
            f"def loop(wanted, {', '.join(names[each] for each in self.loop.arguments)}):",
            f"    if not wanted: {failed}",
            *block([state.start for state in self.states], listed + ", = {},", 1),
            f"    for _ in range({self.loop.turns}):",
            *block([self.loop.go_on], "if not {}:", 2),
            *block(self.results, "return {},", 3),
            *block([state.step for state in self.states], listed + ", = {},", 2),
            f"    {failed}",
        ]
        # The name goes into the kernel's source, and so into the key under which that is cached.
        source = "\n".join(lines)
        name = f"loop_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
        SOURCES[name] = source
        return name

    @cached_property
    def _functions(self) -> list[Callable[..., tuple[Any, ...]]]:
        from lossmith.algebra.emit import numpy_function

        parts = ([self.loop.go_on], [state.step for state in self.states], self.results)
        start = numpy_function([state.start for state in self.states], self.loop.arguments)
        return [start, *(numpy_function(part, self.inputs) for part in parts)]

    def on_arrays(self, wanted: Any, args: Sequence[Any]) -> Any:
        """Rows leave the arrays as they finish. A value that is the same in all rows stays one number."""
        start, go_on, step, finish = self._functions
        shape = np.broadcast(wanted, *args).shape
        chosen = np.flatnonzero(np.broadcast_to(wanted, shape))
        results = np.full((len(self.results), math.prod(shape)), np.nan)
        if not len(chosen):
            return results.reshape(len(results), *shape)
        every = [np.ravel(a)[0] if np.size(a) == 1 else np.broadcast_to(a, shape).take(chosen) for a in args]
        if (found := self.loop.shortcut(*every)).keys() >= set(self.orders):
            for line, order in zip(results, self.orders, strict=True):
                line[chosen] = found[order]
            return results.reshape(len(results), *shape)
        given, rows, last = every, np.arange(len(chosen)), np.full((len(self.states), len(chosen)), np.nan)
        states = list(map(np.float64, start(*given)))
        for _ in range(self.loop.turns):
            (going,) = go_on(*given, *states)
            if np.count_nonzero(going) < np.size(going):
                going = np.broadcast_to(going, len(rows))
                kept, done = np.flatnonzero(going), np.flatnonzero(~going)
                finished, rows = rows.take(done), rows.take(kept)
                for line, values in zip(last, _of_rows(states, done), strict=True):
                    line[finished] = values
                if not len(rows):
                    break
                given, states = _of_rows(given, kept), _of_rows(states, kept)
            states = list(step(*given, *states))
        for line, values in zip(results, finish(*every, *last), strict=True):
            line[chosen] = values
        results[:, chosen[rows]] = np.nan
        return results.reshape(len(results), *shape)


def _of_rows(values: Sequence[Any], chosen: Any) -> list[Any]:
    return [each.take(chosen) if getattr(each, "ndim", 0) else each for each in values]


def run(number: float, wanted: Any, *args: Any) -> Any:
    return _RUNS[int(number)].on_arrays(wanted, args)


def item(results: Any, position: float) -> Any:
    return results[int(position)]


_ITEM = Primitive("_item", 2, None, None, {"numpy": f"{__name__}.item", "numba": "loop_maths.item"}, None)
_run_of = functools.cache(Run)


def with_loops_run(outputs: Sequence[Node], backend: str) -> list[Node]:
    """The same outputs, with all calls of one loop on the same arguments made into one native call."""
    looped: dict[Node, None] = {}  # the calls of loops and whatever depends on them, arguments first
    for current in in_order(outputs):
        if (current.op == "call" and current.label.loop) or any(arg in looped for arg in current.args):
            looped[current] = None
    branches = _branches(outputs, looped)
    groups: dict[tuple[Loop, tuple[Node, ...]], list[Node]] = {}
    for current in looped:
        if current.op == "call" and current.label.loop:
            groups.setdefault((current.label.loop[0], current.args), []).append(current)
    new: dict[Node, Node] = {}
    for current in looped:
        args = [new.get(arg, arg) for arg in current.args]
        if current.op == "call" and current.label.loop:
            loop, order = current.label.loop
            group = groups[loop, current.args]
            orders = tuple(sorted(call.label.loop[1] for call in group))
            wanted = _any_of(_widest([b for call in group for b in branches[call]]), outputs)
            new[current] = _ITEM(_run_of(loop, orders).call(backend, wanted, args), orders.index(order))
        else:
            new[current] = node(current.op, *args, label=current.label)
    return [new.get(output, output) for output in outputs]


def _branches(outputs: Sequence[Node], looped: dict[Node, None]) -> dict[Node, list[Branch]]:
    """For each of `looped`, the branches of `where` in which its value is used."""
    branches: dict[Node, list[Branch]] = {output: [frozenset()] for output in outputs}
    for current in reversed(looped):
        branches[current] = _widest(branches[current])
        chooses = current.op == "where" and current.args[0] not in looped
        for position, arg in enumerate(current.args):
            further = {(current.args[0], position == 1)} if chooses else set()
            branches.setdefault(arg, []).extend(branch | further for branch in branches[current])
    return branches


def _widest(branches: list[Branch]) -> list[Branch]:
    return [b for b in dict.fromkeys(branches) if not any(other < b for other in set(branches))]


def _any_of(branches: list[Branch], outputs: Sequence[Node]) -> Node:
    # A fixed order keeps the source, and so its place in the cache, the same from one process to the next.
    place = {each: k for k, each in enumerate(in_order(outputs))}
    always = equal(ZERO, ZERO)

    def all_of(branch: Branch) -> Node:
        ordered = sorted(branch, key=lambda pair: (place[pair[0]], pair[1]))
        return functools.reduce(operator.and_, (c if v else equal(where(c, ONE, ZERO), 0) for c, v in ordered), always)

    return functools.reduce(operator.or_, map(all_of, branches))
