"""Counter-based random numbers: each is a function of a chain's key and of where it is used.

Nothing is carried from one use to the next, so chunks, threads and drivers cannot change a draw.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p
from jax.typing import DTypeLike

from leapjet.inference.arrays import once

# The second word of the counter. Below it lie the points of a trajectory.
_MOMENTUM = np.uint32(2**31)
_DISCRETE = np.uint32(2**31 - 1)


class Choices(NamedTuple):
    """What the point with a given number decides by chance."""

    within: Array
    """Uniform: whether the point becomes its subtree's proposal."""
    between: Array
    """Uniform: if the point completes a subtree, whether the tree takes that proposal."""
    forwards: Array
    """If the point completes a subtree, the direction of the next."""


def _words(key: Array, draw: Array, place: Array) -> tuple[Array, Array]:
    parts = (
        key[0],
        key[1],
        jnp.asarray(draw).astype(np.uint32),
        jnp.asarray(place).astype(np.uint32),
    )
    # JAX's CPU rule fails under a `vmap` that leaves an operand out, so each touches the others.
    zero = (parts[0] | parts[2] | parts[3]) & np.uint32(0)
    return threefry2x32_p.bind(*(part | zero for part in parts))


def _uniform(word: Array, dtype: DTypeLike) -> Array:
    """Make a number strictly between 0 and 1 from all but the word's lowest bit."""
    bits = min(31, np.finfo(dtype).nmant)
    return ((word >> (32 - bits)).astype(np.int32).astype(dtype) + 0.5) * 2.0**-bits


def momentum(key: Array, draw: Array, size: int, dtype: DTypeLike) -> Array:
    """Draw the standard normal momentum with which the trajectory of a draw begins."""
    word, _ = _words(key, draw, _MOMENTUM + jnp.arange(size, dtype=np.uint32))
    return once(math.sqrt(2) * lax.erf_inv(2 * _uniform(word, dtype) - 1))


def choices(key: Array, draw: Array, point: Array, dtype: DTypeLike) -> Choices:
    """Draw the random choices that belong to one point of a trajectory."""
    first, second = _words(key, draw, point)
    return Choices(_uniform(first, dtype), _uniform(second, dtype), (second & 1) == 1)


def discrete_key(key: Array, draw: Array) -> Array:
    """Derive the two words of a key for the update of discrete unknowns after this draw."""
    return jnp.stack(_words(key, draw, jnp.asarray(_DISCRETE)))


def uniforms(key: Array, stream: int, dtype: DTypeLike, shape: tuple[int, ...]) -> Array:
    """Draw an array of uniform numbers from one of the streams of a key."""
    word, _ = _words(key, jnp.asarray(stream), jnp.arange(math.prod(shape), dtype=np.uint32))
    return _uniform(word, dtype).reshape(shape)
