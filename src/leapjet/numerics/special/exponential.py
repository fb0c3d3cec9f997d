"""Compute the logarithm of a probability's complement from its own logarithm."""

import math

import jax.numpy as jnp
from jax import Array

from leapjet.numerics.special.numerics import elementwise, polynomial

_EXPM1_OVER_X = tuple(1 / math.factorial(k) for k in range(1, 10))


@elementwise
def log1mexp(x: Array) -> Array:
    """Compute log(1 - exp(x)) with one exp and one log, where the usual two branches cost four."""
    near_zero = x > -0.1
    power = jnp.exp(x)
    rest = jnp.where(near_zero, -x * polynomial(_EXPM1_OVER_X, x), 1 - power)
    # What 1 - power lost to rounding: far to the left, this is the whole answer.
    lost = jnp.where(near_zero, 0, (1 - rest) - power)
    return jnp.log(rest) + lost
