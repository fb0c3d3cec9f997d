"""These rules lower sums, products, extremes and their running forms."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import pytensor.scalar.basic as ps
from jax import Array, lax
from pytensor.graph.basic import Apply
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Argmax, ProdWithoutZeros, Sum
from pytensor.tensor.sort import ArgSortOp, SortOp

from leapjet.backend.precision import widened
from leapjet.errors import UnsupportedError
from leapjet.lowering.registry import host_rule, inherited, rule
from leapjet.lowering.rules.scalars import FUNCTIONS

BLOCK = 128


def _axes(node: Apply) -> tuple[int, ...]:
    rank = node.inputs[0].type.ndim
    # PyTensor, like NumPy, lets a scalar be reduced along axis 0.
    is_whole = node.op.axis is None or not rank
    return tuple(range(rank)) if is_whole else tuple(a % rank for a in node.op.axis)


def _accumulated(node: Apply, x: Array) -> Array:
    """Cast `x` to the dtype of the result, so that a sum of booleans or small integers has room."""
    declared = np.dtype(node.outputs[0].type.dtype)
    if declared.kind == x.dtype.kind == "f":
        return x
    return x.astype(jnp.result_type(widened(declared)))


def summed(x: Array, axes: tuple[int, ...]) -> Array:
    """Sum over the axes. A long float32 sum goes in blocks, to round at less than its full size."""
    kept = [length for axis, length in enumerate(x.shape) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    if x.dtype != np.float32 or count <= 4 * BLOCK:
        return lax.reduce_sum(x, axes)
    x = jnp.moveaxis(x, axes, range(-len(axes), 0)).reshape(*kept, count)
    whole, last = count - count % BLOCK, len(kept)
    blocks = x[..., :whole].reshape(*kept, whole // BLOCK, BLOCK).sum(axis=-1)
    # Without the barrier XLA joins the two sums into one.
    return summed(lax.optimization_barrier(blocks), (last,)) + x[..., whole:].sum(axis=-1)


@rule(CAReduce)
def reduction(node: Apply, x: Array) -> Array:
    """Reduce over the node's axes by its scalar Op."""
    op, axes = node.op.scalar_op, _axes(node)
    x = _accumulated(node, x)
    if isinstance(op, ps.Add):
        return lax.reduce_or(x, axes) if x.dtype == bool else summed(x, axes)
    if isinstance(op, ps.Mul):
        return jnp.prod(x, axes, x.dtype)
    if isinstance(op, ps.Maximum | ps.Minimum):
        initial = node.op.initial_value(x.dtype) if getattr(node.op, "initial", False) else None
        return (jnp.max if isinstance(op, ps.Maximum) else jnp.min)(x, axes, initial=initial)
    if isinstance(op, ps.AND | ps.OR):
        return (lax.reduce_and if isinstance(op, ps.AND) else lax.reduce_or)(x, axes)
    if function := inherited(FUNCTIONS, op):
        return lax.reduce(x, np.asarray(op.identity).astype(x.dtype), function, axes)
    raise UnsupportedError(f"There is no JAX form of a reduction by {op}. Write it as a scan.")


@host_rule(Sum)
def sum_on_host(node: Apply, x: np.ndarray) -> np.ndarray:
    return x.sum(_axes(node), widened(node.outputs[0].type.dtype))


@rule(ProdWithoutZeros)
def product_without_zeros(node: Apply, x: Array) -> Array:
    """Multiply the entries that are not zero. If all are zero, so is the result."""
    x, axes = _accumulated(node, x), _axes(node)
    return jnp.where(jnp.any(x != 0, axes), jnp.prod(jnp.where(x != 0, x, 1), axes), 0)


@rule(Argmax)
def argmax(node: Apply, x: Array) -> Array:
    """Find the flat position of the largest entry over the node's axes."""
    axes = _axes(node)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes)]
    return jnp.argmax(x.transpose(*kept, *axes).reshape(shape), axis=-1)


@rule(CumOp)
def cumulative(node: Apply, x: Array) -> Array:
    """Compute a running sum or product."""
    function: Any = jnp.cumsum if node.op.mode == "add" else jnp.cumprod
    return function(_accumulated(node, x), axis=node.op.axis)


@rule(SortOp)
def sort(node: Apply, x: Array) -> Array:
    return jnp.sort(x, axis=node.op.axis)


@rule(ArgSortOp)
def argsort(node: Apply, x: Array) -> Array:
    return jnp.argsort(x, axis=node.op.axis, stable=True)
