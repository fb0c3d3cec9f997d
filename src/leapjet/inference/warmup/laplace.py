"""Fit a normal distribution at a mode, and search by gradients for what it misses.

The functions are generators that pass on whatever `evaluate` yields, so a run can do the work.
"""

from collections.abc import Callable, Generator

import numpy as np

from leapjet.inference.bfgs import Search
from leapjet.inference.normal import Normal

# A climb is cut short here, since measuring the Hessian then costs less than BFGS's learning it.
MOST_STEPS = 40
MOST_HESSIANS = 6
# A Hessian stands if it stretches none of the axes along which it was measured by more than this.
SETTLED_STRETCH = 2.0
LARGEST_STRETCH = 1e4
# Searches from this many standard deviations away, in random directions, look for other modes.
SCOUTS = 16
SCOUTING_DISTANCE = 5.0
# The directions that lead away from the normal are sharpened this many times.
TURNS = 2

type Evaluate[Y] = Callable[[np.ndarray], Generator[Y, None, tuple[np.ndarray, np.ndarray]]]
"""Gives the log densities and the gradients at rows of positions."""


def fit[Y](
    evaluate: Evaluate[Y], start: np.ndarray, covariance: np.ndarray
) -> Generator[Y, None, Normal | None]:
    """Climb from a start, with a guess at the covariance. Give None if there is no smooth mode."""
    for search in (yield from _begun(evaluate, start[None])):
        (search,) = yield from _climb(evaluate, [search.restarted(covariance)])
        return (yield from _normal_near(evaluate, search))
    return None


def has_one_mode[Y](
    evaluate: Evaluate[Y], normal: Normal, generator: np.random.Generator
) -> Generator[Y, None, bool]:
    """Tell whether searches from far around the normal all lead to its mode."""
    covariance = normal.factor @ normal.factor.T
    searches = yield from _begun(evaluate, np.vstack([normal.mean, _scouts(normal, generator)]))
    centre, *scouts = (search.restarted(covariance) for search in searches)
    (mode,) = yield from _climb(evaluate, [centre])
    around = normal._replace(mean=mode.position)

    def is_home(search: Search) -> bool:
        return bool(np.linalg.norm(around.whitened(search.position)) < 1)

    return all(map(is_home, (yield from _climb(evaluate, scouts, is_home))))


def departures[Y](
    evaluate: Evaluate[Y], normal: Normal, generator: np.random.Generator
) -> Generator[Y, None, np.ndarray]:
    """Find whitened directions of length 1 in which the density falls less than the normal's.

    Far out in every coordinate, a point is far out along any one contrast too. If the density has
    a heavy tail there, its gradient differs from the normal's along that very contrast. Each turn
    goes out along that difference, and takes the difference again.
    """
    points, found = normal.whitened(_scouts(normal, generator)), np.empty((0, len(normal.mean)))
    for _ in range(1 + TURNS):
        _, gradients = yield from evaluate(normal.positions(points))
        with np.errstate(all="ignore"):
            excess = gradients @ normal.factor + points
            excess /= np.linalg.norm(excess, axis=1, keepdims=True)
        excess = excess[np.isfinite(excess).all(axis=1)]
        if not len(excess):
            break
        points, found = SCOUTING_DISTANCE * excess, np.vstack([found, excess])
    return found


def _scouts(normal: Normal, generator: np.random.Generator) -> np.ndarray:
    offsets = SCOUTING_DISTANCE * generator.standard_normal((SCOUTS // 2, len(normal.mean)))
    return normal.positions(np.vstack([offsets, -offsets]))


def _begun[Y](evaluate: Evaluate[Y], positions: np.ndarray) -> Generator[Y, None, list[Search]]:
    """Begin a search at each position that has a density and a gradient."""
    searches = map(Search, positions, *(yield from evaluate(positions)))
    return [search for search in searches if np.isfinite([search.logp, *search.gradient]).all()]


def _climb[Y](
    evaluate: Evaluate[Y],
    searches: list[Search],
    is_done: Callable[[Search], bool] = lambda _: False,
) -> Generator[Y, None, list[Search]]:
    searches = list(searches)
    for _ in range(MOST_STEPS):
        going = [
            i for i, s in enumerate(searches) if not (s.has_arrived or s.is_lost or is_done(s))
        ]
        if not going:
            break
        found = yield from evaluate(np.array([searches[i].proposal for i in going]))
        for i, logp, gradient in zip(going, *found, strict=True):
            searches[i] = searches[i].observe(logp, gradient)
    return searches


def _normal_near[Y](evaluate: Evaluate[Y], search: Search) -> Generator[Y, None, Normal | None]:
    """Measure the Hessian and climb under it, until neither changes.

    The gradients are taken one standard deviation to each side, along the latest normal's axes.
    Their differences give the Hessian. Their sums give the mean gradient under the normal, to
    second order, and a Newton step on that moves the centre from the mode towards the mean.
    """
    assert search.covariance is not None
    scales = np.sqrt(np.abs(np.diag(search.covariance)))
    variances, vectors = np.linalg.eigh(search.covariance / np.outer(scales, scales))
    axes = (vectors * np.sqrt(np.abs(variances))).T * scales
    for _ in range(MOST_HESSIANS):
        centre = search.position
        logp, gradients = yield from evaluate(np.vstack([centre + axes, centre - axes]))
        # Gradients this large are far from any posterior, and their squares would overflow.
        if not (np.isfinite(logp).all() and np.abs(gradients).max() < 1e100):
            axes = axes / 10
            continue
        ahead, behind = np.split((gradients - search.gradient) @ axes.T, 2)
        slopes = (behind - ahead) / 2
        precisions, vectors = np.linalg.eigh((slopes + slopes.T) / 2)
        stretches = np.maximum(np.abs(precisions), LARGEST_STRETCH**-2) ** -0.5
        whitening = (vectors * stretches).T
        axes = whitening @ axes
        is_near = np.linalg.norm(axes @ search.gradient) < 1
        (search,) = yield from _climb(evaluate, [search.restarted(axes.T @ axes)])
        is_settled = precisions[0] > 0 and np.abs(np.log(stretches)).max() < np.log(SETTLED_STRETCH)
        if is_near and is_settled and search.has_arrived:
            shift = axes @ search.gradient + whitening @ (ahead + behind).sum(axis=0) / 2
            factor = np.linalg.qr(axes, mode="r").T
            return Normal(search.position + shift @ axes, factor)
    return None
