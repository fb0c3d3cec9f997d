"""A normal approximation of the posterior, and the distribution of proposals that it gives."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import gammaln

from leapjet.options.proposals import PROPOSALS


class Normal(NamedTuple):
    """A normal distribution with the covariance `factor @ factor.T`, in the model's coordinates."""

    mean: np.ndarray
    factor: np.ndarray
    """It is lower triangular."""

    @property
    def deviations(self) -> np.ndarray:
        """The standard deviation of each coordinate."""
        return np.linalg.norm(self.factor, axis=1)

    def whitened(self, positions: np.ndarray) -> np.ndarray:
        """Map rows of positions to where this distribution is a standard normal."""
        return solve_triangular(self.factor, (positions - self.mean).T, lower=True).T

    def positions(self, whitened: np.ndarray) -> np.ndarray:
        """Undo `whitened`."""
        return self.mean + whitened @ self.factor.T

    def log_weights(self, positions: np.ndarray, logp: np.ndarray) -> np.ndarray:
        """Compute the log of the target's density over the proposals', but for a constant."""
        return np.where(logp < np.inf, logp, -np.inf) - log_proposal(self.whitened(positions))


def draw_wide(generator: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Draw whitened rows from the Student t."""
    spread = np.sqrt(
        PROPOSALS.wide_degrees / generator.chisquare(PROPOSALS.wide_degrees, (count, 1))
    )
    return spread * generator.standard_normal((count, size))


def draw_proposals(generator: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Draw whitened proposals."""
    is_wide = generator.random((count, 1)) < _wide_share(size)
    narrow = generator.standard_normal((count, size))
    return np.where(is_wide, draw_wide(generator, count, size), narrow)


def log_wide(whitened: np.ndarray) -> np.ndarray:
    """Compute the log density of `draw_wide`."""
    size, squares = whitened.shape[-1], (whitened**2).sum(axis=-1)
    power = (PROPOSALS.wide_degrees + size) / 2
    constant = (
        gammaln(power)
        - gammaln(PROPOSALS.wide_degrees / 2)
        - size / 2 * np.log(PROPOSALS.wide_degrees * np.pi)
    )
    return constant - power * np.log1p(squares / PROPOSALS.wide_degrees)


def log_proposal(whitened: np.ndarray) -> np.ndarray:
    """Compute the log density of `draw_proposals`."""
    narrow = -0.5 * (whitened**2 + np.log(2 * np.pi)).sum(axis=-1)
    share = _wide_share(whitened.shape[-1])
    return np.logaddexp(np.log1p(-share) + narrow, np.log(share) + log_wide(whitened))


def _wide_share(size: int) -> float:
    """The more dimensions there are, the more of a t's draws miss a posterior that is normal."""
    return min(2 / size, 0.5)
