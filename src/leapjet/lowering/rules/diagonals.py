"""These rules build matrices along their diagonals."""

import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array, lax
from pymc.math import BatchedDiag
from pytensor.graph.basic import Apply
from pytensor.tensor.extra_ops import FillDiagonal, FillDiagonalOffset
from pytensor.tensor.linalg.constructors import BlockDiagonal

from leapjet.lowering.registry import rule


@rule(BlockDiagonal)
def block_diagonal(node: Apply, *blocks: Array) -> Array:
    return jsl.block_diag(*blocks)


@rule(BatchedDiag)
def batched_diagonal(node: Apply, x: Array) -> Array:
    return jnp.where(jnp.eye(x.shape[1], dtype=bool), x[:, :, None], 0)


@rule(FillDiagonal, FillDiagonalOffset)
def fill_diagonal(node: Apply, x: Array, value: Array, offset: Array | int = 0) -> Array:
    """Put `value` on the diagonal that lies `offset` above the main one."""
    first, *others = (lax.broadcasted_iota(np.int32, x.shape, axis) for axis in range(x.ndim))
    on_diagonal = jnp.all(jnp.stack([other - first == offset for other in others]), axis=0)
    return jnp.where(on_diagonal, value, x)
