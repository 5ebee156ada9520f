"""Checking that the parts of a loaded model agree, so that a bad file fails at once and not in use."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from lossmith.algebra.domains import domain_named
from lossmith.families.family import Declared, Family, Known, Parameter
from lossmith.hypotheses.designs.conditioning import Basis
from lossmith.hypotheses.formulas.bases import MAX_DEGREE, Polynomial, Spline
from lossmith.hypotheses.formulas.features import Block, Scalar
from lossmith.hypotheses.formulas.layout import Product
from lossmith.hypotheses.linear import LinearPredictors
from lossmith.hypotheses.smooths import Smooth
from lossmith.model.fitted import Model, Uncertainty
from lossmith.model.reading import records_in
from lossmith.model.storage.codec import Malformed
from lossmith.model.summary import summarise
from lossmith.tables.columns import Column, Matrix, Numbers
from lossmith.tables.opening import as_table

# A few bytes can describe any number of columns. Every level of a group effect counts as one.
MAX_COLUMNS = 5_000_000
# Likewise a density, since each of its named pieces may use the one before it twice.
MAX_WORDS = 20_000


def require_sound(model: Model) -> None:
    """Check each record, then use the model once on no rows. Any exception means that it is unsound."""
    parts, columns = list(records_in(model)), 0
    for part in parts:  # inner ones first, so that none is asked its size before its own parts are known to be small
        columns += _columns(part)
        if columns > MAX_COLUMNS:
            raise Malformed(f"it has more than {MAX_COLUMNS:,} columns")
        if not _agrees(part):
            raise Malformed(f"a {type(part).__name__} in it contradicts itself or is too large")
    empty: dict[str, Column] = dict.fromkeys(model.predictors.columns, Numbers(np.zeros(0)))
    empty |= dict.fromkeys(model.inputs.columns(model.inputs.sources), Numbers(np.zeros(0)))
    empty |= {part.name: Matrix(np.zeros((0, part.width))) for part in parts if isinstance(part, Block)}
    with np.errstate(all="ignore"):
        model.distribution(as_table(empty)).parameters  # noqa: B018
        summarise(model)


def _columns(part: Any) -> int:
    match part:
        case Block():
            return abs(part.width)
        case Smooth():
            return part.size * len(part.curves(""))
        case Product():
            return part.size
    return 0


def _agrees(part: Any) -> bool:
    match part:
        case Parameter() | Known():
            return bool(domain_named(part.domain))
        case Declared():
            return _written_out(part) <= MAX_WORDS and part.log_density is not None
        case Family() if outcomes := getattr(part, "outcomes", None):
            return bool(part.adapted(outcomes))  # which has the limits on their number
        case Polynomial():
            return 0 < part.degree <= MAX_DEGREE and len(part.centers) == len(part.norms) in (0, part.degree)
        case Spline():
            return 0 <= part.degree <= min(MAX_DEGREE, len(part.knots) // 2 - 1) and _rises(part.knots)
        case Basis():
            indices = part.kept.dtype.kind == part.replaced.dtype.kind == "i" and _rises([0, *part.kept, part.size - 1])
            return (indices or not part.size) and part.combinations.shape == (part.size, len(part.replaced))
        case LinearPredictors():
            sizes = [None if slot is None else (part.bases[slot].size,) for slot in part.slots]
            named = [len(encoder.names) for encoder in part.encoders] == [basis.size for basis in part.bases]
            return named and sizes == [None if values is None else values.shape for values in part.values]
        case Uncertainty():
            return part.covariance.shape == part.undetermined.shape * 2 and part.undetermined.dtype == bool
        case Model():
            counts = {len(part.held), len(part.likelihood.fixed), len(part.likelihood.links)}
            scalars = part.inputs.classes or all(isinstance(response, Scalar) for response in part.inputs.responses)
            labelled = len(part.inputs.labels) == len(part.inputs.responses)
            if part.family.support == "classes":
                counts.add(len(part.family.adapted(tuple(map(str, part.inputs.classes or ()))).parameters))
            return counts == {len(part.family.parameters)} and labelled and bool(scalars)
    return True


def _written_out(family: Declared) -> int:
    """The words in the longest expression of a family, with each named piece put in its place."""
    sizes: dict[str, int] = {}
    for name, text in (*family.let, ("", family.density), *((f"{form}()", text) for form, text in family.forms)):
        sizes[name] = min(sum(sizes.get(word, 1) for word in re.findall(r"\w+", text)), MAX_WORDS + 1)
    return max(sizes.values())


def _rises(values: Any) -> bool:
    return bool((np.diff(values) >= 0).all())
