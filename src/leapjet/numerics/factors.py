"""Prepare, multiply and factorise matrices in ways that serve on any device."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def inexact(*arrays: Array) -> list[Array]:
    """Convert the arrays to a common floating-point or complex dtype."""
    return [jnp.asarray(array, jnp.result_type(*arrays, float)) for array in arrays]


def matmul(a: Array, b: Array) -> Array:
    """Multiply matrices with all their digits. By default a GPU rounds float32 to 10 bits."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def diagonal(a: Array, offset: int = 0) -> Array:
    """Read the last two axes' diagonal. The branch in `jnp.diagonal` slows Apple's GPUs."""
    rows, columns = a.shape[-2:]
    i = np.arange(max(-offset, 0), min(rows, columns - offset), dtype=np.int32)
    return jnp.asarray(a)[..., i, i + offset]


def mirrored(a: Array, lower: bool, conjugate: bool = True) -> Array:
    """Build the symmetric or Hermitian matrix that one triangle of `a` stands for."""
    kept = jnp.tri(len(a), dtype=bool)
    return jnp.where(kept if lower else kept.T, a, a.conj().T if conjugate else a.T)


def cholesky(a: Array) -> Array:
    """Factorise from the lower triangle, and give NaN unless the matrix is positive definite.

    Apple's GPUs, which have only single precision, return a finite, wrong factor otherwise.
    """
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    limits, size = jnp.finfo(a.dtype), a.shape[-1]
    if limits.bits == 64:
        return factor
    factor = jnp.tril(factor)
    product = matmul(factor, factor.conj().swapaxes(-1, -2))
    scale = jnp.sqrt(jnp.abs(diagonal(a)))
    # Several times the bound on a factorisation's rounding error.
    slack = 8 * (size + 1) * float(limits.eps) * scale[..., :, None] * scale[..., None, :]
    close = (jnp.tril(jnp.abs(product - a)) <= slack).all(axis=(-2, -1))
    positive = (diagonal(factor).real > 0).all(axis=-1)
    return jnp.where((close & positive)[..., None, None], factor, np.nan)
