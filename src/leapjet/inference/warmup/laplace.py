"""The Laplace approximation: a normal at a mode, and searches by gradients for what it misses.

The functions are generators that pass on whatever `evaluate` yields, so a run can do the work.
"""

from collections.abc import Generator

import numpy as np

from leapjet.inference.curvature import Evaluate, Point, hessian
from leapjet.inference.normal import Normal
from leapjet.inference.optimizer import Search, climb
from leapjet.options.proposals import LAPLACE


def fit[Y](
    evaluate: Evaluate[Y], start: np.ndarray, covariance: np.ndarray
) -> Generator[Y, None, Normal | None]:
    """Climb from a start, with a guess at the covariance. Give None if there is no smooth mode.

    The Hessian is measured and climbed under until neither changes. A Newton step on the mean
    gradient under the normal then moves the centre from the mode towards the mean.
    """
    scales = np.sqrt(np.diag(covariance))
    variances, vectors = np.linalg.eigh(covariance / np.outer(scales, scales))
    axes = (vectors * np.sqrt(np.abs(variances))).T * scales
    for search in (yield from _begun(evaluate, start[None], axes)):
        (search,) = yield from climb(evaluate, [search], LAPLACE.most_steps, LAPLACE.tolerance)
        for _ in range(LAPLACE.most_hessians):
            axes, is_settled, skew = yield from hessian(evaluate, search.point, axes)
            search = Search.at(search.point, axes)
            is_near = search.expected_rise < 0.5
            (search,) = yield from climb(evaluate, [search], LAPLACE.most_steps, LAPLACE.tolerance)
            if is_near and is_settled and search.expected_rise < LAPLACE.tolerance:
                mean = search.point.position + (axes @ search.point.gradient + skew) @ axes
                return Normal(mean, np.linalg.qr(axes, mode="r").T)
    return None


def has_one_mode[Y](
    evaluate: Evaluate[Y], normal: Normal, generator: np.random.Generator
) -> Generator[Y, None, bool]:
    """Tell whether searches from far around the normal all lead to its mode."""
    starts = np.vstack([normal.mean, _scouts(normal, generator)])
    centre, *scouts = yield from _begun(evaluate, starts, normal.factor.T)
    (mode,) = yield from climb(evaluate, [centre], LAPLACE.most_steps, LAPLACE.tolerance)
    around = normal._replace(mean=mode.point.position)

    def is_home(search: Search) -> bool:
        return bool(np.linalg.norm(around.whitened(search.point.position)) < 1)

    return all(
        map(
            is_home,
            (yield from climb(evaluate, scouts, LAPLACE.most_steps, LAPLACE.tolerance, is_home)),
        )
    )


def departures[Y](
    evaluate: Evaluate[Y], normal: Normal, generator: np.random.Generator
) -> Generator[Y, None, np.ndarray]:
    """Find whitened directions of length 1 in which the density falls less than the normal's.

    Far out in every coordinate, a point is far out along any one contrast too. If the density has
    a heavy tail there, its gradient differs from the normal's along that very contrast. Each turn
    goes out along that difference, and takes the difference again.
    """
    points, found = normal.whitened(_scouts(normal, generator)), np.empty((0, len(normal.mean)))
    for _ in range(1 + LAPLACE.turns):
        _, gradients = yield from evaluate(normal.positions(points))
        with np.errstate(all="ignore"):
            excess = gradients @ normal.factor + points
            excess /= np.linalg.norm(excess, axis=1, keepdims=True)
        excess = excess[np.isfinite(excess).all(axis=1)]
        if not len(excess):
            break
        points, found = LAPLACE.scouting_distance * excess, np.vstack([found, excess])
    return found


def _scouts(normal: Normal, generator: np.random.Generator) -> np.ndarray:
    offsets = LAPLACE.scouting_distance * generator.standard_normal(
        (LAPLACE.scouts // 2, len(normal.mean))
    )
    return normal.positions(np.vstack([offsets, -offsets]))


def _begun[Y](
    evaluate: Evaluate[Y], positions: np.ndarray, axes: np.ndarray
) -> Generator[Y, None, list[Search]]:
    """Begin a search at each position that has a density and a gradient."""
    points = map(Point, positions, *(yield from evaluate(positions)))
    return [Search.at(point, axes) for point in points if point.is_finite]
