"""Laplace's approximation of the posterior of the hyperparameters, with the effects summed out."""

import numpy as np

from leapjet.inference.effects.conditional import Conditional, Effects
from leapjet.inference.effects.parameters import Anchors
from leapjet.inference.normal import Normal
from leapjet.inference.optimizer import Limits, maximize_directly
from leapjet.options.block_update import BLOCK_LEARNING

CLIMB = Limits(steps=60, rise=0.02)


class Marginal:
    """An instance gives Laplace's approximation of the log density of the hyperparameters."""

    def __init__(self, effects: Effects, position: np.ndarray) -> None:
        self._effects, self._factorise = effects, effects.precisions.factoriser()
        rows = effects.rows_at(position)
        self.anchors = Anchors(rows, 1e-4 * (1 + np.abs(rows)))
        self._zero = np.zeros(len(effects.entries))

    def given(self, theta: np.ndarray) -> Conditional:
        """Approximate the effects. That holds until the next call."""
        return Conditional(self._effects, self.anchors, theta, self._factorise)

    def __call__(self, theta: np.ndarray) -> float:
        """Give the log density, or NaN where the precision cannot be factorised."""
        try:
            there = self.given(theta)
        except np.linalg.LinAlgError:
            is_possible = np.isfinite(self._effects.density(theta, self.anchors.centres)[0])
            return np.nan if is_possible else -np.inf
        return there.at(self._zero).logp + there.log_jacobian

    def move_anchors(self, theta: np.ndarray, generator: np.random.Generator) -> None:
        """Put each anchor at its row's mean, with its spread as the width, by Newton's method."""
        for _ in range(BLOCK_LEARNING.anchor_rounds):
            there = self.given(theta)
            centres = there.rows(there.at(self._zero).x)
            noise = generator.standard_normal((BLOCK_LEARNING.anchor_draws, len(self._zero)))
            squares = [(there.rows(there.at(u).x) - centres) ** 2 for u in noise]
            widths = np.sqrt(np.mean(squares, axis=0)) + 1e-8 * (1 + np.abs(centres))
            self.anchors = Anchors(centres, widths)

    def mode(self, theta: np.ndarray) -> np.ndarray:
        """Climb from a start."""

        def with_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, steps = self(x), BLOCK_LEARNING.difference * np.eye(len(x))
            return value, np.array([self(x + h) - self(x - h) for h in steps]) / (
                2 * BLOCK_LEARNING.difference
            )

        if not np.isfinite(np.append(*with_gradient(theta))).all():
            raise np.linalg.LinAlgError
        return maximize_directly(with_gradient, theta, CLIMB).point.position

    def normal(self, mode: np.ndarray) -> Normal:
        """Measure the curvature at a mode, the second time over a standard deviation."""
        factor, top = 10 * BLOCK_LEARNING.difference * np.eye(len(mode)), self(mode)

        def fall(step: np.ndarray) -> float:
            return 2 * top - self(mode + step) - self(mode - step)

        for _ in range(2):
            axes = factor.T
            hessian = np.diag([fall(axis) for axis in axes])
            for i, j in zip(*np.tril_indices(len(mode), -1), strict=True):
                both = 2 * fall((axes[i] + axes[j]) / np.sqrt(2))
                hessian[i, j] = hessian[j, i] = (both - hessian[i, i] - hessian[j, j]) / 2
            if not np.isfinite(hessian).all():
                raise np.linalg.LinAlgError
            factor = np.linalg.cholesky(factor @ np.linalg.solve(hessian, axes))
        return Normal(mode, factor)
