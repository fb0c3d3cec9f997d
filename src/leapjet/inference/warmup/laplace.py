"""Fit a normal distribution at the mode that all chains climb to, if there is one.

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

type Evaluate[Y] = Callable[[np.ndarray], Generator[Y, None, tuple[np.ndarray, np.ndarray]]]
"""Gives the log densities and the gradients at rows of positions."""


def fit[Y](
    evaluate: Evaluate[Y], starts: np.ndarray, generator: np.random.Generator
) -> Generator[Y, None, Normal | None]:
    """Climb from each start. The result is None if they do not all lead to one smooth mode."""
    searches = yield from _climb(evaluate, (yield from _begun(evaluate, starts)))
    found = yield from _normal_near(evaluate, max(searches, key=lambda search: search.logp))
    if found is None:
        return None
    normal, mode = found
    around = normal._replace(mean=mode)

    def is_home(search: Search) -> bool:
        return bool(np.linalg.norm(around.whitened(search.position)) < 1)

    offsets = SCOUTING_DISTANCE * generator.standard_normal((SCOUTS // 2, len(mode)))
    searches += yield from _begun(evaluate, around.positions(np.vstack([offsets, -offsets])))
    covariance = normal.factor @ normal.factor.T
    searches = yield from _climb(evaluate, [s.restarted(covariance) for s in searches], is_home)
    return normal if all(map(is_home, searches)) else None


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


def _normal_near[Y](
    evaluate: Evaluate[Y], search: Search
) -> Generator[Y, None, tuple[Normal, np.ndarray] | None]:
    """Measure the Hessian and climb under it, until neither changes. Give the normal and the mode.

    The gradients are taken one standard deviation to each side, along the latest normal's axes.
    Their differences give the Hessian. Their sums give the mean gradient under the normal, to
    second order, and a Newton step on that moves the centre from the mode towards the mean.
    """
    # A search that began at the mode has taken no step, and so knows no curvature.
    guess = np.eye(len(search.position)) / LARGEST_STRETCH
    variances, vectors = np.linalg.eigh(guess if search.covariance is None else search.covariance)
    axes = (vectors * np.sqrt(np.abs(variances))).T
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
            return Normal(search.position + shift @ axes, factor), search.position
    return None
