"""The special functions share these polynomials, bounded loops and pieces that do not cancel."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

type State = tuple[Array, ...]

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)
_EXP_TAIL = tuple(1 / math.factorial(k) for k in range(2, 19))
# sin(pi r) / r in powers of r^2, for |r| <= 1/2.
_SINPI = (
    3.1415926535897927,
    -5.167712780049753,
    2.550164039859758,
    -0.5992645287752849,
    0.08214587825182912,
    -0.007370361044587664,
    0.00046597753966745733,
    -2.1122865974926816e-05,
)


def elementwise(function: Callable[..., Array]) -> Callable[..., Array]:
    """Broadcast the arguments, and trace `function` once for each shape and dtype."""
    traced = jax.jit(function)

    @functools.wraps(function)
    def wrapper(*args: Array) -> Array:
        arrays = jnp.broadcast_arrays(*args)
        # With 64-bit types on, Python scalars would enter a float32 program as f64.
        with jax.enable_x64(arrays[0].dtype == np.float64):
            return traced(*arrays)

    return wrapper


def eps(x: Array) -> float:
    """Return the gap between 1 and the next number of the array's dtype."""
    return float(jnp.finfo(x.dtype).eps)


def tiny(x: Array) -> float:
    """Return the smallest positive normal number of the array's dtype."""
    return float(jnp.finfo(x.dtype).tiny)


def is_integer(x: Array) -> Array:
    """Tell which entries are whole numbers."""
    return x == jnp.floor(x)


def parity(n: Array) -> Array:
    """Compute (-1)^n for an integer n held as a float."""
    return 1 - 2 * (n - 2 * jnp.floor(0.5 * n))


def first_of(*cases: tuple[Array, Array | float], otherwise: Array) -> Array:
    """Take, for each entry, the value of the first case whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = jnp.where(condition, value, otherwise)
    return otherwise


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    *others, total = np.asarray(coefficients, jnp.result_type(x, float))
    for coefficient in reversed(others):
        total = lax.add(lax.mul(total, x), coefficient)
    return total


def reduced_sinpi(r: Array) -> Array:
    """Compute sin(pi r) for |r| <= 1/2."""
    return r * polynomial(_SINPI, r * r)


def sinpi(x: Array) -> Array:
    """Compute sin(pi x), which is exactly zero at the integers."""
    n = jnp.rint(x)
    return parity(n) * reduced_sinpi(x - n)


def cospi(x: Array) -> Array:
    """Compute cos(pi x), which is exactly zero halfway between the integers."""
    n = jnp.rint(x)
    return parity(n) * reduced_sinpi(0.5 - jnp.abs(x - n))


def exp_tail(t: Array) -> Array:
    """Compute exp(t) - 1 - t for |t| up to about 1."""
    return t * t * polynomial(_EXP_TAIL, t)


def integrate(integrand: Callable[[Array], Array], end: Array) -> Array:
    """Integrate over [0, end] by Gauss-Legendre quadrature, with the nodes on a new first axis.

    It is exact to rounding for a Gaussian or an exponential that falls by up to about e^-70.
    """
    shape = (-1,) + (1,) * end.ndim
    nodes = ((_NODES + 1) / 2).astype(end.dtype).reshape(shape)
    weights = (_WEIGHTS / 2).astype(end.dtype).reshape(shape)
    return end * jnp.sum(weights * integrand(nodes * end), axis=0)


def replace(needed: Array, compute: Callable[[], Array], otherwise: Array) -> Array:
    """Compute `where(needed, compute(), otherwise)`, but skip the work if no element needs it."""
    return lax.cond(
        jnp.any(needed), lambda: jnp.where(needed, compute(), otherwise), lambda: otherwise
    )


def iterate(
    step: Callable[..., tuple[State, Array]], state: State, active: Array, limit: int
) -> State:
    """Repeat `state, active = step(n, *state)` for n = 1, 2, ... on each active element.

    An element keeps its state from the step at which it stops, so its result does not depend on
    its neighbours. One that is still active after `limit` steps becomes NaN.
    """

    def unfinished(carry: tuple[Array, State, Array]) -> Array:
        n, _, active = carry
        return (n <= limit) & jnp.any(active)

    def advance(carry: tuple[Array, State, Array]) -> tuple[Array, State, Array]:
        n, old, active = carry
        new, more = step(n, *old)
        kept = tuple(lax.select(active, a, b) for a, b in zip(new, old, strict=True))
        return n + 1, kept, active & more

    start = (jnp.ones((), state[0].dtype), state, active)
    _, state, active = lax.while_loop(unfinished, advance, start)
    return tuple(jnp.where(active, np.nan, part) for part in state)
