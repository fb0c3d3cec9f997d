"""Compute Gauss's hypergeometric function F(a, b; c; z) of real arguments.

Pfaff's transformation brings z into [0, 1). The power series goes as far as it safely can, and
Taylor steps along the differential equation go the rest of the way. Unlike the connection
formulas, this has no special cases where c - a - b or a - b is at or near an integer.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from leapjet.numerics.special.gamma import gamma_sign, gammaln
from leapjet.numerics.special.numerics import (
    State,
    elementwise,
    eps,
    first_of,
    is_integer,
    iterate,
    tiny,
)

_MAX_STEPS = 20_000


def _degree(a: Array, b: Array) -> Array:
    """Find the degree at which the series with these upper parameters ends, or inf if never."""
    first, second = (jnp.where((p <= 0) & is_integer(p), -p, np.inf) for p in (a, b))
    return jnp.minimum(first, second)


def _terminating(degree: Array, b: Array, c: Array, z: Array, active: Array) -> Array:
    """Compute F(-degree, b; c; z) by recurrence (DLMF 15.5.11), since the plain sum cancels."""

    def step(n: Array, value: Array, change: Array) -> tuple[State, Array]:
        k = n - 1
        change = (k * (1 - z) * change - b * z * value) / (c + k)
        return (value + change, change), n < degree

    start = (jnp.ones_like(z), jnp.zeros_like(z))
    return iterate(step, start, active & (degree > 0), _MAX_STEPS)[0]


def _series(a: Array, b: Array, c: Array, w: Array, active: Array) -> State:
    """Sum the power series of F and of w F' at w."""

    def step(n: Array, value: Array, derivative: Array, term: Array) -> tuple[State, Array]:
        k = n - 1
        term *= (a + k) / (c + k) * (b + k) / n * w
        # For a negative c the terms can grow again as n passes -c.
        more = (jnp.abs(n * term) > 0.1 * eps(w) * jnp.abs(derivative)) | ((k < -c) & (term != 0))
        return (value + term, derivative + n * term, term), more

    one = jnp.ones_like(w)
    return iterate(step, (one, jnp.zeros_like(w), one), active, _MAX_STEPS)[:2]


def _taylor(
    a: Array, b: Array, drift: Array, w: Array, y: Array, part: Array, start: State, active: Array
) -> State:
    """Carry (F, y F') from w to w + part y, where y = 1 - w and drift = c - (a + b + 1) w."""

    def step(
        n: Array, value: Array, derivative: Array, old: Array, term: Array
    ) -> tuple[State, Array]:
        k = n - 1
        new = (a + k) * (b + k) * part * y * old - ((y - w) * k + drift) * n * term
        new *= part / (w * n * (n + 1))
        more = (n * (jnp.abs(new) + jnp.abs(term)) > eps(w) * jnp.abs(derivative)) & (n < 80)
        return (value + new, derivative + (n + 1) * new, term, new), more

    value, first = start[0], part * start[1]
    value, derivative, _, _ = iterate(step, (value + first, first, value, first), active, 80)
    return value, derivative * (1 - part) / part


def _continued(a: Array, b: Array, c: Array, end: Array, gap: Array, active: Array) -> State:
    """Compute F(a, b; c; end) as a value and a power of two, for 0 <= end < 1 and gap = 1 - end."""
    # The log of the largest term is about growth * w. Terms of one sign need only stay finite.
    growth = (jnp.abs(a) + 1) * (jnp.abs(b) + 1) / (jnp.abs(c) + 1)
    growth = jnp.maximum(growth, 2 * (a + b - c))
    allowed = jnp.where((jnp.minimum(a, b) > 0) | (c < 0), -0.4 * math.log(tiny(end)), 3)
    # A large c - a - b makes the series converge quickly even at 1.
    reach = jnp.minimum(allowed / growth, jnp.where(c - a - b > 25, 1, 0.8))
    w = jnp.minimum(end, reach)
    value, derivative = _series(a, b, c, w, active)

    def step(
        _: Array, value: Array, derivative: Array, exponent: Array, w: Array, y: Array
    ) -> tuple[State, Array]:
        drift = jnp.where(w < 0.5, c - (a + b + 1) * w, (c - a - b - 1) + (a + b + 1) * y)
        # Stay well inside the radius of convergence, and let no solution change by more than e^3.
        rate = jnp.abs(drift) / w + jnp.sqrt(jnp.abs(a * b) * y / w)
        longest = jnp.minimum(0.4 * jnp.minimum(w / y, 1), 3 / rate)
        left = jnp.where(w < 0.5, end - w, y - gap) / y
        part = jnp.minimum(left, longest)
        moves = active & (end > reach) & (part > 0)
        moved = _taylor(a, b, drift, w, y, part, (value, derivative), moves)
        value = jnp.where(moves, moved[0], value)
        derivative = jnp.where(moves, moved[1], derivative)

        size = jnp.abs(value) + jnp.abs(derivative)
        shift = first_of((size > 2.0**16, 16), (size < 2.0**-16, -16), otherwise=0 * size)
        scale = first_of((shift > 0, 2.0**-16), (shift < 0, 2.0**16), otherwise=jnp.ones_like(w))
        state = (scale * value, scale * derivative, exponent + shift, w + part * y, y - part * y)
        return state, left > longest

    start = (value, derivative * (1 - w) / w, jnp.zeros_like(w), w, 1 - w)
    value, _, exponent, _, _ = iterate(step, start, active & (end > reach), _MAX_STEPS)
    return value, exponent


def _at_one(a: Array, b: Array, c: Array) -> Array:
    """Compute F(a, b; c; 1) by Gauss's sum, for c > a + b."""
    arguments = jnp.stack([c, c - a - b, c - a, c - b])
    logs, signs = gammaln(arguments), gamma_sign(arguments)
    return signs[0] * signs[2] * signs[3] * jnp.exp(logs[0] + logs[1] - logs[2] - logs[3])


@elementwise
def hyp2f1(a: Array, b: Array, c: Array, z: Array) -> Array:
    """Compute F(a, b; c; z), the sum over n of (a)_n (b)_n z^n / ((c)_n n!), or its continuation.

    As in SciPy, the result is inf at a pole, and where there is no real value for z > 1.
    """
    finite = jnp.isfinite(a + b + c + z)

    # Euler's transformation: F(a, b; c; z) = (1 - z)^(c - a - b) F(c - a, c - b; c; z).
    degree, euler_degree = _degree(a, b), _degree(c - a, c - b)
    c_degree = _degree(c, c)
    pole = c_degree < degree
    euler = (euler_degree < degree) & (c_degree == np.inf)
    euler &= (z < 1) | ((z > 1) & is_integer(c - a - b))
    degree = jnp.where(euler, euler_degree, degree)
    terminates = degree < np.inf
    other = jnp.where(
        euler, jnp.where(c - a == -degree, c - b, c - a), jnp.where(a == -degree, b, a)
    )
    polynomial = _terminating(degree, other, c, z, finite & terminates & ~pole)

    # Pfaff's: F(a, b; c; z) = (1 - z)^-a F(a, c - b; c; z / (z - 1)). Of the two forms that
    # Euler's then offers, take one whose terms are positive, and else the one bounded at 1.
    negative = z < 0
    p, q = a, jnp.where(negative, c - b, b)
    r, s = c - a, jnp.where(negative, b, c - b)
    plain_positive, euler_positive = jnp.minimum(p, q) > 0, jnp.minimum(r, s) > 0
    swap = jnp.where(plain_positive == euler_positive, p + q > c, euler_positive)
    power = jnp.where(negative, -jnp.where(swap, b, a), jnp.where(swap, c - a - b, 0))
    value, exponent = _continued(
        jnp.where(swap, r, p),
        jnp.where(swap, s, q),
        c,
        jnp.where(negative, z / (z - 1), z),
        jnp.where(negative, 1 / (1 - z), 1 - z),
        finite & ~terminates & ~pole & (z < 1),
    )
    log_size = jnp.log(jnp.abs(value)) + exponent * math.log(2) + power * jnp.log1p(-z)

    return first_of(
        (jnp.isnan(a) | jnp.isnan(b) | jnp.isnan(c) | jnp.isnan(z), np.nan),
        (z == 0, 1),
        (pole, np.inf),
        (~finite, jnp.where(z == np.inf, z, np.nan)),
        (terminates, polynomial * (1 - z) ** jnp.where(euler, c - a - b, 0)),
        ((z == 1) & (c - a - b > 0), _at_one(a, b, c)),
        (z >= 1, np.inf),
        otherwise=jnp.sign(value) * jnp.exp(log_size),
    )
