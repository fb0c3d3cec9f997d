"""The one builder of the density that is sampled, compiled or checked."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph

from leapjet.backend.precision import Precision
from leapjet.errors import LeapjetError
from leapjet.inference.integrators import Evaluation
from leapjet.lowering.program import BoundFunction
from leapjet.model import guard
from leapjet.model.data import ModelData
from leapjet.model.data_checks import DataChecks
from leapjet.model.density import (
    Optimised,
    Part,
    density_graph,
    is_worth_padding,
    optimised_logp,
    plain_logp,
)
from leapjet.model.graphs import ModelGraphs


class Density(NamedTuple):
    """A graph from `density_graph`, and its trace for one data set."""

    graph: FunctionGraph
    bound: BoundFunction
    plain: Variable
    """This is the log density before the passes for speed."""
    optimizations: tuple[str, ...]


def build_density(
    graphs: ModelGraphs,
    data: ModelData,
    forms: Sequence[jax.ShapeDtypeStruct],
    precision: Precision,
    *,
    gradient: bool = True,
    part: Part = "joint",
    jacobian: bool = True,
    optimize: bool = True,
) -> Density:
    """Trace a model's log density for value variables of these forms, and check the data.

    With `optimize`, the density is the cheapest that the guard has seen to equal the plain one on
    this data, and in float64 the model's numbers are data.
    """

    def traced(form: Optimised, plain: Variable) -> Density:
        graph = density_graph(graphs, form.logp, gradient, compensated=precision.compensates)
        bound = data.bind(graphs.program(graph, precision), forms)
        return Density(graph, bound, plain, form.names)

    def optimised() -> Density | None:
        general = for_reuse(graphs, precision)
        plain = plain_logp(general, part, jacobian, is_worth_padding(general, data))
        form = Optimised(plain)
        try:
            form = optimised_logp(graphs, plain, data)
            candidate = traced(form, plain)
            verdicts = candidate.bound.verdicts
            if "guard" not in verdicts:
                verdicts["guard"] = guard.agrees(graphs, data, plain, form.logp)
        except LeapjetError as error:
            # Not all data has sufficient statistics. If it is at fault, the plain graph says so.
            guard.give_up(form.names, error)
            return None
        return candidate if guard.is_kept(form.names, verdicts["guard"]) else None

    def as_written() -> Density:
        plain = plain_logp(graphs, part, jacobian)
        return traced(portable_logp(graphs, plain) if data.is_traced else Optimised(plain), plain)

    if data.is_traced:
        return as_written()
    density = (optimize and optimised()) or as_written()
    if "data" not in density.bound.verdicts:
        DataChecks.of(graphs).refuse_faults(data)
        density.bound.verdicts["data"] = True
    return density


def for_reuse(graphs: ModelGraphs, precision: Precision) -> ModelGraphs:
    """Give the graphs whose programs serve an edited model too.

    In less than float64 a constant is folded before it is rounded, which keeps more of its digits.
    """
    return graphs.general if precision.allows_shortcuts else graphs


def portable_logp(graphs: ModelGraphs, plain: Variable) -> Optimised:
    """Choose the form of a density for data that the host cannot see.

    Only the passes that read no data apply, and the guard tries them on the model's own data.
    """

    def choose() -> Optimised:
        form = optimised_logp(graphs, plain, None)
        try:
            if guard.is_kept(form.names, guard.agrees(graphs, ModelData(), plain, form.logp)):
                return form
        except LeapjetError as error:
            guard.give_up(form.names, error)
        return Optimised(plain)

    return graphs.cached(("portable", plain), choose)


def rejecting(logp: Array, fault: Array | None) -> Array:
    """Give no density to a point at which PyTensor would raise an error."""
    return logp if fault is None else jnp.where(fault == 0, logp, -np.inf)


def as_evaluation(
    outputs: Sequence[Array], fault: Array | None, position: Array, n_continuous: int
) -> Evaluation:
    """Gather the outputs of a `density_graph` with gradients in the form that a kernel takes."""
    logp, *rest = outputs
    parts = [gradient.ravel() for gradient in rest[:n_continuous]]
    gradient = jnp.concatenate(parts) if parts else position
    compensation = rest[n_continuous] if len(rest) > n_continuous else None
    return Evaluation(rejecting(jnp.asarray(logp), fault), gradient, compensation)
