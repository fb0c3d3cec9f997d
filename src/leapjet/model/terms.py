"""PyMC derives the terms of a model's log density, between two runs of the first passes.

It rewrites the graphs of the parameters as it does so, which would hide a formula from those
passes.
"""

from collections.abc import Mapping, Sequence

from pymc.logprob.basic import transformed_conditional_logp
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable

from leapjet.errors import ModelError, quoted
from leapjet.model import pipeline
from leapjet.model.series import declared_values


def model_terms(
    model: BaseModel, jacobian: bool = True, owners: Sequence[Variable] | None = None
) -> dict[Variable, Variable]:
    """Derive each variable's and potential's part of the log density, not yet summed.

    The terms are functions of the value variables, which are on the unconstrained scale.
    """
    owners = owners or model.free_RVs + model.observed_RVs + model.potentials
    twin, own = _corrected(model)
    try:
        terms = twin.logp([own[owner] for owner in owners], sum=False, jacobian=jacobian)
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise ModelError(f"PyMC cannot derive this model's density: {error}") from error
    return dict(zip(owners, pipeline.as_written([*map(pipeline.as_tensor, terms)]), strict=True))


def pointwise_terms(
    model: BaseModel, rvs: Sequence[Variable], values: Mapping[Variable, Variable]
) -> list[Variable]:
    """Derive the log density of each of `rvs`, where the free variables take `values`.

    The values are on the user's scale, so there is no Jacobian.
    """
    twin, own = _corrected(model)
    given = {**twin.rvs_to_values, **{own[rv]: value for rv, value in values.items()}}
    try:
        terms = transformed_conditional_logp(
            [own[rv] for rv in rvs], rvs_to_values=given, rvs_to_transforms={}
        )
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise ModelError(
            f"PyMC cannot derive the density of {quoted(rv.name for rv in rvs)}: {error}"
        ) from error
    return [*map(pipeline.as_tensor, terms)]


def _corrected(model: BaseModel) -> tuple[BaseModel, dict[Variable, Variable]]:
    """Give a shallow copy of the model after the first passes, and its form of each variable."""
    owners = [*model.basic_RVs, *model.potentials]
    # A draw stays what it is, since PyMC derives the density from it.
    own = dict(zip(owners, pipeline.as_written(owners, ["value"]), strict=True))
    values = {own[rv]: value for rv, value in declared_values(model).items()}
    # PyMC's own copy would have other value variables. A frozen model keeps a cache of graphs.
    twin = object.__new__(type(model))
    vars(twin).update({name: held for name, held in vars(model).items() if "cache" not in name})
    vars(twin).update(
        {
            name: [own[owner] for owner in getattr(model, name)]
            for name in ("free_RVs", "observed_RVs", "potentials")
        },
        rvs_to_values=values,
        values_to_rvs={value: rv for rv, value in values.items()},
        rvs_to_transforms={own[rv]: each for rv, each in model.rvs_to_transforms.items()},
    )
    return twin, own
