"""A curve's formula, start values and bounds, checked and met with a table."""

from __future__ import annotations

import ast
import dataclasses
import math
import numbers
import re
from collections.abc import Container, Mapping
from typing import Any, cast

import numpy as np

from lossmith.algebra.parser import is_constant_name, names_in, syntax_tree
from lossmith.errors import InputError, listed, unknown
from lossmith.hypotheses.curve import Curve
from lossmith.hypotheses.formulas.features import Arithmetic, Plain, Scalar, Standardised
from lossmith.hypotheses.formulas.learning import scalar
from lossmith.hypotheses.formulas.parsing import responses_of
from lossmith.model.problem import Problem, encode_all, prepare
from lossmith.model.recipe import Recipe
from lossmith.tables.columns import Numbers
from lossmith.tables.large.partitioned import Surveyed
from lossmith.tables.large.partitions import needs_memory
from lossmith.tables.table import Table

MAX_PARAMETERS = 100
_TILDE = re.compile(r"""(?:`[^`]*`|'[^']*'|"[^"]*"|[^~])*""")


def prepare_curve(recipe: Recipe, table: Table) -> Problem:
    """The problem whose last encoder is the curve. That gives the first parameter itself, unless a link is named."""
    left, tree, names = _sides(recipe.formula)
    recipe = _checked(recipe, names)
    start = recipe.methods["start"]
    # As terms of a plain formula, the curve's columns get the usual checks and rows with gaps are dropped.
    plain = prepare(dataclasses.replace(recipe, formula=_plain(left, names, start, table)), table)
    if sum(p.option == plain.family.options[0] for p in plain.family.parameters) > 1:
        raise InputError(f"The {plain.family.name} family needs several predictors, and a curve is one.")
    curve = _learn_curve(tree, tuple(start), plain.table)
    kept = sorted({slot for slot in plain.slots[1:] if slot is not None})
    slots = (len(kept), *(None if slot is None else kept.index(slot) for slot in plain.slots[1:]))
    encoders = (*(plain.encoders[j] for j in kept), curve)
    batches = encode_all(plain.table, plain.family, plain.inputs, encoders)
    return dataclasses.replace(plain, recipe=recipe, slots=slots, encoders=encoders, batches=batches)


def plain_formula(formula: str, parameters: Container[str], table: Table) -> str:
    """The formula that has the same response as a curve, and its columns for terms."""
    left, _, names = _sides(formula)
    return _plain(left, names, parameters, table)


def _plain(left: str, used: list[str], parameters: Container[str], table: Table) -> str:
    names = (name for name in used if name not in parameters)
    columns = [name for name in names if name in table or not is_constant_name(name)]
    if strange := [name for name in columns if name not in table]:
        hint = str(unknown("column", strange[0], table.names)).partition(". ")[2]
        raise InputError(f"{listed(strange)} in the curve is neither a column nor a parameter in start. {hint}")
    if not columns:
        raise InputError("The curve uses no column. For a constant, write fit('y ~ 1', table).")
    return f"{left}~ " + " + ".join(f"`{name}`" for name in columns)


def _sides(formula: str) -> tuple[str, ast.expr, list[str]]:
    """The text of the response, the curve, and the names in that."""
    responses_of(formula)  # refuses a formula that has none
    left = cast(re.Match[str], _TILDE.match(formula))[0]
    tree = syntax_tree(formula[len(left) + 1 :].strip())
    return left, tree, names_in(tree)


def _learn_curve(tree: ast.expr, parameters: tuple[str, ...], table: Table) -> Curve:
    blank = Numbers(np.broadcast_to(0.0, table.rows))
    whole = cast(
        Arithmetic, scalar(ast.UnaryOp(ast.UAdd(), tree), table.with_columns(dict.fromkeys(parameters, blank)))
    )
    inputs, names = list[Scalar](), {}
    for k, feature in enumerate(whole.inputs):
        if isinstance(feature, Plain) and feature.name in parameters:
            names[f"v{k}"] = f"p{parameters.index(feature.name)}"
        elif inside := set(parameters).intersection(feature.columns):
            raise InputError(
                f"The parameter {listed(inside)} cannot stand inside center() or scale(). Move it outside."
            )
        elif isinstance(feature, Standardised) and isinstance(table, Surveyed):
            raise needs_memory("center() or scale() in a curve")
        else:
            names[f"v{k}"] = f"v{len(inputs)}"
            inputs.append(feature)
    curve = Curve((), re.sub(r"\bv\d+\b", lambda name: names[name[0]], whole.expression), tuple(inputs), parameters)
    if idle := curve.function.without_slope:
        raise InputError(
            f"The curve has no slope in {listed(idle)}, which cancels out or only places a jump, so it "
            "cannot be estimated. Write a number there, or a smooth step such as sigmoid((x - at) / width)."
        )
    return curve


def _checked(recipe: Recipe, names: list[str]) -> Recipe:
    """The recipe with `start` as floats or None, `bounds` as pairs of floats, and the curve's link."""
    methods, first = recipe.methods, recipe.family.options[0]
    start, bounds = methods.get("start"), methods.get("bounds", {})
    if not hasattr(start, "items") or not 0 < len(given := dict(cast(Any, start).items())) <= MAX_PARAMETERS:
        raise InputError(
            f"A curve needs start: from 1 to {MAX_PARAMETERS} parameters by name, as in start={{'top': 200, 'k': 0.1}}."
        )
    if first in recipe.settings:
        raise InputError(f"The curve gives {first}, so it cannot also be held at a number.")
    for name, value in given.items():
        if name not in names:
            raise InputError(f"start names {name!r}, which is not in the curve. That has {listed(names)}.")
        if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise InputError(f"The start value of {name!r} must be a finite number, and is {value!r:.60}.")
    if not isinstance(bounds, Mapping):
        raise InputError("bounds gives a pair for each parameter by name, as in bounds={'k': (0, None)}.")
    values = {name: None if value is None else float(value) for name, value in given.items()}
    checked = {"start": values, "bounds": {name: _bounds(name, pair, values) for name, pair in bounds.items()}}
    return dataclasses.replace(recipe, links={first: "identity"} | recipe.links, methods=methods | checked)


def _bounds(name: str, pair: Any, start: dict[str, float | None]) -> tuple[float, float]:
    if name not in start:
        raise unknown("parameter to bound called", name, start)
    try:
        low, high = (side * math.inf if end is None else float(end) for side, end in zip((-1, 1), pair, strict=True))
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        raise InputError(
            f"The bounds of {name!r} must be a lower and a higher number, with None for no bound; they are "
            f"{pair!r:.60}. To hold a parameter, write its value in the curve."
        )
    if (value := start[name]) is None or not low <= value <= high:
        raise InputError(f"The start value of {name!r} is {value}. Give one within its bounds, {low:g} to {high:g}.")
    return low, high
