"""Whether single precision serves a model: its density beside float64's on the host.

Only the spread of the error matters, since a constant cancels. A smooth error of spread `s` moves
the posterior by `s` standard deviations; a rough one also lowers the acceptance rate.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors, toposort

from leapjet.errors import LeapjetError, PrecisionError, quoted
from leapjet.inference.draws import Draws
from leapjet.inference.optimizer import Limits, maximize_directly
from leapjet.lowering import function as calling
from leapjet.lowering.rows import factorises
from leapjet.model.density import density_graph, plain_logp
from leapjet.model.single_precision import OTHERWISE, large_data
from leapjet.target.discrete import refuse_wide_integers
from leapjet.target.target import Target

LARGEST_ERROR = 0.1
POINTS = 12
CLIMBING_STEPS = 200
# A term this far below zero, on average, marks a point far from the posterior.
FAR_DENSITY = 30


class Place(NamedTuple):
    """A position in float64, and the discrete values."""

    position: np.ndarray
    discrete: Sequence[np.ndarray]

    def at(self, position: np.ndarray) -> "Place":
        """Return the same discrete values at another position."""
        return Place(position, self.discrete)


def check_before_run(target: Target) -> None:
    """Raise a `PrecisionError` for rounding that shows near a mode, which a short climb finds."""
    if target.precision.is_full or "rounding" in target.bound.verdicts:
        return
    if error := large_data(target.graphs.model, target.data, target.bound):
        raise error
    tried = []
    for point in target.starts[0].candidates(np.random.default_rng(0)):
        if target.precision.is_single:
            values = [point[value.name] for value in target.graphs.discrete]
            refuse_wide_integers(target.coordinates, values)
        start = Place(*target.coordinates.from_model(point))
        if np.isfinite(_on_device(target, start)[0]):
            _check_around(target, _climbed(target, start))
            target.bound.verdicts["rounding"] = True
            return
        tried.append(start)
    # If float64 finds no start either, the run will say why.
    graph = density_graph(target.graphs, plain_logp(target.graphs))
    for start in itertools.islice(tried, 3):
        if all(np.isfinite(part).all() for part in _on_host(target, graph, start)):
            raise _explained(target, [start])


def check_at_draws(target: Target, draws: Draws) -> None:
    """Raise a `PrecisionError` for rounding that shows at these draws, or just beyond them."""
    if target.precision.is_full:
        return
    if target.precision.is_single:
        refuse_wide_integers(target.coordinates, draws.discrete)
    rng = np.random.default_rng(0)
    count = len(draws.position) * draws.length
    numbers = np.linspace(0, count - 1, min(4 * POINTS, count)).astype(int)
    picks = [divmod(number, draws.length) for number in numbers.tolist()]
    places, blurred = [], []
    for at in picks:
        place = Place(draws.position[at].astype(float), [values[at] for values in draws.discrete])
        places.append(place)
        # Each draw stands for all the positions that round to it.
        width = np.spacing(np.abs(draws.position[at]))
        blurred.append(place.at(place.position + width * rng.uniform(-0.5, 0.5, width.shape)))
    _judge(target, blurred[:: max(len(places) // POINTS, 1)], LARGEST_ERROR)
    # Chains cannot enter a region where only float32 fails, so look beyond them.
    centres = draws.position.mean(axis=1, dtype=float)
    for place, (chain, _) in zip(places, picks, strict=True):
        beyond = place.at(place.position + 0.5 * (place.position - centres[chain]))
        if np.isnan(_on_device(target, beyond)[0]) and (
            _exact(target, beyond) > _exact(target, place) - 5 - place.position.size
        ):
            raise _explained(target, [beyond])


def _on_device(target: Target, place: Place) -> tuple[float, np.ndarray]:
    """Evaluate the log density as the sampler sees it, or NaN, and the gradient."""
    logp, gradient = target.logdensity_and_grad(*place)
    return logp if np.isfinite(logp) and np.isfinite(gradient).all() else np.nan, gradient


def _on_host(target: Target, graph: FunctionGraph, place: Place) -> list[np.ndarray]:
    values = target.coordinates.to_model(np.asarray(place.position, float), place.discrete)
    try:
        return target.data.evaluate(graph, values)
    except LeapjetError:
        return [np.asarray(np.nan)] * len(graph.outputs)


def _exact(target: Target, place: Place) -> float:
    graph = density_graph(target.graphs, plain_logp(target.graphs), gradient=False)
    return float(_on_host(target, graph, place)[0])


def _climbed(target: Target, start: Place) -> Place:
    position = np.asarray(start.position, float)
    if not position.size:
        return start
    # A hierarchy's mode is at a scale of zero, where no draw goes and no precision suffices.
    model = target.graphs.model
    untransformed = [
        np.full(form.size, model.rvs_to_transforms[model.values_to_rvs[value]] is None)
        for value, form in zip(target.graphs.continuous, target.coordinates.forms, strict=False)
    ]
    reach = np.where(np.concatenate(untransformed), np.inf, 6)
    low, high = position - reach, position + 2 * reach

    def density(x: np.ndarray) -> tuple[float, np.ndarray]:
        logp, gradient = _on_device(target, start.at(np.clip(x, low, high)))
        return logp, np.where((low <= x) & (x <= high), gradient, 0)

    end = maximize_directly(density, position, Limits(CLIMBING_STEPS, rise=0.1), is_double=False)
    return start.at(np.clip(end.point.position, low, high))


def _check_around(target: Target, top: Place) -> None:
    rng = np.random.default_rng(0)
    level = _on_device(target, top)[0]
    reach = np.abs(top.position) + 0.1
    direction = rng.normal(size=reach.shape)
    for _ in range(10):
        reach = reach / 4
        if abs(_on_device(target, top.at(top.position + reach * direction))[0] - level) < 2:
            break
    places = []
    for _ in range(POINTS):
        moved = top.position + reach * rng.normal(size=reach.shape)
        # A narrow peak may be narrower than the posterior, so only large positions round here.
        rounded = moved.astype(target.precision.real)
        places.append(top.at(np.where(np.abs(moved) > 1e4, moved, rounded)))
    entries = sum(argument.size for argument in target.bound.arguments) + reach.size + 10
    is_far = level < -FAR_DENSITY * entries
    _judge(target, places, 1e-5 * abs(level) + 1 if is_far else 2 * LARGEST_ERROR)


def _judge(target: Target, places: Sequence[Place], limit: float) -> None:
    exact = np.array([_exact(target, place) for place in places])
    inside = np.isfinite(exact)
    places = list(itertools.compress(places, inside))
    errors = np.array([_on_device(target, place)[0] for place in places]) - exact[inside]
    if places and not errors.std() <= limit:
        raise _explained(target, places, errors.std())


def _explained(target: Target, places: Sequence[Place], spread: float = np.nan) -> PrecisionError:
    """Find the term that is most wrong at these places, and say what to do about it."""
    graphs, forms = target.graphs, target.coordinates.forms
    totals = [term.sum() for term in graphs.terms().values()]
    graph = graphs.prepare(graphs.value_vars, totals)
    bound = target.data.bind(graphs.program(graph, target.precision), forms)
    errors = []
    with np.errstate(invalid="ignore"):
        for place in places:
            values = target.coordinates.to_model(*place)
            values = [np.asarray(v, form.dtype) for v, form in zip(values, forms, strict=True)]
            found, _ = calling.call(bound, values, target.device)
            errors.append(np.array(found, float) - _on_host(target, graph, place))
        sizes = np.std(errors, axis=0) if len(places) > 1 else np.abs(errors[0])
    owner = list(graphs.terms())[np.nan_to_num(sizes, nan=np.inf).argmax()]
    fact = (
        f"rounding changes the log density of '{owner.name}' by about {spread:.2g}, where "
        f"{LARGEST_ERROR} can be borne"
        if np.isfinite(spread)
        else f"the log density of '{owner.name}', or its gradient, is finite only in float64"
    )
    return PrecisionError(
        f"precision='{target.precision.name}' would give a wrong posterior: {fact}.\n"
        f"{_advice(target, graphs.terms()[owner], places[0])} {OTHERWISE}"
    )


def _advice(target: Target, term: Variable, place: Place) -> str:
    if any(map(factorises, toposort([term]))):
        return (
            "A covariance or linear system in it is ill-conditioned: add jitter or noise to its "
            "diagonal."
        )
    model = target.graphs.model
    position = np.asarray(place.position, target.precision.real)
    changes = np.abs(_on_device(target, place)[1] * np.spacing(position))
    pairs = zip(target.graphs.continuous, target.coordinates.to_model(changes, ()), strict=True)
    coarse = [model.values_to_rvs[v].name for v, change in pairs if (change > LARGEST_ERROR).any()]
    if coarse:
        return f"Centre {quoted(coarse)} near zero: float32's steps are too wide at that size."
    used = set(ancestors([term]))
    data = [variable.name for variable in model.data_vars if variable in used]
    rows = "; for millions of rows, try precision='mixed'" * (position.dtype == np.float32)
    return f"Centre and rescale {quoted(data) if data else 'its data'}{rows}."
