"""The hyperparameters are proposed from a mixture of normals, each with a Student t for tails."""

from typing import NamedTuple, Self

import numpy as np

from leapjet.inference.normal import Normal, draw_proposals, log_proposal
from leapjet.options.block_update import BLOCK_LEARNING


class Mixture(NamedTuple):
    """The first axis of each array runs over the components."""

    shares: np.ndarray
    means: np.ndarray
    factors: np.ndarray
    """These are lower triangular roots of the covariances."""

    @classmethod
    def of(cls, normal: Normal) -> Self:
        """Make a mixture of one component."""
        return cls(np.ones(1), normal.mean[None], normal.factor[None])

    def beside(self, normal: Normal) -> Self:
        """Add a component, with an equal share."""
        count = len(self.shares)
        pairs = zip(self, self.of(normal), strict=True)
        _, means, factors = (np.concatenate(pair) for pair in pairs)
        return type(self)(np.append(self.shares * count, 1) / (count + 1), means, factors)

    def draw(self, generator: np.random.Generator) -> np.ndarray:
        """Draw one point."""
        component = np.searchsorted(self.shares.cumsum()[:-1], generator.random())
        (whitened,) = draw_proposals(generator, 1, self.means.shape[1])
        return self.means[component] + self.factors[component] @ whitened

    def whitened(self, points: np.ndarray) -> np.ndarray:
        """Express rows of points in the units of each component, as (point, component, entry)."""
        return np.linalg.solve(self.factors, (points[:, None] - self.means)[..., None])[..., 0]

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Evaluate rows of points."""
        return np.logaddexp.reduce(self._log_parts(points), axis=1)

    def refitted(self, points: np.ndarray, weights: np.ndarray) -> Self:
        """Take a step of EM on weighted points (Cappé, Douc, Guillin, Marin and Robert 2008)."""
        owned = np.exp(self._log_parts(points) - self.log_density(points)[:, None]).T * weights
        shares = np.maximum(owned.sum(axis=1) / weights.sum(), BLOCK_LEARNING.least_share)
        means, factors, prior = [], [], BLOCK_LEARNING.prior_draws * points.shape[1]
        for own, mean, factor in zip(owned + 1e-300, self.means, self.factors, strict=True):
            own /= own.sum()
            trust = 1 / (1 + prior * own @ own)
            means.append(trust * own @ points + (1 - trust) * mean)
            spread = (points - means[-1]).T * own @ (points - means[-1])
            factors.append(np.linalg.cholesky(trust * spread + (1 - trust) * factor @ factor.T))
        return type(self)(shares / shares.sum(), np.array(means), np.array(factors))

    def _log_parts(self, points: np.ndarray) -> np.ndarray:
        volumes = np.log(self.factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
        return np.log(self.shares) - volumes + log_proposal(self.whitened(points))
