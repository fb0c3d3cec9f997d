"""Coordinates for the Cholesky factor of a covariance that part its scales from its correlations.

PyMC samples the factor's entries, the diagonal ones as logarithms. All of a row shrinks with that
row's standard deviation, which makes a funnel. The coordinates here are the log of each row's norm,
and `asinh(L[i, j] / L[i, i])` off the diagonal. For two rows that is Fisher's z of the correlation.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class CholeskyMap(NamedTuple):
    """The map of a factor whose rows are packed into `size` entries. It has no site."""

    size: int

    def forward(self, a: Array, b: Array, coordinate: Array) -> tuple[Array, Array]:
        """Give the value at a coordinate, and the log Jacobian."""
        ratios = jnp.sinh(jnp.where(self._is_diagonal, 0, coordinate))
        log_diagonal = self._of_row(coordinate) - self._log_stretch(ratios)
        value = jnp.where(self._is_diagonal, log_diagonal, ratios * jnp.exp(log_diagonal))
        return value, self._log_jacobian(ratios, log_diagonal)

    def inverse(self, a: Array, b: Array, value: Array) -> tuple[Array, Array, Array]:
        """Give zeros for `x`, the coordinate at a value, and the log Jacobian there."""
        log_diagonal = self._of_row(value)
        ratios = jnp.where(self._is_diagonal, 0, value * jnp.exp(-log_diagonal))
        log_norm = log_diagonal + self._log_stretch(ratios)
        coordinate = jnp.where(self._is_diagonal, log_norm, jnp.arcsinh(ratios))
        return jnp.zeros_like(value), coordinate, self._log_jacobian(ratios, log_diagonal)

    def slope(self, in_value: Array) -> Array:
        """Give zeros, since there is nothing to learn."""
        return jnp.zeros_like(in_value)

    @property
    def _indices(self) -> tuple[np.ndarray, ...]:
        return np.tril_indices(math.isqrt(2 * self.size))

    @property
    def _is_diagonal(self) -> np.ndarray:
        return np.equal(*self._indices)

    def _of_row(self, packed: Array) -> Array:
        """Give each entry the diagonal one of its row."""
        return packed[np.flatnonzero(self._is_diagonal)[self._indices[0]].astype(np.int32)]

    def _log_stretch(self, ratios: Array) -> Array:
        """Give each entry the log of its row's norm over its row's diagonal entry."""
        rows = self._indices[0].astype(np.int32)
        return jnp.log1p(jnp.zeros(rows[-1] + 1, ratios.dtype).at[rows].add(ratios**2))[rows] / 2

    def _log_jacobian(self, ratios: Array, log_diagonal: Array) -> Array:
        return jnp.where(self._is_diagonal, 0, log_diagonal + jnp.log1p(ratios**2) / 2).sum()
