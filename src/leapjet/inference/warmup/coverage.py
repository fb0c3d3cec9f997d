"""Decide whether proposals from a normal approximation cover the posterior, tails included.

A chain that jumps stays at a point of weight `w` for about `w / mean(w)` draws, and comes there
that much less often. So it can miss a region of high weight and still show a good R-hat. The
proposals' own weights cannot reveal a region that they never reach, and no search can cover many
dimensions. So there must be a reason for the posterior to be normal, which is that many rows inform
every direction. The other checks go and look for what that reason leaves open.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.special import chdtri, logsumexp

from leapjet.inference.normal import Normal, draw_proposals, draw_wide, log_proposal, log_wide
from leapjet.options.proposals import COVERAGE

# The distances, in standard deviations, at which a line's tails are probed.
DISTANCES = np.array([2, 3, 4, 5.5, 7, 8.5, 10, 13, 18, 30])

type LogDensities = Callable[[np.ndarray], np.ndarray]


class Trial(NamedTuple):
    """Some proposals, and their weights over the mean weight."""

    normal: Normal
    whitened: np.ndarray
    weights: np.ndarray
    log_mean: float

    @classmethod
    @np.errstate(all="ignore")
    def made(
        cls, normal: Normal, log_densities: LogDensities, generator: np.random.Generator
    ) -> Self:
        """Draw the proposals, and evaluate the posterior there."""
        whitened = draw_proposals(generator, COVERAGE.trial_draws, len(normal.mean))
        positions = normal.positions(whitened)
        weights = normal.log_weights(positions, log_densities(positions))
        log_mean = logsumexp(weights) - np.log(COVERAGE.trial_draws)
        return cls(normal, whitened, np.exp(weights - log_mean), log_mean)

    @property
    def acceptance(self) -> float:
        """The share of the proposals that a chain would accept."""
        return float(np.minimum.outer(self.weights, self.weights).mean())

    @np.errstate(all="ignore")
    def weights_at(self, positions: np.ndarray, logp: np.ndarray) -> np.ndarray:
        """Give the weights of other positions, on the same scale."""
        return np.exp(self.normal.log_weights(positions, logp) - self.log_mean)

    def tail_time(self, positions: np.ndarray, logp: np.ndarray) -> float:
        """Estimate how many jumps make an effective draw of the slowest coordinate's tails.

        A chain that leaves a point with the probability `a` counts it `2 / a - 1` times too often.
        That is averaged over each tail, from the proposals and from these draws of the posterior.
        """
        weights = np.concatenate([self.weights, self.weights_at(positions, logp)])
        points = np.vstack([self.normal.positions(self.whitened), positions])[weights > 0]
        weights = weights[weights > 0]
        times = 2 / np.minimum(self.weights / weights[:, None], 1).mean(axis=1) - 1
        # Each point stands for this much of the posterior, as it may have come from either source.
        masses = weights / (COVERAGE.trial_draws + len(positions) * weights)
        order = np.hstack([np.argsort(points, axis=0), np.argsort(-points, axis=0)])
        inside = masses[order] * (
            masses[order].cumsum(axis=0) - masses[order] < COVERAGE.tail * masses.sum()
        )
        return float(((inside * times[order]).sum(axis=0) / inside.sum(axis=0)).max())


def has_arrived(normal: Normal, positions: np.ndarray) -> bool:
    """Tell whether every chain's draws, given as (chain, draw, coordinate), lie in the normal."""
    squares = [(normal.whitened(own) ** 2).sum(axis=1) for own in positions]
    return bool(np.median(squares, axis=1).max() < chdtri(len(normal.mean), COVERAGE.outside))


def is_informed_by_rows(normal: Normal, part_gradients: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Tell whether each random part of the rows has its share of the curvature, in every direction.

    That fails where the prior matters, and where a few rows hold what is known of some contrast.
    """
    gradients = part_gradients(np.vstack([normal.mean, normal.mean + normal.factor.T]))
    # In whitened coordinates the posterior's own Hessian is minus the identity.
    curvatures = ((gradients[:1] - gradients[1:]) @ normal.factor).swapaxes(0, 1)
    if not np.isfinite(curvatures).all():
        return False
    ratios = len(curvatures) * np.linalg.eigvalsh((curvatures + curvatures.swapaxes(1, 2)) / 2)
    return bool(
        ratios.min() > 1 / COVERAGE.largest_curvature_ratio
        and ratios.max() < COVERAGE.largest_curvature_ratio
    )


@np.errstate(all="ignore")
def covers_tails(
    trial: Trial, suspects: np.ndarray, log_densities: LogDensities, generator: np.random.Generator
) -> bool:
    """Tell whether the tails hold nothing that the proposals lack.

    `suspects` are whitened directions of length 1, in which the posterior may be wider.
    """
    normal = trial.normal
    wide = draw_wide(generator, COVERAGE.trial_draws, len(normal.mean))
    logp = log_densities(normal.positions(wide))
    is_high = trial.weights_at(normal.positions(wide), logp) > COVERAGE.high_weight
    mass = np.exp(logp - trial.log_mean - log_wide(wide))[is_high].sum() / COVERAGE.trial_draws
    if not mass < COVERAGE.most_uncovered:
        return False
    lines = _lines(normal, suspects, log_densities)
    return _uncovered_variance(normal, lines, log_densities) < COVERAGE.most_uncovered


def _lines(normal: Normal, suspects: np.ndarray, log_densities: LogDensities) -> np.ndarray:
    """Choose the whitened directions to probe.

    Along a coordinate's own line the others are at their means given it. Along its axis they stay
    where they are. The axes, the eigenvectors of the correlation and the suspects are screened.
    """
    own = normal.factor / normal.deviations[:, None]
    others = np.vstack([np.linalg.inv(own).T, np.linalg.svd(own)[2], suspects])
    others /= np.linalg.norm(others, axis=1, keepdims=True)
    logp = log_densities(
        normal.positions(COVERAGE.screening_distance * np.vstack([others, -others]))
    )
    highest = np.fmax(*np.split(logp, 2))
    return np.vstack([own, others[np.argsort(-highest)[: COVERAGE.screened_lines]]])


def _uncovered_variance(normal: Normal, lines: np.ndarray, log_densities: LogDensities) -> float:
    """Integrate `z²` over the poorly covered part of each line, and take the largest.

    For a normal posterior, the density `z` standard deviations along a line is the marginal one.
    """
    size = len(normal.mean)
    z = np.stack([DISTANCES, -DISTANCES])
    probes = (z[..., None, None] * lines).reshape(-1, size)
    logp = log_densities(normal.positions(np.vstack([np.zeros(size), probes])))
    falls = (logp[0] - logp[1:]).reshape(*z.shape, len(lines))
    # The proposals' density is taken where the other coordinates are a typical distance out.
    typical = np.ones((len(DISTANCES), size))
    typical[:, 0] = DISTANCES
    normal_there = -0.5 * (size * np.log(2 * np.pi) + size - 1) - falls
    is_high = normal_there - log_proposal(typical)[:, None] > np.log(COVERAGE.high_weight)
    density = np.where(is_high, np.exp(-falls), 0) / np.sqrt(2 * np.pi)
    return float(np.einsum("j,ijk->k", DISTANCES**2 * np.gradient(DISTANCES), density).max())
