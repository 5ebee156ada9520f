"""Every name that `lossmith` itself offers."""

from lossmith.api.fitting import fit, fit_arrays
from lossmith.api.result import Fit
from lossmith.api.storage import load
from lossmith.assess.scores import Scores
from lossmith.assess.splits import split
from lossmith.errors import ConvergenceError, InputError, LossmithError, LossmithWarning, SeparationError
from lossmith.families.family import Family
from lossmith.model.distribution import Distribution

__all__ = [
    "ConvergenceError",
    "Distribution",
    "Family",
    "Fit",
    "InputError",
    "LossmithError",
    "LossmithWarning",
    "Scores",
    "SeparationError",
    "fit",
    "fit_arrays",
    "load",
    "split",
]
