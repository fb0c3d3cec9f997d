"""These rules lower the factorisations of matrices, with LAPACK's conventions."""

from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array, lax
from pytensor.graph.basic import Apply
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.decomposition.eigen import Eig, Eigh, Eigvalsh
from pytensor.tensor.linalg.decomposition.lu import LU, LUFactor, PivotToPermutations
from pytensor.tensor.linalg.decomposition.qr import QR
from pytensor.tensor.linalg.decomposition.schur import Schur
from pytensor.tensor.linalg.decomposition.svd import SVD

from leapjet.lowering import callbacks
from leapjet.lowering.registry import rule, traced_rule
from leapjet.lowering.values import Value
from leapjet.lowering.walk import Walk
from leapjet.numerics.factors import cholesky, diagonal, inexact, mirrored


@rule(Cholesky)
def cholesky_factor(node: Apply, a: Array) -> Array:
    """Factorise from one triangle, as LAPACK does. It gives NaN unless `a` is positive definite."""
    (a,) = inexact(a)
    factor = cholesky(a if node.op.lower else a.conj().T)
    return factor if node.op.lower else factor.conj().T


@rule(Eigh, Eigvalsh)
def symmetric_eigen(node: Apply, *matrices: Array) -> Any:
    """Solve `A v = w v` for a Hermitian `A`, or `A v = w B v` if a second matrix is given."""
    a, *metric = (mirrored(matrix, node.op.lower) for matrix in inexact(*matrices))
    if metric:
        # With B = L L', the problem A v = w B v is an ordinary one for L^-1 A L^-T.
        factor = cholesky(metric[0])
        half = jsl.solve_triangular(factor, a, lower=True)
        a = jsl.solve_triangular(factor, half.conj().T, lower=True)
    values, vectors = jnp.linalg.eigh(a)
    if isinstance(node.op, Eigvalsh):
        return values
    if metric:
        vectors = jsl.solve_triangular(factor, vectors, lower=True, trans="C")
    return values, vectors


@rule(Eig)
def eigen(node: Apply, a: Array) -> Any:
    return tuple(jnp.linalg.eig(*inexact(a)))


@rule(SVD)
def singular_values(node: Apply, a: Array) -> Any:
    """Compute the singular values, and the singular vectors if the Op asks for them."""
    (a,) = inexact(a)
    return jnp.linalg.svd(a, full_matrices=node.op.full_matrices, compute_uv=node.op.compute_uv)


@rule(LU)
def lu(node: Apply, a: Array) -> Any:
    """Factorise `A = P L U`, and give the permutation in the form that the Op asks for."""
    packed, _, order = lax.linalg.lu(*inexact(a))
    rank = min(a.shape)
    lower = jnp.tril(packed[:, :rank], -1) + jnp.eye(len(a), rank, dtype=packed.dtype)
    upper, rows = jnp.triu(packed[:rank]), _inverse_permutation(order)
    if node.op.permute_l:
        return lower[rows], upper
    return rows if node.op.p_indices else jnp.eye(len(a), dtype=packed.dtype)[rows], lower, upper


def _inverse_permutation(order: Array) -> Array:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))


@rule(LUFactor)
def lu_factor(node: Apply, a: Array) -> Any:
    """Give the packed LU factors and their pivots. The factors of a singular matrix are NaN."""
    packed, pivots, _ = lax.linalg.lu(*inexact(a))
    return jnp.where(jnp.all(diagonal(packed) != 0), packed, np.nan), pivots


@rule(PivotToPermutations)
def permutation(node: Apply, pivots: Array) -> Array:
    """Turn LAPACK's sequence of row swaps into a permutation."""
    order = lax.linalg.lu_pivots_to_permutation(pivots.astype(np.int32), len(pivots))
    return order if node.op.inverse else _inverse_permutation(order)


@rule(QR)
def qr(node: Apply, a: Array) -> list[Array]:
    """Factorise `A = Q R`, and give the parts that SciPy gives for the Op's mode."""
    (a,) = inexact(a)
    mode = node.op.mode
    shape = "economic" if mode in ("economic", "raw") else "full"
    q, r, *order = list(jsl.qr(a, mode=shape, pivoting=node.op.pivoting))
    if mode == "raw":
        reflectors, scales = jnp.linalg.qr(a[:, order[0]] if order else a, mode="raw")
        return [reflectors.T, scales, r, *order]
    return [r, *order] if mode == "r" else [q, r, *order]


@traced_rule(Schur)
def schur(walk: Walk, node: Apply, a: Value) -> Any:
    """Compute the Schur form. JAX has it only unsorted and on a CPU, so SciPy does the rest."""
    if node.op.sort is not None or walk.platform != "cpu":
        return callbacks.call_back(walk, node, a)
    return jsl.schur(inexact(walk.array(a))[0], output=node.op.output)
