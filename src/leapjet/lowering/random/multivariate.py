"""Draw normal vectors and matrices."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from pymc.distributions.multivariate import CARRV, MatrixNormalRV
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.random.op import RandomVariable

from leapjet.lowering.random.registry import as_real, sampler
from leapjet.lowering.random.stream import Shape, Stream
from leapjet.numerics.factors import cholesky

# By default a GPU rounds the factors of a float32 product to 10 bits.
_EXACT = lax.Precision.HIGHEST


def _square_root(method: str, cov: Array) -> Array:
    """Find a matrix `A` with `A @ A.T == cov`. It holds NaN if `method` finds none."""
    if method == "cholesky":
        return cholesky(cov)
    values, vectors = jnp.linalg.eigh(cov, symmetrize_input=False)
    if method == "eigh":
        # The zero eigenvalues of a singular matrix come out with either sign.
        rounding = 10 * cov.shape[-1] * np.finfo(cov.dtype).eps * values[..., -1:]
        values = jnp.where(values < -rounding, np.nan, values)
    # The singular values of a symmetric matrix are the sizes of its eigenvalues.
    return vectors * jnp.sqrt(jnp.abs(values))[..., None, :]


@sampler(
    MvNormalRV,
    "the covariance must be positive definite",
    lambda op, _, cov: ~jnp.isnan(_square_root(op.method, as_real(cov))),
    raw=True,
)
def multivariate_normal(
    stream: Stream, shape: Shape, op: MvNormalRV, mean: Array, cov: Array
) -> Array:
    """Draw `mean + A @ z`, where `A @ A.T == cov` and `z` is standard normal."""
    root = _square_root(op.method, as_real(cov))
    noise = stream.normal((*shape, root.shape[-1]))
    return as_real(mean) + jnp.einsum("...ij,...j->...i", root, noise, precision=_EXACT)


@sampler(MatrixNormalRV)
def matrix_normal(stream: Stream, shape: Shape, mean: Array, rows: Array, columns: Array) -> Array:
    """Draw `mean + rows @ Z @ columns.T`, from two Cholesky factors and standard normal `Z`."""
    noise = stream.normal((*shape, rows.shape[-1], columns.shape[-1]))
    return mean + jnp.einsum("...ij,...jk,...lk->...il", rows, noise, columns, precision=_EXACT)


def _car_factor(adjacency: Array, alpha: Array, tau: Array) -> Array:
    """Compute the Cholesky factor of the precision `tau * (D - alpha * W)`."""
    w = as_real(adjacency).reshape(adjacency.shape[-2:])
    degrees = jnp.diag(w.sum(axis=0))
    return cholesky(as_real(tau).reshape(()) * (degrees - as_real(alpha).reshape(()) * w))


def _valid_car(
    _: RandomVariable, mean: Array, adjacency: Array, alpha: Array, tau: Array, symmetric: Array
) -> Array:
    definite = jnp.isfinite(_car_factor(adjacency, alpha, tau)).all()
    return jnp.all(symmetric) & (jnp.abs(as_real(alpha)) < 1) & definite


@sampler(
    CARRV,
    "W must be symmetric with a neighbour in each row, alpha in (-1, 1) and tau positive",
    _valid_car,
    raw=True,
)
def conditional_autoregression(
    stream: Stream,
    shape: Shape,
    _: RandomVariable,
    mean: Array,
    adjacency: Array,
    alpha: Array,
    tau: Array,
    symmetric: Array,
) -> Array:
    """Draw with the covariance `inv(Q)`, for `Q = tau * (D - alpha * W)`, as in PyMC's density.

    PyMC's own sampler solves with all of `Q` in place of its factor, which gives `inv(Q @ Q)`.
    """
    factor = _car_factor(adjacency, alpha, tau)
    noise = stream.normal((*shape, len(factor)))
    solved = solve_triangular(factor, noise.reshape(-1, len(factor)).T, trans="T", lower=True)
    return as_real(mean) + solved.T.reshape(noise.shape)
