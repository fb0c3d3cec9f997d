"""Compute the modified Bessel functions I and K, of real order."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Polynomial

from leapjet.numerics.special.gamma import gamma_sign, gammaln
from leapjet.numerics.special.numerics import (
    State,
    elementwise,
    eps,
    exp_tail,
    first_of,
    is_integer,
    iterate,
    parity,
    polynomial,
    sinpi,
)

# From this value of hypot(v, x) on, ten terms of Debye's expansion are exact to rounding.
_DEBYE_RADIUS = 50


@functools.cache
def _debye_polynomials() -> list[list[float]]:
    """List the coefficients of U_k(p) / p^k in powers of p^2, for k = 1 to 9 (DLMF 10.41.9)."""
    p, u = Polynomial([0, 1]), Polynomial([1])
    rows = []
    for k in range(1, 10):
        u = p**2 * (1 - p**2) * u.deriv() / 2 + ((1 - 5 * p**2) * u).integ() / 8
        rows.append(u.coef[k::2].tolist())
    return rows


def _saddle(v: Array, x: Array) -> tuple[Array, Array]:
    """Compute hypot(v, x), and the maximum over t of v t - x cosh t + x, for v >= 0."""
    radius = jnp.hypot(v, x)
    rise = v * (v / (radius + x))
    ratio = (v + rise) / x
    angle = jnp.where(ratio < np.inf, jnp.log1p(ratio), jnp.log(v + rise) - jnp.log(x))
    return radius, v * angle - rise


def ascending_series(v: Array, x: Array, sign: int, log_scale: Array, active: Array) -> Array:
    """Sum exp(log_scale) times the power series of I, for sign 1, or of J, for sign -1.

    It needs x >= 0, and an order v that is not a negative integer.
    """

    def step(n: Array, total: Array, term: Array) -> tuple[State, Array]:
        term *= (0.25 * sign) * x * x / (n * (n + v))
        # The terms of a negative order can grow again as n passes -v.
        more = (jnp.abs(term) > 0.25 * eps(x) * jnp.abs(total)) | ((n < -v) & (term != 0))
        return (total + term, term), more

    total, _ = iterate(step, (jnp.ones_like(x), jnp.ones_like(x)), active, 200)
    log_first = jnp.where(v == 0, 0, v * jnp.log(0.5 * x)) - gammaln(v + 1) + log_scale
    return gamma_sign(v + 1) * jnp.sign(total) * jnp.exp(log_first + jnp.log(jnp.abs(total)))


def _debye(v: Array, x: Array) -> Array:
    order = jnp.abs(v)
    radius, peak = _saddle(order, x)
    inverse = 1 / radius
    for_i, for_k = jnp.zeros_like(x), jnp.zeros_like(x)
    for row in reversed(_debye_polynomials()):
        coefficient = polynomial(row, (order * inverse) ** 2)
        for_i, for_k = (for_i + coefficient) * inverse, (for_k + coefficient) * -inverse

    # I(-v) = I(v) + 2 sin(pi v) K(v) / pi.
    weight = jnp.where(v < 0, 2 * sinpi(order), 0)
    reflected = jnp.where(weight == 0, 0, weight * jnp.exp(peak - 2 * x) * (1 + for_k))
    return (jnp.exp(-peak) * (1 + for_i) + reflected) * jnp.sqrt(inverse / (2 * math.pi))


@elementwise
def ive(v: Array, x: Array) -> Array:
    """Compute exp(-|x|) I(v, x), by its series near 0 and by Debye's expansion elsewhere."""
    whole, size = is_integer(v), jnp.abs(x)
    v = jnp.where(whole, jnp.abs(v), v)
    near = v * v + x * x < _DEBYE_RADIUS**2
    value = jnp.where(near, ascending_series(v, size, 1, -size, near), _debye(v, size))
    return first_of(
        (~(jnp.isfinite(v) & jnp.isfinite(x)) | ((x == 0) & (v < 0)), np.nan),
        (x < 0, jnp.where(whole, parity(v) * value, np.nan)),
        otherwise=value,
    )


@elementwise
def kve(v: Array, x: Array) -> Array:
    """Compute exp(x) K(v, x), half the integral of exp(v t - x cosh t + x), by trapezoids.

    At a distance s from its maximum the exponent has fallen by A E(s) + B E(-s), where
    E(s) = exp(s) - 1 - s, A = (hypot(v, x) + v) / 2 and A B = x^2 / 4.
    """
    v = jnp.abs(v)
    radius, peak = _saddle(v, x)
    # The rule's error is about exp(-2 pi^2 / (radius width^2)), or exp(-pi^2 / width) if larger.
    width = 0.7 * lax.rsqrt(radius + 9)
    root_a = jnp.sqrt(0.5 * (radius + v))
    root_b = 0.5 * x / root_a
    a, b = root_a * root_a, root_b * root_b

    def step(n: Array, total: Array) -> tuple[State, Array]:
        s = n * width
        half = jnp.exp(0.5 * s)
        rising = exp_tail(s)
        falling = jnp.where(s < 1, exp_tail(-s), 1 / (half * half) + (s - 1))
        # For tiny x, B underflows and exp(s) overflows while their product still matters.
        a_rising = jnp.where(s < 1, a * rising, (root_a * half) ** 2 - a * (1 + s))
        b_rising = jnp.where(s < 1, b * rising, (root_b * half) ** 2 - b * (1 + s))
        term = jnp.exp(-a_rising - b * falling) + jnp.exp(-b_rising - a * falling)
        return (total + term,), term > 0.1 * eps(x) * total

    valid = (x > 0) & (radius < np.inf)
    (total,) = iterate(step, (jnp.ones_like(x),), valid, 8000)
    return first_of(
        (valid, jnp.exp(peak + jnp.log(0.5 * width * total))),
        ((x == 0) & (v >= 0), np.inf),
        otherwise=jnp.full_like(x, np.nan),
    )


@elementwise
def i0(x: Array) -> Array:
    """Compute I(0, x)."""
    return jnp.exp(jnp.abs(x)) * lax.bessel_i0e(x)


@elementwise
def i1(x: Array) -> Array:
    """Compute I(1, x)."""
    return jnp.exp(jnp.abs(x)) * lax.bessel_i1e(x)
