import re
import runpy
import warnings

import numpy as np
import pytest
import scipy.stats

import lossmith as ls
from lossmith.algebra.domains import domain_named
from lossmith.algebra.emit import evaluate
from lossmith.families.derivation.loss_names import scattered
from lossmith.families.likelihood import Likelihood
from lossmith.families.registry import family_named, registered_families
from lossmith.kernels.nll import row_losses

Y = np.array([0.5, 2.0, 3.5])
CENSORED = {
    "weibull": {"event": np.array([1.0, 0, 0])},
    "gamma": {"upper": np.array([0.5, 3, np.inf])},
    "gaussian": {"censor_below": 1.0, "censor_above": 3.0},
    "lognormal": {"truncate_below": 0.2},
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def case(family, rng):
    """Responses, known values and parameters by name, at rows where the density is not zero."""
    ys = np.array([scattered(family.domain, rng, 12, reach=1) for _ in family.responses])
    ys = ys / ys.sum(axis=0) if family.name == "dirichlet" else ys
    values = {each: scattered(domain_named(each.domain), rng, 12, reach=0.5) for each in family.parameters}
    values |= {each: np.full(12, 5.0) for each in family.known}
    at = dict(zip(family.responses, ys, strict=True)) | {each.symbol: array for each, array in values.items()}
    expected = -evaluate(family.log_density, at)
    kept = expected < 50
    known, parameters = ({each.name: values[each][kept] for each in kind} for kind in (family.known, family.parameters))
    return ys.T[kept].squeeze(), known, parameters, expected[kept]


def slopes(family, y, known, parameters):
    def at(name, step):
        return ls.nll(family, y, **known, **(parameters | {name: parameters[name] + step}))

    return [(at(name, 1e-6) - at(name, -1e-6)) / 2e-6 for name in parameters]


def test_it_agrees_with_scipy():
    t, poisson = scipy.stats.t(4, 1, 2), scipy.stats.poisson(2.5)
    np.testing.assert_allclose(ls.nll("student_t", Y, mu=1, sigma=2, nu=4), -t.logpdf(Y))
    np.testing.assert_allclose(ls.nll("poisson", [0, 3], log_mu=np.log(2.5)), -poisson.logpmf([0, 3]))
    censored = ls.nll("student_t", Y, mu=1, sigma=2, nu=4, event=[1, 0, 0])
    np.testing.assert_allclose(censored, [-t.logpdf(0.5), *-t.logsf(Y[1:])])
    assert ls.nll("exponential", 0.0, mu=2, upper=1.0) == pytest.approx(-np.log(1 - np.exp(-0.5)))
    assert ls.nll("asymmetric_laplace", 1.0, mu=0, sigma=1) == pytest.approx(np.log(4) + 0.5)


def test_several_responses_lie_along_the_last_axis(rng):
    y, mu = rng.normal(size=(2, 5, 3))
    losses = ls.nll("multivariate_gaussian", y, mu=mu, sigma=[1.0, 2.0, 3.0], phi=0)
    np.testing.assert_allclose(losses, -scipy.stats.norm(mu, [1, 2, 3]).logpdf(y).sum(axis=1))


def test_classes_take_logits_or_probabilities():
    shares = np.array([[0.2, 0.3, 0.1, 0.4], [0.0, 0.5, 0.5, 0.0]])
    np.testing.assert_allclose(ls.nll("categorical", [0, 2], probabilities=shares), -np.log([0.2, 0.5]))
    assert ls.nll("categorical", [1], logits=[[-3e38, 1.0, 2.0]]) == pytest.approx([np.log1p(np.e)])
    assert ls.nll("categorical", [0, 3], logits=[[-2000, 0, 0]] * 2) == pytest.approx([2000 + np.log(2), np.inf])
    assert ls.nll("bernoulli", [0, 1], logits=[800.0, 800.0]).tolist() == [800, 0]
    assert np.exp(-ls.nll("ordinal", np.arange(4), mu=0.3, width=[1.0, 0.5])).sum() == pytest.approx(1)


def test_impossible_and_missing_rows():
    np.testing.assert_array_equal(ls.nll("poisson", [-1, 0.5, np.nan], mu=1), [np.inf, np.inf, np.nan])
    assert ls.nll("binomial", 4, mu=0.5, trials=3) == np.inf
    assert ls.nll("bernoulli", [1, 0], mu=1.0).tolist() == [0, np.inf]
    assert np.isnan(ls.nll("gaussian", 0.0, mu=np.nan, sigma=1))
    assert ls.nll("gaussian", Y.astype("float32"), mu=0, sigma=1).dtype == np.float32


@pytest.mark.parametrize(
    ("family", "given", "message"),
    [
        ("gaussian", {"mu": 0, "sigma": None}, "also needs 'sigma'"),
        ("gaussian", {"mu": 0, "sgima": 1}, "Did you mean 'sigma'"),
        ("gaussian", {"mu": 0, "sigma": [1, -2, 1]}, "sigma must be above 0, and is -2 at position 1"),
        ("gaussian", {"mu": 0, "sigma": 0}, "sigma must be above 0"),
        ("gaussian", {"mu": 0, "sigma": 1, "log_sigma": 0}, "twice"),
        ("gaussian", {"mu": Y[:, None], "sigma": 1}, "every row with every other"),
        ("gaussian", {"mu": [1, 2], "sigma": 1}, "do not match"),
        ("gaussian", {"mu": "a", "sigma": 1}, "Expected numbers"),
        ("gaussian", {"mu": 0, "sigma": 1, "event": 2}, "event must be 0 or 1"),
        ("categorical", {"mu": np.ones((3, 2))}, "logits= or probabilities="),
        ("categorical", {"probabilities": np.ones((3, 2))}, "add up to 1"),
    ],
)
def test_bad_arguments_are_named(family, given, message):
    with pytest.raises(ls.InputError, match=message):
        ls.nll(family, Y, **given)


@pytest.mark.parametrize("family", registered_families(), ids=str)
def test_every_family_in_numpy(family, rng):
    y, known, parameters, expected = case(family, rng)
    np.testing.assert_allclose(ls.nll(family, y, **known, **parameters), expected, rtol=1e-9)


def check_torch(torch, family, y, known, parameters):
    class Elsewhere(torch.Tensor):
        """A subclass is computed by PyTorch's own operations, as on an accelerator or under the compiler."""

    for kind in (torch.Tensor, Elsewhere):
        check_tensors(torch, family, torch.tensor(y).as_subclass(kind), known, parameters)


def check_tensors(torch, family, response, known, parameters):
    y = response.numpy()
    tensors = {name: torch.tensor(values, requires_grad=True) for name, values in parameters.items()}
    losses = ls.nll(family, response, **known, **tensors)
    np.testing.assert_allclose(losses.detach().numpy(), ls.nll(family, y, **known, **parameters), rtol=1e-9)
    found = torch.stack(torch.autograd.grad(losses.sum(), list(tensors.values())))
    np.testing.assert_allclose(found.numpy(), slopes(family, y, known, parameters), rtol=1e-5, atol=1e-6)


def check_jax(jax, family, y, known, parameters):
    def total(arrays):
        losses = ls.nll(family, y, **known, **arrays)
        return losses.sum(), losses

    found, losses = jax.jit(jax.grad(total, has_aux=True))(parameters)
    assert losses.dtype == np.float32
    np.testing.assert_allclose(losses, ls.nll(family, y, **known, **parameters), rtol=1e-4, atol=1e-5)
    expected = slopes(family, y, known, parameters)
    np.testing.assert_allclose([found[name] for name in parameters], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", [*registered_families(), ls.mixture("gaussian", components=2)], ids=str)
def test_every_family_in_torch(family, torch, rng):
    check_torch(torch, family, *case(family, rng)[:3])


@pytest.mark.slow
@pytest.mark.parametrize("family", registered_families(), ids=str)
def test_every_family_in_jax(family, jax, rng):
    check_jax(jax, family, *case(family, rng)[:3])


@pytest.mark.parametrize("library", ["torch", pytest.param("jax", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", CENSORED)
def test_censoring_and_truncation(family, library):
    check = check_torch if library == "torch" else check_jax
    check(pytest.importorskip(library), family, Y, CENSORED[family], {"mu": Y[::-1].copy(), "sigma": np.full(3, 0.8)})


@pytest.mark.parametrize("library", ["torch", pytest.param("jax.numpy", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("family", "y", "given"),
    [
        ("poisson", 1e6, {"mu": 1.001e6}),
        ("negative_binomial", 5.0, {"mu": 4.0, "log_sigma": -30.0}),
        ("student_t", 1e25, {"mu": 0.0, "sigma": 1.0, "nu": 1e-2}),
        ("gamma", 1.0, {"mu": 1.0009765625, "sigma": 1e-3}),
        ("bernoulli", 1.0, {"logits": 30.0}),
        ("gaussian", 40.0, {"mu": 0.0, "sigma": 1.0, "event": 0.0}),
    ],
)
def test_single_precision_keeps_its_digits(family, y, given, library):
    module, single = pytest.importorskip(library), {name: np.float32([value]) for name, value in given.items()}
    found = ls.nll(family, module.asarray(np.float32([y])), **{k: module.asarray(v) for k, v in single.items()})
    assert found.dtype == module.float32
    assert float(found[0]) == pytest.approx(ls.nll(family, y, **given), rel=1e-6, abs=0)


@pytest.mark.slow
def test_the_compiled_loop_for_training_agrees_with_numpy(torch, rng):
    y, mu = rng.normal(size=(2, 3, 50_000))
    y[0, :2], sigma = (np.nan, np.inf), np.array([[0.5], [2.0], [-1.0]])
    expected = np.vstack([ls.nll("student_t", y[:2], mu=mu[:2], sigma=sigma[:2], nu=4), np.nan * y[2]])
    at = torch.tensor(mu.T).float().T.requires_grad_()
    losses = ls.nll("student_t", torch.tensor(y).float(), mu=at, sigma=torch.tensor(sigma).float(), nu=4)
    assert losses.dtype == torch.float32
    np.testing.assert_allclose(losses.detach(), expected, rtol=1e-5)
    (slopes,), residuals = torch.autograd.grad(losses[1].sum(), at), mu[1] - y[1]
    np.testing.assert_allclose(slopes[1], 5 * residuals / (16 + residuals**2), atol=1e-6)
    assert not slopes[[0, 2]].any()


@pytest.mark.slow
def test_a_trace_of_plain_tensors_records_the_loss_and_not_its_value(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(lambda mu: ls.nll("gaussian", torch.zeros(3), mu=mu, sigma=1.0))(torch.zeros(3))
    np.testing.assert_allclose(traced(torch.ones(3)), -scipy.stats.norm.logpdf([1, 1, 1]), rtol=1e-6)


@pytest.mark.slow
def test_torch_has_second_and_forward_derivatives(torch):
    def losses(mu, log_sigma):
        return ls.nll("student_t", torch.tensor(Y), mu=mu, log_sigma=log_sigma, nu=4)

    at = torch.zeros(3, dtype=torch.float64, requires_grad=True), torch.tensor(0.2).double().requires_grad_()
    assert torch.autograd.gradgradcheck(losses, at)
    by_row = torch.func.vmap(torch.func.grad(lambda z, y: ls.nll("bernoulli", y, logits=z)))
    assert by_row(torch.zeros(2), torch.tensor([0, 1])).tolist() == [0.5, -0.5]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # PyTorch's own, on first use
        assert torch.autograd.gradcheck(losses, at, check_forward_ad=True)


def test_torch_keeps_dtype_and_device(torch):
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        assert ls.nll("poisson", torch.arange(3), mu=torch.ones(3, dtype=dtype)).dtype == dtype
    # Tensors on this device have shapes and no values, so nothing can have passed through the host.
    assert ls.nll("student_t", Y, mu=torch.zeros(3, device="meta"), sigma=1.0, nu=4).device.type == "meta"
    assert ls.nll("gaussian", torch.zeros(1), mu=0, sigma=-1).isnan().all()


@pytest.mark.slow
def test_jax_maps_scans_and_differentiates_twice(jax):
    likelihood = Likelihood.usual(family_named("poisson"))

    def loss(eta):
        return row_losses(likelihood, [3.0], [eta])

    etas = jax.numpy.array([0.0, 1.0])
    np.testing.assert_allclose(jax.vmap(jax.hessian(loss))(etas), np.exp(etas), rtol=1e-6)
    end, _ = jax.lax.scan(lambda eta, _: (eta - 0.2 * jax.grad(loss)(eta), None), etas[0], length=50)
    assert float(end) == pytest.approx(np.log(3), rel=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_torch_compiles_it_as_one_graph(torch):
    from lossmith.torch import Loss

    def losses(family, y, mu, sigma):
        return ls.nll(family, y, mu=mu, sigma=sigma, event=y < 3).sum()

    compiled, y = torch.compile(losses, fullgraph=True, backend="aot_eager"), torch.tensor(Y)
    for family, sigma in ((family_named("weibull"), 0.5), (family_named("gamma"), 0.7), ("gaussian", 0.9)):
        mu = torch.ones(3, dtype=torch.float64, requires_grad=True)
        found, expected = compiled(family, y, mu, sigma), losses(family, y, mu, sigma)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(torch.autograd.grad(found, mu), torch.autograd.grad(expected, mu))
    for loss in (Loss("student_t", nu=4), Loss("student_t", nu=9), Loss("gaussian")):
        for rows in (3, 2):
            outputs = torch.ones(rows, 2, requires_grad=True)
            found = torch.compile(loss, fullgraph=True, backend="aot_eager")(outputs, y[:rows])
            torch.testing.assert_close(found, loss(outputs, y[:rows]))


def test_the_module_applies_the_links(torch):
    from lossmith.torch import Loss

    outputs, y = torch.tensor([[1.0, 0.5], [0.0, -1.0], [2.0, 0.0]]), torch.tensor(Y).float()
    loss, t = Loss("student_t", nu=4), scipy.stats.t(4, [1, 0, 2], np.exp([0.5, -1, 0]))
    assert (loss.names, loss.outputs) == (("mu", "sigma"), 2)
    assert loss(outputs, y).item() == loss(outputs, y[:, None]).item() == pytest.approx(-t.logpdf(Y).mean())
    assert loss(outputs, y, weights=[2, 0, 1]).item() == pytest.approx(-t.logpdf(Y) @ [2, 0, 1] / 3)
    assert loss(outputs, y, event=0).item() == pytest.approx(-t.logsf(Y).mean())
    np.testing.assert_allclose(loss.distribution(outputs).quantile(0.9), t.ppf(0.9))
    assert Loss("tweedie")(torch.zeros(3, 3), y).item() == pytest.approx(
        ls.nll("tweedie", Y, mu=1, sigma=1, nu=1.5).mean()
    )
    assert Loss("asymmetric_laplace", quantile="free").outputs == 3
    with pytest.raises(ls.InputError, match="must have 3 outputs"):
        Loss("student_t")(outputs, y)


def test_the_module_matches_pytorch_on_classes(torch):
    from lossmith.torch import Loss

    logits, y = torch.randn(6, 4, generator=torch.manual_seed(0)), torch.tensor([0, 1, 2, 3, 0, 1])
    loss = Loss("categorical", outcomes=4, reduction="none")
    torch.testing.assert_close(loss(logits, y), torch.nn.functional.cross_entropy(logits, y, reduction="none"))
    np.testing.assert_allclose(loss.distribution(logits).mean(), logits.softmax(1).numpy(), rtol=1e-5)
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0], (y > 1).float())
    torch.testing.assert_close(Loss("bernoulli")(logits[:, :1], y > 1), expected)


@pytest.mark.slow
def test_the_pytorch_example_learns_the_noise(torch, root):
    found = runpy.run_path(str(root / "examples" / "torch_student_t.py"))
    assert found["scores"]["student_t"] < found["scores"]["gaussian"] - 0.1
    assert 0.86 < found["coverage"] < 0.94


@pytest.mark.slow
def test_the_examples_on_the_page_run(torch, jax, root):
    scope = {"ls": ls}
    for block in re.findall(r"```py\n(.*?)```", (root / "docs" / "pytorch-and-jax.md").read_text(), re.DOTALL):
        exec(block, scope)
    assert (scope["upper"].shape, scope["slope"].shape) == ((100,), (8,))
