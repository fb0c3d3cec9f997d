"""Which models are leapjet's to sample."""

from pymc.step_methods import STEP_METHODS
from pytensor.graph.basic import Variable

from leapjet.backend.upstream import pymc as upstream
from leapjet.errors import ModelError, StartError, quoted
from leapjet.model.graphs import ModelGraphs


def refuse_unsuitable(graphs: ModelGraphs, continuous_only: str | None = None) -> None:
    """Raise a `ModelError` for a model that cannot be sampled here.

    `continuous_only` names the sampler, if it is one that cannot update discrete variables.
    """
    model = graphs.model
    if not model.free_RVs:
        raise StartError(
            "The model has no free variable, so there is nothing to sample. Add a prior."
        )
    for value in graphs.value_vars:
        _refuse_foreign_step(model.values_to_rvs[value], value in graphs.continuous)
    if continuous_only and graphs.discrete:
        raise ModelError(
            f"{continuous_only} takes only continuous unknowns, but the model has the discrete "
            f"{quoted(value.name for value in graphs.discrete)}. Use leapjet.sample with "
            "engine='leapjet', or sum them out of the model."
        )


def _refuse_foreign_step(rv: Variable, has_gradient: bool) -> None:
    """Another package's step method may stand for a density that the graph only pretends to have.

    The choice is that of `pm.sample`: the first of the most competent.
    """
    if all(map(_is_pymcs, STEP_METHODS)):
        return
    method = max(STEP_METHODS, key=lambda each: upstream.competence(each, rv, has_gradient))
    if not _is_pymcs(method):
        raise ModelError(
            f"'{rv.name}' belongs to the step method {method.__name__}, of "
            f"{method.__module__.partition('.')[0]}, which leapjet cannot run. Sampling its "
            "density would give another posterior. Use pm.sample for this model."
        )


def _is_pymcs(method: type) -> bool:
    return method.__module__.partition(".")[0] == "pymc"
