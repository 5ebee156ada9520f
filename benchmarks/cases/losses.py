"""`nll` beside SciPy and torch.distributions. On tensors the gradient is timed too, as in training."""

import functools

import numpy as np
import scipy.stats
from harness import Entrant, Race, cells

import lossmith as ls

# By family: our arguments, and the distribution in SciPy and in PyTorch, each from a network's two outputs.
FAMILIES = {
    "gaussian": (
        lambda a, b: {"mu": a, "log_sigma": b},
        lambda y, a, b: scipy.stats.norm.logpdf(y, a, np.exp(b)),
        lambda laws, a, b: laws.Normal(a, b.exp(), validate_args=False),
    ),
    "student_t": (
        lambda a, b: {"mu": a, "log_sigma": b, "nu": 4.0},
        lambda y, a, b: scipy.stats.t.logpdf(y, 4.0, a, np.exp(b)),
        lambda laws, a, b: laws.StudentT(4.0, a, b.exp(), validate_args=False),
    ),
    "negative_binomial": (
        lambda a, b: {"log_mu": a, "log_sigma": b},
        lambda y, a, b: scipy.stats.nbinom.logpmf(y, np.exp(-b), 1 / (1 + np.exp(a + b))),
        lambda laws, a, b: laws.NegativeBinomial((-b).exp(), logits=a + b, validate_args=False),
    ),
}


def outputs(family, rows):
    random = np.random.default_rng(2)
    a, b = random.normal(size=(2, rows)) / 2
    if family == "negative_binomial":
        return 1.0 * random.poisson(random.gamma(np.exp(-b), np.exp(a + b))), a, b
    return a + np.exp(b) * random.standard_t(4, rows), a, b


def in_numpy(family, rows):
    (named, log_density, _), (y, a, b) = FAMILIES[family], outputs(family, rows)
    ours = Entrant(lambda: ls.nll(family, y, **named(a, b)), np.mean)
    return Race(ours, {"SciPy": Entrant(lambda: log_density(y, a, b), lambda found: -found.mean())})


def with_gradient(losses, arrays):
    import torch

    y, a, b = (torch.tensor(np.float32(array), requires_grad=k > 0) for k, array in enumerate(arrays))

    def run():
        loss = losses(y, a, b).mean()
        return loss.detach(), torch.autograd.grad(loss, (a, b))

    return Entrant(run, size_of)


def size_of(found):
    loss, slopes = found
    return float(loss) + sum(float(abs(slope).sum()) for slope in slopes)


def pytorchs_own(family, rows):
    import torch

    def losses(y, a, b):
        return -FAMILIES[family][2](torch.distributions, a, b).log_prob(y)

    return {"torch.distributions": with_gradient(losses, outputs(family, rows))}


def in_pytorch(family, rows):
    ours = with_gradient(lambda y, a, b: ls.nll(family, y, **FAMILIES[family][0](a, b)), outputs(family, rows))
    return Race(ours, pytorchs_own(family, rows), tolerance=1e-4)


def in_jax(family, rows):
    import jax

    y, a, b = map(jax.numpy.float32, outputs(family, rows))
    run = jax.jit(jax.value_and_grad(lambda y, a, b: ls.nll(family, y, **FAMILIES[family][0](a, b)).mean(), (1, 2)))
    ours = Entrant(lambda: jax.block_until_ready(run(y, a, b)), size_of)
    return Race(ours, pytorchs_own(family, rows), tolerance=1e-4)


for library, build in {"NumPy": in_numpy, "PyTorch": in_pytorch, "JAX": in_jax}.items():
    for family in FAMILIES:
        cells(f"nll: {family}, {library}")(functools.partial(build, family))
