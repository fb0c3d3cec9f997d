"""Compute the error function's complements and inverses, and Owen's T."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from leapjet.numerics.special.numerics import elementwise, eps, first_of, integrate, polynomial

# erfcx on the whole of [0, inf), as a ratio of polynomials.
_ERFCX_TOP = (
    0.9999999999999997,
    2.268429146942172,
    2.536190248611187,
    1.800836290037555,
    0.8873878380635699,
    0.31371360556520855,
    0.07963203919739888,
    0.014059824657163697,
    0.0015816285246111788,
    8.796695447163526e-05,
)
_ERFCX_BOTTOM = (
    1.0,
    3.396808314037592,
    5.3690779847919705,
    5.214636498548923,
    3.4576555335606662,
    1.6420243589650692,
    0.5684251249697677,
    0.14254579631184824,
    0.024998349040281274,
    0.0028033635691489824,
    0.0001559173672056802,
)


def _erfcx_positive(x: Array) -> Array:
    # Beyond the cap the function is a multiple of 1 / x, and the polynomials would overflow.
    cap = eps(x) ** -0.5
    capped = jnp.minimum(x, cap)
    ratio = polynomial(_ERFCX_TOP, capped) / polynomial(_ERFCX_BOTTOM, capped)
    return jnp.where(x > cap, (1 / math.sqrt(math.pi)) / x, ratio)


@elementwise
def erfc(x: Array) -> Array:
    """Compute 1 - erf(x), with relative accuracy in the right tail."""
    tail = jnp.exp(-x * x) * _erfcx_positive(jnp.abs(x))
    return jnp.where(x < 0, 2 - tail, tail)


@elementwise
def erfcx(x: Array) -> Array:
    """Compute exp(x^2) erfc(x), which does not underflow for large x."""
    right = _erfcx_positive(jnp.abs(x))
    return jnp.where(x < 0, 2 * jnp.exp(x * x) - right, right)


@elementwise
def erfinv(x: Array) -> Array:
    """Find the y for which erf(y) = x."""
    # XLA's erf_inv forms 1 - x^2, which loses digits next to 1 on a device that does not fuse it.
    size = jnp.abs(x)
    return jnp.where(size < 0.99, lax.erf_inv(x), jnp.sign(x) * erfcinv(1 - size))


@elementwise
def erfcinv(x: Array) -> Array:
    """Find the y for which erfc(y) = x."""
    return jnp.where((x < 0) | (x > 2), np.nan, -math.sqrt(0.5) * ndtri(0.5 * x))


@elementwise
def ndtri_exp(y: Array) -> Array:
    """Compute the standard normal quantile of exp(y), even where exp(y) underflows."""
    upper = y > -math.log(2)
    central = ndtri(jnp.where(upper, -jnp.expm1(y), jnp.exp(y)))

    # Where exp(y) may underflow, Newton's method solves log(erfcx(s) / 2) - s^2 = y.
    s = jnp.sqrt(-y - 0.5 * jnp.log(-y) - 0.5 * math.log(4 * math.pi))
    for _ in range(2):
        scaled = 0.5 * _erfcx_positive(s)
        s += (jnp.log(scaled) - (s * s + y)) * scaled * math.sqrt(math.pi)

    return first_of(
        (y > 0, np.nan),
        (y == -np.inf, y),
        (y < -80, -math.sqrt(2) * s),
        (upper, -central),
        otherwise=central,
    )


@elementwise
def owens_t(h: Array, a: Array) -> Array:
    """Compute the integral of exp(-h^2 (1 + t^2) / 2) / (2 pi (1 + t^2)) from 0 to a.

    It uses quadrature, after T(h, a) is traded for T(ah, 1/a) if a > 1.
    """
    h, slope = jnp.abs(h), jnp.abs(a)
    steep = slope > 1
    far = jnp.where(h == 0, 0, slope * h)
    height = jnp.where(steep, far, h)
    # Nine standard deviations hold all of the Gaussian factor.
    end = jnp.minimum(jnp.where(steep, 1 / slope, slope), 9 / height)
    area = integrate(lambda t: jnp.exp(-0.5 * (height * t) ** 2) / (1 + t * t), end)
    direct = jnp.where(height == np.inf, 0, jnp.exp(-0.5 * height**2) * area / (2 * math.pi))

    p, q = 0.5 * erfc(math.sqrt(0.5) * h), 0.5 * erfc(math.sqrt(0.5) * far)
    return jnp.sign(a) * jnp.where(steep, 0.5 * (p + q) - p * q - direct, direct)
