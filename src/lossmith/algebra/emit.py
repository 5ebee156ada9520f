"""Graphs as Python source. Only our own names and numbers are written, never a user's text."""

from __future__ import annotations

import functools
import hashlib
import importlib
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sympy

from lossmith.algebra.expansion import expanded
from lossmith.algebra.graph import Node, Primitive, in_order, native
from lossmith.algebra.loops import Loop, Order
from lossmith.algebra.symbolic import lower
from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.threads import chunks, over_spans

# Temporaries of this many rows stay in cache.
_CHUNK_ROWS = 8_192

# Generated code names a loop by its number or, if it is compiled, by the key of its source.
_RUNS: dict[int, Run] = {}
_run_numbers = itertools.count()
SOURCES: dict[str, str] = {}


@dataclass(frozen=True)
class Code:
    """Assignments in order, the names that hold the outputs, and the modules that are called."""

    lines: list[str]
    results: list[str]
    modules: list[str]


def emit(outputs: Sequence[Node], inputs: Mapping[Node, str], backend: str) -> Code:
    """Straight-line code for `outputs`: on arrays for "numpy", on one row for "numba"."""
    outputs = expanded(outputs, backend, functools.partial(_looped, backend))
    names, lines, modules = dict(inputs), list[str](), {"numpy"}
    for node in in_order(outputs, done=inputs.__contains__):
        if node.op == "constant":
            names[node] = _literal(node.label)
            continue
        args = [names[arg] for arg in node.args]
        if node.op == "call":
            if backend not in node.label.native:
                raise InputError(f"The function {node.label.name} cannot be used in a log-density.")
            modules.add(node.label.native[backend].rpartition(".")[0])
            text = f"{node.label.native[backend]}({', '.join(args)})"
        elif node.op == "where":  # for NumPy it has become a call
            text = "{1} if {0} else {2}".format(*args)
        else:
            text = f"-{args[0]}" if node.op == "negative" else f"{args[0]} {node.op} {args[1]}"
        names[node] = f"t{len(lines)}"
        lines.append(f"{names[node]} = {text}")
    return Code(lines, [names[output] for output in outputs], sorted(modules))


def _literal(value: float) -> str:
    if math.isfinite(value):
        return repr(value)
    return "numpy.nan" if math.isnan(value) else "numpy.inf" if value > 0 else "-numpy.inf"


def freeing(lines: list[str], keep: str = "") -> list[str]:
    """The lines, with each temporary that they make deleted after its last use, unless the text `keep` names it.

    Fresh memory costs NumPy more than arithmetic does.
    """
    made = {line.partition(" ")[0] for line in lines} - set(re.findall(r"\w+", keep))
    last_use = {name: k for k, line in enumerate(lines) for name in re.findall(r"\bt\d+\b", line) if name in made}
    freed = list(lines)
    for name, place in last_use.items():
        freed[place] += f"; del {name}"
    return freed


def define(source: str, modules: Sequence[str], name: str) -> Callable[..., Any]:
    """Run generated source and return the function `name` from it."""
    for module in modules:
        importlib.import_module(module)
    scope: dict[str, Any] = {top: importlib.import_module(top) for top in {m.split(".")[0] for m in modules}}
    exec(compile(source, "<lossmith>", "exec"), scope)
    return scope[name]


def numpy_function(outputs: Sequence[Node], inputs: Sequence[Node]) -> Callable[..., tuple[Any, ...]]:
    """A function of one array per input that returns one value per output. It does not silence NumPy."""
    names = [f"x{k}" for k in range(len(inputs))]
    code = emit(outputs, dict(zip(inputs, names, strict=True)), "numpy")
    body = "\n    ".join([*freeing([*code.lines, f"results = {', '.join(code.results)},"]), "return results"])
    return define(f"def function({', '.join(names)}):\n    {body}", code.modules, "function")


@functools.lru_cache(maxsize=1024)
def _function_of(outputs: tuple[Node, ...]) -> tuple[list[Any], Callable[..., tuple[Any, ...]], bool]:
    """The labels of the inputs, the function, and whether it calls an incomplete gamma or beta function."""
    inputs = [node for node in in_order(outputs) if node.op == "input"]
    function = numpy_function(outputs, inputs)
    return (
        [node.label for node in inputs],
        function,
        any("inc" in name or "stdtr" in name for name in function.__code__.co_names),
    )


def evaluate(expression: sympy.Basic, values: Mapping[sympy.Symbol, Any]) -> Array:
    """The expression as floats, in the shape that all `values` broadcast to. Undefined points are NaN."""
    return evaluate_graphs((lower(expression),), values)[0]


def evaluate_graphs(outputs: tuple[Node, ...], values: Mapping[Any, Any], out: Array | None = None) -> list[Array]:
    """As `evaluate`, for graphs that may share work. `values` are by the labels of their inputs.

    The results are the lines of `out`, if that is given.
    """
    labels, function, is_slow = _function_of(outputs)
    given = list(values.values())
    # The first is several times as fast, and takes no more than 64 arrays.
    shape = np.broadcast(*given).shape if len(given) <= 64 else np.broadcast_shapes(*map(np.shape, given))
    arrays = [np.asarray(values[label], dtype=float) for label in labels]
    is_long = len(shape) == 1 and shape[0] > _CHUNK_ROWS
    results = [np.empty(shape) for _ in outputs] if out is None else list(out)
    # Threads that share the interpreter want longer operations between their turns at it.
    size = 4 * _CHUNK_ROWS if is_long and shape[0] > 16 * _CHUNK_ROWS else _CHUNK_ROWS

    def store(rows: Any, parts: list[Array]) -> None:
        with np.errstate(all="ignore"):
            for result, found in zip(results, function(*parts), strict=True):
                result[rows] = found

    def fill(span: slice) -> None:
        for rows in chunks(span, size):
            store(rows, [a[rows] if a.size > 1 else a for a in arrays])

    if is_long:
        over_spans(fill, shape[0], threaded=is_slow or shape[0] > 5 * _CHUNK_ROWS)
    else:
        store(..., arrays)
    return results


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


def _looped(backend: str, loop: Loop, orders: tuple[Order, ...], wanted: Node, args: Sequence[Node]) -> list[Node]:
    results = _run_of(loop, orders).call(backend, wanted, args)
    return [_ITEM(results, position) for position in range(len(orders))]
