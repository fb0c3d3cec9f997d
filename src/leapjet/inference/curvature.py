"""Measure the Hessian of a log density by finite differences of its gradient.

The probes are about one standard deviation long under the latest estimate. So the measurement is
repeated until it confirms that estimate, and is then the same in any units.
"""

from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np

from leapjet.options.optimizer import OPTIMIZER

type Evaluate[Y] = Callable[[np.ndarray], Generator[Y, None, tuple[np.ndarray, np.ndarray]]]
"""Gives the log densities and the gradients at rows of positions."""


class Point(NamedTuple):
    """A position, with the log density and the gradient that were computed there."""

    position: np.ndarray
    logp: float
    gradient: np.ndarray
    is_double: bool = True
    """Whether they were computed in float64."""

    @property
    def is_finite(self) -> bool:
        """Whether the point has a density and a gradient."""
        return bool(np.isfinite(self.logp) and np.isfinite(self.gradient).all())

    @property
    def rounding(self) -> float:
        """A change of the log density that rounding alone may explain."""
        return (1e-13 if self.is_double else 1e-7) * max(abs(self.logp), 1)

    @property
    def reach(self) -> float:
        """The length of a probe in standard deviations. It is above 1 only far from any mode."""
        return float(np.sqrt(max(10 * self.rounding, 1)))


class Hessian(NamedTuple):
    """The rows of `axes` are a square root of minus the inverse Hessian."""

    axes: np.ndarray
    is_settled: bool
    skew: np.ndarray
    """Along those axes, the mean gradient under the normal less the one at its centre."""


def diagonal_scales[Y](
    evaluate: Evaluate[Y], point: Point, scales: np.ndarray, generator: np.random.Generator
) -> Generator[Y, None, np.ndarray]:
    """Improve a guess at each coordinate's standard deviation, with a few gradients for all.

    Random probes give the size of each row of the scaled Hessian, which Ruiz's (2001) iteration
    then brings to 1.
    """
    with np.errstate(divide="ignore"):
        # Newton's step along a straight slope must not promise more than the whole log density.
        widest = 2 * np.sqrt(max(abs(point.logp), 1)) / np.abs(point.gradient)
    found = scales = np.minimum(scales, widest)
    for _ in range(OPTIMIZER.most_rescalings):
        shape = (2, len(scales))
        noise = generator.uniform(0.5, 1.5, shape) * generator.choice([-1, 1], shape)
        probes = point.reach * scales * np.vstack([noise, -noise])
        logp, gradients = yield from evaluate(point.position + probes)
        usable = np.isfinite(logp) & np.isfinite(gradients).all(axis=1)
        if not usable.any():
            scales = scales / 100
            continue
        with np.errstate(all="ignore"):
            bends = np.abs((gradients[usable] - point.gradient) * scales).mean(axis=0) / point.reach
            stretches = np.clip(bends**-0.5, 1e-3, 1e3)
        is_unused = (bends == 0) & (point.gradient == 0) & (scales > 1e30)
        found = np.minimum(scales * np.where(is_unused, 1, stretches), widest)
        if np.abs(np.log(found / scales)).max() < np.log(5):
            break
        scales = found
    return found


def hessian[Y](
    evaluate: Evaluate[Y], point: Point, axes: np.ndarray
) -> Generator[Y, None, Hessian]:
    """Take the gradient to both sides along each row of `axes`, and give better axes.

    The differences give the Hessian, and the sums the skew. Negative curvature counts as positive.
    """
    size, axes = len(axes), axes.copy()
    changes, pending = np.zeros((2, size, size)), np.arange(size)
    for _ in range(OPTIMIZER.most_retreats):
        probes = point.reach * np.vstack([axes[pending], -axes[pending]])
        logp, gradients = yield from evaluate(point.position + probes)
        with np.errstate(all="ignore"):
            found = gradients - point.gradient
            bends = np.abs((found * probes).sum(axis=1)) / point.reach**2
        # A probe that has left the support, or run up an exponential wall, is shortened.
        usable = (
            (np.isfinite(logp) & (bends < OPTIMIZER.largest_stretch**2)).reshape(2, -1).all(axis=0)
        )
        changes[:, pending[usable]] = found.reshape(2, -1, size)[:, usable] / point.reach
        pending = pending[~usable]
        if not pending.size:
            break
        axes[pending] /= 30
    ahead, behind = changes @ axes.T
    slopes = (behind - ahead) / 2
    slopes[pending, pending] = 1
    precisions, vectors = np.linalg.eigh((slopes + slopes.T) / 2)
    stretches = np.maximum(np.abs(precisions), OPTIMIZER.largest_stretch**-2) ** -0.5
    whitening = (vectors * stretches).T
    is_close = np.abs(np.log(stretches)).max() < np.log(OPTIMIZER.settled_stretch)
    is_settled = bool(is_close and precisions[0] > 0 and not pending.size)
    return Hessian(whitening @ axes, is_settled, whitening @ (ahead + behind).sum(axis=0) / 2)
