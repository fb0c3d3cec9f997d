"""These rules lower exponentials and roots of matrices, and the equations of linear control."""

import math
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array, lax
from pytensor.graph.basic import Apply
from pytensor.tensor.linalg import products
from pytensor.tensor.linalg.solvers.linear_control import TRSYL, SolveDiscreteARE, SolveSylvester

from leapjet.lowering.registry import raw_rule, rule, traced_rule
from leapjet.lowering.values import Value, is_traced
from leapjet.lowering.walk import Walk
from leapjet.numerics.factors import inexact, matmul
from leapjet.numerics.sylvester import with_lapack, without_lapack

# Up to this many unknowns, one dense system is cheaper than two Schur forms.
MOST_DIRECT_UNKNOWNS = 144
# Each step of either iteration doubles the correct digits, or halves the distance to go.
DOUBLINGS = 48


def _norm(a: Array) -> Array:
    return jnp.abs(a).sum(0).max(initial=0)


@rule(products.Expm)
def exponential(node: Apply, a: Array) -> Array:
    """Compute `exp(A)` by scaling and squaring, around a Taylor polynomial of degree 19."""
    (a,) = inexact(a)
    powers = [jnp.eye(len(a), dtype=a.dtype), a]
    for _ in range(4):
        powers.append(matmul(powers[-1], a))
    # Norms of powers bound the error too (Al-Mohy and Higham, 2009), and do not overscale the
    # block matrices that the gradient is made of.
    size = jnp.maximum(_norm(powers[4]) ** (1 / 4), _norm(powers[5]) ** (1 / 5))
    finite = jnp.isfinite(size)
    squarings = jnp.where(finite & (size > 1), jnp.frexp(size)[1], 0)
    scale = jnp.ldexp(jnp.ones((), size.dtype), -squarings)
    scaled = [power * scale**k for k, power in enumerate(powers[:5])]
    result = jnp.zeros_like(a)
    for first in range(16, -1, -4):
        terms = (scaled[k] * (1 / math.factorial(first + k)) for k in range(4))
        result = sum(terms, matmul(result, scaled[4]))
    result = lax.fori_loop(np.int32(0), squarings, lambda _, x: matmul(x, x), result)
    return jnp.where(finite, result, np.nan)


# PyTensor has this Op from 3.4 on.
@traced_rule(*filter(None, [getattr(products, "Sqrtm", None)]))
def square_root(walk: Walk, node: Apply, value: Value) -> Any:
    """Compute the principal square root of a matrix, or NaN if it has none of its dtype."""
    (a,) = inexact(walk.array(value))
    root = jsl.sqrtm(a) if walk.platform == "cpu" else _denman_beavers(a)
    root = root if a.dtype.kind == "c" else root.real
    # A negative eigenvalue leaves no real root.
    error = _norm(matmul(root, root) - a)
    return jnp.where(error <= math.sqrt(jnp.finfo(a.dtype).eps) * _norm(a), root, np.nan)


def _denman_beavers(a: Array) -> Array:
    """Find a matrix's square root by the iteration of Denman and Beavers (1976)."""

    def step(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        root, inverse = pair
        return (root + jnp.linalg.inv(inverse)) / 2, (inverse + jnp.linalg.inv(root)) / 2

    return lax.fori_loop(0, DOUBLINGS, step, (a, jnp.eye(len(a), dtype=a.dtype)))[0]


@raw_rule(SolveSylvester, TRSYL)
def sylvester(walk: Walk, node: Apply, *values: Value) -> Any:
    """Solve `A X + X B = C` for `X`."""
    if not any(map(is_traced, values)):
        inner = isinstance(node.op, SolveSylvester)
        return walk.run(node.op.fgraph, values) if inner else walk.on_host(node, values)
    a, b, c = inexact(*map(walk.array, values))
    if c.size > MOST_DIRECT_UNKNOWNS:
        return (with_lapack if walk.platform == "cpu" else without_lapack)(a, b, c)
    rows, columns = (jnp.eye(n, dtype=c.dtype) for n in c.shape)
    return jnp.linalg.solve(jnp.kron(a, columns) + jnp.kron(rows, b.T), c.ravel()).reshape(c.shape)


@raw_rule(SolveDiscreteARE)
def riccati(walk: Walk, node: Apply, *values: Value) -> Any:
    """Find the stabilising `X = A'XA - A'XB (R + B'XB)^-1 B'XA + Q`, by structured doubling."""
    if not any(map(is_traced, values)):
        return walk.run(node.op.fgraph, values)
    a, b, q, r = inexact(*map(walk.array, values))
    identity = jnp.eye(len(a), dtype=a.dtype)
    # Doubling finds X - I. That keeps a singular R (no observation noise) solvable, and leads to
    # the stabilising solution even where Q does not excite an unstable mode.
    shift = jnp.where(_norm(q) > 0, _norm(q), 1) * identity
    weight = r + matmul(b.conj().T, matmul(shift, b))
    g = matmul(b, jnp.linalg.solve(weight, b.conj().T))
    closed = a - matmul(g, matmul(shift, a))
    h = q - shift + matmul(a.conj().T, matmul(shift, closed))

    def double(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, g, h = state
        both = jnp.linalg.solve(identity + matmul(g, h), jnp.hstack([a, g]))
        wa, wg = jnp.hsplit(both, 2)
        adjoint = a.conj().T
        return matmul(a, wa), g + matmul(a, matmul(wg, adjoint)), h + matmul(adjoint, matmul(h, wa))

    rest, _, h = lax.fori_loop(0, DOUBLINGS, double, (closed, g, h))
    x = shift + (h + h.conj().T) / 2
    return jnp.where(_norm(rest) < math.sqrt(jnp.finfo(a.dtype).eps), x, np.nan)
