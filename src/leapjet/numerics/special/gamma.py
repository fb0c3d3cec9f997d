"""Compute the gamma function, its logarithm and the derivatives of that."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.numerics.special.numerics import (
    elementwise,
    first_of,
    is_integer,
    parity,
    polynomial,
    reduced_sinpi,
)

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

# From here on, asymptotic series in these Bernoulli numbers (B2, B4, ...) are exact to rounding.
_LARGE = 8
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_STIRLING = tuple(b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI[:7], 1))
_DIGAMMA = tuple(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))

# log gamma(1 + t) / (t (t - 1)) on [0, 7], as a ratio of polynomials.
_LOG_GAMMA_TOP = (
    0.5772156649015313,
    1.564194529051656,
    1.611949746745918,
    0.7959707022738302,
    0.19594866475145462,
    0.022909946485915926,
    0.0011055874304900463,
    1.5747163738480203e-05,
    1.3067526445514432e-08,
)
_LOG_GAMMA_BOTTOM = (
    1.0,
    3.134783076066585,
    3.85527534271664,
    2.3723820672418774,
    0.7748527536739037,
    0.13215975406541444,
    0.010893845059926318,
    0.0003671511837144732,
    3.401664645190413e-06,
)


def log_factorial(t: Array) -> Array:
    """Compute log gamma(1 + t) for 0 <= t <= 7, with relative accuracy at both of its zeros."""
    return t * (t - 1) * polynomial(_LOG_GAMMA_TOP, t) / polynomial(_LOG_GAMMA_BOTTOM, t)


def _log_gamma_small(x: Array, log_x: Array) -> Array:
    return log_factorial(jnp.where(x < 1, x, x - 1)) - jnp.where(x < 1, log_x, 0)


def _stirling_series(x: Array) -> Array:
    inverse = 1 / x
    return inverse * polynomial(_STIRLING, inverse * inverse)


def stirling_error(x: Array) -> Array:
    """Compute log gamma(x) less Stirling's (x - 1/2) log x - x + log(2 pi) / 2, for x > 0."""
    log_x = jnp.log(x)
    small = _log_gamma_small(x, log_x) - (x - 0.5) * log_x + x - HALF_LOG_2PI
    return jnp.where(x < _LARGE, small, _stirling_series(x))


def log_rising(x: Array, h: Array) -> Array:
    """Compute log gamma(x + h) - log gamma(x) for x > 0 and 0 <= h <= 1, without cancellation."""
    # The product of 1 + h / (x + k) over the shift, less one.
    excess = jnp.zeros_like(x)
    for k in range(_LARGE):
        excess += (1 + excess) * (h / (x + k))
    z = x + _LARGE

    # The divided difference of Stirling's series between u and v, by Horner's rule.
    u, v = 1 / z, 1 / (z + h)
    value, slope = jnp.zeros_like(x), jnp.zeros_like(x)
    for coefficient in reversed(_STIRLING):
        slope = slope * v * v + value * (u + v)
        value = value * u * u + coefficient
    series = -h * u * v * (value + v * slope)
    return (z - 0.5) * jnp.log1p(h * u) - h * (1 + jnp.log(v)) + series - jnp.log1p(excess)


@elementwise
def gammaln(x: Array) -> Array:
    """Compute log |gamma(x)|, by reflection for negative x."""
    size = jnp.abs(x)
    log_size = jnp.log(size)
    large = (size - 0.5) * (log_size - 1) + (_stirling_series(size) + (HALF_LOG_2PI - 0.5))
    right = jnp.where(size < _LARGE, _log_gamma_small(size, log_size), large)
    sine = reduced_sinpi(jnp.abs(x - jnp.rint(x)))
    left = -jnp.log(sine * (1 / math.pi)) - log_size - right
    return first_of((size == np.inf, x), (x < 0, left), otherwise=right)


def gamma_sign(x: Array) -> Array:
    """Return the sign of gamma(x), which alternates between the negative integers."""
    return jnp.where(x < 0, parity(jnp.floor(x)), 1)


@elementwise
def gamma(x: Array) -> Array:
    """Compute gamma(x), which is (x - 1)! at the positive integers."""
    value = gamma_sign(x) * jnp.exp(gammaln(x))
    # Rounding makes the small factorials exact.
    whole = first_of((x < 0, np.nan), (x == 0, 1 / x), otherwise=jnp.rint(value))
    return jnp.where(is_integer(x), whole, value)


@elementwise
def digamma(x: Array) -> Array:
    """Compute the first derivative of log gamma(x)."""
    right = jnp.where(x < 0, 1 - x, x)
    small = right < _LARGE
    z = jnp.where(small, right + _LARGE, right)
    inverse = 1 / z
    square = inverse * inverse
    value = jnp.log(z) - 0.5 * inverse - square * polynomial(_DIGAMMA, square)

    # The sum of 1 / (x + k) for k < 8 in one division: (x + k)(x + 7 - k) = u + k (7 - k).
    u = right * (right + 7)
    outer, inner = u * (u + 12), (u + 6) * (u + 10)
    shift = (2 * right + 7) * ((2 * u + 12) * inner + (2 * u + 16) * outer) / (outer * inner)
    value -= jnp.where(small, shift, 0)

    r = x - jnp.rint(x)
    left = value - math.pi * reduced_sinpi(0.5 - jnp.abs(r)) / reduced_sinpi(r)
    return jnp.where(x < 0, jnp.where(r == 0, np.nan, left), value)


@elementwise
def trigamma(x: Array) -> Array:
    """Compute the second derivative of log gamma(x)."""
    right = jnp.where(x < 0, 1 - x, x)
    inverse = 1 / (right + 10)
    value = inverse * (1 + inverse * (0.5 + inverse * polynomial(_BERNOULLI, inverse * inverse)))
    for k in reversed(range(10)):
        value += 1 / (right + k) ** 2
    left = (math.pi / reduced_sinpi(x - jnp.rint(x))) ** 2 - value
    return first_of((x == -np.inf, np.inf), (x < 0, left), otherwise=value)


def _polygamma_size(n: Array, x: Array) -> Array:
    """Sum n! (x + k)^-(n + 1) over k >= 0 by the Euler-Maclaurin formula, for x > 0 and n > 0."""
    s, terms = n + 1, 12

    def add_term(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        z, total = carry
        return z + 1, total + (x / z) ** s

    z, total = lax.fori_loop(0, terms, add_term, (x, jnp.zeros_like(x)))
    inverse = 1 / z
    series = jnp.zeros_like(x)
    for k, bernoulli in reversed(list(enumerate(_BERNOULLI, 1))):
        series *= ((s + (2 * k - 1)) * inverse) * ((s + 2 * k) * inverse)
        series += bernoulli / math.factorial(2 * k)
    total += (x / z) ** s * (z / n + 0.5 + s * inverse * series)
    return jnp.exp(gammaln(s) - s * jnp.log(x) + jnp.log(total))


@elementwise
def polygamma(n: Array, x: Array) -> Array:
    """Compute derivative number n + 1 of log gamma(x), for whole n >= 0."""
    # For x < 0, the terms on either side of the pole are sums that start at a positive number.
    starts = jnp.stack([jnp.where(x < 0, x - jnp.floor(x), x), jnp.ceil(x) - x, 1 - x])
    right, left, beyond = _polygamma_size(n, starts)
    sign = -parity(n)
    value = first_of(
        (x == np.inf, 0),
        ((x <= 0) & is_integer(x), sign * np.inf),
        (x < 0, (sign * right + left) - beyond),
        otherwise=sign * right,
    )
    return first_of((n == 0, digamma(x)), ((n < 0) | ~is_integer(n), np.nan), otherwise=value)
