"""The metric that minimises the Fisher divergence from a standard normal, from draws and gradients.

For a normal posterior the gradients' covariance is the inverse of the draws', so the matrix `S`
with `S cov(gradient) S = cov(position)` is exact from few draws, even from chains that have yet
to mix. All of it runs on the host, in float64.
"""

from typing import NamedTuple

import numpy as np

# Within this factor of 1, an eigenvalue is mostly noise, and correcting it gains little.
CUTOFF = 2.0
RIDGE = 1e-10
# More rows than this sharpen the directions little, and cost their number cubed.
MOST_ROWS = 512


class Correction(NamedTuple):
    """Directions along which the scaled posterior's variance is not 1, the furthest off first."""

    directions: np.ndarray
    variances: np.ndarray

    @classmethod
    def none(cls, size: int) -> "Correction":
        return cls(np.zeros((0, size)), np.zeros(0))


def centred(draws: np.ndarray) -> np.ndarray:
    """(chain, draw, size) about each chain's own mean, so that their distance is no spread."""
    return draws - draws.mean(axis=1, keepdims=True)


def diagonal(positions: np.ndarray, gradients: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """The scale of each coordinate, from centred rows along the second axis from the end."""
    with np.errstate(all="ignore"):
        spread = np.einsum("...ij,...ij->...j", positions, positions)
        slope = np.einsum("...ij,...ij->...j", gradients, gradients)
        scale = (spread / slope) ** 0.25
        # On a straight stretch of the log density the gradient is constant, and only draws tell.
        scale = np.where(slope > 0, scale, np.sqrt(spread / positions.shape[-2]))
    return np.where(np.isfinite(scale) & (scale > 0), scale, otherwise)


def _leading_directions(rows: np.ndarray, count: int) -> np.ndarray:
    """Orthonormal rows that span the `count` first principal components."""
    if len(rows) >= rows.shape[1]:
        return np.linalg.eigh(rows.T @ rows)[1][:, -count:].T
    return np.linalg.qr(rows.T @ np.linalg.eigh(rows @ rows.T)[1][:, -count:])[0].T


def _root(matrix: np.ndarray, power: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, values[-1] * 1e-15) ** power) @ vectors.T


def low_rank(positions: np.ndarray, gradients: np.ndarray, largest_rank: int) -> Correction:
    """What is left to correct in centred rows that the diagonal has scaled.

    Under a perfect metric, position plus gradient is zero. The principal components of that sum
    are thus where the metric is most wrong, and `S` is solved for within their span. Few enough are
    taken for the rows to determine it, which spares the choice of a ridge.
    """
    size = positions.shape[1]
    if size > MOST_ROWS < len(positions):
        rows = np.linspace(0, len(positions) - 1, MOST_ROWS).astype(int)
        positions, gradients = positions[rows], gradients[rows]
    count = min(size, largest_rank, len(positions) // 3)
    nothing = Correction.none(size)
    if count == 0 or not np.isfinite(np.vdot(positions, positions) + np.vdot(gradients, gradients)):
        return nothing
    span = _leading_directions(positions + gradients, count)
    x, g = positions @ span.T, gradients @ span.T
    ridge = RIDGE * np.sqrt(np.vdot(x, x) * np.vdot(g, g)) / count * np.eye(count)
    if not ridge.any():
        return nothing
    spread, slope = x.T @ x + ridge, g.T @ g + ridge
    half, inverse_half = _root(slope, 0.5), _root(slope, -0.5)
    variances, vectors = np.linalg.eigh(
        inverse_half @ _root(half @ spread @ half, 0.5) @ inverse_half
    )
    distance = np.abs(np.log(np.maximum(variances, RIDGE)))
    kept = np.argsort(-distance)[: np.count_nonzero(distance > np.log(CUTOFF))]
    return Correction(vectors[:, kept].T @ span, np.maximum(variances[kept], RIDGE))


def worthwhile(correction: Correction, step_cost: float, direction_cost: float) -> Correction:
    """The leading directions that save more leapfrog steps than they add to the cost of each.

    A trajectory must cross the widest direction, in steps that keep the energy error, a sum of
    fourth powers of frequencies, in bounds.
    """
    rank, size = correction.directions.shape
    costs = []
    for kept in range(rank + 1):
        rest = correction.variances[kept:]
        steps = np.sqrt(rest.max(initial=1)) * (size - len(rest) + np.sum(rest**-2.0)) ** 0.25
        costs.append(steps * (step_cost + kept * direction_cost))
    best = int(np.argmin(costs))
    return Correction(correction.directions[:best], correction.variances[:best])
