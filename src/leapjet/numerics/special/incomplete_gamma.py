"""Compute the regularised incomplete gamma functions and their inverses."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from leapjet.numerics.special.gamma import HALF_LOG_2PI, gammaln, log_factorial, stirling_error
from leapjet.numerics.special.numerics import (
    State,
    elementwise,
    eps,
    exp_tail,
    first_of,
    iterate,
    replace,
    tiny,
)
from leapjet.numerics.special.tails import (
    LARGE_SHAPE,
    Tails,
    deviance,
    rough_normal_quantile,
    series_or_fraction,
    tail_integral,
)


def gamma_tails(a: Array, x: Array) -> Tails:
    """Compute the tails at x of the gamma distribution of shape a and scale 1."""
    log_density = 0.5 * jnp.log(a) - HALF_LOG_2PI - stirling_error(a) - deviance(a, x / a, x - a)
    lower = x < jnp.maximum(a, 1.5)
    large = a >= LARGE_SHAPE
    # With a small shape the lower tail is close to 1. The alternating series gives its
    # logarithm to relative accuracy, and so the upper tail too.
    small = lower & (a < 1)

    total = series_or_fraction(
        lower,
        lambda n: x / (a + n) * jnp.where(small, -(a + (n - 1)) / n, 1),
        (x - a) + 1,
        lambda n: (n * (a - n), (x - a) + (2 * n + 1)),
        ~large & (a > 0) & (x > 0),
    )
    ratio = replace(
        large,
        lambda: tail_integral(jnp.abs(x - a), x, lambda t: x * exp_tail(jnp.where(lower, -t, t))),
        jnp.where(lower, (1 + total) / a, total),
    )
    log_near = jnp.where(
        small, a * jnp.log(x) - log_factorial(a) + jnp.log1p(total), log_density + jnp.log(ratio)
    )
    log_ratio = jnp.where(small, log_near - log_density, jnp.log(ratio))
    return Tails(log_near, lower, log_density, log_ratio)


def _probability(a: Array, x: Array, lower: bool) -> Array:
    none, whole = (x == 0) | (a == np.inf), (a == 0) | (x == np.inf)
    return first_of(
        (~((a >= 0) & (x >= 0)) | ((a == x) & none), np.nan),
        (none, float(not lower)),
        (whole, float(lower)),
        otherwise=gamma_tails(a, x).probability(lower),
    )


def _quantile(a: Array, p: Array, of_lower: bool) -> Array:
    """Find where a tail equals p, by Newton's method in log x on the smaller tail."""
    lower = (p <= 0.5) == of_lower
    log_target = jnp.log(jnp.minimum(p, 1 - p))
    valid = (a > 0) & (a < np.inf) & (p > 0) & (p < 1)

    # The lower tail is below x^a / a!, which bounds the root from the left.
    log_lower = jnp.log(p) if of_lower else jnp.log1p(-p)
    bound = jnp.exp((log_lower + jnp.where(a < 1, log_factorial(a), gammaln(a + 1))) / a)
    z = jnp.where(lower, 1, -1) * rough_normal_quantile(log_target)
    wilson_hilferty = a * (1 - 1 / (9 * a) + z / (3 * jnp.sqrt(a))) ** 3
    start = jnp.maximum(jnp.minimum(bound, a + 1), wilson_hilferty)

    def step(_: Array, x: Array) -> tuple[State, Array]:
        change, more = gamma_tails(a, x).newton(lower, log_target)
        # The upper tail falls as exp(-x), so a long overshoot would take long to undo.
        x += x * jnp.expm1(jnp.minimum(change, 2))
        return (x,), more & (jnp.abs(change) > 2 * eps(x)) & (x > 0)

    (root,) = iterate(step, (start,), valid & (start > tiny(a)), 60)
    return first_of(
        (valid, root),
        ((a >= 0) & (p == float(not of_lower)), 0),
        ((a >= 0) & (p == float(of_lower)), np.inf),
        otherwise=jnp.full_like(p, np.nan),
    )


@elementwise
def gammainc(a: Array, x: Array) -> Array:
    """Compute P(a, x), the CDF of the gamma distribution of shape a and scale 1."""
    return _probability(a, x, lower=True)


@elementwise
def gammaincc(a: Array, x: Array) -> Array:
    """Compute Q(a, x) = 1 - P(a, x), with relative accuracy in the upper tail."""
    return _probability(a, x, lower=False)


@elementwise
def gammaincinv(a: Array, p: Array) -> Array:
    """Find the x for which P(a, x) = p."""
    return _quantile(a, p, of_lower=True)


@elementwise
def gammainccinv(a: Array, p: Array) -> Array:
    """Find the x for which Q(a, x) = p."""
    return _quantile(a, p, of_lower=False)
