"""A graph in the terms of one backend, once all its derivatives have been taken."""

from __future__ import annotations

from collections.abc import Sequence

from lossmith.algebra.graph import ON_ARRAYS, Node, in_order, native, node
from lossmith.algebra.loops import with_loops_run


def expanded(outputs: Sequence[Node], backend: str) -> list[Node]:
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
    if backend in ("numpy", "numba") and any(each.op == "call" and each.label.loop for each in new):
        outputs = with_loops_run(outputs, backend)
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
