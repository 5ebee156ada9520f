"""Checks that a family is a distribution, and that all it says of that distribution agrees."""

from __future__ import annotations

import numpy as np
from scipy.special import kolmogorov

from lossmith.families.family import Family
from lossmith.families.numerics import laws
from lossmith.families.numerics.forms import form_errors
from lossmith.families.numerics.members import Members
from lossmith.families.registry import family_named
from lossmith.model.distribution import Distribution
from lossmith.testing.examples import Typical, example_values, examples, require

_LEVELS = np.array([1e-6, 0.01, 0.37, 0.5, 0.9, 1 - 1e-6])[:, None]
# A sound family fails a check that rests on chance this rarely.
CHANCE = 1e-5


def _members(family: Family, at: Typical) -> Members:
    return Members.at(family, example_values(family, at, 6))


def _marginals(distribution: Distribution) -> list[Distribution]:
    return [distribution.marginal(j) for j in range(len(distribution.family.responses))]


def check_mass(family: str | Family, at: Typical = None) -> None:
    """The density integrates, or sums, to one."""
    family = family_named(family)
    if len(family.responses) > 1:
        return _check_joint_mass(family, at)
    members = _members(family, at)
    masses = laws.class_probabilities(members).sum(axis=1) if family.support == "classes" else laws.total_mass(members)
    return require(np.abs(masses - 1) < 1e-8, f"the total probability is {masses}, not 1")


def _check_joint_mass(family: Family, at: Typical) -> None:
    """Two densities of mass one, p and q, have E_p[q / (p + q)] + E_q[q / (p + q)] = 1."""
    pair = examples(family, at, 2)
    p, q = pair.take([0]), pair.take([1])
    shares = []
    for seed, source in enumerate((p, q)):
        y = source.sample(20_000, seed)[:, 0]
        shares.append(np.exp(q.log_prob(y) - np.logaddexp(p.log_prob(y), q.log_prob(y))))
    total, error = np.sum(shares) / 20_000, np.sqrt(np.var(shares, axis=1).sum() / 20_000)
    require(abs(total - 1) <= 5 * error, f"two members differ in total probability: {total:.4f} should be 1")


def check_closed_forms(family: str | Family, at: Typical = None) -> None:
    """Each stated CDF, tail, quantile, moment and CRPS is what the density gives."""
    family = family_named(family)
    if len(family.responses) == 1 and family.support != "classes":
        wrong = {name: error for name, error in form_errors(_members(family, at)).items() if not error < 1e-7}
        require(not wrong, f"closed forms differ from what the density gives, by {wrong}")


def check_quantiles(family: str | Family, at: Typical = None) -> None:
    """The quantile is the least value at which the CDF reaches a level, and the two tails add up to one."""
    for each in _marginals(examples(family, at)):
        y = each.quantile(_LEVELS)
        below, above, mass = each.cdf(y), each.sf(y), each.mass(y)
        require(np.abs(below + above - 1) < 1e-8, "cdf and sf do not add up to 1")
        slack = 1e-7 * np.minimum(_LEVELS, 1 - _LEVELS) + 1e-14
        if not each.family.domain.discrete:  # near an end, the next float may hold much of the mass
            step = 4 * np.spacing(np.abs(y))
            with np.errstate(all="ignore"):
                slack = slack + np.where(mass > 0, 0, each.cdf(y + step) - each.cdf(y - step))
        holds = (below >= _LEVELS - slack) & (below - mass <= _LEVELS + slack)
        require(holds, f"at the quantiles for {np.broadcast_to(_LEVELS, y.shape)[~holds]} the CDF is {below[~holds]}")


def check_sampler(family: str | Family, at: Typical = None) -> None:
    """Draws follow the CDF, and a seed repeats them."""
    distribution, size = examples(family, at, 1), 3_000
    drawn = distribution.sample(size, seed=0)
    require(np.array_equal(drawn, distribution.sample(size, seed=0)), "the same seed gave other draws")
    for j, each in enumerate(_marginals(distribution)):
        y = drawn.reshape(size, -1)[:, j]
        ranks = np.sort(each.cdf(y) - np.random.default_rng(1).random(size) * each.mass(y))
        gap = np.abs(ranks - (np.arange(size) + 0.5) / size).max()
        require(kolmogorov(gap * np.sqrt(size)) > CHANCE, f"the CDF of the draws is up to {gap:.3f} from the family's")
