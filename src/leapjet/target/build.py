"""From a model's graphs, its data and the settings of a fit to a `Target`."""

import time
from dataclasses import replace

import jax
import numpy as np

from leapjet.backend.overheads import fewer_overheads
from leapjet.config import SampleConfig
from leapjet.model import initvals
from leapjet.model.data import ModelData
from leapjet.model.density import Part
from leapjet.model.graphs import ModelGraphs
from leapjet.model.starts import Point, Starts
from leapjet.model.step_methods import refuse_unsuitable
from leapjet.target.coordinates import Coordinates
from leapjet.target.density import build_density, for_reuse
from leapjet.target.discrete import discrete_updates
from leapjet.target.fusion import with_loops
from leapjet.target.reparameterization import bind_latents
from leapjet.target.target import DensityData, Target, TargetArguments, TargetCode


@fewer_overheads()
def build_target(
    graphs: ModelGraphs,
    data: ModelData,
    config: SampleConfig,
    *,
    part: Part = "joint",
    jacobian: bool = True,
) -> Target:
    """Build the density that every engine samples, or its prior or likelihood alone.

    Raises
    ------
    LeapjetError
        If the model, the data or the `initvals` cannot be used.
    """
    started = time.perf_counter()
    refuse_unsuitable(graphs, None if config.engine == "leapjet" else f"engine={config.engine!r}")
    is_warm = config.warm_start is not None
    starts = [
        Starts(graphs, data, given, config.jitter, config.start_attempts, is_warm or bool(given))
        for given in initvals.for_each_chain(graphs, data, config.initvals, config.chains)
    ]
    point = next(starts[0].candidates(np.random.default_rng(0)))
    precision = config.precision
    coordinates = Coordinates.of(graphs, point, precision)
    optimize = config.optimize and not config.given_up
    density = build_density(
        graphs, data, coordinates.forms, precision, part=part, jacobian=jacobian, optimize=optimize
    )
    # An array that serves twice is passed once, so that a loop over rows reads it once.
    placed = density.bound.on(config.device)
    distinct = {id(array): array for array in placed}
    uses = tuple([*distinct].index(id(array)) for array in placed)
    target = Target(
        graphs=graphs,
        data=data,
        code=TargetCode(density.bound.trace, coordinates, uses),
        arguments=TargetArguments(DensityData([*distinct.values()])),
        bound=density.bound,
        device=config.device,
        starts=starts,
        plain=density.plain,
        optimizations=density.optimizations,
    )
    if optimize and precision.on_cpu and not config.vectorised:
        target = with_loops(target, density.graph)
    general = for_reuse(graphs, precision) if optimize else graphs
    if graphs.discrete:
        target = _with_discrete_updates(target, general, point)
    if config.reparameterize and config.engine == "leapjet":
        target = _with_latents(target, general)
    return replace(target, graph_time=time.perf_counter() - started)


def _with_latents(target: Target, graphs: ModelGraphs) -> Target:
    code, placed = bind_latents(
        graphs, target.data, target.coordinates, target.precision, target.device
    )
    arguments = target.arguments._replace(latents=placed)
    return replace(target, code=replace(target.code, latents=code), arguments=arguments)


def _with_discrete_updates(target: Target, graphs: ModelGraphs, point: Point) -> Target:
    updates = discrete_updates(graphs, target.data, target.coordinates, point, target.precision)
    with target.precision.scope():
        placed = jax.device_put(updates.arguments, target.device)
    return replace(
        target,
        code=replace(target.code, sweep=updates.sweep),
        arguments=target.arguments._replace(discrete=placed),
        updates=updates,
    )
