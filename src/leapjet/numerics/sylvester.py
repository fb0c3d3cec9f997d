"""Solve `A X + X B = C` in the order of n³ operations, on any device."""

from collections.abc import Callable

import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array, lax

from leapjet.numerics.factors import matmul

# A stable matrix takes about ten steps of the sign iteration, and an eigenvalue about three sweeps.
MOST_SIGN_STEPS = 40
MOST_SWEEPS = 100
# Shifts that make no progress, as on a cyclic permutation, are disturbed this often.
SWEEPS_BETWEEN_NUDGES = 10

type Schur = Callable[[Array], tuple[Array, Array]]


def with_lapack(a: Array, b: Array, c: Array) -> Array:
    """Solve the equation through LAPACK's Schur form, which JAX has on a CPU alone."""
    return _bartels_stewart(lambda matrix: jsl.schur(matrix, "complex"), a, b, c)


def without_lapack(a: Array, b: Array, c: Array) -> Array:
    """Solve the equation by the sign iteration, or through `schur` where that fails.

    The first is a few inverses and products, which suit a GPU. It serves if all eigenvalues of `A`
    and `B` lie on one side of the imaginary axis, as they do for a stationary process. The second
    serves always, but is a long sequence of small steps.
    """
    x = _sign_iteration(a, b, c)
    residual = _norm(matmul(a, x) + matmul(x, b) - c)
    allowed = sum(c.shape) * _epsilon(c) * ((_norm(a) + _norm(b)) * _norm(x) + _norm(c))
    is_solved = jnp.isfinite(allowed) & (residual <= allowed)
    is_posed = jnp.isfinite(_norm(a) + _norm(b) + _norm(c))

    def solve_again(_: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.zeros((), bool), _bartels_stewart(schur, a, b, c)

    # Under `vmap` a conditional would always run both sides, and this runs only if one chain must.
    start = is_posed & ~is_solved, jnp.where(is_solved, x, np.nan)
    return lax.while_loop(lambda state: state[0], solve_again, start)[1]


def schur(a: Array) -> tuple[Array, Array]:
    """Find a triangular `T` and a unitary `U` with `A = U T Uᴴ`, by the shifted QR algorithm.

    `T` is NaN if that does not converge.
    """
    size = len(a)
    t, u = _hessenberg(a.astype(jnp.result_type(a, np.complex64)))
    negligible = _epsilon(a) * _norm(a)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        t, u, last, sweeps = state
        is_split = abs(t[last, last - 1]) <= negligible
        nudge = jnp.where((sweeps + 1) % SWEEPS_BETWEEN_NUDGES, 0, 0.75 * abs(t[last, last - 1]))
        shift = _nearer_eigenvalue(lax.dynamic_slice(t, (last - 1, last - 1), (2, 2))) + nudge
        t, u = _sweep(t, u, jnp.where(is_split, 0, shift), jnp.where(is_split, 0, last))
        return t, u, last - is_split, jnp.where(is_split, 0, sweeps + 1)

    if size == 1:
        return t, u
    start: tuple[Array, ...] = (t, u, jnp.int32(size - 1), jnp.int32(0))
    t, u, last, _ = lax.while_loop(lambda s: (s[2] > 0) & (s[3] < MOST_SWEEPS), step, start)
    return jnp.where(last == 0, jnp.triu(t), np.nan), u


def _bartels_stewart(factorise: Schur, a: Array, b: Array, c: Array) -> Array:
    """Solve the equation a column at a time, in Schur form (Bartels and Stewart 1972)."""
    (r, u), (s, v) = factorise(a), factorise(b)
    right, identity = matmul(matmul(u.conj().T, c), v), jnp.eye(len(a), dtype=r.dtype)

    def column(k: Array, y: Array) -> Array:
        known = right[:, k] - matmul(y, s[:, k])
        return y.at[:, k].set(jsl.solve_triangular(r + s[k, k] * identity, known))

    x = matmul(matmul(u, lax.fori_loop(0, len(b), column, jnp.zeros_like(right))), v.conj().T)
    return x if c.dtype.kind == "c" else x.real


def _sign_iteration(a: Array, b: Array, c: Array) -> Array:
    """Average each side of the equation with its inverse, until `A` and `B` are both `I` or `-I`.

    This is Newton's method for the sign of a matrix. No step changes the solution.
    """

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        a, b, c, _, count = state
        a_inverse, b_inverse = jnp.linalg.inv(a), jnp.linalg.inv(b)
        scale = jnp.sqrt((_norm(a_inverse) + _norm(b_inverse)) / (_norm(a) + _norm(b)))
        others = a_inverse, b_inverse, matmul(matmul(a_inverse, c), b_inverse)
        new = [(scale * x + y / scale) / 2 for x, y in zip((a, b, c), others, strict=True)]
        # Each step squares the error, so after a change this small none is left.
        moves = _norm(new[0] - a) + _norm(new[1] - b) > np.sqrt(_epsilon(c))
        return *new, moves, count + 1

    start: tuple[Array, ...] = (a, b, c, jnp.ones((), bool), jnp.int32(0))
    sign, _, c, _, _ = lax.while_loop(lambda s: s[3] & (s[4] < MOST_SIGN_STEPS), step, start)
    return matmul(sign, c) / 2


def _hessenberg(a: Array) -> tuple[Array, Array]:
    """Find `H`, which is zero below its first subdiagonal, and a unitary `U` with `A = U H Uᴴ`."""
    rows = jnp.arange(len(a))

    def reflect(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        h, u = state
        x = _unit(jnp.where(rows > k, h[:, k], 0))
        phase = jnp.where(x[k + 1] == 0, 1, jnp.sign(x[k + 1]))
        v = _unit(x + jnp.where(rows == k + 1, phase * _norm(x), 0))
        h = h - 2 * jnp.outer(v, matmul(v.conj(), h))
        h, u = (m - 2 * jnp.outer(matmul(m, v), v.conj()) for m in (h, u))
        return h, u

    h, u = lax.fori_loop(0, len(a) - 2, reflect, (a, jnp.eye(len(a), dtype=a.dtype)))
    return jnp.triu(h, -1), u


def _sweep(t: Array, u: Array, shift: Array, last: Array) -> tuple[Array, Array]:
    """Take one QR step on the rows up to `last` of a Hessenberg matrix, by plane rotations."""

    def from_left(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        t, rotations = state
        rows = lax.dynamic_slice_in_dim(t, k, 2)
        x, y = _unit(rows[:, k])
        x = jnp.where((x == 0) & (y == 0), 1, x)
        rotation = jnp.array([[x.conj(), y.conj()], [-y, x]])
        t = lax.dynamic_update_slice_in_dim(t, matmul(rotation, rows), k, 0)
        return t, lax.dynamic_update_index_in_dim(rotations, rotation, k, 0)

    def from_right(k: Array, both: Array) -> Array:
        columns = matmul(lax.dynamic_slice_in_dim(both, k, 2, 1), rotations[k].conj().T)
        return lax.dynamic_update_slice_in_dim(both, columns, k, 1)

    size, first = len(t), jnp.int32(0)
    shifts = shift * jnp.eye(size, dtype=t.dtype)
    blank = jnp.zeros((size, 2, 2), t.dtype)
    r, rotations = lax.fori_loop(first, last, from_left, (t - shifts, blank))
    both = lax.fori_loop(first, last, from_right, jnp.concatenate([r, u]))
    return jnp.triu(both[:size], -1) + shifts, both[size:]


def _nearer_eigenvalue(block: Array) -> Array:
    """Give Wilkinson's shift: the eigenvalue of a 2 by 2 matrix that is nearer its last entry."""
    (a, b), (c, d) = block
    half = (a - d) / 2
    root = jnp.sqrt(half**2 + b * c)
    larger = jnp.where(abs(half + root) >= abs(half - root), half + root, half - root)
    return d - b * c / jnp.where(larger == 0, 1, larger)


def _unit(x: Array) -> Array:
    """Scale a vector to length 1, unless it is zero. Its squares may be too small to hold."""
    largest = abs(x).max()
    x = x / jnp.where(largest > 0, largest, 1)
    return x / jnp.where(largest > 0, _norm(x), 1)


def _norm(a: Array) -> Array:
    return jnp.linalg.norm(a.ravel())


def _epsilon(a: Array) -> float:
    return float(jnp.finfo(a.dtype).eps)
