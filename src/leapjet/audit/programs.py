"""Every program that leapjet would compile for a model, lowered for any platform."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from leapjet.backend import executables
from leapjet.backend.precision import Precision
from leapjet.errors import LeapjetError
from leapjet.model.batches import Batches
from leapjet.model.forward import recipes
from leapjet.model.forward.run import bound_to
from leapjet.model.graphs import Graphs
from leapjet.model.starts import Point, evaluate
from leapjet.pipeline.job import Job

type Lower = Callable[[str], Any]
"""From a platform to what `jax.jit(...).lower` gives."""


def of_fit(graphs: Graphs, job: Job, device: jax.Device, precision: Precision) -> dict[str, Lower]:
    forms = job.fitting.layout.forms

    def density(platform: str) -> Any:
        bound = graphs.bind(graphs.density(gradient=True), forms, precision)
        with precision.scope():
            return executables.lower(bound.trace.call, (bound.arguments, *forms), device, platform)

    programs: dict[str, Lower] = {"density": density, "sampler": job.lowered}
    if batches := job.fitting.outputs.batches:
        programs["constrain"] = batches.lowered
    return programs


def forward(
    graphs: Graphs, point: Point, device: jax.Device, precision: Precision
) -> dict[str, Lower]:
    model = graphs.model
    names = tuple(rv.name for rv in model.free_RVs)

    def lower(build: Callable[[], recipes.Recipe]) -> Lower:
        def lowered(platform: str) -> Any:
            values = dict(zip(names, evaluate(graphs.constrained(names), point), strict=True))
            recipe = build()
            shapes = [np.shape(values[variable.name]) for variable in recipe.given]
            return Batches(bound_to(graphs, recipe, shapes, precision), device).lowered(platform)

        return lowered

    everything, observed = model.basic_RVs + model.deterministics, model.observed_RVs
    programs = {"prior_predictive": lower(lambda: recipes.drawing(graphs, everything, set()))}
    if observed:
        kept = set(model.free_RVs)
        programs["posterior_predictive"] = lower(lambda: recipes.drawing(graphs, observed, kept))
        programs["log_likelihood"] = lower(lambda: recipes.densities(graphs, observed))
    return programs


def owners(graphs: Graphs, has: Callable[[Any], bool]) -> list[str]:
    """The variables whose own term or value, as a graph, `has` something."""
    model = graphs.model
    parts = {owner.name: term.sum() for owner, term in graphs.terms().items()}
    values = model.replace_rvs_by_values(model.deterministics)
    parts |= dict(zip((v.name for v in model.deterministics), values, strict=True))
    found = []
    for name, part in parts.items():
        try:
            if has(graphs.rewrite(graphs.unknowns, graphs.fixed([part]))):
                found.append(name)
        except LeapjetError:
            found.append(name)
    return found
