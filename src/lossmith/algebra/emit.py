"""Graphs as Python source. Only our own names and numbers are written, never a user's text."""

from __future__ import annotations

import functools
import importlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from lossmith.algebra.expansion import expanded
from lossmith.algebra.graph import Node, in_order
from lossmith.algebra.symbolic import lower
from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.threads import chunks, over_spans

# Temporaries of this many rows stay in cache.
_CHUNK_ROWS = 8_192


@dataclass(frozen=True)
class Code:
    """Assignments in order, the names that hold the outputs, and the modules that are called."""

    lines: list[str]
    results: list[str]
    modules: list[str]


def emit(outputs: Sequence[Node], inputs: Mapping[Node, str], backend: str) -> Code:
    """Straight-line code for `outputs`: on arrays for "numpy", on one row for "numba"."""
    outputs = expanded(outputs, backend)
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
