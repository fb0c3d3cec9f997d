"""The mass matrix, as a change of coordinates in which the posterior is nearly a standard normal.

The inverse mass matrix is `A A'`, with the factor `A = diag(scale) (I + U' diag(stretch) U)` for
orthonormal rows `U`. Momenta live in the whitened coordinates, where their covariance is the
identity. A momentum `p` thus moves the position at the velocity `A p`, and feels the force `A' g`
from a gradient `g`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from leapjet.inference.arrays import AnyArray, by_platform

# A GPU fuses sums with the work around them, where a product of matrices is a call to a library.
# But each chain's sums read the directions anew, which pays only while they stay in its cache.
MOST_SUMMED_ENTRIES = 2**20


class InverseMassMatrix(NamedTuple):
    """The factors of an inverse mass matrix: a diagonal, and an update of low rank."""

    scale: AnyArray
    """The square root of the diagonal, of shape (size,)."""
    directions: AnyArray
    """The rows `U` as (blocks, width, size), padded with zeros so that no rank compiles anew."""
    stretch: AnyArray
    """For each direction, its standard deviation less 1, as (blocks, width)."""
    used_blocks: AnyArray


def velocity(matrix: InverseMassMatrix, momentum: Array) -> Array:
    """Compute the rate at which a whitened momentum changes the position."""
    return matrix.scale * _stretched(matrix, momentum)


def whiten_gradient(matrix: InverseMassMatrix, gradient: Array) -> Array:
    """Compute the rate at which a gradient changes the whitened momentum."""
    return _stretched(matrix, matrix.scale * gradient)


def _stretched(matrix: InverseMassMatrix, vector: Array) -> Array:
    def add_block(block: Array | int, result: Array) -> Array:
        directions, stretch = (
            lax.dynamic_index_in_dim(part, block, keepdims=False, allow_negative_indices=False)
            for part in (matrix.directions, matrix.stretch)
        )
        on_gpu = _by_sums if directions.size <= MOST_SUMMED_ENTRIES else _by_products
        operands = directions, stretch, vector
        return result + by_platform(*operands, cpu=_by_products, other=on_gpu)

    blocks = len(matrix.directions)
    if blocks <= 1:
        return add_block(0, vector) if blocks else vector
    return lax.fori_loop(0, matrix.used_blocks, add_block, vector)


def _by_products(directions: Array, stretch: Array, vector: Array) -> Array:
    along = jnp.dot(directions, vector, precision=lax.Precision.HIGHEST)
    return jnp.dot(stretch * along, directions, precision=lax.Precision.HIGHEST)


def _by_sums(directions: Array, stretch: Array, vector: Array) -> Array:
    along = (directions * vector).sum(axis=1)
    return ((stretch * along)[:, None] * directions).sum(axis=0)
