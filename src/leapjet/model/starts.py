"""Where chains start: PyMC's initial point with jitter, and what is tried where that fails."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
from pymc.initial_point import make_initial_point_expression
from pymc.pytensorf import replace_rng_nodes
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph

from leapjet.lowering.random import IMPROPER
from leapjet.model.data import ModelData
from leapjet.model.graphs import ModelGraphs

type Point = dict[str, np.ndarray]
"""A value for each of the model's value variables, in their order, on the unconstrained scale."""

# The widths of the jitter that are tried after the full one, around the initial point and then
# around the origin of the unconstrained scale.
SHRUNKEN_JITTERS = (0.3, 0.1, 0.03, 0.01, 1e-3, 1e-5, 0)
ORIGIN_JITTERS = (1, 0.1, 0)
PRIOR_DRAWS = 40
# Last, scales and counts are tried at up to the exponential of these times their initial value.
LOG_REACHES = (1, 2, 4, 8, 16, 24) * 10


@dataclass(frozen=True, eq=False)
class Starts:
    """The points at which one chain may start, in order of preference."""

    graphs: ModelGraphs
    data: ModelData
    initvals: Mapping[Variable, Any] = field(default_factory=dict)
    jitter: bool = True
    attempts: int = 3
    """How many points with the full jitter come first."""
    is_placed: bool = False
    """Whether the user has said where the chain starts. Such a chain is never moved."""

    def candidates(self, generator: np.random.Generator) -> Iterator[Point]:
        """Yield jittered initial points, `retreats` from them, prior draws, and rescalings.

        A value that the user has given is jittered, as in PyMC, but never replaced.
        """
        graph = start_graph(self.graphs, self.jitter, self.initvals)
        for _ in range(self.attempts):
            jittered = self._drawn(graph, generator)
            yield jittered
        centre = self.centre(generator)
        given = given_names(self.graphs, self.initvals)
        ladders = {
            name: retreats(
                jittered[name],
                centre[name],
                generator.uniform(-1, 1, centre[name].shape) * self.jitter,
                name not in given,
                np,
            )
            for name in (value.name for value in self.graphs.continuous)
        }
        for rung in zip(*ladders.values(), strict=True):
            yield centre | dict(zip(ladders, map(np.asarray, rung), strict=True))
        yield from self._from_the_prior(centre, generator)
        for reach in LOG_REACHES:
            yield self._rescaled(centre, reach, generator)

    def centre(self, generator: np.random.Generator) -> Point:
        """Return the initial point without jitter."""
        return self._drawn(start_graph(self.graphs, False, self.initvals), generator)

    def _drawn(self, graph: FunctionGraph, generator: np.random.Generator) -> Point:
        """Evaluate a start, and move what is not finite to the origin of the unconstrained scale.

        PyMC's default is not finite if it lies outside a transform's range, as under `ordered`.
        """
        point = _as_point(self.graphs, self.data.evaluate(graph, (), generator))
        for name, value in point.items():
            if not np.isfinite(value).all() and name not in given_names(self.graphs, self.initvals):
                origin = generator.uniform(-1, 1, value.shape) * self.jitter
                point[name] = np.where(np.isfinite(value), value, origin)
        return point

    def _rescaled(self, centre: Point, reach: float, generator: np.random.Generator) -> Point:
        """Shift about half the transformed variables and counts, as a whole, on the log scale.

        That finds a bound which the data pushes far from its prior, as a Pareto's minimum may be.
        """
        model = self.graphs.model
        given = given_names(self.graphs, self.initvals)
        point = dict(centre)
        for variable in self.graphs.value_vars:
            value, shift = centre[variable.name], generator.uniform(-reach, reach)
            if variable.name in given or generator.random() < 0.5:
                continue
            if variable in self.graphs.discrete:
                point[variable.name] = np.asarray(value * np.exp(shift / 4), value.dtype)
            elif model.rvs_to_transforms[model.values_to_rvs[variable]] is not None:
                point[variable.name] = np.asarray(value + shift)
        return point

    def _from_the_prior(self, centre: Point, generator: np.random.Generator) -> Iterator[Point]:
        """In every other draw about half the variables stay, since a vague prior can overflow."""
        model = self.graphs.model
        given = given_names(self.graphs, self.initvals)
        drawn = {
            rv: "prior"
            for rv in model.free_RVs
            if model.rvs_to_values[rv].name not in given and not isinstance(rv.owner.op, IMPROPER)
        }
        graph = start_graph(self.graphs, self.jitter, {**self.initvals, **drawn})
        for number in range(PRIOR_DRAWS if drawn else 0):
            try:
                point = self._drawn(graph, generator)
            except NotImplementedError:
                return  # A distribution has a density alone.
            except ValueError:
                continue  # A parent's draw is no valid parameter of its child.
            staying = [name for name in point if number % 2 and generator.random() < 0.5]
            yield point | {name: centre[name] for name in staying}


def retreats(jittered: Any, centre: Any, noise: Any, is_free: Any, xp: ModuleType) -> list[Any]:
    """List the values to try once the full jitter has failed, in NumPy or in JAX.

    The jitter shrinks towards the `centre`. Then the entries that are free, because the user has
    given them no value, go to the origin, with ever less of the uniform `noise`.
    """
    with np.errstate(invalid="ignore"):
        jitter = xp.where(xp.isfinite(jittered), jittered - centre, 0)
    shrunken = [centre + width * jitter for width in SHRUNKEN_JITTERS]
    return shrunken + [xp.where(is_free, width * noise, centre) for width in ORIGIN_JITTERS]


def given_names(graphs: ModelGraphs, initvals: Mapping[Variable, Any]) -> set[str]:
    """Name the value variables whose start the user has given, in the model or in `initvals`."""
    strategies = {**graphs.model.rvs_to_initial_values, **initvals}
    return {
        graphs.model.rvs_to_values[rv].name
        for rv in graphs.model.free_RVs
        if not isinstance(strategies.get(rv), str | None)
    }


def default_point(graphs: ModelGraphs, data: ModelData) -> Point:
    """Return PyMC's initial point. It need not have a density, but it has the right shapes."""
    return _as_point(graphs, data.evaluate(start_graph(graphs, jitter=False)))


def start_graph(
    graphs: ModelGraphs, jitter: bool, initvals: Mapping[Variable, Any] | None = None
) -> FunctionGraph:
    """Return the graph of each value variable's initial value. Its inputs are data and RNGs."""
    model = graphs.model
    strategies = {**model.rvs_to_initial_values, **(initvals or {})}

    def build() -> tuple[FunctionGraph, Any]:
        jittered = {model.values_to_rvs[value] for value in graphs.continuous if jitter}
        values = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=strategies,
            jitter_rvs=jittered,
            return_transformed=True,
        )
        by_variable = dict(zip(model.value_vars, replace_rng_nodes(values), strict=True))
        outputs = [by_variable[value] for value in graphs.value_vars]
        # The strategies keep alive the variables whose identity is in the key.
        return graphs.prepare([], outputs, thorough=False), strategies

    key = ("start", jitter, *(_identity(strategies.get(rv)) for rv in model.free_RVs))
    return graphs.cached(key, build)[0]


def _as_point(graphs: ModelGraphs, values: list[np.ndarray]) -> Point:
    return {variable.name: value for variable, value in zip(graphs.value_vars, values, strict=True)}


def _identity(strategy: Any) -> Hashable:
    if strategy is None or isinstance(strategy, str | Variable):
        return strategy
    array = np.asarray(strategy)
    return array.shape, array.dtype, array.tobytes()
