"""These rules lower linear systems, inverses and determinants."""

import math
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array, lax
from pytensor.graph.basic import Apply
from pytensor.tensor.linalg.inverse import MatrixInverse, MatrixPinv, TensorInv
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.lstsq import Lstsq, TensorSolve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det, SLogDet

from leapjet.lowering.registry import host_rule, rule
from leapjet.numerics.factors import cholesky, diagonal, inexact, mirrored


@rule(Solve)
def solve(node: Apply, a: Array, b: Array) -> Array:
    """Solve `a x = b`. Like SciPy, read only the part of `a` that its structure leaves free."""
    a, b = inexact(a, b)
    structure = node.op.assume_a
    if structure == "tridiagonal" and len(a) > 2:
        below, on, above = (diagonal(a, offset) for offset in (-1, 0, 1))
        below, above = jnp.pad(below, (1, 0)), jnp.pad(above, (0, 1))
        columns = b.reshape(len(b), math.prod(b.shape[1:]))
        return lax.linalg.tridiagonal_solve(below, on, above, columns).reshape(b.shape)
    if structure in ("sym", "her", "pos"):
        a = mirrored(a, node.op.lower, conjugate=structure != "sym")
    if structure == "pos":
        return jsl.cho_solve((cholesky(a), True), b)
    return jnp.linalg.solve(a, b)


@rule(SolveTriangular)
def solve_triangular(node: Apply, a: Array, b: Array) -> Array:
    """Solve `a x = b` by substitution."""
    a, b = inexact(a, b)
    return jsl.solve_triangular(a, b, lower=node.op.lower, unit_diagonal=node.op.unit_diagonal)


@rule(CholeskySolve)
def cholesky_solve(node: Apply, factor: Array, b: Array) -> Array:
    """Solve `A x = b`, given a Cholesky factor of `A`."""
    factor, b = inexact(factor, b)
    return jsl.cho_solve((factor, node.op.lower), b)


@rule(MatrixInverse)
def inverse(node: Apply, a: Array) -> Array:
    return jnp.linalg.inv(*inexact(a))


@host_rule(MatrixInverse)
def inverse_on_host(node: Apply, a: np.ndarray) -> np.ndarray:
    """Invert in NumPy, and give NaN in place of an error if the matrix is singular."""
    try:
        return np.linalg.inv(a)
    except np.linalg.LinAlgError:
        if a.shape[0] != a.shape[1]:
            raise
        return np.full(a.shape, np.nan)


@rule(MatrixPinv)
def pseudo_inverse(node: Apply, a: Array) -> Array:
    """Compute the Moore-Penrose inverse, with NumPy's cutoff scaled to the dtype."""
    (a,) = inexact(a)
    cutoff = 4.5 * float(jnp.finfo(a.dtype).eps)  # NumPy's 1e-15, in double precision.
    return jnp.linalg.pinv(a, rtol=cutoff, hermitian=node.op.hermitian)


@rule(TensorInv)
def tensor_inverse(node: Apply, a: Array) -> Array:
    return jnp.linalg.tensorinv(inexact(a)[0], ind=node.op.ind)


@rule(TensorSolve)
def tensor_solve(node: Apply, a: Array, b: Array) -> Array:
    """Solve a tensor equation as `numpy.linalg.tensorsolve` does."""
    a, b = inexact(a, b)
    return jnp.linalg.tensorsolve(a, b, node.op.axes)


@rule(Lstsq, known=[2])
def least_squares(node: Apply, a: Array, b: Array, cutoff: np.ndarray) -> Any:
    """Minimise `|a x - b|`. The residuals have the shape that NumPy gives them at full rank."""
    a, b = inexact(a, b)
    x, residuals, rank, singular = jnp.linalg.lstsq(a, b, float(cutoff))
    return x, residuals if a.shape[0] > a.shape[1] else residuals[:0], rank, singular


@rule(Det)
def determinant(node: Apply, a: Array) -> Array:
    return jnp.linalg.det(*inexact(a))


@rule(SLogDet)
def log_determinant(node: Apply, a: Array) -> Any:
    return tuple(jnp.linalg.slogdet(*inexact(a)))
