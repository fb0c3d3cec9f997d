"""Move every particle by one transition of Hamiltonian Monte Carlo, tuned from the population."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from leapjet.inference.smc.trajectory import Particles
from leapjet.options.smc import MOVES

type Integrator = Callable[
    [float, np.ndarray, int, Particles, np.ndarray, np.ndarray], tuple[Particles, np.ndarray]
]
"""`trajectory.integrate` for many particles. It gives them and their momenta at the end."""


class Tuning(NamedTuple):
    """The length of a step and of a trajectory, in the coordinates that the metric whitens."""

    step_size: float = 0.5
    duration: float = MOVES.quarter_turn


class Move(NamedTuple):
    """The particles after a transition, and what it has shown."""

    particles: Particles
    tuning: Tuning
    accept_rate: float
    steps: int


def halves(count: int) -> tuple[slice, slice]:
    """Split a population. Resampling keeps its order, so relatives stay in one half."""
    return slice(0, count // 2), slice(count // 2, count)


def _is_dense(count: int, size: int) -> bool:
    return count // 2 >= MOVES.particles_for_correlations * size


def evaluated(integrate: Integrator, positions: np.ndarray, count: int) -> Particles:
    """Place particles by a step of length zero, in the program that is to move `count` of them."""
    rows, size = positions.shape
    factor = np.zeros((size, size) if _is_dense(count, size) else size)
    zeros, scalars = np.zeros_like(positions), np.zeros(rows)
    blank = Particles(positions, scalars, scalars, zeros, zeros)
    return integrate(0, factor, 1, blank, zeros, scalars)[0]


def metrics(particles: Particles, log_weights: np.ndarray, beta: float) -> list[np.ndarray]:
    """Estimate a metric's factor for each half of the population, from the other half.

    A particle that had shaped its own metric would not keep its distribution, which biases the
    evidence.
    """
    dense = _is_dense(*particles.position.shape)
    return [
        _factor(particles.rows(other), log_weights[other], beta, dense)
        for other in reversed(halves(len(log_weights)))
    ]


def _factor(particles: Particles, log_weights: np.ndarray, beta: float, dense: bool) -> np.ndarray:
    """Take the covariance of the gradients as the precision.

    It measures the width of the modes, where that of the positions measures their distance.
    """
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    deviations = np.abs(particles.position - weights @ particles.position)
    scales = np.maximum(math.sqrt(math.pi / 2) * (weights @ deviations), np.finfo("f4").tiny)
    gradients = np.clip(particles.gradient(beta) * scales, -1e100, 1e100)
    # The steepest tenth is scaled down, or one particle in a funnel's neck would set the metric.
    sizes = np.sqrt(np.square(gradients).sum(axis=1))
    limit = np.quantile(sizes, 0.9)
    gradients *= (np.sqrt(weights) * np.where(sizes > limit, limit / sizes, 1))[:, None]
    # Where the density is flat, the spread of the positions is all that there is to go by.
    squares = np.square(gradients).sum(axis=0)
    added = np.maximum(1 - squares, 0.1 / len(scales) + 1e-12 * squares)
    if not dense:
        return scales / np.sqrt(squares + added)
    lower = np.linalg.cholesky(gradients.T @ gradients + np.diag(added))
    return scales[:, None] * scipy.linalg.solve_triangular(lower, np.eye(len(scales)), lower=True).T


def move(
    integrate: Integrator,
    particles: Particles,
    weights: np.ndarray,
    beta: float,
    factors: list[np.ndarray],
    tuning: Tuning,
    generator: np.random.Generator,
) -> Move:
    """Make one transition that leaves the tempered density as it is. `weights` sum to 1."""
    count = len(weights)
    steps = min(max(round(tuning.duration / tuning.step_size + 0.3), 1), MOVES.most_steps)
    step_size = min(tuning.step_size, tuning.duration / steps)
    cautious = generator.random(count) < MOVES.cautious_share
    jitter = generator.uniform(0.8, 1.2, count)
    sizes = step_size * np.where(cautious, MOVES.most_caution ** -generator.random(count), jitter)
    momenta = generator.standard_normal(particles.position.shape)
    parts = [
        integrate(beta, factor, steps, particles.rows(own), momenta[own], sizes[own])
        for factor, own in zip(factors, halves(count), strict=True)
    ]
    ends = Particles(*map(np.concatenate, zip(*(end for end, _ in parts), strict=True)))
    final = np.concatenate([momentum for _, momentum in parts])
    gain = ends.prior - particles.prior + beta * (ends.likelihood - particles.likelihood)
    gain += (_dots(momenta, momenta) - _dots(final, final)) / 2
    lost = ~(np.isfinite(gain) & np.isfinite(ends.position.sum(axis=1)))
    chance = np.where(lost, 0, np.exp(np.minimum(gain, 0)))
    rejected = np.flatnonzero(generator.random(count) >= chance)
    for new, old in zip(ends, particles, strict=True):
        new[rejected] = old[rejected]
    final[rejected] = 0

    jumps = ends.position - particles.position
    whitened = np.concatenate(
        [_whitened(factor, jumps[own]) for factor, own in zip(factors, halves(count), strict=True)]
    )
    usual = np.where(cautious, 0, weights)
    tiny = np.finfo(float).tiny
    accept_rate = usual @ chance / (usual @ ~lost + tiny)
    # The elasticity is the slope of the log of the squared jump in the log of the duration.
    growth = usual @ (2 * steps * sizes * _dots(whitened, final))
    elasticity = growth / (usual @ _dots(whitened, whitened) + tiny)
    change = min(
        np.clip(elasticity - MOVES.quarter_turn, -1, 1) / 2, MOVES.most_lost - usual @ lost
    )
    # Steps that are too long, and seldom accepted, say nothing of the duration.
    duration = steps * step_size * math.exp(change if accept_rate > 0.3 else min(change, 0) / 4)
    limit = step_size * math.exp(1.5 * (accept_rate - MOVES.target_accept))
    # A step that the duration has cut short, and that does well, is no reason to lower the limit.
    limit = max(limit, tuning.step_size) if accept_rate > MOVES.target_accept else limit
    return Move(ends, Tuning(limit, duration), float(weights @ chance), steps)


def _whitened(factor: np.ndarray, jumps: np.ndarray) -> np.ndarray:
    return jumps @ np.linalg.inv(factor).T if factor.ndim == 2 else jumps / factor


def _dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second)
