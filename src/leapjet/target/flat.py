"""A model as the sampler sees it: a density on one vector."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import graph_inputs

from leapjet.backend.precision import Precision
from leapjet.errors import LeapjetError
from leapjet.lowering.program import Bound, Trace
from leapjet.model.graphs import Graphs
from leapjet.model.passes.least_squares import summarised
from leapjet.model.passes.totals import with_residue
from leapjet.model.starts import Point, evaluate


@dataclass(frozen=True)
class Layout:
    """The unknowns' names and forms. The continuous ones come first, and share a vector."""

    names: tuple[str, ...]
    forms: tuple[jax.ShapeDtypeStruct, ...]
    n_continuous: int

    @classmethod
    def of(cls, graphs: Graphs, point: Point, precision: Precision) -> "Layout":
        forms = tuple(
            jax.ShapeDtypeStruct(point[v.name].shape, precision.dtype(v.type.dtype))
            for v in graphs.unknowns
        )
        return cls(tuple(v.name for v in graphs.unknowns), forms, len(graphs.continuous))

    def flatten(self, point: Any, xp: Any = np) -> tuple[Any, tuple[Any, ...]]:
        """The vector, and the discrete values."""
        values = [
            xp.asarray(point[n], form.dtype) for n, form in zip(self.names, self.forms, strict=True)
        ]
        parts = [value.ravel() for value in values[: self.n_continuous]]
        return xp.concatenate(parts) if parts else xp.zeros(0), tuple(values[self.n_continuous :])

    def unflatten(self, position: Any, discrete: Sequence[Any]) -> list[Any]:
        """The value of each unknown. Leading axes are kept."""
        values, start = [], 0
        for form in self.forms[: self.n_continuous]:
            stop = start + math.prod(form.shape)
            values.append(position[..., start:stop].reshape(position.shape[:-1] + form.shape))
            start = stop
        return [*values, *discrete]


def rejecting(logp: jax.Array, fault: jax.Array | None) -> jax.Array:
    """A point at which PyTensor would raise has no density."""
    return logp if fault is None else jnp.where(fault == 0, logp, -np.inf)


def flat_density(
    trace: Trace, layout: Layout, arguments: Any, position: jax.Array, discrete: Sequence[jax.Array]
) -> tuple[jax.Array, ...]:
    """The log density, its gradient and, below float64, what the former has lost to rounding."""
    (logp, *rest), fault = trace.call(arguments, *layout.unflatten(position, discrete))
    gradients, residue = rest[: layout.n_continuous], rest[layout.n_continuous :]
    gradient = jnp.concatenate([part.ravel() for part in gradients]) if gradients else position
    return rejecting(jnp.asarray(logp), fault), gradient, *residue


def sampled_density(graphs: Graphs, layout: Layout, point: Point, precision: Precision) -> Bound:
    """The density and gradient for the present data, from sufficient statistics if it has any."""

    def shapes(variables: Sequence[Variable]) -> list[tuple[int, ...]]:
        lengths = [variable.shape for variable in variables]
        graph = FunctionGraph(
            [*graphs.unknowns, *shared_inputs(lengths)], lengths, copy_inputs=False
        )
        return [tuple(shape.tolist()) for shape in evaluate(graph, point)]

    def bound(logp: Variable) -> Bound:
        if precision.is_full:
            return graphs.bind(graphs.density(True, logp), layout.forms, precision)

        def build() -> FunctionGraph:
            total, residue = with_residue(logp, graphs.unknowns)
            return graphs.exactly([total, *graphs.gradients(logp), residue])

        return graphs.bind(graphs.cached(("exact", logp), build), layout.forms, precision)

    # The plain graph serves any data, and its errors name the user's variables.
    with contextlib.suppress(LeapjetError):
        logp = graphs.cached(
            "summarised", lambda: summarised(graphs.logp(), graphs.unknowns, shapes)
        )
        if logp is not None:
            return bound(logp)
    return bound(graphs.logp())


def shared_inputs(outputs: Sequence[Variable]) -> list[Variable]:
    return [variable for variable in graph_inputs(outputs) if isinstance(variable, SharedVariable)]
