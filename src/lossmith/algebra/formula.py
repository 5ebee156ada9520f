"""A graph as a list of operations that any array library can run, and each library's names for our functions."""

from __future__ import annotations

import functools
import operator
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lossmith.algebra import graph
from lossmith.algebra.graph import Node
from lossmith.errors import InputError

_EVERYWHERE = "exp log expm1 log1p sqrt sign abs floor ceil sin cos tan asin acos atan atanh sinh cosh tanh asinh pow"
# Any other function is computed from its expansion or, if it has none, by NumPy on the host.
_SPECIAL = {
    "lgamma": ("scipy.special.gammaln", "torch.lgamma", "jax.scipy.special.gammaln"),
    "digamma": ("scipy.special.digamma", "torch.digamma", "jax.scipy.special.digamma"),
    "sigmoid": ("scipy.special.expit", "torch.sigmoid", "jax.nn.sigmoid"),
    "erf": ("scipy.special.erf", "torch.erf", "jax.scipy.special.erf"),
    "erfc": ("scipy.special.erfc", "torch.erfc", "jax.scipy.special.erfc"),
    "normal_quantile": ("scipy.special.ndtri", "torch.special.ndtri", "jax.scipy.special.ndtri"),
}
NATIVE = {
    library: {name: f"{module}.{name}" for name in [*_EVERYWHERE.split(), "where"]}
    | {name: paths[k] for name, paths in _SPECIAL.items()}
    for k, (library, module) in enumerate({"numpy": "numpy", "torch": "torch", "jax": "jax.numpy"}.items())
}

_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    "&": operator.and_,
    "|": operator.or_,
    "negative": operator.neg,
}


def rebuilt(outputs: Sequence[Node], change: Callable[[Node], Node | None]) -> list[Node]:
    """The outputs with each node, from the inputs up, replaced by what `change` gives for it, if anything."""
    new: dict[Node, Node] = {}
    for current in graph.in_order(outputs):
        same = graph.node(current.op, *(new[arg] for arg in current.args), label=current.label)
        new[current] = change(same) or same
    return [new[output] for output in outputs]


@functools.lru_cache(maxsize=4096)
def _opened(call: Node) -> Node | None:
    if call.op != "call" or call.label.name in NATIVE["torch"] or not call.label.expansion:
        return None
    return rebuilt([call.label.expansion(*call.args)], _opened)[0]


@dataclass(frozen=True)
class Formula:
    """Outputs as functions of inputs. They are differentiated by our rules, never through the way they are computed:
    a library's own derivative would pick up NaN from the branch of a `where` that was not taken."""

    outputs: tuple[Node, ...]
    inputs: tuple[Node, ...]

    def slopes(self, varying: Sequence[int]) -> Formula:
        """The derivative of each output by each of these inputs, output by output."""
        return _slopes(self, tuple(varying))

    def with_slopes(self, varying: Sequence[int]) -> Formula:
        """The outputs and then their slopes, which share most of their work."""
        return Formula(self.outputs + self.slopes(varying).outputs, self.inputs)

    def run(self, library: str, arrays: Sequence[Any], constant: Callable[[float], Any], host: Any) -> list[Any]:
        """The outputs. `constant` makes a library's scalar, and `host(formula, arrays)` has NumPy do a step."""
        outputs, steps = self._steps
        values = dict(zip(self.inputs, arrays, strict=True))
        for node, spent in steps:
            args = [values[arg] for arg in node.args]
            if node.op == "constant":
                values[node] = constant(node.label)
            elif node.op in _OPERATORS:
                values[node] = _OPERATORS[node.op](*args)
            elif path := NATIVE[library].get(node.label.name if node.op == "call" else node.op):
                values[node] = _resolved(path)(*args)
            else:
                inputs = tuple(map(graph.variable, range(len(args))))
                values[node] = host(Formula((node.label(*inputs),), inputs), args)[0]
            for arg in spent:
                del values[arg]
        return [values[output] for output in outputs]

    @cached_property
    def _steps(self) -> tuple[list[Node], list[tuple[Node, list[Node]]]]:
        """The operations in order, each with the values that are not needed after it."""
        outputs = rebuilt(self.outputs, _opened)
        order = list(graph.in_order(outputs, done=set(self.inputs).__contains__))
        last_use = {arg: node for node in order for arg in node.args} | dict.fromkeys(outputs, None)
        return outputs, [(node, [arg for arg in set(node.args) if last_use[arg] is node]) for node in order]


_resolved = functools.cache(pkgutil.resolve_name)


@functools.lru_cache(maxsize=512)
def _slopes(formula: Formula, varying: tuple[int, ...]) -> Formula:
    try:
        slopes = tuple(graph.derivative(output, formula.inputs[k]) for output in formula.outputs for k in varying)
    except graph.NotDifferentiable as error:
        raise InputError(f"This needs a derivative of {error} that lossmith does not have.") from None
    return Formula(slopes, formula.inputs)
