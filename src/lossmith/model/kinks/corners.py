"""Finding out whether a loss has kinks or cusps, and rounding them off.

The declaration says where a loss changes formula. Whether its slope changes there, as Laplace's does and
Huber's does not, is seen by moving some rows to either side.
"""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from lossmith.algebra.emit import evaluate
from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.likelihood import Likelihood
from lossmith.families.numerics.structure import symmetry_of
from lossmith.families.switches import Rounded, nested, powers
from lossmith.hypotheses.linear import Linear
from lossmith.model.kinks.probe import Probe, Switch, switches_of
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.model.problem import Batch

_PROBED_ROWS = 500
# A step to one side of a kink, as a share of the typical distance from it.
ASIDE = 1e-8
# A smaller change in the loss, or relative change in its slope, is where one approximation hands over to another.
_NOTICEABLE = 1e-3


@dataclass(frozen=True)
class Corners:
    """`kinks` are the switches across which the slope changes, or at which a power in `cusps` has a zero base."""

    kinks: tuple[Switch, ...] = ()
    cusps: tuple[int, ...] = ()
    at_cusps: tuple[Switch, ...] = ()

    @property
    def switches(self) -> tuple[Switch, ...]:
        return (*self.kinks, *self.at_cusps)


def is_kinked(objective: LikelihoodObjective, point: Array) -> bool:
    """Whether the loss has kinks or cusps, so that its Hessian says little."""
    return bool(find_corners(objective, point).switches)


def find_corners(objective: LikelihoodObjective, point: Array) -> Corners:
    likelihood = objective.loss.likelihood
    if not switches_of(likelihood):
        return Corners()
    with np.errstate(all="ignore"):
        return _in_standard_units(likelihood, objective.loss.held) or _corners_of(probes_of(objective, point))


@functools.lru_cache(maxsize=256)
def _in_standard_units(likelihood: Likelihood, held: tuple[float | None, ...]) -> Corners | None:
    """Where only a location and a scale are fitted, any rows show the same corners."""
    family = likelihood.family
    if likelihood.free != (0, 1) or likelihood.link_names[0] != "identity" or not family.is_location:
        return None
    if (symmetry := symmetry_of(family)).pivot != 1 or any(symmetry.powers[2:]):
        return None
    y = np.sinh(np.linspace(-4, 4, 100))
    predictors = (0 * y, likelihood.links[1].to_predictor(np.ones(1)), *(np.full(1, value) for value in held[2:]))
    loss = RowLoss(likelihood, held, Linear((), (), ()), compiled=False)
    return _corners_of([Probe(loss, np.zeros(0), Batch((y,), None, None, ()), predictors)])


def _corners_of(probes: list[Probe]) -> Corners:
    kinks, cusps, at_cusps = [], set(), []
    for switch in switches_of(probes[0].loss.likelihood) if probes else ():
        found = [_examine(_jittered(probe, switch), switch) for probe in probes]
        if vanishing := set().union(*(zeros for _, zeros in found)):
            cusps |= vanishing
            at_cusps.append(switch)
        elif any(is_kink for is_kink, _ in found):
            kinks.append(switch)
    return Corners(tuple(kinks), tuple(sorted(cusps)), tuple(at_cusps))


def probes_of(objective: LikelihoodObjective, point: Array, rows: int = _PROBED_ROWS) -> list[Probe]:
    return [Probe.at(objective.loss, point, batch) for batch in objective.batches.sample(rows).batches if batch.rows]


def _jittered(probe: Probe, switch: Switch) -> Probe:
    """Shapes often start where the density is symmetric, and a kink can hide there."""
    for k in probe.loss.likelihood.free:
        if k != switch.moving[0]:
            probe = probe.moved(k, 0.01 * (k + 1) * np.where(probe.predictors[k], probe.predictors[k], 1))
    return probe


def _examine(probe: Probe, switch: Switch) -> tuple[bool, set[int]]:
    """Whether the slope changes at this switch, and the powers whose base is zero there."""
    k, likelihood = switch.moving[0], probe.loss.likelihood
    typical = probe.typical(probe.distance([switch], k), k)
    on, arrived = probe.onto(switch, ASIDE * typical / 100)
    aside = ASIDE * typical + 64 * on.blur(k)
    here, below, above = (each.derivatives(1) for each in (probe, on.moved(k, -aside), on.moved(k, aside)))
    inside = np.isfinite(below.loss) & np.isfinite(above.loss)
    # Where the loss is infinite on one side, the switch is an end of the support.
    if not (arrived & inside).any() or (arrived & np.isfinite(here.loss) & ~inside).mean() > 0.1 * arrived.mean():
        return False, set()
    rows = arrived & inside
    bases = ((_base(on, j), _base(on.moved(k, typical), j) + _base(on.moved(k, -typical), j)) for j in _powers(probe))
    if zeros := {j for j, (at, away) in enumerate(bases) if (at < 1e-6 * away)[rows].all()}:
        return True, zeros
    # A true jump is the same over a wider gap, where a steep or sharply curved loss would show a larger one.
    lower, higher = on.moved(k, -10 * aside).derivatives(1), on.moved(k, 10 * aside).derivatives(1)
    if np.mean(_jumps(above.loss - below.loss, higher.loss - lower.loss, 1 + np.abs(above.loss))[rows]) > 0.1:
        raise InputError(
            f"The {likelihood.family.name} density jumps at a point that moves with "
            f"{likelihood.family.parameters[k].name}, so every row puts a step in the likelihood and no search can "
            "be sure of its maximum. Make the pieces meet, or hold that parameter at a number."
        )
    slopes = np.abs(on.moved(k, typical).derivatives(1).gradient[k]) + np.abs(here.gradient[k])
    slopes = np.fmax(slopes, np.abs(on.moved(k, -typical).derivatives(1).gradient[k]))
    changes = above.gradient[k] - below.gradient[k], higher.gradient[k] - lower.gradient[k]
    return bool(_jumps(*changes, slopes)[rows].any()), set()


def _jumps(change: Array, wider_change: Array, usual: Array) -> Array:
    return (np.abs(change) > _NOTICEABLE * usual) & (np.abs(wider_change - change) < 0.1 * np.abs(change))


def _powers(probe: Probe) -> range:
    return range(len(powers(probe.loss.likelihood.family)))


def _base(probe: Probe, index: int) -> Array:
    likelihood = probe.loss.likelihood
    symbols = (*likelihood.family.data_symbols, *likelihood.predictors)
    values = dict(zip(symbols, (*probe.batch.data, *probe.predictors), strict=True))
    return np.abs(evaluate(likelihood.composed(powers(likelihood.family)[index].base), values))


def rounded(objective: LikelihoodObjective, point: Array, share: float) -> LikelihoodObjective:
    """A smooth stand-in: each corner is rounded over `share` of the rows' typical distance from it at `point`."""
    corners, likelihood = find_corners(objective, point), objective.loss.likelihood
    # Rounding a corner can lay bare one that it hid.
    chosen = {index for kink in corners.kinks for index in (kink.index, *nested(likelihood.family, kink.index))}
    corners = Corners(tuple(each for each in switches_of(likelihood) if each.index in chosen), corners.cusps)
    return with_widths(objective, corners, share * typical_widths(objective, point, corners))


def typical_widths(objective: LikelihoodObjective, point: Array, corners: Corners) -> Array:
    """For each kink and then each cusp, the typical size of what is zero there."""
    widths = []
    with np.errstate(all="ignore"):
        for probe in probes_of(objective, point):
            sizes = [np.abs(probe.switch(kink)[0]) for kink in corners.kinks] + [_base(probe, j) for j in corners.cusps]
            widths.append([np.median(size[size > 0]) if (size > 0).any() else 1 for size in sizes])
    return np.median(widths, axis=0)


def with_widths(objective: LikelihoodObjective, corners: Corners, widths: Array) -> LikelihoodObjective:
    loss, count = objective.loss, len(widths)
    if not count:
        return objective
    family = Rounded(loss.likelihood.family, tuple(kink.index for kink in corners.kinks), corners.cusps)
    links, fixed = loss.likelihood.link_names + ("identity",) * count, loss.likelihood.fixed + (True,) * count
    loss = dataclasses.replace(loss, likelihood=Likelihood(family, links, fixed), held=(*loss.held, *widths.tolist()))
    return dataclasses.replace(objective, loss=loss)
