"""The incomplete gamma and beta functions share these methods."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from leapjet.numerics.special.exponential import log1mexp
from leapjet.numerics.special.numerics import State, eps, integrate, iterate, polynomial, tiny

# Series and fractions take about 9 sqrt(shape) steps near the mean; from here on, quadrature.
LARGE_SHAPE = 100

_ATANH_TAIL = tuple(1 / (2 * k + 3) for k in range(12))


class Tails(NamedTuple):
    """This describes a distribution at a point, by the log of the tail that is easier there."""

    log_near: Array
    near_is_lower: Array
    log_density: Array  # of log x for the gamma distribution, of logit x for the beta
    log_ratio: Array  # log_near - log_density, with the digits that the subtraction would lose

    def probability(self, lower: Array | bool) -> Array:
        """Return the mass below the point where `lower` is true, and elsewhere the mass above."""
        return jnp.where(
            self.near_is_lower == lower, jnp.exp(self.log_near), -jnp.expm1(self.log_near)
        )

    def newton(self, lower: Array | bool, log_target: Array) -> tuple[Array, Array]:
        """Compute Newton's step on the log of a tail, and whether another is needed after it.

        The densities are log-concave, and so are their tails: the iteration overshoots at most
        once, and then converges monotonically.
        """
        log_tail = jnp.where(self.near_is_lower == lower, self.log_near, log1mexp(self.log_near))
        miss = log_target - log_tail
        step = jnp.where(lower, miss, -miss) * jnp.exp(log_tail - self.log_density)
        return step, jnp.abs(miss) > 0.3 * eps(miss) ** 0.5


def deviance(a: Array, ratio: Array, excess: Array) -> Array:
    """Compute excess - a log(ratio), where excess = a (ratio - 1), without cancellation near 0."""
    v = excess / (2 * a + excess)
    near = v * (excess - 2 * a * v * v * polynomial(_ATANH_TAIL, v * v))
    far = excess - a * jnp.log(jnp.minimum(ratio, 1 / tiny(a)))
    return jnp.where(jnp.abs(v) < 0.25, near, far)


def series_or_fraction(
    is_series: Array,
    ratio: Callable[[Array], Array],
    head: Array,
    level: Callable[[Array], tuple[Array, Array]],
    active: Array,
) -> Array:
    """Sum r(1) + r(1) r(2) + ... where `is_series`, or else 1 / (head + a1 / (b1 + a2 / ...)).

    `level(n)` is (an, bn). Steed's method sums the differences of the fraction's convergents, so
    one loop serves both. A whole shape ends the fraction early, but not its derivative in the
    shape, so the loop watches a bound on the term, which no single factor can make vanish.
    """

    def step(n: Array, *state: Array) -> tuple[State, Array]:
        total, term, bound, quotient = state
        top, bottom = level(n)
        following = 1 / (bottom + top * quotient)
        factor = jnp.where(is_series, ratio(n), -top * quotient * following)
        term *= factor
        bound *= jnp.maximum(jnp.abs(factor), 1e-3)
        return (total + term, term, bound, following), bound > 0.25 * eps(term) * jnp.abs(total)

    first = 1 / head
    term = jnp.where(is_series, 1, first)
    start = (jnp.where(is_series, 0, first), term, jnp.abs(term), first)
    return iterate(step, start, active, 1000)[0]


def tail_integral(slope: Array, curvature: Array, bend: Callable[[Array], Array]) -> Array:
    """Integrate exp(-slope t - bend(t)) over t > 0, where bend(t) is near curvature t^2 / 2."""
    depth = 50
    end = 2 * depth / (slope + jnp.hypot(slope, (2 * depth) ** 0.5 * jnp.sqrt(curvature)))
    return integrate(lambda t: jnp.exp(-slope * t - bend(t)), end)


def rough_normal_quantile(log_p: Array) -> Array:
    """Estimate the normal quantile of p <= 1/2 to 0.003 (Abramowitz and Stegun, 26.2.22)."""
    t = jnp.sqrt(-2 * log_p)
    return polynomial((2.30753, 0.27061), t) / polynomial((1.0, 0.99229, 0.04481), t) - t
