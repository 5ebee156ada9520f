"""Every registered family keeps the contract, and the checks notice one that does not."""

import dataclasses

import pytest

import lossmith as ls
from lossmith import testing
from lossmith.families.family import declare, parameter
from lossmith.families.registry import family_named, registered_families

CORE = {"bernoulli", "categorical", "gamma", "gaussian", "laplace", "poisson", "student_t"}
FAMILIES = registered_families()


@pytest.mark.parametrize("check", [each for each in testing.CHECKS if each is not testing.check_compiled])
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_contract(family, check):
    check(family)


@pytest.mark.parametrize(
    "family", [pytest.param(f, id=f.name, marks=() if f.name in CORE else pytest.mark.slow) for f in FAMILIES]
)
def test_compiled_equals_numpy(family):
    testing.check_compiled(family)


def restated(name, **forms):
    family = family_named(name)
    return dataclasses.replace(family, name="broken", forms=tuple((dict(family.forms) | forms).items()))


@pytest.mark.parametrize(
    ("family", "check", "finding"),
    [
        (declare("a", "-(y - mu)**2", "real", parameter("mu", "real")), testing.check_mass, "1.772"),
        (restated("gaussian", variance="sigma"), testing.check_closed_forms, "variance"),
        (restated("logistic", quantile="mu + logit(probability)"), testing.check_quantiles, "the CDF is"),
        (restated("logistic", quantile="mu + 2*sigma*logit(probability)"), testing.check_sampler, "of the draws"),
        (restated("logistic", quantile="mu + 2*sigma*logit(probability)"), testing.check_recovery, "rejects"),
        (
            declare(
                "b",
                "log(where(y == 1, exp(mu), 1)/sqrt(1 + exp(2*mu) + 2*exp(mu)) + 1 - cos(mu)**2 - sin(mu)**2)",
                "binary",
                parameter("mu", "real"),
            ),
            testing.check_derivatives,
            "under the links",
        ),
    ],
    ids=["mass", "forms", "quantiles", "sampler", "recovery", "derivatives"],
)
def test_a_broken_family_is_caught(family, check, finding):
    with pytest.raises(AssertionError, match=finding):
        check(family)


def test_all_failures_are_reported_together():
    broken = restated("logistic", quantile="mu + 2*sigma*logit(probability)")
    with pytest.raises(AssertionError, match=r"(?s)closed_forms: .*quantiles: .*sampler: "):
        testing.check_family(broken, skip=["compiled", "derivatives"])
    with pytest.raises(ls.InputError, match="Did you mean 'compiled'"):
        testing.check_family(broken, skip=["compile"])
