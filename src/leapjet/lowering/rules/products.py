"""These rules lower matrix products."""

import numpy as np
from jax import Array
from pytensor.graph.basic import Apply
from pytensor.tensor.blas.batched import BatchedDot
from pytensor.tensor.math import Dot

from leapjet.lowering.registry import traced_rule
from leapjet.lowering.values import Datum, Value, shape_of
from leapjet.lowering.walk import Walk
from leapjet.numerics.factors import matmul

# Two copies of a smaller matrix still fit a core's cache.
LARGE_MATRIX = 2**16


def _is_large_data(value: Value) -> bool:
    return isinstance(value, Datum) and value.value.ndim == 2 and value.value.size >= LARGE_MATRIX


@traced_rule(Dot, BatchedDot)
def product(walk: Walk, node: Apply, a: Value, b: Value) -> Value:
    """Multiply matrices, with a special layout for large data times a vector."""
    if _is_large_data(a) and shape_of(b)[1:] == (1,):
        return _times_vector(walk, a, walk.array(b)[:, 0])[:, None]
    if _is_large_data(b) and shape_of(a)[:-1] == (1,):
        return _times_vector(walk, walk.derive(np.transpose, b), walk.array(a)[0])[None]
    return matmul(walk.array(a), walk.array(b))


def _times_vector(walk: Walk, matrix: Datum, vector: Array) -> Array:
    """Multiply with the matrix held with its long axis last, where XLA vectorises.

    So a predictor and its gradient read one copy of the data, which halves what a cache must hold.
    """
    rows, columns = shape_of(matrix)
    if rows <= columns:
        return matmul(walk.array(matrix), vector)
    return matmul(vector, walk.array(walk.derive(np.transpose, matrix)))
