"""The contract that every family keeps, as checks that can be run on your own.

Each check takes a family and raises `AssertionError` with what it found. In a test suite:

    @pytest.mark.parametrize("check", lossmith.testing.CHECKS)
    def test_my_family(check):
        check(my_family)
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from lossmith.errors import unknown
from lossmith.families.family import Family
from lossmith.testing.derivatives import check_compiled, check_derivatives
from lossmith.testing.fits import check_batches, check_recovery, check_weights
from lossmith.testing.probability import check_closed_forms, check_mass, check_quantiles, check_sampler

__all__ = [
    "CHECKS",
    "check_batches",
    "check_closed_forms",
    "check_compiled",
    "check_derivatives",
    "check_family",
    "check_mass",
    "check_quantiles",
    "check_recovery",
    "check_sampler",
    "check_weights",
]

CHECKS = (
    check_mass,
    check_closed_forms,
    check_quantiles,
    check_sampler,
    check_derivatives,
    check_recovery,
    check_weights,
    check_batches,
    check_compiled,
)


def check_family(family: str | Family, at: Mapping[str, float] | None = None, skip: Collection[str] = ()) -> None:
    """Run every check but those named in `skip`, such as "compiled", and report all that fail.

    `at` gives typical values, for parameters whose domain alone does not say where the family makes sense.
    """
    checks = {check.__name__.removeprefix("check_"): check for check in CHECKS}
    for name in set(skip) - set(checks):
        raise unknown("check", name, checks)
    failures = []
    for name in (name for name in checks if name not in skip):
        try:
            checks[name](family, at)
        except AssertionError as failure:
            failures.append(f"{name}: {failure}")
    if failures:
        raise AssertionError("\n".join([f"The {family} family breaks its contract.", *failures]))
