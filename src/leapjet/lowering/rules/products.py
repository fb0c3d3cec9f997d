"""Matrix products."""

import jax.numpy as jnp
from jax import Array, lax
from pytensor.graph.basic import Apply
from pytensor.tensor.blas.batched import BatchedDot
from pytensor.tensor.math import Dot

from leapjet.lowering.registry import rule


@rule(Dot, BatchedDot)
def product(node: Apply, a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
