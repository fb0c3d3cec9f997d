"""Estimators of the inverse mass matrix, from a window's draws and their gradients.

They minimise the Fisher divergence from a standard normal, as nutpie's do. For a normal posterior
the gradients' covariance is the inverse of the draws', so the matrix `S` with
`S cov(gradient) S = cov(position)` is exact from few draws, even from chains that have yet to mix.

Functions that take `xp` serve both the host, in float64, and the traced sampler. Shapes are fixed
there, so masks choose the draws and the chains.
"""

from typing import NamedTuple, Self

import numpy as np

from leapjet.inference.arrays import AnyArray, Namespace, median
from leapjet.options.warmup import MASS_MATRIX


class WindowDraws(NamedTuple):
    """What a window teaches, as (chain, draw, ...)."""

    position: AnyArray
    gradient: AnyArray
    lp: AnyArray


class LowRankUpdate(NamedTuple):
    """Directions along which the scaled posterior's variance is not 1, the furthest off first."""

    directions: np.ndarray
    variances: np.ndarray

    @classmethod
    def none(cls, size: int) -> Self:
        """Return the update that leaves a diagonal as it is."""
        return cls(np.zeros((0, size)), np.zeros(0))


class PooledDiagonal(NamedTuple):
    """Each chain's diagonal, and what is left to explain in the draws of those that share one."""

    scales: AnyArray
    pooled: AnyArray
    """The chains that agree, and so share one estimate."""
    position: AnyArray
    """The deviations from each chain's mean over the shared scales, or 0 if it is not pooled."""
    gradient: AnyArray


def initial_scale(gradients: AnyArray, xp: Namespace) -> AnyArray:
    """Guess each coordinate's scale from the chains' gradients `g` at their starts: `|g|^-1/2`."""
    with np.errstate(divide="ignore"):
        scale = median(xp.abs(gradients), xp.isfinite(gradients), xp) ** -0.5
    return xp.where(xp.isfinite(scale) & (scale > 0), scale, 1)


def centred(rows: AnyArray, length: AnyArray, xp: Namespace) -> AnyArray:
    """Subtract each chain's own mean from its first `length` draws, and zero the others.

    The distance between chains then does not count as spread. A constant becomes exactly zero.
    """
    made = (xp.arange(rows.shape[1]) < length)[:, None]
    mean = xp.where(made, rows, 0).sum(axis=1, keepdims=True) / xp.asarray(length, rows.dtype)
    varies = (made & (rows != rows[:, :1])).any(axis=1, keepdims=True)
    return xp.where(made & varies, rows - mean, 0)


def diagonal(
    positions: AnyArray, gradients: AnyArray, count: AnyArray, otherwise: AnyArray, xp: Namespace
) -> AnyArray:
    """Estimate the square root of a diagonal inverse mass matrix from `count` centred rows.

    Entry `i` is `(var(x_i) / var(g_i)) ** (1/4)`, for positions `x` and gradients `g`. Where the
    rows tell nothing, it is taken from `otherwise`.
    """
    with np.errstate(all="ignore"):
        position_squares = xp.einsum("...ij,...ij->...j", positions, positions)
        gradient_squares = xp.einsum("...ij,...ij->...j", gradients, gradients)
        scale = (position_squares / gradient_squares) ** 0.25
        # On a straight stretch of the log density the gradient is constant, and only draws tell.
        deviation = xp.sqrt(position_squares / xp.asarray(count, scale.dtype))
        scale = xp.where(gradient_squares > 0, scale, deviation)
    return xp.where(xp.isfinite(scale) & (scale > 0), scale, otherwise)


def lp_tolerance(deviation: AnyArray) -> AnyArray:
    """Return how far apart two log densities may lie in a region where they have this spread."""
    return 5 + 5 * deviation


def alike(draws: WindowDraws, length: AnyArray, scales: AnyArray, xp: Namespace) -> AnyArray:
    """Find the chains that move, at the typical log density and with the typical scales."""
    made = xp.arange(draws.lp.shape[1]) < length
    moved = (draws.position[:, 1:] != draws.position[:, :-1]).any(axis=-1)
    moving = (moved & made[1:]).sum(axis=1) >= 2
    level = xp.mean(draws.lp, axis=1, where=made)
    deviation = median(xp.std(draws.lp, axis=1, where=made), moving, xp)
    # Of two middle chains the higher counts, so that the typical level is one that a chain has.
    typical = xp.where(moving & (level >= median(level, moving, xp)), level, xp.inf).min()
    near = moving & (xp.abs(level - typical) <= lp_tolerance(deviation))
    logs = xp.log(scales)
    return near & (xp.mean((logs - median(logs, near[:, None], xp)) ** 2, axis=1) < 1)


def pooled_diagonal(
    draws: WindowDraws, length: AnyArray, previous: AnyArray, xp: Namespace
) -> PooledDiagonal:
    """Estimate each chain's diagonal from its first `length` draws, and pool those that agree."""
    chains, rows, size = draws.position.shape
    x = centred(draws.position, length, xp)
    g = centred(draws.gradient, length, xp)
    own = diagonal(x, g, length, previous, xp)
    pooled = alike(draws, length, own, xp)
    x = xp.where(pooled[:, None, None], x, 0)
    g = xp.where(pooled[:, None, None], g, 0)
    typical = xp.where(pooled.any(), median(own, pooled[:, None], xp), 1)
    flat = (chains * rows, size)
    shared = diagonal(x.reshape(flat), g.reshape(flat), length * pooled.sum(), typical, xp)
    return PooledDiagonal(xp.where(pooled[:, None], shared, own), pooled, x / shared, g * shared)


def solve_covariance(x: AnyArray, g: AnyArray, xp: Namespace) -> tuple[AnyArray, AnyArray]:
    """Solve `S cov(g) S = cov(x)` for centred rows, and give the eigenvalues and vectors of `S`."""
    size = x.shape[1]
    ridge = (
        MASS_MATRIX.regularization
        * xp.sqrt(xp.vdot(x, x) * xp.vdot(g, g))
        / size
        * xp.eye(size, dtype=x.dtype)
    )
    gradient_squares = g.T @ g + ridge
    half = _power(gradient_squares, 0.5, xp)
    inverse_half = _power(gradient_squares, -0.5, xp)
    middle = _power(half @ (x.T @ x + ridge) @ half, 0.5, xp)
    variances, vectors = xp.linalg.eigh(inverse_half @ middle @ inverse_half)
    least = xp.maximum(variances[-1] * np.finfo(x.dtype).eps, MASS_MATRIX.regularization)
    return xp.maximum(variances, least), vectors


def matters(variances: AnyArray, xp: Namespace) -> AnyArray:
    """Tell which variances are far enough from 1 to be corrected."""
    return xp.abs(xp.log(variances)) > float(np.log(MASS_MATRIX.cutoff))


def low_rank(positions: np.ndarray, gradients: np.ndarray, largest_rank: int) -> LowRankUpdate:
    """Estimate what is left to correct in centred rows that the diagonal has scaled.

    Under a perfect mass matrix, position plus gradient is zero. The principal components of that
    sum are thus where the matrix is most wrong, and `S` is solved for within their span. Few enough
    are taken for the rows to determine it, which spares the choice of a ridge.
    """
    size = positions.shape[1]
    if size > MASS_MATRIX.most_rows < len(positions):
        rows = np.linspace(0, len(positions) - 1, MASS_MATRIX.most_rows).astype(int)
        positions, gradients = positions[rows], gradients[rows]
    count = min(size, largest_rank, len(positions) // 3)
    if count == 0 or not np.isfinite(np.vdot(positions, positions) + np.vdot(gradients, gradients)):
        return LowRankUpdate.none(size)
    span = _leading_directions(positions + gradients, count)
    x = positions @ span.T
    g = gradients @ span.T
    if not MASS_MATRIX.regularization * np.sqrt(np.vdot(x, x) * np.vdot(g, g)) > 0:
        return LowRankUpdate.none(size)
    variances, vectors = solve_covariance(x, g, np)
    kept = np.argsort(-np.abs(np.log(variances)))[: np.count_nonzero(matters(variances, np))]
    return LowRankUpdate(vectors[:, kept].T @ span, variances[kept])


def beside_ridges(
    positions: np.ndarray, gradients: np.ndarray, update: LowRankUpdate
) -> np.ndarray | None:
    """Estimate a factor for each scale from what is left once the longest ridges are corrected.

    A ridge through many coordinates, such as that between an intercept and its group effects,
    widens each one's scale. All other directions then look narrow, and would each need a
    correction of their own. The result is None if there is no such ridge.
    """
    is_long = update.variances > MASS_MATRIX.long_ridge
    if not 0 < is_long.sum() < positions.shape[1] / MASS_MATRIX.entries_for_each_ridge:
        return None
    directions, variances = update.directions[is_long], update.variances[is_long]
    x, g = (
        rows + (rows @ directions.T * (variances**power - 1)) @ directions
        for rows, power in ((positions, -0.5), (gradients, 0.5))
    )
    return diagonal(x, g, len(x), 1, np)


def tempered(positions: np.ndarray, gradients: np.ndarray, update: LowRankUpdate) -> LowRankUpdate:
    """Apply only a power of the update to a posterior that no one matrix fits.

    Under the whole update its trajectories would turn before they reach the narrow parts. But a
    direction along which the gradient follows the position, as a normal's does, has no such parts.
    """
    x, g = positions @ update.directions.T, gradients @ update.directions.T
    is_normal = -(x * g).sum(axis=0) > MASS_MATRIX.normal_correlation * np.sqrt(
        (x * x).sum(axis=0) * (g * g).sum(axis=0)
    )
    return update._replace(
        variances=update.variances ** np.where(is_normal, 1, MASS_MATRIX.rough_power)
    )


def worthwhile(update: LowRankUpdate, step_cost: float) -> LowRankUpdate:
    """Keep the leading directions that save more leapfrog steps than they add to the cost of each.

    A trajectory must cross the widest direction, in steps that keep the energy error, a sum of
    fourth powers of frequencies, in bounds. A direction costs as much as it has entries.
    """
    rank, size = update.directions.shape
    costs = []
    for kept in range(rank + 1):
        rest = update.variances[kept:]
        steps = np.sqrt(rest.max(initial=1)) * (size - len(rest) + np.sum(rest**-2.0)) ** 0.25
        costs.append(steps * (step_cost + kept * size))
    best = int(np.argmin(costs))
    return LowRankUpdate(update.directions[:best], update.variances[:best])


def _leading_directions(rows: np.ndarray, count: int) -> np.ndarray:
    """Find orthonormal rows that span the `count` first principal components."""
    if len(rows) >= rows.shape[1]:
        return np.linalg.eigh(rows.T @ rows)[1][:, -count:].T
    return np.linalg.qr(rows.T @ np.linalg.eigh(rows @ rows.T)[1][:, -count:])[0].T


def _power(matrix: AnyArray, power: float, xp: Namespace) -> AnyArray:
    values, vectors = xp.linalg.eigh(matrix)
    return (vectors * xp.maximum(values, values[-1] * 1e-15) ** power) @ vectors.T
