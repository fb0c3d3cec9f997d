"""Compute the Bessel function J, of real order."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.numerics.special.gamma import gammaln, log_factorial
from leapjet.numerics.special.modified_bessel import ascending_series
from leapjet.numerics.special.numerics import (
    State,
    cospi,
    elementwise,
    first_of,
    is_integer,
    iterate,
    parity,
    sinpi,
    tiny,
)

# From here on, and for v^2 <= x, 18 terms of Hankel's expansion are exact to rounding.
_FAR = 25
# The recurrences take one step for each unit of the order.
_MAX_STEPS = 200_000
# The midpoint rule on a quarter period of Bessel's integral; its error is J(64, x).
_SINES = np.sin((np.arange(16) + 0.5) * np.pi / 32)


def _hankel(v: Array, x: Array) -> Array:
    """Compute J for large x by Hankel's expansion (DLMF 10.17.3)."""
    p, q = jnp.ones_like(x), jnp.zeros_like(x)
    inverse = 1 / x
    for k in range(18, 0, -1):
        factor = (v * v - (k - 0.5) ** 2) * (0.5 / k) * inverse
        p, q = 1 - factor * q, factor * p
    # Subtracting the phase from a large x would round it away.
    cosine, sine = cospi(0.5 * v + 0.25), sinpi(0.5 * v + 0.25)
    wave = (p * cosine + q * sine) * jnp.cos(x) + (p * sine - q * cosine) * jnp.sin(x)
    return wave * jnp.sqrt((2 / math.pi) * inverse)


def _miller(base: Array, offset: Array, x: Array, active: Array) -> State:
    """Compute J at the orders base, base + 1 and base + offset, down from a negligible order.

    Neumann's sum over the even offsets, (x / 2)^base (DLMF 10.23.15), fixes the scale.
    """
    highest = jnp.maximum(offset, x)
    top = jnp.ceil(highest + 12 * jnp.cbrt(highest) + 6)

    def step(n: Array, here: Array, above: Array, total: Array, kept: Array) -> tuple[State, Array]:
        k = top - (n - 1)
        summed = (base + k) * here + total * (2 * base + k) / (k + 2)
        total = jnp.where(is_integer(0.5 * k), summed, total)
        below = 2 * (base + k) / x * here - above
        kept = jnp.where(k - 1 == offset, below, kept)
        scale = jnp.where(jnp.abs(below) > 2.0**32, 2.0**-32, jnp.ones_like(x))
        return (scale * below, scale * here, scale * total, scale * kept), k > 1

    zero = jnp.zeros_like(x)
    here, above, total, kept = iterate(step, (zero + 1, zero, zero, zero), active, _MAX_STEPS)
    scale = jnp.exp(base * jnp.log(0.5 * x) - log_factorial(base)) / (here + total)
    return scale * here, scale * above, scale * kept


def _recur(base: Array, offset: Array, x: Array, pair: State, active: Array) -> Array:
    """Recur from J(base) and J(base + 1) to J(base + offset). This is stable down, and up to x."""
    up = offset > 0

    def step(n: Array, here: Array, behind: Array) -> tuple[State, Array]:
        order = base + jnp.where(up, n, 1 - n)
        ahead = 2 * order / x * here - behind
        return (ahead, here), (n < steps) & jnp.isfinite(ahead)

    steps = jnp.where(up, offset - 1, -offset)
    start = (jnp.where(up, pair[1], pair[0]), jnp.where(up, pair[0], pair[1]))
    return iterate(step, start, active & (steps > 0), _MAX_STEPS)[0]


@elementwise
def jv(v: Array, x: Array) -> Array:
    """Compute J(v, x) by its series near 0, Hankel's expansion far out, or Miller's recurrence."""
    whole = is_integer(v)
    sign = jnp.where(whole & ((v < 0) != (x < 0)), parity(v), 1)
    undefined = ((x < 0) & ~whole) | ~jnp.isfinite(x) | jnp.isnan(v)
    v, x = jnp.where(whole, jnp.abs(v), v), jnp.abs(x)

    vanishes = (v == np.inf) | ((v > 0) & (v * jnp.log(0.5 * x) - gammaln(v + 1) < np.log(tiny(x))))
    needed = ~undefined & ~vanishes
    near, far = x < 2, (x >= _FAR) & (v <= x)
    offset = jnp.where(far & (v * v <= x), 0, jnp.floor(v))
    base = v - offset

    here, above, kept = _miller(base, offset, x, needed & ~near & ~far)
    waves = _hankel(jnp.stack([base, base + 1]), x)
    pair = (jnp.where(far, waves[0], here), jnp.where(far, waves[1], above))
    recurs = far | (offset < 0)
    return first_of(
        (undefined, np.nan),
        (vanishes, 0),
        (near, sign * ascending_series(v, x, -1, jnp.zeros_like(x), needed & near)),
        (recurs, sign * _recur(base, offset, x, pair, needed & ~near & recurs)),
        otherwise=sign * kept,
    )


def _sines(x: Array) -> Array:
    return jnp.asarray(_SINES.astype(x.dtype).reshape((-1,) + (1,) * x.ndim))


@elementwise
def j0(x: Array) -> Array:
    """Compute J(0, x) by Bessel's integral near 0, and by Hankel's expansion far out."""
    near = jnp.mean(jnp.cos(x * _sines(x)), axis=0)
    return jnp.where(jnp.abs(x) < _FAR, near, _hankel(jnp.zeros((), x.dtype), jnp.abs(x)))


@elementwise
def j1(x: Array) -> Array:
    """Compute J(1, x) by Bessel's integral near 0, and by Hankel's expansion far out."""
    near = jnp.mean(_sines(x) * jnp.sin(x * _sines(x)), axis=0)
    far = lax.sign(x) * _hankel(jnp.ones((), x.dtype), jnp.abs(x))
    return jnp.where(jnp.abs(x) < _FAR, near, far)
