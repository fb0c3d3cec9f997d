"""These rules lower the Ops that read a shape, or move entries without computing."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph.basic import Apply
from pytensor.printing import Print
from pytensor.tensor import basic
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import Bartlett, CpuContiguous, Repeat, Unique
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from leapjet.backend.upstream.pytensor import check_alloc_broadcast
from leapjet.lowering import host
from leapjet.lowering.registry import host_rule, raw_rule, rule, traced_rule
from leapjet.lowering.values import Value, is_traced, shape_of
from leapjet.lowering.walk import Walk
from leapjet.numerics import factors


@raw_rule(
    *(TypeCastingOp, DeepCopyOp, CpuContiguous, Print, MinibatchRandomVariable),
    *(basic.ScalarFromTensor, basic.TensorFromScalar),
)
def identity(walk: Walk, node: Apply, x: Value, *_: Value) -> list[Value]:
    return [x]


@raw_rule(Shape)
def shape(walk: Walk, node: Apply, x: Value) -> np.ndarray:
    return np.array(shape_of(x), np.int64)


@raw_rule(Shape_i)
def length(walk: Walk, node: Apply, x: Value) -> np.ndarray:
    return np.array(shape_of(x)[node.op.i], np.int64)


@raw_rule(SpecifyShape)
def specify_shape(walk: Walk, node: Apply, x: Value, *lengths: Value) -> list[Value]:
    """Check the declared lengths while tracing, and pass the array on."""
    expected = [None if n is None or is_traced(n) else int(walk.known(n)) for n in lengths]
    if any(n not in (None, actual) for n, actual in zip(expected, shape_of(x), strict=True)):
        raise ValueError(f"the shape is {shape_of(x)} where the model declares {tuple(expected)}")
    return [x]


@rule(Reshape, known=[1])
def reshape(node: Apply, x: Array, shape: np.ndarray) -> Array:
    return x.reshape(shape.tolist())


@rule(JoinDims)
def join_dims(node: Apply, x: Array) -> Array:
    return lax.collapse(x, node.op.start_axis, node.op.start_axis + node.op.n_axes)


@rule(SplitDims, known=[1])
def split_dims(node: Apply, x: Array, shape: np.ndarray) -> Array:
    return x.reshape(*x.shape[: node.op.axis], *shape.tolist(), *x.shape[node.op.axis + 1 :])


@rule(DimShuffle)
def dimshuffle(node: Apply, x: Array) -> Array:
    """Reorder the axes, and add or drop those of length 1."""
    order = [*node.op.shuffle, *node.op.drop]
    moved = x if order == sorted(order) else lax.transpose(x, order)
    return lax.reshape(moved, [1 if axis == "x" else x.shape[axis] for axis in node.op.new_order])


@host_rule(basic.Alloc)
def alloc_on_host(node: Apply, x: Any, *lengths: np.ndarray) -> np.ndarray:
    """Broadcast to a view, which takes no memory however large its shape."""
    return np.broadcast_to(x, _alloc_shape(node, x, lengths))


@rule(basic.Alloc, known=slice(1, None))
def alloc(node: Apply, x: Array, *lengths: np.ndarray) -> Array:
    return jnp.broadcast_to(x, _alloc_shape(node, x, lengths))


def _alloc_shape(node: Apply, x: Any, lengths: tuple[np.ndarray, ...]) -> tuple[int, ...]:
    shape = tuple(map(int, lengths))
    check_alloc_broadcast(node, x, shape)
    return shape


@host_rule(basic.AllocEmpty)
def alloc_empty(node: Apply, *lengths: np.ndarray) -> np.ndarray:
    return np.broadcast_to(host.as_host(node.outputs[0], 0), tuple(map(int, lengths)))


@rule(basic.AllocEmpty, basic.ARange, basic.Eye, basic.Nonzero, Bartlett, Unique, known=slice(None))
def sized_by_value(node: Apply, *values: np.ndarray) -> list[Any]:
    """Evaluate on the host an Op whose every input determines the shape of its result."""
    return list(host.evaluate(node, *values))


@rule(basic.MakeVector)
def make_vector(node: Apply, *entries: Array) -> Array:
    return jnp.stack(entries)


@rule(basic.Join)
def join(node: Apply, *parts: Array) -> Array:
    return jnp.concatenate(parts, node.op.axis)


@rule(basic.Split, known=[1])
def split(node: Apply, x: Array, sizes: np.ndarray) -> list[Array]:
    """Cut an array along an axis into parts of known sizes."""
    if len(sizes) != len(node.outputs):
        raise ValueError(f"there are {len(sizes)} sizes for {len(node.outputs)} parts")
    return list(lax.split(x, sizes.tolist(), node.op.axis % x.ndim))


@traced_rule(Repeat)
def repeat(walk: Walk, node: Apply, x: Value, counts: Value) -> Value:
    """Repeat entries by gathering them, at positions that the host computes from the counts."""
    if is_traced(counts):
        counts = walk.known(counts)
    sources = walk.derive(_repeated_positions, shape_of(x)[node.op.axis], counts)
    return jnp.take(walk.array(x), walk.array(sources), node.op.axis, mode="clip")


def _repeated_positions(length: int, counts: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(length), counts)


@rule(basic.ExtractDiag)
def diagonal(node: Apply, x: Array) -> Array:
    """Read a diagonal over the Op's two axes."""
    op = node.op
    return factors.diagonal(jnp.moveaxis(x, (op.axis1, op.axis2), (-2, -1)), op.offset)
