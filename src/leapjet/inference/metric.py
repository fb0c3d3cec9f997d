"""The metric, as a change of coordinates in which the posterior is nearly a standard normal.

A step `p` in those coordinates moves the position by `scale * stretched(p)`, where `stretched`
multiplies the part of `p` along each of some orthonormal directions by `1 + stretch`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Metric(NamedTuple):
    scale: Any
    """(size,)"""
    directions: Any
    """(blocks, width, size), padded with zeros so that a new rank compiles nothing."""
    stretch: Any
    """(blocks, width)"""
    used_blocks: Any


def _stretched(metric: Metric, vector: Array) -> Array:
    def add_block(block: Any, result: Array) -> Array:
        directions, stretch = (
            lax.dynamic_index_in_dim(part, block, keepdims=False, allow_negative_indices=False)
            for part in (metric.directions, metric.stretch)
        )
        along = jnp.dot(directions, vector, precision=lax.Precision.HIGHEST)
        return result + jnp.dot(stretch * along, directions, precision=lax.Precision.HIGHEST)

    blocks = len(metric.directions)
    if blocks <= 1:
        return add_block(0, vector) if blocks else vector
    return lax.fori_loop(0, metric.used_blocks, add_block, vector)


def velocity(metric: Metric, momentum: Array) -> Array:
    return metric.scale * _stretched(metric, momentum)


def force(metric: Metric, gradient: Array) -> Array:
    return _stretched(metric, metric.scale * gradient)
