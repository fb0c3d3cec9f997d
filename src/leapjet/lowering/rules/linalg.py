"""These rules lower the Cholesky factorisation, and the solvers that use triangular factors."""

import jax.numpy as jnp
from jax import Array, lax
from pytensor.graph.basic import Apply
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular

from leapjet.lowering.registry import rule
from leapjet.numerics import factors


def inexact(*arrays: Array) -> list[Array]:
    """Convert the arrays to a common floating-point or complex dtype."""
    return [jnp.asarray(array, jnp.result_type(*arrays, float)) for array in arrays]


@rule(Cholesky)
def cholesky(node: Apply, a: Array) -> Array:
    """Factorise from one triangle, as LAPACK does. It gives NaN unless `a` is positive definite."""
    (a,) = inexact(a)
    factor = factors.cholesky(a if node.op.lower else a.conj().T)
    return factor if node.op.lower else factor.conj().T


def _solve(a: Array, b: Array, **options: bool) -> Array:
    a, b = inexact(a, b)
    columns = b.reshape(len(b), 1) if b.ndim == 1 else b
    return lax.linalg.triangular_solve(a, columns, left_side=True, **options).reshape(b.shape)


@rule(SolveTriangular)
def solve_triangular(node: Apply, a: Array, b: Array) -> Array:
    return _solve(a, b, lower=node.op.lower, unit_diagonal=node.op.unit_diagonal)


@rule(CholeskySolve)
def cholesky_solve(node: Apply, factor: Array, b: Array) -> Array:
    """Solve `A x = b` by two triangular solves, given a Cholesky factor of `A`."""
    lower = node.op.lower
    half = _solve(factor, b, lower=lower, transpose_a=not lower, conjugate_a=not lower)
    return _solve(factor, half, lower=lower, transpose_a=lower, conjugate_a=lower)
