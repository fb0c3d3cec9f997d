"""Fit a normal distribution at the mode that all chains climb to, if there is one.

The functions are generators that pass on whatever `evaluate` yields, so a run can do the work.
"""

from collections.abc import Callable, Generator

import numpy as np

from leapjet.inference.bfgs import Search
from leapjet.inference.normal import Normal

# BFGS needs more steps the more coordinates there are.
BASE_STEPS = 100
STEPS_FOR_EACH_COORDINATE = 1
MOST_REFITS = 6
# A fit stands once the next would stretch no axis by more than this factor, nor move by this much.
SETTLED_STRETCH = 2.0
SETTLED_SHIFT = 1.0
# Searches from this many standard deviations away, in random directions, look for other modes.
SCOUTS = 16
SCOUTING_DISTANCE = 5.0
SCOUTING_STEPS = 40

type Evaluate[Y] = Callable[[np.ndarray], Generator[Y, None, tuple[np.ndarray, np.ndarray]]]
"""Gives the log densities and the gradients at rows of positions."""


def fit[Y](
    evaluate: Evaluate[Y], starts: np.ndarray, generator: np.random.Generator
) -> Generator[Y, None, Normal | None]:
    """Climb from each start. The result is None if they do not all lead to one smooth mode."""
    size = starts.shape[1]
    searches = yield from _begun(evaluate, starts)
    steps = BASE_STEPS + STEPS_FOR_EACH_COORDINATE * size
    searches = yield from _climb(evaluate, searches, steps, lambda search: search.has_arrived)
    best = max(searches, key=lambda search: search.logp)
    if not best.has_arrived or (normal := (yield from _normal_at(evaluate, best))) is None:
        return None
    mode = normal._replace(mean=best.position)

    def is_home(search: Search) -> bool:
        return bool(np.linalg.norm(mode.whitened(search.position)) < 1)

    offsets = SCOUTING_DISTANCE * generator.standard_normal((SCOUTS // 2, size))
    scouts = yield from _begun(evaluate, mode.positions(np.concatenate([offsets, -offsets])))
    covariance = normal.factor @ normal.factor.T
    searches = [search._replace(covariance=covariance, length=1.0) for search in searches + scouts]
    searches = yield from _climb(
        evaluate, searches, SCOUTING_STEPS, lambda search: is_home(search) or search.has_arrived
    )
    return normal if all(map(is_home, searches)) else None


def _begun[Y](evaluate: Evaluate[Y], positions: np.ndarray) -> Generator[Y, None, list[Search]]:
    """Begin a search at each position that has a density and a gradient."""
    searches = map(Search, positions, *(yield from evaluate(positions)))
    return [search for search in searches if np.isfinite([search.logp, *search.gradient]).all()]


def _climb[Y](
    evaluate: Evaluate[Y], searches: list[Search], steps: int, is_done: Callable[[Search], bool]
) -> Generator[Y, None, list[Search]]:
    searches = list(searches)
    for _ in range(steps):
        going = [i for i, search in enumerate(searches) if not (search.is_lost or is_done(search))]
        if not going:
            break
        found = yield from evaluate(np.array([searches[i].proposal for i in going]))
        for i, logp, gradient in zip(going, *found, strict=True):
            searches[i] = searches[i].observe(logp, gradient)
    return searches


def _normal_at[Y](evaluate: Evaluate[Y], mode: Search) -> Generator[Y, None, Normal | None]:
    """Fit a normal to the gradients at one standard deviation to each side along its own axes.

    Their differences give the Hessian. Their sums give the mean gradient under the normal, to
    second order, and a Newton step on that moves the centre from the mode towards the mean.
    """
    assert mode.covariance is not None
    centre, size = mode.position, len(mode.position)
    variances, vectors = np.linalg.eigh(mode.covariance)
    axes = (vectors * np.sqrt(np.abs(variances))).T
    for _ in range(MOST_REFITS):
        logp, gradients = yield from evaluate(np.vstack([centre + axes, centre - axes, centre]))
        if not (np.isfinite(logp).all() and np.isfinite(gradients).all()):
            axes = axes / 10
            continue
        ahead, behind, (middle,) = np.split(gradients @ axes.T, [size, 2 * size])
        slopes = (behind - ahead) / 2
        precisions, vectors = np.linalg.eigh(slopes + slopes.T)
        if not np.abs(precisions).min() > 0:
            return None
        stretches = np.abs(precisions / 2) ** -0.5
        whitening = (vectors * stretches).T
        axes = whitening @ axes
        if precisions[0] > 0 and np.abs(np.log(stretches)).max() < np.log(SETTLED_STRETCH):
            drift = ((ahead + behind - 2 * middle) / 2).sum(axis=0)
            shift = whitening @ (middle + drift)
            centre = centre + shift @ axes
            if np.abs(shift).max() < SETTLED_SHIFT:
                return Normal(centre, np.linalg.qr(axes, mode="r").T)
    return None
