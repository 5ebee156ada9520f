"""Every name that `lossmith` itself offers."""

from lossmith.api.comparing import Comparison, compare
from lossmith.api.curves import fit_curve
from lossmith.api.fitting import fit, fit_arrays, load
from lossmith.api.inference import likelihood_ratio_test
from lossmith.api.objective import Objective, objective
from lossmith.api.result import Fit
from lossmith.api.values import fit_distribution
from lossmith.assess.scores import Scores
from lossmith.assess.splits import split
from lossmith.errors import ConvergenceError, InputError, LossmithError, LossmithWarning, SeparationError
from lossmith.families.custom import family, family_from_log_density
from lossmith.families.derivation.from_loss import explain_loss, family_from_loss
from lossmith.families.derivation.to_loss import Derivation, derive
from lossmith.families.family import Family
from lossmith.families.modifiers.mixture import mixture
from lossmith.families.penalties import ElasticNet, Lasso, Ridge
from lossmith.families.registry import hurdle, zero_inflated
from lossmith.hypotheses.flexible.settings import MLP, Boosting, JaxFunction
from lossmith.kernels.nll import nll
from lossmith.model.distribution import Distribution
from lossmith.model.inference.bootstrap import Bootstrap
from lossmith.model.inference.ratio_tests import RatioTest
from lossmith.solvers.descent import Adam, GradientDescent
from lossmith.solvers.history import History
from lossmith.tables.files.description import File

__all__ = [
    "MLP",
    "Adam",
    "Boosting",
    "Bootstrap",
    "Comparison",
    "ConvergenceError",
    "Derivation",
    "Distribution",
    "ElasticNet",
    "Family",
    "File",
    "Fit",
    "GradientDescent",
    "History",
    "InputError",
    "JaxFunction",
    "Lasso",
    "LossmithError",
    "LossmithWarning",
    "Objective",
    "RatioTest",
    "Ridge",
    "Scores",
    "SeparationError",
    "compare",
    "derive",
    "explain_loss",
    "family",
    "family_from_log_density",
    "family_from_loss",
    "fit",
    "fit_arrays",
    "fit_curve",
    "fit_distribution",
    "hurdle",
    "likelihood_ratio_test",
    "load",
    "mixture",
    "nll",
    "objective",
    "split",
    "zero_inflated",
]
