"""These are the parts that the Poisson, binomial and hypergeometric samplers share.

A draw is an integer mode plus an offset, and its probability is taken relative to the mode's.
The usual difference of log factorials would cancel: at 1e9 each is 2e10, and float32 keeps no
digit of the difference.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.numerics.special.numerics import polynomial

# Below this mean, inversion is faster than rejection.
SMALL_MEAN = 10
# A count of mean 10 or less exceeds 46 with a probability below 1e-16.
_TERMS = 46
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)


def invert(u: Array, at_zero: Array, ratio: Callable[[int], Array]) -> Array:
    """Find the quantile `u` of a count of small mean, where `ratio(k)` is `P(k) / P(k - 1)`."""
    term = total = at_zero
    count = jnp.zeros_like(u)
    for k in range(1, _TERMS + 1):
        term = term * ratio(k)
        grown = total + term
        # Rounding may leave the total short of `u`: stop counting where it stops growing.
        count = lax.select((u > total) & (grown > total), lax.full_like(u, k), count)
        total = grown
    return count


def propose_offset(u: Array, v: Array, mean_less_mode: Array, variance: Array) -> Array:
    """Propose an offset from the mode by the ratio of uniforms (Stadlober 1990).

    The caller accepts it where `u**2 <= P(mode + offset) / P(mode)`.
    """
    width = math.sqrt(8 / math.e) * jnp.sqrt(variance + 0.5) + (3 - math.sqrt(12 / math.e))
    return jnp.floor(mean_less_mode + 0.5 + width * (v - 0.5) / u)


@jax.jit
def log_factorial_excess(count: Array, offset: Array) -> Array:
    """Compute `log((count + offset)! / count!) - offset * log(count + 1)`, for whole numbers.

    It is infinite where `count + offset` is negative.
    """
    x = count + 1
    y = x + offset
    log_ratio = jnp.log(y / x)
    # With s = offset / (x + y), log(y / x) = 2 (s + s**3 / 3 + ...) and 2 y s - offset = offset s.
    s = offset / (x + y)
    tail = s**3 * polynomial([2 / k for k in range(3, 17, 2)], s * s)
    near = (offset - 1) * s + (y - 0.5) * tail
    leading = jnp.where(jnp.abs(s) < 0.1, near, (y - 0.5) * log_ratio - offset)
    return jnp.where(y > 0, leading + _stirling_error(y) - _stirling_error(x), np.inf)


def _stirling_error(x: Array) -> Array:
    """Compute `lgamma(x)` less Stirling's formula, to 2e-13, for whole `x` of 1 or more."""
    inverse = 1 / x
    error = inverse * polynomial(_STIRLING, inverse * inverse)
    for k in range(1, 8):
        exact = math.lgamma(k) - (k - 0.5) * math.log(k) + k - 0.5 * math.log(2 * math.pi)
        error = jnp.where(x == k, exact, error)
    return error
