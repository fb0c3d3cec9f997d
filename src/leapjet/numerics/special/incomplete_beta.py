"""Compute the regularised incomplete beta function and its inverse."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.numerics.special.gamma import HALF_LOG_2PI, log_factorial, log_rising, stirling_error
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


def beta_log_peak(a: Array, b: Array) -> Array:
    """Compute log(x^a (1 - x)^b / B(a, b)) at its maximum, x = a / (a + b)."""
    errors = stirling_error(jnp.stack([a + b, a, b]))
    return -0.5 * jnp.log(1 / a + 1 / b) - HALF_LOG_2PI + errors[0] - errors[1] - errors[2]


def beta_tails(
    a: Array, b: Array, x: Array, y: Array, log_peak: Array, gap: Array | None = None
) -> Tails:
    """Compute the tails at x of the beta distribution of shapes a and b.

    The caller gives y = 1 - x too, since either may be the one that is known accurately. `log_peak`
    is `beta_log_peak(a, b)`, and `gap` is a y - b x, if the caller knows more digits of it.
    """
    gap = a * y - b * x if gap is None else gap
    lower = x - y < gap
    a, b = jnp.where(lower, a, b), jnp.where(lower, b, a)
    x, y = jnp.where(lower, x, y), jnp.where(lower, y, x)
    gap = jnp.where(lower, gap, -gap)
    log_density = log_peak - deviance(a, (1 + b / a) * x, -gap) - deviance(b, (1 + a / b) * y, gap)
    large = jnp.minimum(a, b) >= LARGE_SHAPE
    # With a small shape the near tail is close to 1. The power series gives its logarithm to
    # relative accuracy, and so the far tail too.
    small = a < 0.1

    def level(n: Array) -> tuple[Array, Array]:
        """Give a times the even part of DLMF 8.17.22, in terms of `gap` so that nothing cancels."""
        inverse = 1 / (a + (2 * n - 1))
        shared = n * ((b - n) * x) * inverse
        top = (a + (n - 1)) * inverse * shared * ((a + b + (n - 1)) * x)
        return top, n + shared + (a + n) / (a + (2 * n + 1)) * (gap + 1 + n * (1 + y))

    def bend(t: Array) -> Array:
        return (a + b) * jnp.log1p(y * exp_tail(x * t) + x * exp_tail(-y * t))

    total = series_or_fraction(
        small,
        lambda n: (n - b) * x * (a + (n - 1)) / (n * (a + n)),
        a / (a + 1) * (gap + 1),
        level,
        ~large & (a > 0) & (b > 0) & (x > 0),
    )
    ratio = replace(large, lambda: tail_integral(gap, (a + b) * x * y, bend), total)
    log_near = replace(
        small,
        lambda: a * jnp.log(x) + log_rising(b, a) - log_factorial(a) + jnp.log1p(total),
        log_density + jnp.log(ratio),
    )
    log_ratio = jnp.where(small, log_near - log_density, jnp.log(ratio))
    return Tails(log_near, lower, log_density, log_ratio)


@elementwise
def betainc(a: Array, b: Array, x: Array) -> Array:
    """Compute the CDF at x of the beta distribution of shapes a and b."""
    at_zero, at_one = (a == 0) | (b == np.inf), (b == 0) | (a == np.inf)
    return first_of(
        (~((a >= 0) & (b >= 0) & (x >= 0) & (x <= 1)) | (at_zero & at_one), np.nan),
        ((x == 0) | (x == 1), x),
        (at_zero, 1),
        (at_one, 0),
        otherwise=beta_tails(a, b, x, 1 - x, beta_log_peak(a, b)).probability(lower=True),
    )


@elementwise
def betaincinv(a: Array, b: Array, p: Array) -> Array:
    """Find the beta quantile of p, by Newton's method in logit x on the smaller tail."""
    valid = (a > 0) & (b > 0) & (p >= 0) & (p <= 1)
    edges = (
        (~valid, np.nan),
        ((p == 0) | (p == 1), p),
        (a == np.inf, jnp.where(b == np.inf, np.nan, jnp.ones_like(p))),
        (b == np.inf, 0),
    )
    mirrored = p > 0.5
    a, b = jnp.where(mirrored, b, a), jnp.where(mirrored, a, b)
    log_target = jnp.log(jnp.minimum(p, 1 - p))
    log_peak = beta_log_peak(a, b)
    reach = -math.log(tiny(p)) - 1

    # The tail is below exp(a u) / (a B(a, b)), which bounds the root u from the left.
    log_beta = -a * jnp.log1p(b / a) - b * jnp.log1p(a / b) - log_peak
    bound = (log_target + jnp.log(a) + log_beta) / a
    # A normal approximation, held back for tails that fall doubly exponentially in u.
    a1, b1 = jnp.maximum(a, 1), jnp.maximum(b, 1)
    w = -rough_normal_quantile(log_target) * jnp.sqrt(1 / a1 + 1 / b1)
    start = jnp.maximum(bound, jnp.log(a1 / b1) - jnp.log1p(w + 0.5 * w * w))

    def step(_: Array, u: Array) -> tuple[State, Array]:
        tails = beta_tails(a, b, lax.logistic(u), lax.logistic(-u), log_peak)
        change, more = tails.newton(True, log_target)
        moved = jnp.clip(u + change, -reach, reach)
        return (moved,), more & (jnp.abs(moved - u) > 2 * eps(u) * (1 + jnp.abs(u)))

    active = valid & (log_target > -np.inf) & (a + b < np.inf)
    (u,) = iterate(step, (jnp.clip(start, -reach, reach),), active, 100)
    u = jnp.where(mirrored, -u, u)
    return first_of(*edges, (u <= -reach, 0), otherwise=lax.logistic(u))
