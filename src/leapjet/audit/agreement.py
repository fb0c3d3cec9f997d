"""leapjet's density and gradient beside those of PyMC's default back end."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import pytensor
from pymc.pytensorf import rewrite_pregrad

from leapjet.audit.report import Problem
from leapjet.backend.precision import FLOAT64, Precision
from leapjet.errors import quoted
from leapjet.model.diagnosis import diagnose
from leapjet.model.graphs import Graphs
from leapjet.model.starts import Point, draw_start, start_graph
from leapjet.target.compiled import ModelFunctions

POINTS = 3
ATTEMPTS = 11


def usable_points(graphs: Graphs) -> list[Point]:
    """Starts as a fit draws them. Raises what a fit would, if there is none."""
    exact = ModelFunctions(graphs.model, jax.devices("cpu")[0], FLOAT64)
    graph, generator, found = start_graph(graphs, jitter=True), np.random.default_rng(0), []
    for _ in range(ATTEMPTS):
        point = draw_start(graphs, graph, generator)
        if all(np.isfinite(part).all() for part in jax.tree.leaves(exact.logp_and_grad(point))):
            found.append(point)
        if len(found) == POINTS:
            break
    if not found:
        raise diagnose(graphs, point)
    return found


def reference(graphs: Graphs) -> Callable[[Point], list[np.ndarray]]:
    """The log density and each gradient, from the graph that PyMC's own NUTS compiles."""
    model = graphs.model
    logp = rewrite_pregrad(model.logp())
    slopes = pytensor.grad(logp, graphs.continuous, disconnected_inputs="ignore")
    function = model.compile_fn([logp, *slopes], inputs=model.value_vars, on_unused_input="ignore")
    return lambda point: function({v.name: point[v.name].astype(v.dtype) for v in model.value_vars})


def errors(
    graphs: Graphs, points: Sequence[Point], expected: Any, device: jax.Device, precision: Precision
) -> np.ndarray:
    """For each point, the relative error of the log density and then of each gradient."""
    ours, rows = ModelFunctions(graphs.model, device, precision), []
    for point, (logp, *slopes) in zip(points, expected, strict=True):
        found, gradients = ours.logp_and_grad(point)
        # An entry that cancels to zero is compared on the scale of the others.
        scale = max([1.0, *(np.abs(slope).max(initial=0) for slope in slopes)])
        gaps = [
            np.abs(np.asarray(gradient, float) - slope).max(initial=0) / scale
            for gradient, slope in zip(gradients.values(), slopes, strict=True)
        ]
        rows.append([abs(float(found) - logp) / max(abs(logp), 1), *gaps])
    return np.nan_to_num(np.array(rows), nan=np.inf)


def disagreement(
    graphs: Graphs, sizes: np.ndarray, tolerance: float, way_out: str
) -> list[Problem]:
    """`sizes` has the error of the log density, then that of each gradient."""
    if sizes.max() <= tolerance:
        return []
    model = graphs.model
    pairs = zip(graphs.continuous, sizes[1:], strict=True)
    names = [model.values_to_rvs[value].name for value, size in pairs if size > tolerance]
    what = (
        f"gradient in {quoted(names)}"
        if names
        else f"log density of {quoted(owner.name for owner in graphs.terms())}"
    )
    message = f"The {what} differs from PyMC's by {sizes.max():.1g} of its size. {way_out}"
    return [Problem(message, "disagreement")]
