"""What the result of a fit will hold. It is worked out first, so that a refusal costs no run."""

import time
from dataclasses import dataclass

from leapjet.config import SampleConfig
from leapjet.errors import ArgumentError, quoted
from leapjet.model.forward import recipes
from leapjet.model.forward.recipes import Recipe
from leapjet.model.graphs import ModelGraphs, chosen_variables
from leapjet.results.tree import Labels
from leapjet.target.outputs import Outputs, chosen_names
from leapjet.target.target import Target


@dataclass(frozen=True, eq=False)
class ResultLayout:
    """The variables of a result, their labels, and its groups of log densities."""

    target: Target
    config: SampleConfig
    outputs: Outputs
    labels: Labels
    log_densities: dict[str, Recipe]
    hidden: list[str]
    """The free variables that `var_names` leaves out, but that are held to judge their ESS."""
    graph_time: float
    """The seconds spent on the graphs of the target and of the result."""


def plan_result(target: Target, config: SampleConfig) -> ResultLayout:
    """Lay out the result, and make sure that a `DataTree` can hold it."""
    started = time.perf_counter()
    model, options = target.graphs.model, config.idata_kwargs
    names = chosen_names(target.graphs, config.var_names)
    if options.get("include_transformed"):
        names += [model.rvs_to_values[rv].name for rv in model.free_RVs if rv.name in names]
    judged = model.free_RVs if config.target_ess else []
    hidden = [rv.name for rv in judged if rv.name not in names]
    outputs = Outputs(target, list(dict.fromkeys(names + hidden)))
    labels = Labels(model, target.data, options.get("coords"), options.get("dims"))
    # A refit with the same shapes and labels is spared the rehearsal.
    key = ("rehearsed", *outputs.forms.items(), labels.fingerprint())
    target.graphs.cached(key, lambda: labels.rehearse(outputs.forms))
    log_densities = _log_densities(target.graphs, config, names)
    seconds = target.graph_time + time.perf_counter() - started
    return ResultLayout(target, config, outputs, labels, log_densities, hidden, seconds)


def _log_densities(graphs: ModelGraphs, config: SampleConfig, kept: list[str]) -> dict[str, Recipe]:
    model = graphs.model
    planned = {}
    for group, rvs in (("log_likelihood", model.observed_RVs), ("log_prior", model.free_RVs)):
        if names := config.idata_kwargs.get(group):
            chosen = rvs if names is True else chosen_variables(model, group, names, rvs)
            planned[group] = recipes.densities(graphs, chosen)
            if lacking := [v.name for v in planned[group].given if v.name not in kept]:
                raise ArgumentError(f"{group} needs {quoted(lacking)}. Add it to var_names.")
    return planned
