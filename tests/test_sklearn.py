import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import lossmith as ls
from lossmith.extras import require

pytest.importorskip("sklearn")

from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

from lossmith.sklearn import Classifier, Regressor, log_likelihood_scorer


@pytest.fixture
def X(rng):
    return rng.normal(size=(300, 3))


# The checks fit separated classes and more columns than rows, which are rightly warned of.
@pytest.mark.filterwarnings("ignore::lossmith.LossmithWarning")
@pytest.mark.parametrize("estimator", [Regressor(), Classifier()], ids=repr)
def test_scikit_learns_own_checks(estimator):
    check_estimator(estimator, on_skip=None)
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix, pd.DataFrame])
def test_poisson_regression_agrees_with_scikit_learn(X, rng, form):
    y, weights = rng.poisson(np.exp(X[:, 0] / 2)), rng.uniform(size=300)
    ours = Regressor("poisson").fit(form(X), y, sample_weight=weights)
    theirs = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(X, y, sample_weight=weights)
    assert_allclose([ours.intercept_, *ours.coef_], [theirs.intercept_, *theirs.coef_], rtol=1e-7)
    assert_allclose(ours.predict(form(X)), theirs.predict(X), rtol=1e-7)


@pytest.mark.parametrize("labels", [["no", "yes"], [7, 3], [True, False], ["c", "a", "b"], [10, 2, 1]])
def test_classes_agree_with_scikit_learn(X, rng, labels):
    y = np.array(labels)[(X[:, : len(labels)] + rng.gumbel(size=(300, len(labels)))).argmax(axis=1)]
    ours, theirs = Classifier().fit(X, y), LogisticRegression(C=np.inf, tol=1e-10, max_iter=1000).fit(X, y)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert log_likelihood_scorer(ours, X, y) == pytest.approx(-log_loss(y, theirs.predict_proba(X)))


def test_separation_falls_back_on_firth_unless_told_not_to(X):
    with pytest.warns(ls.LossmithWarning, match="Firth's penalty"):
        assert Classifier().fit(X, X[:, 0] > 0).score(X, X[:, 0] > 0) > 0.98
    with pytest.raises(ls.SeparationError):
        Classifier(on_separation="raise").fit(X, X[:, 0] > 0)


def test_a_frame_keeps_its_names_and_factors(X, rng):
    frame = pd.DataFrame({"floor area": X[:, 0], "y": X[:, 1], "district": rng.choice(list("abc"), 300)})
    rent = rng.gamma(4, np.exp(X[:, 0] / 3))
    model = Regressor("gamma", sigma="~ district", quantile=0.9).fit(frame, rent)
    direct = ls.fit("rent ~ .", frame.assign(rent=rent), "gamma", sigma="~ district")
    assert list(model.feature_names_in_) == list(frame)
    assert model.fit_.coefficients == direct.coefficients
    assert_allclose(model.predict(frame), direct.distribution(frame).quantile(0.9))
    assert_allclose(model.predict_quantiles(frame, np.array([0.1, 0.9]))[:, 1], model.predict(frame))
    assert_allclose(model.predict_interval(frame).T, direct.interval(frame))
    with pytest.raises(ValueError, match="'y' of X contains NaN"):
        model.predict(frame.assign(y=np.nan))


def test_formulas_name_the_columns_of_an_array(X, rng):
    model = Regressor(terms="x0 + I(x1**2)", sigma="~ x2").fit(X, rng.normal(size=300))
    assert list(model.fit_.coefficients["sigma"]) == ["Intercept", "x2"]
    assert model.predict(X[:2]).shape == (2,)


def test_a_search_by_likelihood_finds_the_family_and_the_spread(X, rng):
    y = X[:, 0] + np.exp(X[:, 1] / 2) * rng.standard_t(2, 300)
    grid = {"regressor__family": ["gaussian", "student_t"], "regressor__sigma": ["~ 1", "~ ."]}
    search = GridSearchCV(make_pipeline(StandardScaler(), Regressor()), grid, scoring=log_likelihood_scorer, cv=3)
    assert search.fit(X, y).best_params_ == {"regressor__family": "student_t", "regressor__sigma": "~ ."}
    assert log_likelihood_scorer(search, X, y) == pytest.approx(search.best_estimator_[-1].fit_.log_likelihood / 300)


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[sklearn\]"'):
        require("sklearn", "sklearn", "This")
