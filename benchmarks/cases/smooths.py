"""Smooths and group effects against mgcv, at equal held-out loss."""

import numpy as np
import pandas as pd
from harness import Entrant, Race, case, cells, in_r

import lossmith as ls

HELD_OUT = 20_000
# In R the held-out rows come first in the table.
SPLIT = f"train <- d[-(1:{HELD_OUT}), ]; test <- d[1:{HELD_OUT}, ]"
GAUSSIAN = "-mean(dnorm(test$y, predict(fit, test), sqrt(fit$sig2), TRUE))"
POISSON = "-mean(dpois(test$y, predict(fit, test, type = 'response'), TRUE))"


def uniform_columns(rows):
    random = np.random.default_rng(0)
    return pd.DataFrame(random.uniform(size=(HELD_OUT + rows, 4)), columns=list("abcd")), random


def race(table, formula, peers, **options):
    train, test = table[HELD_OUT:], table[:HELD_OUT]
    ours = Entrant(lambda: ls.fit(formula, train, **options), lambda fit: fit.evaluate(test).nll)
    # What two good fits lose on new rows differs by chance, and by more where they had few rows to go on.
    tolerance = 2e-3 + 10 / len(train)
    return Race(ours, peers, tolerance, same_optimum=False, input_bytes=int(train.memory_usage().sum()))


def mgcv(table, terms, family="gaussian", score=GAUSSIAN):
    """`bam` is at its fastest with discrete covariates, and on few rows `gam` can be faster."""
    threads = "1" if len(table) < 2 * HELD_OUT else "parallel::detectCores()"
    calls = {"mgcv bam discrete": f"bam(y ~ {terms}, {family}, train, discrete = TRUE, nthreads = cores)"}
    if len(table) < 2 * HELD_OUT:
        calls["mgcv gam"] = f"gam(y ~ {terms}, {family}, train)"
    return {name: in_r(table, call, score, ["mgcv"], f"{SPLIT}; cores <- {threads}") for name, call in calls.items()}


def location_and_scale(rows):
    d, random = uniform_columns(rows)
    spread = np.exp(0.5 * np.sin(3 * d.c) + 0.8 * (d.d - 0.5) ** 2)
    d["y"] = np.sin(2 * np.pi * d.a) + np.exp(2 * d.b) / 3 + spread * random.normal(size=len(d))
    formulas = "list(y ~ s(a, bs = 'cr') + s(b, bs = 'cr'), ~ s(c, bs = 'cr') + s(d, bs = 'cr'))"
    call = f"gam({formulas}, gaulss(), train, optimizer = 'efs')"  # several times faster than its default
    score = "{ p <- predict(fit, test, type = 'response'); -mean(dnorm(test$y, p[, 1], 1 / p[, 2], TRUE)) }"
    peers = {"mgcv gaulss": in_r(d, call, score, ["mgcv"], SPLIT)}
    return race(d, "y ~ s(a) + s(b)", peers, sigma="~ s(c) + s(d)")


case("smooths: two each on mu and sigma, 100k rows", target=10)(lambda: location_and_scale(100_000))
cells("smooths: on mu and sigma")(location_and_scale)


@case("smooths: four on mu, 100k rows", target=2)
def four_on_the_mean():
    d, random = uniform_columns(100_000)
    d["y"] = np.sin(2 * np.pi * d.a) + np.exp(2 * d.b) / 3 + 4 * (d.c - 0.5) ** 2 + random.normal(size=len(d))
    return race(d, "y ~ s(a) + s(b) + s(c) + s(d)", mgcv(d, " + ".join(f's({name}, bs = "cr")' for name in "abcd")))


@cells("smooths: one, of a skewed column")
def one_smooth(rows):
    random = np.random.default_rng(0)
    x = random.gamma(3, size=HELD_OUT + rows)
    d = pd.DataFrame({"x": x, "y": np.sin(x) + np.sqrt(x) + 0.7 * random.normal(size=len(x))})
    return race(d, "y ~ s(x)", mgcv(d, "s(x, bs = 'cr', k = 20)"))


@cells("smooths: Poisson, with a cycle and a factor")
def counts(rows):
    d, random = uniform_columns(rows)
    d = d[["a"]].assign(hour=random.integers(24, size=len(d)), region=random.choice(list("nesw"), len(d)))
    d["y"] = random.poisson(np.exp(np.sin(4 * d.a) + 0.5 * np.cos(d.hour * np.pi / 12) - 0.4 * (d.region == "w")))
    terms = "region + s(a, bs = 'cr') + s(hour, bs = 'cc'), knots = list(hour = c(0, 24))"
    return race(d, "y ~ region + s(a) + s(hour, period=24)", mgcv(d, terms, "poisson", POISSON), family="poisson")


@cells("smooths: a surface")
def surface(rows):
    d, random = uniform_columns(rows)
    d = d[["a", "b"]].assign(y=np.sin(5 * d.a * d.b) + d.a**2 + 0.5 * random.normal(size=len(d)))
    return race(d, "y ~ te(a, b)", mgcv(d, "te(a, b, k = 8)"))


@cells("smooths: one, and a group effect for every 100 rows")
def many_groups(rows):
    """mgcv keeps a dense square of the groups, so at 10,000 of them the peer is nlme, with an unpenalised spline."""
    d, random = uniform_columns(rows)
    groups = max(rows // 100, 20)
    codes = random.permutation(len(d)) % groups
    d = d[["a"]].assign(group=pd.Categorical(codes))
    d["y"] = np.sin(2 * np.pi * d.a) + random.normal(size=groups)[codes] + random.normal(size=len(d))
    call = "lme(y ~ splines::ns(a, knots = 1:7 / 8, Boundary.knots = 0:1), train, ~ 1 | group)"
    score = "-mean(dnorm(test$y, predict(fit, test), fit$sigma, TRUE))"
    peers = mgcv(d, "s(a, bs = 'cr') + s(group, bs = 're')") if groups < 1_000 else {}
    return race(d, "y ~ s(a) + re(group)", peers | {"nlme lme": in_r(d, call, score, ["nlme"], SPLIT)})
