"""Turning one factor of a formula into a feature, learning its levels, centres or knots from a table."""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, get_args, get_type_hints

import numpy as np

from lossmith.algebra.parser import called_name, is_constant_name
from lossmith.errors import InputError, listed, unknown
from lossmith.hypotheses.formulas.bases import bs, poly
from lossmith.hypotheses.formulas.features import (
    Arithmetic,
    Block,
    Factor,
    Feature,
    Matches,
    Plain,
    Scalar,
    Standardised,
    labels_of,
)
from lossmith.hypotheses.formulas.parsing import Source
from lossmith.hypotheses.formulas.summaries import extent, levels_present, row_count, sum_of
from lossmith.hypotheses.smooths import re, s, te
from lossmith.tables.columns import Labels, Level, Matrix
from lossmith.tables.table import Table


def learn(source: Source, table: Table) -> Feature:
    """The feature that `source` describes. The table must have no gaps in the columns used."""
    return _column(source.text, table) if source.is_name else _learn(source.tree, table)


def learn_scalar(source: Source, table: Table) -> Scalar:
    return scalar(source.tree, table)


def columns_used(source: Source, table: Table) -> list[str]:
    """The columns that `source` reads. `pi` is a column only where the table has one."""
    return [name for name in source.names if source.is_name or name in table or not is_constant_name(name)]


def _learn(node: ast.expr, table: Table) -> Feature:
    if isinstance(node, ast.Name):
        return _column(node.id, table)
    if isinstance(node, ast.Call) and called_name(node) in TRANSFORMS:
        return _transform(node, table)
    return _arithmetic(node, table)


def _column(name: str, table: Table) -> Feature:
    column = table.column(name)
    if isinstance(column, Matrix):
        return Block(name, column.values.shape[1])
    if isinstance(column, Labels):
        table.require_labels(name)
        return Factor(name, column.present)
    return Plain(name, column.kind == "date")


def scalar(node: ast.expr, table: Table) -> Scalar:
    """The feature for an expression that has to give one number per row."""
    if isinstance(node, ast.Name):
        table.numbers(node.id)
    feature = _learn(node, table)
    if not isinstance(feature, Scalar):
        raise InputError(f"{ast.unparse(node)} does not give one number per row, so it cannot be used here.")
    return feature


def _arithmetic(tree: ast.expr, table: Table) -> Arithmetic:
    label, inputs = ast.unparse(tree), list[Scalar]()

    def stand_in(feature: Scalar) -> ast.expr:
        if feature not in inputs:
            inputs.append(feature)
        return ast.Name(f"v{inputs.index(feature)}")

    class Extract(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return node if is_constant_name(node.id) and node.id not in table else stand_in(scalar(node, table))

        def visit_Call(self, node: ast.Call) -> ast.expr:
            if called_name(node) in TRANSFORMS:
                return stand_in(scalar(node, table))
            if (called_name(node) or "").rpartition(".")[2] in ("mean", "std", "sd"):
                raise InputError(f"{label} would change with the rows given. Use center(x) or scale(x).")
            return ast.Call(node.func, [self.visit(arg) for arg in node.args], node.keywords)

        def visit_Compare(self, node: ast.Compare) -> ast.AST:
            match node:
                case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq() as op], [ast.Constant(str(level))]):
                    present = [str(known) for known in labels_of(table, name).levels]
                    if level not in present:
                        raise unknown(f"value of {name!r} called", level, present)
                    return ast.Compare(stand_in(Matches(name, level)), [op], [ast.Constant(1)])
            return self.generic_visit(node)

    return Arithmetic(label, ast.unparse(Extract().visit(tree)), tuple(inputs))


def _transform(call: ast.Call, table: Table) -> Feature:
    """Call one of `TRANSFORMS`. Each argument is read as its annotation asks, and is otherwise a literal."""
    name = called_name(call) or ""
    function = TRANSFORMS[name]
    signature, types = inspect.signature(function), get_type_hints(function)
    options = list(signature.parameters)[1:]
    if any(isinstance(node, ast.Call) and called_name(node) == "Treatment" for node in call.args):
        raise InputError(f"In place of Treatment in {ast.unparse(call)}, name the level: C(group, reference='b').")
    for keyword in call.keywords:
        if keyword.arg not in options:
            raise unknown(f"option of {name} called", keyword.arg, options)
    try:
        bound = signature.bind(table, *call.args, **{str(k.arg): k.value for k in call.keywords})
        for option, node in list(bound.arguments.items())[1:]:
            bound.arguments[option] = _argument(node, types[option], table)
        return function(*bound.args, **bound.kwargs)
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError(
            f"Cannot read {ast.unparse(call)}. {name} takes {listed(options)}, with options written as plain values."
        ) from None


def _argument(node: ast.expr, annotation: Any, table: Table) -> Any:
    wanted = (annotation, *get_args(annotation))
    if Feature in wanted:
        return _learn(node, table)
    if Scalar in wanted:
        return scalar(node, table)
    return node if ast.expr in wanted else ast.literal_eval(node)


def factor(table: Table, x: ast.expr, levels: Sequence[Level] | None = None, reference: Level | None = None) -> Factor:
    source = x.id if isinstance(x, ast.Name) else scalar(x, table)
    present = levels_present(table, source)
    ordered = present if levels is None else tuple(level for level in dict.fromkeys(levels) if level in present)
    if reference is not None:
        if reference not in ordered:
            raise unknown("level", reference, map(str, ordered))
        ordered = tuple(sorted(ordered, key=lambda level: level != reference))
    return Factor(source, ordered)


def center(table: Table, x: Scalar) -> Standardised:
    return Standardised(x, sum_of(table, x, np.sum) / row_count(table), 1.0)


def scale(table: Table, x: Scalar) -> Standardised:
    mean, (low, high) = center(table, x).center, extent(table, x)
    if low == high:
        return Standardised(x, mean, 1.0)
    squares = sum_of(table, x, lambda values: np.sum((values - mean) ** 2))
    return Standardised(x, mean, math.sqrt(squares / (row_count(table) - 1)))


TRANSFORMS: dict[str, Callable[..., Any]] = {
    "C": factor,
    "bs": bs,
    "center": center,
    "factor": factor,
    "poly": poly,
    "re": re,
    "s": s,
    "scale": scale,
    "te": te,
}
