"""Every program that leapjet would compile for a model, lowered for any platform."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax.stages import Lowered
from pytensor.graph.fg import FunctionGraph

from leapjet.backend.precision import Precision
from leapjet.config import SampleConfig
from leapjet.errors import LeapjetError
from leapjet.model.batches import Batches
from leapjet.model.data import ModelData
from leapjet.model.forward import recipes
from leapjet.model.forward.evaluator import ForwardEvaluator
from leapjet.model.graphs import ModelGraphs
from leapjet.model.starts import Point
from leapjet.runners.loop import driver_for, new_run
from leapjet.target.coordinates import Coordinates
from leapjet.target.target import Target
from leapjet.target.transport import Transport

type Lower = Callable[[str], Lowered]
"""Lowers one program for a platform."""


def of_fit(target: Target, config: SampleConfig) -> dict[str, Lower]:
    """List the programs that a fit runs at its own precision."""

    def sampler(platform: str) -> Lowered:
        run = new_run(target, None, config)
        run.chains = [run.new_chain(number) for number in range(config.chains)]
        with target.precision.scope():
            return driver_for(run).lowered(run.evaluation(), platform)

    transport = {"transport": Transport(target).lowered} if target.code.latents else {}
    return {"density": target.lowered, "sampler": sampler, **transport}


def forward(
    graphs: ModelGraphs, point: Point, device: jax.Device, precision: Precision
) -> dict[str, Lower]:
    """List the programs of the predictive calls, and of `CompiledModel.constrain`."""
    model, data = graphs.model, ModelData()
    evaluator = ForwardEvaluator(graphs, data, device, precision)
    names = tuple(rv.name for rv in model.free_RVs)
    computed = tuple(v.name for v in model.unobserved_RVs if v.name not in point)

    def constrain(platform: str) -> Lowered:
        program = graphs.program(graphs.constrained(computed), precision)
        bound = data.bind(program, Coordinates.of(graphs, point, precision).forms)
        return Batches(bound, device).lowered(platform)

    def lower(build: Callable[[], recipes.Recipe], platform: str) -> Lowered:
        values = data.evaluate(graphs.constrained(names), point.values())
        shapes = dict(zip(names, map(np.shape, values), strict=True))
        recipe = build()
        bound = evaluator.bind(recipe, [shapes[variable.name] for variable in recipe.given])
        return Batches(bound, device).lowered(platform)

    everything, observed = model.basic_RVs + model.deterministics, model.observed_RVs
    builds = {"prior_predictive": lambda: recipes.drawing(graphs, everything, set())}
    if observed:
        kept = set(model.free_RVs)
        builds["posterior_predictive"] = lambda: recipes.drawing(graphs, observed, kept)
        builds["log_likelihood"] = lambda: recipes.densities(graphs, observed)
    programs: dict[str, Lower] = {"constrain": constrain} if computed else {}
    return programs | {name: partial(lower, build) for name, build in builds.items()}


def owners(graphs: ModelGraphs, has: Callable[[FunctionGraph], bool]) -> list[str]:
    """Name the variables whose own term or value, as a graph, `has` something."""
    model = graphs.model
    parts = {owner.name: term.sum() for owner, term in graphs.terms().items()}
    values = model.replace_rvs_by_values(model.deterministics)
    parts |= dict(zip((v.name for v in model.deterministics), values, strict=True))
    found = []
    for name, part in parts.items():
        try:
            if has(graphs.prepare(graphs.value_vars, [part])):
                found.append(name)
        except LeapjetError:
            found.append(name)
    return found
