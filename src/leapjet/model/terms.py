"""PyMC derives the terms of a model's log density, and they are corrected here."""

from collections.abc import Mapping, Sequence

import pytensor.tensor as pt
from pymc.logprob.basic import transformed_conditional_logp
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable

from leapjet.errors import ModelError, quoted
from leapjet.model.passes.distances import with_distances_from_differences
from leapjet.model.passes.kronecker import with_kronecker_gradients
from leapjet.model.passes.products import with_guarded_products
from leapjet.model.passes.series import with_series_as_declared
from leapjet.model.passes.supports import with_closed_supports
from leapjet.model.passes.zero_sums import with_tolerant_checks
from leapjet.model.tails import with_stable_tails


def as_tensor(variable: Variable) -> Variable:
    """Drop the named dimensions of a variable that has them."""
    return pt.as_tensor(variable, allow_xtensor_conversion=True)


def model_terms(model: BaseModel, jacobian: bool = True) -> dict[Variable, Variable]:
    """Derive each variable's and potential's part of the log density, not yet summed.

    The terms are functions of the value variables, which are on the unconstrained scale.
    """
    model = with_series_as_declared(model)
    owners = model.free_RVs + model.observed_RVs + model.potentials
    try:
        terms = [*map(as_tensor, model.logp(sum=False, jacobian=jacobian))]
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise ModelError(f"PyMC cannot derive this model's density: {error}") from error
    terms = with_kronecker_gradients(model, terms, owners)
    return dict(zip(owners, with_guarded_products(_corrected(terms, owners)), strict=True))


def pointwise_terms(
    model: BaseModel, rvs: Sequence[Variable], values: Mapping[Variable, Variable]
) -> list[Variable]:
    """Derive the log density of each of `rvs`, where the free variables take `values`.

    The values are on the user's scale, so there is no Jacobian.
    """
    model = with_series_as_declared(model)
    try:
        terms = transformed_conditional_logp(
            rvs, rvs_to_values={**model.rvs_to_values, **values}, rvs_to_transforms={}
        )
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise ModelError(
            f"PyMC cannot derive the density of {quoted(rv.name for rv in rvs)}: {error}"
        ) from error
    return _corrected([*map(as_tensor, terms)], rvs)


def _corrected(terms: list[Variable], owners: Sequence[Variable]) -> list[Variable]:
    """Apply the passes that must see each term as PyMC wrote it."""
    terms = with_stable_tails(terms, owners)
    terms = with_closed_supports(terms, owners)
    return with_distances_from_differences(with_tolerant_checks(terms))
