"""Decide whether proposals from a normal approximation cover the posterior, tails included.

A chain that jumps stays at a point of weight `w` for about `w / mean(w)` draws, and comes there
that much less often. So it can miss a region of high weight and still show a good R-hat. The
proposals' own weights cannot reveal a region that they never reach, and neither can a Pareto shape
fitted to them. These checks go and look.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp

from leapjet.inference.draws import Draws
from leapjet.inference.normal import Normal, draw_proposals, draw_wide, log_proposal, log_wide

TRIAL_DRAWS = 156
LEAST_ACCEPTANCE = 0.7
# A point is poorly covered if its weight is this many times the mean,
HIGH_WEIGHT = 10
# and such points may hold this share of the mass, and of any one coordinate's variance.
MOST_UNCOVERED = 0.01
# No draw of NUTS may have a weight this many times their median.
HIGHEST_WEIGHT = 30
# The distances, in standard deviations, at which each coordinate's tails are probed.
DISTANCES = np.array([2, 3, 4, 5.5, 7, 8.5, 10, 13, 18, 30])

type LogDensities = Callable[[np.ndarray], np.ndarray]


@np.errstate(all="ignore")
def covers(normal: Normal, log_densities: LogDensities, generator: np.random.Generator) -> bool:
    """Tell whether most proposals are accepted, and the tails hold nothing that they lack."""
    size = len(normal.mean)
    trial = normal.positions(draw_proposals(generator, TRIAL_DRAWS, size))
    weights = normal.log_weights(trial, log_densities(trial))
    log_mean = logsumexp(weights) - np.log(TRIAL_DRAWS)
    relative = np.exp(weights - log_mean)
    if not np.minimum.outer(relative, relative).mean() >= LEAST_ACCEPTANCE:
        return False
    wide = draw_wide(generator, TRIAL_DRAWS, size)
    logp = log_densities(normal.positions(wide))
    is_high = normal.log_weights(normal.positions(wide), logp) - log_mean > np.log(HIGH_WEIGHT)
    mass = np.exp(logp - log_mean - log_wide(wide))[is_high].sum() / TRIAL_DRAWS
    return bool(
        mass < MOST_UNCOVERED and _uncovered_variance(normal, log_densities) < MOST_UNCOVERED
    )


def covers_draws(normal: Normal, draws: Draws) -> bool:
    """Tell whether a window of NUTS has kept to where the proposals go, and has not diverged."""
    draws = draws.between(draws.length // 4, draws.length)
    weights = normal.log_weights(np.concatenate(draws.position), np.ravel(draws.stats.lp))
    is_even = weights.max() - np.median(weights) < np.log(HIGHEST_WEIGHT)
    return bool(is_even and not draws.stats.diverging.any())


def _uncovered_variance(normal: Normal, log_densities: LogDensities) -> float:
    """Integrate `z²` over the poorly covered part of each coordinate's line, and take the largest.

    Along its line a coordinate is `z` standard deviations out, and the others are at their means
    given that. For a normal posterior the density there is the marginal one.
    """
    lines = normal.factor / normal.deviations[:, None]
    z = np.stack([DISTANCES, -DISTANCES])
    probes = (z[..., None, None] * lines).reshape(-1, len(lines))
    logp = log_densities(normal.positions(np.vstack([np.zeros(len(lines)), probes])))
    falls = (logp[0] - logp[1:]).reshape(*z.shape, len(lines))
    # The proposals' density is taken where the other coordinates are a typical distance out.
    typical = np.ones((len(DISTANCES), len(lines)))
    typical[:, 0] = DISTANCES
    normal_there = -0.5 * (len(lines) * np.log(2 * np.pi) + len(lines) - 1) - falls
    is_high = normal_there - log_proposal(typical)[:, None] > np.log(HIGH_WEIGHT)
    density = np.where(is_high, np.exp(-falls), 0) / np.sqrt(2 * np.pi)
    return float(np.einsum("j,ijk->k", DISTANCES**2 * np.gradient(DISTANCES), density).max())
