"""The conditional Gaussian approximation of the effects, and the effects whitened by it."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leapjet.inference.effects.assembly import Assembled, Pattern
from leapjet.inference.effects.factors import Factorise, Precisions, Root, Sparse, with_data
from leapjet.inference.effects.parameters import Anchors


class Effects(NamedTuple):
    """This is a model as the block update sees it. Its functions give NaN where a check fails."""

    entries: np.ndarray
    """These are the places of the effects in a position."""
    hyperparameters: np.ndarray
    """And these are the other places."""
    rows: Pattern
    partners: np.ndarray
    in_model: Pattern
    precisions: Precisions
    approximation: Callable[[np.ndarray, Anchors], tuple[Assembled, np.ndarray, np.ndarray]]
    """This also gives the values that `in_model` lists, and its log Jacobian."""
    density: Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray]]
    """This gives the log density at hyperparameters and rows, and its gradient in the rows."""
    coordinates: Callable[[np.ndarray], np.ndarray]
    """This gives what the patterns multiply, at a position of the model."""

    def rows_at(self, position: np.ndarray) -> np.ndarray:
        """Compute the rows at a position of the model."""
        anywhere = Anchors(*np.ones((2, len(self.partners))))
        parts, *_ = self.approximation(position[self.hyperparameters], anywhere)
        return with_data(self.rows.ones, parts.entries) @ self.coordinates(position) + parts.offset


class Point(NamedTuple):
    """These are effects, which are `u` from their approximation's mean in its own units."""

    u: np.ndarray
    x: np.ndarray
    logp: float
    slopes: np.ndarray


class Conditional:
    """The approximation at some hyperparameters. It raises a `LinAlgError` if it has no root."""

    def __init__(
        self, effects: Effects, anchors: Anchors, theta: np.ndarray, factorise: Factorise
    ) -> None:
        self._effects, self.theta, self.factorise = effects, theta, factorise
        parts, self._listed, log_jacobian = effects.approximation(theta, anchors)
        if not np.isfinite(parts.shift.sum() + log_jacobian):
            raise np.linalg.LinAlgError
        self._matrix, self._offset = with_data(effects.rows.ones, parts.entries), parts.offset
        self._transposed = with_data(effects.rows.transposed, parts.entries)
        self.root: Root = factorise(parts.light, parts.heavy)
        self._mean = self.root.solve(parts.shift)
        self.log_jacobian = float(log_jacobian) - self.root.log_determinant
        """This is that of the model's effects in `u`."""

    def rows(self, x: np.ndarray) -> np.ndarray:
        """Compute the rows."""
        return self._matrix @ x + self._offset

    def at(self, u: np.ndarray) -> Point:
        """Evaluate the density at `u`."""
        return self._point(u, self._mean + self.root.colour(u))

    def of(self, position: np.ndarray) -> Point:
        """Evaluate the density at a position of the model, which has these hyperparameters."""
        x = self._effects.coordinates(position)
        return self._point(self.root.whiten(x - self._mean), x)

    def gradient(self, point: Point) -> np.ndarray:
        """Give the gradient in `u`."""
        return self.root.pull(self._transposed @ point.slopes)

    def position(self, point: Point) -> np.ndarray:
        """Give the position in the model's own coordinates."""
        effects, (matrix, offset) = self._effects, self._in_model
        position = np.empty(len(point.x) + len(self.theta))
        position[effects.hyperparameters] = self.theta
        position[effects.entries] = matrix @ point.x + offset
        return position

    @cached_property
    def _in_model(self) -> tuple[Sparse, np.ndarray]:
        pattern = self._effects.in_model
        count = pattern.ones.nnz
        sums = np.bincount(pattern.places, self._listed, count + pattern.ones.shape[0])
        return with_data(pattern.ones, sums[:count]), sums[count:]

    def _point(self, u: np.ndarray, x: np.ndarray) -> Point:
        logp, slopes = self._effects.density(self.theta, self.rows(x))
        return Point(u, x, logp if logp < np.inf else -np.inf, slopes)
