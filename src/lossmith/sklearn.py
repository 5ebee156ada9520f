"""lossmith's fits as scikit-learn estimators. They translate arguments and hold no statistics."""

from __future__ import annotations

import contextlib
import math
import numbers
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse

from lossmith.api.fitting import fit
from lossmith.api.result import Fit
from lossmith.arrays import Array
from lossmith.errors import InputError, SeparationError, unknown, warn
from lossmith.extras import require
from lossmith.families.family import Family
from lossmith.families.registry import family_named
from lossmith.hypotheses.linear import LinearPredictors
from lossmith.model.distribution import Distribution
from lossmith.model.recipe import given_name
from lossmith.tables.columns import Labels, Level, as_matrix
from lossmith.tables.opening import as_table
from lossmith.tables.table import Table

require("sklearn", "sklearn", "lossmith.sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.pipeline import Pipeline  # noqa: E402
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor", "log_likelihood_scorer"]

_RESPONSE = given_name("y")
_FURTHER = ("sigma", "nu", "tau")


class _Estimator(BaseEstimator):
    """What the two estimators share. The `Fit` behind one is its `fit_`."""

    fit_: Fit
    n_features_in_: int
    terms: str
    fit_intercept: bool
    random_state: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._takes_matrix()
        return tags

    def predict_distribution(self, X: Any) -> Distribution:
        """The distribution of the response for each row."""
        if rows := self._like_the_fitted(X):
            found = self.fit_.model.distribution(rows)
            if not math.isnan(found.predictors[0].min()):  # a gap in a row, for the checks below to name
                return found
        rows = self._new_rows(X)
        return self.fit_.distribution(rows)

    def log_likelihood(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The mean log-likelihood of these rows; higher is better."""
        distribution, y = self.predict_distribution(X), column_or_1d(y)
        check_consistent_length(X, y, sample_weight)
        weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, dtype=float)
        counted = weights > 0
        return float(np.average(self._log_probs(distribution, y)[counted], weights=weights[counted]))

    def _log_probs(self, distribution: Distribution, y: Array) -> Array:
        return distribution.log_prob(y)

    def _takes_matrix(self) -> bool:
        """Whether every formula takes all columns or none, so that a matrix can be used as it lies."""
        formulas = (f"~{self.terms}", *(getattr(self, option, None) for option in _FURTHER))
        return all(not isinstance(text, str) or text.replace(" ", "") in ("~.", "~1") for text in formulas)

    def _rows(self, X: Any, reset: bool) -> Table:
        """A data frame keeps its names and factors. The columns of a matrix are x0, x1, ..."""
        is_frame = hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns)
        if is_frame and (reset or hasattr(self, "feature_names_in_")):
            table = as_table(validate_data(self, X, reset=reset, skip_check_array=True))
            for name in table.missing(table.names):
                raise InputError(f"Column {name!r} of X contains NaN. Fill it in, as with an imputer in a Pipeline.")
            return table
        sparse = "csr" if self._takes_matrix() else False
        X = validate_data(
            self, X, reset=reset, accept_sparse=sparse, dtype=(np.float64, np.float32), ensure_min_samples=1 + reset
        )
        if self._takes_matrix() and not hasattr(self, "feature_names_in_"):
            return as_table({given_name("X"): as_matrix("X", X)})
        names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(X.shape[1])])
        return as_table(dict(zip(names, (X.toarray() if scipy.sparse.issparse(X) else X).T, strict=True)))

    def _new_rows(self, X: Any) -> Table:
        check_is_fitted(self, "fit_")
        return self._rows(X, reset=False)

    def _like_the_fitted(self, X: Any) -> Table | None:
        """Rows in just the form of the fit's need none of scikit-learn's checks, which take longer than predicting."""
        if not hasattr(self, "fit_"):
            return None
        if hasattr(self, "feature_names_in_"):
            return as_table(X) if type(X) is pd.DataFrame and X.columns.tolist() == [*self.feature_names_in_] else None
        is_matrix = type(X) is np.ndarray and X.shape[1:] == (self.n_features_in_,) and X.dtype.kind == "f"
        if is_matrix and given_name("X") in self.fit_.model.predictors.columns:
            return as_table({given_name("X"): as_matrix("X", X)})
        return None

    def _fitted(self, rows: Table, y: Any, family: Family, sample_weight: Any, **changes: Any) -> Fit:
        given = self.get_params(deep=False)
        options = {name: given.get(name) for name in (*_FURTHER, "link", "penalty", "hypothesis", "solver")}
        if self.random_state is not None:
            is_seed = isinstance(self.random_state, numbers.Integral)
            options["seed"] = int(
                self.random_state if is_seed else check_random_state(self.random_state).randint(2**31)
            )
        if sample_weight is not None:
            weights = np.full(rows.rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
            options["weights"] = check_array(weights, ensure_2d=False, input_name="sample_weight")
        formula = f"`{_RESPONSE}` ~ {int(self.fit_intercept)} + {self.terms}"
        return fit(formula, rows.with_columns({_RESPONSE: y}), family, **options | (given["options"] or {}) | changes)

    def _linear_part(self) -> tuple[Array, Array]:
        """The intercept and the other coefficients of each main predictor, with 0 for a column that was dropped."""
        model = self.fit_.model
        parameters, predictors = model.family.parameters, model.predictors
        if not isinstance(predictors, LinearPredictors):
            raise AttributeError("Only a linear model has coef_ and intercept_.")
        main = [k for k in predictors.spans if parameters[k].option == parameters[0].option]
        values = np.array([predictors.values[k] for k in main])
        has_intercept = predictors.names(main[0])[:1] == ["Intercept"]
        return (values[:, 0], values[:, 1:]) if has_intercept else (np.zeros(len(main)), values)


class Regressor(RegressorMixin, _Estimator):
    """A regression under any family, by maximum likelihood. Sample weights count repeated rows.

    `terms` is the right side of the main formula, where "." is every column. `sigma`, `nu` and `tau` are formulas,
    such as "~ .", or numbers to hold them at. `link`, `penalty`, `hypothesis` and `solver` are those of
    `lossmith.fit`, and `options` is a dict of any others. `predict` gives the mean or, if set, that `quantile`.

    >>> X, y = [[1], [2], [3], [4]], [1.1, 1.9, 3.2, 3.8]
    >>> Regressor().fit(X, y).coef_.round(2)
    array([0.94])
    """

    def __init__(
        self,
        family: str | Family = "gaussian",
        *,
        terms: str = ".",
        sigma: str | float | None = None,
        nu: str | float | None = None,
        tau: str | float | None = None,
        link: Any = None,
        quantile: float | None = None,
        fit_intercept: bool = True,
        penalty: Any = None,
        hypothesis: Any = None,
        solver: Any = None,
        options: dict[str, Any] | None = None,
        random_state: Any = None,
    ) -> None:
        self.family, self.terms, self.sigma, self.nu, self.tau, self.link = family, terms, sigma, nu, tau, link
        self.quantile, self.fit_intercept, self.penalty, self.hypothesis = quantile, fit_intercept, penalty, hypothesis
        self.solver, self.options, self.random_state = solver, options, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        with contextlib.suppress(InputError):  # an unknown family is for `fit` to refuse
            tags.target_tags.positive_only = family_named(self.family).domain.lower == 0
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        family = family_named(self.family)
        if family.support == "classes":
            raise InputError(f"The {family.name} family is for classes. Use lossmith.sklearn.Classifier.")
        if self.quantile is not None and not (isinstance(self.quantile, numbers.Real) and 0 < self.quantile < 1):
            raise InputError(f"quantile must lie between 0 and 1, such as 0.9, and is {self.quantile!r}.")
        y = validate_data(self, y=y, y_numeric=True)
        rows = self._rows(X, reset=True)
        takes_quantile = self.quantile is not None and family.name == "asymmetric_laplace"
        self.fit_ = self._fitted(
            rows, y, family, sample_weight, **({"quantile": self.quantile} if takes_quantile else {})
        )
        return self

    def predict(self, X: Any) -> Array:
        """The mean of the response for each row or, if `quantile` is set, that quantile."""
        distribution = self.predict_distribution(X)
        return distribution.mean() if self.quantile is None else distribution.quantile(self.quantile)

    def predict_quantiles(self, X: Any, quantiles: Any = (0.05, 0.5, 0.95)) -> Array:
        """A column for each probability in `quantiles`, or for a single number one value per row."""
        return self.predict_distribution(X).quantile(np.asarray(quantiles, dtype=float).tolist())

    def predict_interval(self, X: Any, level: float = 0.9) -> Array:
        """Lower and upper limits for a new observation, as two columns, coefficient uncertainty included."""
        rows = self._new_rows(X)
        return np.column_stack(self.fit_.interval(rows, level))

    @property
    def coef_(self) -> Array:
        return self._linear_part()[1][0]

    @property
    def intercept_(self) -> float:
        return float(self._linear_part()[0][0])


class Classifier(ClassifierMixin, _Estimator):
    """Logistic regression and its relatives, by maximum likelihood. Sample weights count repeated rows.

    `family` is by default bernoulli for two classes and categorical for more; "ordinal" takes them in sorted order.
    Where the classes are separated no maximum exists, and `on_separation` says whether to go on with Firth's penalty
    and a warning ("firth") or to "raise". The rest is as for `Regressor`.
    """

    def __init__(
        self,
        family: str | Family | None = None,
        *,
        terms: str = ".",
        link: Any = None,
        fit_intercept: bool = True,
        penalty: Any = None,
        on_separation: str = "firth",
        hypothesis: Any = None,
        solver: Any = None,
        options: dict[str, Any] | None = None,
        random_state: Any = None,
    ) -> None:
        self.family, self.terms, self.link, self.fit_intercept = family, terms, link, fit_intercept
        self.penalty, self.on_separation, self.hypothesis, self.solver = penalty, on_separation, hypothesis, solver
        self.options, self.random_state = options, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if self.on_separation not in ("firth", "raise"):
            raise unknown("choice for on_separation", self.on_separation, ["firth", "raise"])
        y = validate_data(self, y=y)
        rows = self._rows(X, reset=True)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError(f"y has only one class, {self.classes_.tolist()[0]!r}. A classifier needs at least two.")
        family = family_named(self.family or ("bernoulli" if len(self.classes_) == 2 else "categorical"))
        if family.support not in ("binary", "classes"):
            raise InputError(f"The {family.name} family is not for classes. Use lossmith.sklearn.Regressor.")
        labels = Labels(
            codes, tuple(label if isinstance(label, Level) else str(label) for label in self.classes_.tolist()), True
        )
        try:
            self.fit_ = self._fitted(rows, labels, family, sample_weight)
        except SeparationError:
            if self.on_separation == "raise" or self.penalty is not None:
                raise
            self.fit_ = self._fitted(rows, labels, family, sample_weight, penalty="firth")
            warn("The classes are separated, so the likelihood has no maximum. This fit has Firth's penalty.")
        # A class whose rows all have weight 0 is not in the fit.
        self._columns = np.array([labels.levels.index(label) for label in self.fit_.classes or ()])
        return self

    def predict_log_proba(self, X: Any) -> Array:
        """The log of each class's probability, in the order of `classes_`."""
        return self._by_class(self.predict_distribution(X))

    def predict_proba(self, X: Any) -> Array:
        """Each class's probability, in the order of `classes_`."""
        chances = self.predict_distribution(X).mean()
        return self._in_order(np.column_stack([1 - chances, chances]) if chances.ndim == 1 else chances, 0)

    def predict(self, X: Any) -> Array:
        """The likeliest class of each row."""
        chances = self.predict_distribution(X).mean()
        likeliest = (chances > 0.5).view(np.uint8) if chances.ndim == 1 else chances.argmax(axis=1)
        return self.classes_[self._columns].take(likeliest)

    @property
    def coef_(self) -> Array:
        """A row for each class after the first, on its log-odds against the first; for two classes, one row."""
        return self._linear_part()[1]

    @property
    def intercept_(self) -> Array:
        return self._linear_part()[0]

    def _by_class(self, distribution: Distribution) -> Array:
        labels = range(2) if distribution.family.support == "binary" else distribution.classes or ()
        return self._in_order(np.column_stack([distribution.log_prob(label) for label in labels]), -np.inf)

    def _in_order(self, values: Array, absent: float) -> Array:
        """A column for each of `classes_`, from one for each class of the fit."""
        if self._columns.tolist() == list(range(len(self.classes_))):
            return values
        whole = np.full((len(values), len(self.classes_)), absent, dtype=float)
        whole[:, self._columns] = values
        return whole

    def _log_probs(self, distribution: Distribution, y: Array) -> Array:
        return np.where(y[:, None] == self.classes_, self._by_class(distribution), -np.inf).max(axis=1)


def log_likelihood_scorer(estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """The mean log-likelihood of held-out rows, for `scoring=`. It looks through a Pipeline or a fitted search."""
    if hasattr(estimator, "best_estimator_"):
        return log_likelihood_scorer(estimator.best_estimator_, X, y, sample_weight)
    if isinstance(estimator, Pipeline):
        X = estimator[:-1].transform(X) if len(estimator) > 1 else X
        return log_likelihood_scorer(estimator[-1], X, y, sample_weight)
    if not isinstance(estimator, _Estimator):
        raise InputError(f"A {type(estimator).__name__} has no likelihood to score. Use Regressor or Classifier.")
    return estimator.log_likelihood(X, y, sample_weight)
