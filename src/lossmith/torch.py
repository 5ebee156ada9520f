"""A family's loss as a PyTorch module."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

try:
    import torch
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        "lossmith.torch needs PyTorch. Install it with: pip install torch", name="torch"
    ) from None

from lossmith.errors import InputError, unknown
from lossmith.families.family import Family
from lossmith.families.likelihood import Likelihood
from lossmith.families.registry import family_named
from lossmith.kernels.backends import in_torch
from lossmith.kernels.nll import classes_of, named_losses, with_outcomes
from lossmith.model.distribution import Distribution
from lossmith.model.recipe import make_recipe

_REDUCTIONS = ("mean", "sum", "none")


class Loss(torch.nn.Module):
    """The negative log-likelihood of a network's raw outputs, to which it applies the links.

    The network has `loss.outputs` outputs: one for each name in `loss.names` or, for classes, a logit for each
    class. `outcomes` is the number of classes or of responses, for the families that can have any number.
    A keyword such as `nu=4` holds a parameter at a number, `quantile="free"` gives an output to one that is
    usually held, and `link` is as for `fit`.

    >>> loss = Loss("student_t", nu=4)
    >>> loss.names
    ('mu', 'sigma')
    >>> round(loss(torch.zeros(5, 2), torch.zeros(5)).item(), 4)
    0.9808
    """

    def __init__(
        self,
        family: str | Family = "gaussian",
        *,
        outcomes: int | None = None,
        link: str | Mapping[str, str] | None = None,
        reduction: str = "mean",
        **held: float | str,
    ) -> None:
        super().__init__()
        if reduction not in _REDUCTIONS:
            raise unknown("reduction", reduction, _REDUCTIONS)
        chosen = family_named(family)
        for name, value in held.items():
            if name not in chosen.options:
                raise unknown(f"parameter of the {chosen.name} family called", name, chosen.options)
            if not isinstance(value, numbers.Real) and value != "free":
                raise InputError(f"{name} is a number to hold it at, or 'free'; it is {value!r:.60}.")
        if outcomes is None and chosen.support == "classes" and isinstance(family, str):
            raise InputError("Say how many classes there are, as in Loss('categorical', outcomes=10).")
        self.family, self.reduction = chosen if outcomes is None else with_outcomes(chosen, outcomes), reduction
        options = {name: "~ ." if value == "free" else value for name, value in held.items()}
        recipe, _ = make_recipe("~ .", self.family, {"link": link, **options, **{k.name: 1 for k in chosen.known}})
        self._likelihood = recipe.likelihood(self.family)
        self._held = tuple(None if isinstance(v, str) else v for v in map(recipe.setting, self.family.parameters))
        self.names = tuple(self.family.parameters[k].name for k in self._likelihood.free)
        self.outputs = len(self.names) + (self.family.name == "categorical")

    def extra_repr(self) -> str:
        return f"{self.family.name}, outputs={self.outputs}"

    def forward(self, outputs: torch.Tensor, y: torch.Tensor, weights: Any = None, **known: Any) -> torch.Tensor:
        """The loss of `y`. Keywords give `trials`, or censoring and truncation as for `fit`."""
        settings = (self._likelihood, self._held, tuple(known))
        losses = in_torch.call(_losses, settings, [self._checked(outputs), y, *known.values()])
        if weights is None:
            return losses if self.reduction == "none" else getattr(losses, self.reduction)()
        weights = torch.as_tensor(weights, dtype=losses.dtype, device=losses.device).expand_as(losses)
        losses = torch.where(weights == 0, 0, weights * losses)
        return losses if self.reduction == "none" else losses.sum() / (weights.sum() if self.reduction == "mean" else 1)

    def distribution(self, outputs: torch.Tensor, **known: Any) -> Distribution:
        """The distribution that a matrix of outputs predicts, a row for each. Its results are NumPy arrays."""
        needed = [each.name for each in self.family.predictive.known]
        if sorted(known) != sorted(needed):
            raise InputError(f"Beside the outputs, this distribution takes {' and '.join(needed) or 'nothing'}.")
        matrix = _on_host(self._checked(outputs)).reshape(-1, self.outputs)
        classes = None
        if self.family.support == "classes":
            classes = tuple(range(len(classes_of(self.family))))
            matrix = matrix[:, 1:] - matrix[:, :1] if self.outputs > len(self.names) else matrix
        free = iter(np.ascontiguousarray(matrix.T))
        predictors = tuple(next(free) if value is None else np.asarray(value) for value in self._held)
        likelihood = Likelihood(self.family.predictive, self._likelihood.link_names, self._likelihood.fixed)
        return Distribution(likelihood, predictors, tuple(_on_host(known[n]) for n in needed), len(matrix), classes)

    def _checked(self, outputs: torch.Tensor) -> torch.Tensor:
        if self.outputs == 1 and outputs.ndim == 1:
            return outputs[:, None]
        if outputs.ndim == 0 or outputs.shape[-1] != self.outputs:
            raise InputError(f"The network must have {self.outputs} outputs, and gave shape {tuple(outputs.shape)}.")
        return outputs


def _on_host(values: Any) -> Any:
    return values.detach().cpu().double().numpy() if torch.is_tensor(values) else np.asarray(values, dtype=float)


def _losses(
    likelihood: Likelihood, held: tuple[float | None, ...], names: tuple[str, ...], tensors: Sequence[Any], dtype: Any
) -> Any:
    family, (outputs, y, *known) = likelihood.family, tensors
    if len(family.responses) == 1 and y.ndim == outputs.ndim and y.shape[-1] == 1:
        y = y[..., 0]
    if family.name == "categorical":
        return named_losses(family, ("logits", *names), [y, outputs, *known], dtype)
    free = iter(outputs.unbind(-1))
    predictors = [next(free) if value is None else in_torch.constant(value, outputs) for value in held]
    linked = (f"{link}_{p.name}" for p, link in zip(family.parameters, likelihood.link_names, strict=True))
    return named_losses(family, (*linked, *names), [y, *predictors, *known], dtype)
