"""leapjet's density and gradient beside those of PyMC's default back end."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import pytensor
from pymc.pytensorf import rewrite_pregrad

from leapjet.audit.report import Problem
from leapjet.errors import quoted
from leapjet.model.diagnosis import diagnose
from leapjet.model.graphs import ModelGraphs
from leapjet.model.starts import Point
from leapjet.target.target import Target

POINTS = 3


def usable_points(target: Target) -> list[Point]:
    """Find a few starts as a fit does, or raise the error that a fit would."""

    def is_usable(point: Point) -> bool:
        position, discrete = target.coordinates.from_model(point)
        logp, gradient = target.logdensity_and_grad(position, discrete)
        return bool(np.isfinite([logp, *position, *gradient]).all())

    candidates = target.starts[0].candidates(np.random.default_rng(0))
    found = list(itertools.islice(filter(is_usable, candidates), POINTS))
    if not found:
        raise diagnose(target.starts[0])
    return found


def reference(graphs: ModelGraphs) -> Callable[[Point], list[np.ndarray]]:
    """Compile the log density and each gradient, from the graph that PyMC's own NUTS uses."""
    model = graphs.model
    logp = rewrite_pregrad(model.logp())
    gradients = pytensor.grad(logp, graphs.continuous, disconnected_inputs="ignore")
    function = model.compile_fn(
        [logp, *gradients], inputs=model.value_vars, on_unused_input="ignore"
    )
    return lambda point: function({v.name: point[v.name].astype(v.dtype) for v in model.value_vars})


def errors(
    target: Target, points: Sequence[Point], expected: Sequence[list[np.ndarray]]
) -> np.ndarray:
    """Measure, at each point, the relative error of the log density and then of each gradient."""
    rows = []
    for point, (logp, *gradients) in zip(points, expected, strict=True):
        found, flat = target.logdensity_and_grad(*target.coordinates.from_model(point))
        # An entry that cancels to zero is compared on the scale of the others.
        scale = max([1.0, *(np.abs(gradient).max(initial=0) for gradient in gradients)])
        pairs = zip(target.coordinates.to_model(flat, ()), gradients, strict=True)
        gaps = [np.abs(ours - theirs).max(initial=0) / scale for ours, theirs in pairs]
        rows.append([abs(found - logp) / max(abs(logp), 1), *gaps])
    return np.nan_to_num(np.array(rows), nan=np.inf)


def disagreement(
    graphs: ModelGraphs, sizes: np.ndarray, tolerance: float, way_out: str
) -> list[Problem]:
    """Report errors beyond the tolerance. `sizes` is a row as `errors` gives them."""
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
