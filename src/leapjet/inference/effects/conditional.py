"""The normal approximation of the effects, given the hyperparameters.

The density reads the effects `x` through rows `r = B x + c`. In each row it is replaced by the
parabola whose slopes are its own on either side of a fixed *site*. That is exact for the rows of a
normal prior or likelihood, wherever their sites are.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse

from leapjet.inference.effects.factors import Factorise, Precisions, Root, Sparse, with_data
from leapjet.inference.effects.parameters import Sites


class Pattern:
    """An instance turns listed values into a sparse matrix. Those of column -1 are an offset."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> None:
        height, width = shape
        is_offset = columns < 0
        used = np.unique((rows * width + columns)[~is_offset])
        self._count = len(used)
        places = np.searchsorted(used, rows * width + columns)
        self._places = np.where(is_offset, self._count + rows, places)
        starts = np.searchsorted(used, np.arange(height + 1) * width)
        self.ones = scipy.sparse.csr_array((np.ones(len(used)), used % width, starts), shape)
        self._transposed = self.ones.T

    def filled(self, values: np.ndarray) -> tuple[Sparse, Sparse, np.ndarray]:
        """Give the matrix, its transpose and the offset."""
        sums = np.bincount(self._places, values, self._count + self.ones.shape[0])
        data, offset = sums[: self._count], sums[self._count :]
        return with_data(self.ones, data), with_data(self._transposed, data), offset


class Effects(NamedTuple):
    """This is a model as the block update sees it."""

    entries: np.ndarray
    """These are the places of the effects in a position."""
    hyperparameters: np.ndarray
    """And these are the other places."""
    rows: Pattern
    in_model: Pattern
    precisions: Precisions
    values: Callable[[np.ndarray], tuple[np.ndarray, ...]]
    """This gives the values of both patterns, and the log Jacobian of the second."""
    density: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, ...]]
    """This gives the log density at hyperparameters and rows, and its gradient in the rows."""
    coordinates: Callable[[np.ndarray], np.ndarray]
    """This gives what the patterns multiply, at a position of the model."""


class Point(NamedTuple):
    """These are effects, which are `u` from their approximation's mean in its own units."""

    u: np.ndarray
    x: np.ndarray
    logp: float
    slopes: np.ndarray


class Conditional:
    """The approximation at some hyperparameters. It raises a `LinAlgError` if it has no root."""

    def __init__(
        self, effects: Effects, sites: Sites, theta: np.ndarray, factorise: Factorise
    ) -> None:
        self._effects, self.theta, self.factorise = effects, theta, factorise
        values, self._in_model, log_jacobian = effects.values(theta)
        self._matrix, self._transposed, self._offset = effects.rows.filled(values)
        low, high = (effects.density(theta, sites.centres + s * sites.widths)[1] for s in (-1, 1))
        weights = np.maximum((low - high) / (2 * sites.widths), 0)
        shift = self._transposed @ ((low + high) / 2 + weights * (sites.centres - self._offset))
        if not np.isfinite(shift).all():
            raise np.linalg.LinAlgError
        self.root: Root = factorise(self._matrix.data, weights)
        self._mean = self.root.solve(shift)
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
        effects = self._effects
        matrix, _, offset = effects.in_model.filled(self._in_model)
        position = np.empty(len(point.x) + len(self.theta))
        position[effects.hyperparameters] = self.theta
        position[effects.entries] = matrix @ point.x + offset
        return position

    def _point(self, u: np.ndarray, x: np.ndarray) -> Point:
        logp, slopes = self._effects.density(self.theta, self.rows(x))
        return Point(u, x, float(logp) if logp < np.inf else -np.inf, slopes)
