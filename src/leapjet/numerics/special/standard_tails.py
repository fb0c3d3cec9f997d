"""These are the log CDF and log survival of the standard distributions that others reduce to.

Each takes its argument on the whole real line, as a logarithm or a logit where need be, so that
neither tail underflows. The smaller tail is computed, and the other is log(1 - exp) of it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from leapjet.numerics.special import error
from leapjet.numerics.special.exponential import log1mexp
from leapjet.numerics.special.incomplete_beta import beta_log_peak, beta_tails
from leapjet.numerics.special.incomplete_gamma import gamma_tails
from leapjet.numerics.special.numerics import first_of, integrate, polynomial, tiny
from leapjet.numerics.special.tails import Tails

LOG_2 = math.log(2)
ROOT_HALF = math.sqrt(0.5)
# Below the exponential of this, a function that vanishes at 0 equals its tangent, to rounding.
LINEAR = -40


class LogTails(NamedTuple):
    """These are log P(X <= x) and log P(X > x), which the formulas call log F and log S."""

    lower: Array
    upper: Array

    def swapped(self) -> "LogTails":
        """Exchange the tails, as for a variable that falls when this one rises."""
        return LogTails(self.upper, self.lower)

    def bounded(self, below: Array, above: Array) -> "LogTails":
        """Set the tails where x is below all of the mass, or above it."""
        return LogTails(
            first_of((below, -np.inf), (above, 0), otherwise=self.lower),
            first_of((below, 0), (above, -np.inf), otherwise=self.upper),
        )


def from_one(log_tail: Array, is_lower: Array | bool) -> LogTails:
    """Give both tails from one."""
    return _ordered(log_tail, log1mexp(log_tail), is_lower)


def _ordered(one: Array, other: Array, is_lower: Array | bool) -> LogTails:
    return LogTails(jnp.where(is_lower, one, other), jnp.where(is_lower, other, one))


def _size(z: Array) -> Array:
    """Give |z|, whose slope at 0 is that of the side on which `z < 0` puts it."""
    return jnp.where(z < 0, -z, z)


def between(start_lower: Array, start_upper: Array, end_lower: Array, end_upper: Array) -> Array:
    """Give log P(a < X <= b) from both tails at a and at b.

    It is taken from F(b) - F(a), or from S(a) - S(b) if those are the smaller numbers.
    """
    on_left = start_lower < end_upper
    whole = jnp.where(on_left, end_lower, start_upper)
    part = jnp.where(on_left, start_lower, end_upper)
    return jnp.where(part >= whole, -np.inf, whole + log1mexp(part - whole))


def exponential(log_x: Array) -> LogTails:
    """Give the exponential's tails from log x, where S = exp(-x)."""
    upper = -jnp.exp(log_x)
    return LogTails(jnp.where(log_x < LINEAR, log_x, log1mexp(upper)), upper)


def logistic(z: Array) -> LogTails:
    """Give the logistic's tails, where F = 1 / (1 + exp(-z))."""
    larger = -jnp.log1p(jnp.exp(-_size(z)))
    return _ordered(larger - _size(z), larger, z < 0)


def logistic_between(start: Array, end: Array) -> Array:
    """Give log(F(b) - F(a)) as log(F(b) F(-a) (1 - exp(a - b))), with a single logarithm."""
    linear = jnp.where(end < 0, end, 0) - jnp.where(start < 0, 0, start)
    spread = (1 + jnp.exp(-_size(start))) * (1 + jnp.exp(-_size(end)))
    return jnp.where(start >= end, -np.inf, linear + jnp.log(-jnp.expm1(start - end) / spread))


def laplace(z: Array) -> LogTails:
    """Give the Laplace's tails, of which the smaller is exp(-|z|) / 2."""
    return from_one(-_size(z) - LOG_2, z < 0)


@jax.custom_jvp
def erfcx(x: Array) -> Array:
    """Give exp(x^2) erfc(x), whose slope is 2 x erfcx(x) - 2 / sqrt(pi)."""
    return error.erfcx(x)


def _erfcx_slope(change: Array, value: Array, x: Array) -> Array:
    """Far to the right the two terms cancel, and the series of the logarithm's slope serves."""
    series = -value / x * polynomial((1, -1, 5 / 2, -37 / 4, 353 / 8), 1 / (x * x))
    return change * jnp.where(x > 50, series, 2 * x * value - 2 / math.sqrt(math.pi))


erfcx.defjvps(_erfcx_slope)


def log_erfcx_drop(x: Array, step: Array) -> Array:
    """Give log(erfcx(x) - erfcx(x + step)) for x >= 0 and step > 0.

    Where that cancels, it is the integral of exp(-t^2 - 2xt) (1 - exp(-2 step t)) 2 / sqrt(pi).
    """
    end = lax.stop_gradient(50 / (x + jnp.hypot(x, math.sqrt(50))))
    area = integrate(lambda t: -jnp.exp(-t * (t + 2 * x)) * jnp.expm1(-2 * step * t), end)
    plain = erfcx(x) - erfcx(x + step)
    return jnp.log(jnp.where(step < 0.1 * (1 + x), area * (2 / math.sqrt(math.pi)), plain))


def normal(z: Array) -> LogTails:
    """Give the normal's tails, of which the smaller is exp(-z^2 / 2) erfcx(|z| / sqrt(2)) / 2."""
    return from_one(jnp.log(0.5 * erfcx(ROOT_HALF * _size(z))) - 0.5 * z * z, z < 0)


def half_normal(log_x: Array) -> LogTails:
    """Give the half normal's tails from log x, where F = erf(x / sqrt(2))."""
    x = jnp.exp(log_x)
    tangent = log_x + 0.5 * math.log(2 / math.pi)
    lower = jnp.where(log_x < LINEAR, tangent, jnp.log(lax.erf(ROOT_HALF * x)))
    return from_one(jnp.where(x < 1, lower, normal(x).upper + LOG_2), x < 1)


def half_cauchy(log_x: Array) -> LogTails:
    """Give the half Cauchy's tails from log x, where F = arctan(x) 2 / pi and S(x) = F(1 / x)."""
    log_small = -_size(log_x)
    log_angle = jnp.where(log_small < LINEAR, log_small, jnp.log(jnp.arctan(jnp.exp(log_small))))
    return from_one(log_angle + math.log(2 / math.pi), log_x < 0)


def cauchy(z: Array) -> LogTails:
    """Give the Cauchy's tails, where F = 1/2 + arctan(z) / pi."""
    size = _size(z)
    central = jnp.log(0.5 - jnp.arctan(size) / math.pi)
    far = half_cauchy(jnp.log(size)).upper - LOG_2
    return from_one(jnp.where(size < 1, central, far), z < 0)


def gamma(a: Array, log_x: Array) -> LogTails:
    """Give the gamma's tails from log x.

    F = P(a, x) is the regularised incomplete gamma function. Next to 0 it goes as x^a.
    """
    held = jnp.where(log_x < -_reach(a), -_reach(a), log_x)
    log_near, is_lower = _near(_gamma_at, held, a)
    tails = from_one(log_near + a * (log_x - held), is_lower > 0)
    return tails.bounded(log_x == -np.inf, jnp.exp(log_x) == np.inf)


def beta(a: Array, b: Array, logit: Array) -> LogTails:
    """Give the beta's tails from the logit of x.

    F = I(x; a, b) is the regularised incomplete beta function. Its ends go as x^a and (1 - x)^b.
    """
    held = jnp.where(_size(logit) > _reach(a), jnp.sign(logit) * _reach(a), logit)
    log_near, is_lower = _near(_beta_at, held, a, b)
    tails = from_one(log_near + jnp.where(logit < 0, a, -b) * (logit - held), is_lower > 0)
    return tails.bounded(logit == -np.inf, logit == np.inf)


def _reach(like: Array) -> float:
    """Give the size of a logarithm up to which its exponential is far from underflow."""
    return -0.5 * math.log(tiny(like))


def _gamma_at(log_x: Array, a: Array) -> Tails:
    return gamma_tails(a, jnp.exp(log_x))


def _beta_at(logit: Array, a: Array, b: Array) -> Tails:
    x, y = lax.logistic(logit), lax.logistic(-logit)
    # Near one half, x and y lack the digits of a small logit, which large shapes multiply.
    gap = jnp.where(
        _size(logit) < 0.1, ((a - b) - (a + b) * jnp.tanh(logit / 2)) / 2, a * y - b * x
    )
    return beta_tails(a, b, x, y, beta_log_peak(a, b), gap)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _near(tails: Callable[..., Tails], place: Array, *shapes: Array) -> tuple[Array, Array]:
    """Give the log of the easier tail, and 1 if that is the lower one or else -1."""
    found = tails(place, *shapes)
    return found.log_near, jnp.where(found.near_is_lower, 1, -1).astype(place.dtype)


@partial(_near.defjvp, symbolic_zeros=True)
def _near_slope(
    tails: Callable[..., Tails], point: tuple[Array, ...], changes: tuple[Array, ...]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The slope in the place is density / tail. Only a shape that moves needs another loop."""
    log_near, sign = _near(tails, *point)
    total = jnp.zeros_like(log_near)
    if not isinstance(changes[0], SymbolicZero):
        total += changes[0] * sign * jnp.exp(-tails(*point).log_ratio)
    if not all(isinstance(change, SymbolicZero) for change in changes[1:]):
        moves = [jnp.zeros_like(total) if isinstance(c, SymbolicZero) else c for c in changes[1:]]
        total += jax.jvp(lambda *shapes: tails(point[0], *shapes).log_near, [*point[1:]], moves)[1]
    return (log_near, sign), (total, jnp.zeros_like(sign))
