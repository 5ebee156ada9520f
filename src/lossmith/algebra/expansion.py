"""A graph in the terms of one backend, once all its derivatives have been taken."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from lossmith.algebra.graph import ON_ARRAYS, ONE, ZERO, Node, equal, in_order, native, node, where
from lossmith.algebra.loops import Loop, Order

# Conditions and the values that they must have.
Branch = frozenset[tuple[Node, bool]]
# From a loop, some derivatives of it, the rows that want them and its arguments, to a node for each derivative.
Runner = Callable[[Loop, tuple[Order, ...], Node, Sequence[Node]], list[Node]]


def expanded(outputs: Sequence[Node], backend: str, run: Runner) -> list[Node]:
    """The same outputs, calling only primitives that `backend` has natively."""
    new: dict[Node, Node] = {}

    def rewrite(roots: Sequence[Node]) -> list[Node]:
        for current in in_order(roots, done=new.__contains__):
            args = [new[arg] for arg in current.args]
            if current.op == "call" and backend not in current.label.native and current.label.expansion:
                new[current] = rewrite([current.label.expansion(*args)])[0]
            else:
                new[current] = node(current.op, *args, label=current.label)
        return [new[root] for root in roots]

    outputs = rewrite(outputs)
    if any(each.op == "call" and each.label.loop for each in new):
        outputs = _with_loops_run(outputs, run)
    return _for_numpy(outputs) if backend == "numpy" else outputs


def _for_numpy(outputs: Sequence[Node]) -> list[Node]:
    """The same values to the last bit, by fewer and cheaper calls. A compiler does this for itself."""
    new: dict[Node, Node] = {}
    either_order: dict[tuple[str, frozenset[Node]], Node] = {}
    for current in in_order(outputs):
        args = [new[arg] for arg in current.args]
        new[current] = _choice(*args) if current.op == "where" else node(current.op, *args, label=current.label)
        if current.op in ("+", "*"):
            new[current] = either_order.setdefault((current.op, frozenset(args)), new[current])
    return [new[output] for output in outputs]


def _choice(condition: Node, then: Node, otherwise: Node) -> Node:
    if condition.op == "<" and then.op == "constant" and set(condition.args) == {then, otherwise}:
        return native("numpy", "numpy.maximum" if condition.args[1] is then else "numpy.minimum")(otherwise, then)
    return native("numpy", f"{ON_ARRAYS}.where")(native("numpy", f"{ON_ARRAYS}.polled")(condition), then, otherwise)


def _with_loops_run(outputs: Sequence[Node], run: Runner) -> list[Node]:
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
            new[current] = run(loop, orders, wanted, args)[orders.index(order)]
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
