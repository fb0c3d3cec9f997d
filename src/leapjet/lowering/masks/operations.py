"""Say how each Op acts on padded arrays. A function gives None if it has no fixed-shape form."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.scalar.basic as ps
import pytensor.tensor as pt
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, AllocEmpty, ARange, Join
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.sort import ArgSortOp, SortOp

from leapjet.lowering.masks.ragged import (
    Bounded,
    Form,
    Ragged,
    agreed,
    aligned,
    along,
    fitted,
    length_of,
    padded,
    true_positions,
    with_rank,
)
from leapjet.lowering.registry import registering

PADDED: dict[type, Callable[..., Any]] = {}

_NOT_EMPTY = CheckAndRaise(ValueError, "A mask or a slice leaves no entries to take an extreme of.")
_HAS_ROOM = CheckAndRaise(ValueError, "A length that depends on a parameter exceeds its bound.")


def _on[F: Callable[..., Any]](*ops: type) -> Callable[[F], F]:
    return registering(PADDED, ops)


def _on_ragged[F: Callable[..., Any]](*ops: type) -> Callable[[F], F]:
    """Register a function for the nodes whose first input is ragged."""

    def guarded(function: F) -> Callable[..., Form | None]:
        return lambda node, x, *rest: function(node, x, *rest) if isinstance(x, Ragged) else None

    return registering(PADDED, ops, guarded)


@_on(Elemwise)
def elementwise(node: Apply, *forms: Form) -> list[Form]:
    """Apply the Op to operands whose padding has been aligned."""
    arrays, layout = aligned(forms)
    results = node.op.make_node(*arrays).outputs
    return [layout._replace(padded=result) for result in results] if layout else results


@_on_ragged(ViewOp, DeepCopyOp, CheckAndRaise)
def unchanged(node: Apply, x: Ragged, *others: Form) -> Form:
    return x._replace(padded=node.op(x.padded, *map(padded, others)))


@_on_ragged(DimShuffle)
def dimshuffle(node: Apply, x: Ragged) -> Form:
    """Follow the ragged axis to its new place. If it is dropped, its length must be 1."""
    order = node.op.new_order
    if x.axis in order:
        return Ragged(x.padded.dimshuffle(order), order.index(x.axis), x.length)
    return fitted(x, pt.constant(1)).dimshuffle(order)


@_on_ragged(Shape, Shape_i)
def shape(node: Apply, x: Ragged) -> Form:
    """Give the true lengths, with the padded ones as their bounds."""
    x = x._replace(length=disconnected_grad(x.length))
    lengths = [length_of(x, axis) for axis in range(x.padded.ndim)]
    if isinstance(node.op, Shape):
        return Bounded(pt.stack(lengths), x.padded.shape)
    return Bounded(x.length, x.capacity) if node.op.i == x.axis else lengths[node.op.i]


@_on_ragged(SpecifyShape)
def specify_shape(node: Apply, x: Ragged, *lengths: Form) -> Form:
    """End the padding if the ragged axis is declared to have a fixed length."""
    declared = node.outputs[0].type.shape[x.axis]
    return (
        x if declared is None else node.op(fitted(x, pt.constant(declared)), *map(padded, lengths))
    )


def _extreme(dtype: str, largest: bool) -> Any:
    if np.dtype(dtype).kind in "iu":
        return np.iinfo(dtype).max if largest else np.iinfo(dtype).min
    return largest if dtype == "bool" else np.inf if largest else -np.inf


@_on_ragged(CAReduce, Argmax)
def reduction(node: Apply, x: Ragged) -> Form | None:
    """Reduce after filling the padding with a value that has no effect, such as 0 in a sum."""
    op, rank = node.op, x.padded.ndim
    axes = range(rank) if op.axis is None else [axis % rank for axis in op.axis]
    if x.axis not in axes:
        place = x.axis - sum(axis < x.axis for axis in axes)
        return Ragged(op(x.guard(x.padded)), place, x.length)
    scalar = ps.maximum if isinstance(op, Argmax) else op.scalar_op
    if not isinstance(scalar, ps.Maximum | ps.Minimum):
        return op(x.filled(np.asarray(scalar.identity).astype(x.padded.dtype)))
    if isinstance(op, Argmax) and len(axes) > 1 and x.axis != min(axes):
        return None
    if not getattr(op, "initial", False):
        x = x._replace(length=_NOT_EMPTY(x.length, x.length > 0))
    return op(x.filled(_extreme(x.padded.dtype, isinstance(scalar, ps.Minimum))))


@_on_ragged(CumOp, SortOp, ArgSortOp)
def in_order(node: Apply, x: Ragged) -> Form:
    """Accumulate or sort, with padding that stays at the end."""
    # NaN sorts after infinity.
    last = np.nan if x.padded.dtype.startswith("float") else _extreme(x.padded.dtype, largest=True)
    return x._replace(padded=node.op(x.filled(1 if isinstance(node.op, CumOp) else last)))


@_on(Dot, Blockwise)
def product(node: Apply, *forms: Form) -> Form | None:
    """Multiply matrices, with zeros in the padding so that it adds nothing."""
    if not isinstance(getattr(node.op, "core_op", node.op), Dot):
        return None
    a, b = forms
    last = padded(a).ndim - 1
    inner = [isinstance(f, Ragged) and f.axis == axis for f, axis in ((a, last), (b, last - 1))]
    ragged = [form for form in forms if isinstance(form, Ragged)]
    if not any(inner):
        if len(ragged) != 1:
            return None
        arrays = [f.filled(0) if isinstance(f, Ragged) else padded(f) for f in forms]
        return ragged[0]._replace(padded=node.op(*arrays))
    if sum(inner) != len(ragged):
        return None
    length = agreed([length_of(a, last), length_of(b, last - 1)])
    room = slice(pt.minimum(padded(a).shape[last], padded(b).shape[last - 1]))
    left = Ragged(padded(a)[along(last, room)], last, length)
    right = Ragged(padded(b)[along(last - 1, room)], last - 1, length)
    return node.op(left.filled(0), right.filled(0))


@_on(Join)
def join(node: Apply, *parts: Form) -> Form | None:
    """Concatenate, and move the padding of all the parts to the end."""
    axis = node.op.axis % padded(parts[0]).ndim
    ragged = [part for part in parts if isinstance(part, Ragged)]
    if not ragged:
        return None
    if all(part.axis != axis for part in ragged):
        arrays, layout = aligned(parts)
        return layout._replace(padded=node.op(*arrays)) if layout else node.op(*arrays)
    if any(part.axis != axis for part in ragged):
        return None
    valid = [pt.arange(padded(part).shape[axis]) < length_of(part, axis) for part in parts]
    kept = true_positions(pt.concatenate(valid))
    entries = node.op(*map(padded, parts))[along(axis, kept.padded)]
    return Ragged(entries, axis, kept.length).guarded()


@_on_ragged(Reshape)
def flatten(node: Apply, x: Ragged, shape: Form) -> Form | None:
    """Reshape to a vector, if the first axis is the ragged one, so that the padding stays last."""
    if x.axis != 0 or node.op.ndim != 1:
        return None
    size, asked = x.length * pt.prod(x.padded.shape[1:]), padded(shape)[0]
    return Ragged(x.padded.ravel(), 0, agreed([size, pt.switch(asked < 0, size, asked)]))


def bounded_length(length: Bounded) -> Variable:
    """Return the length's value, behind a check that it does not exceed its bound."""
    value = pt.as_tensor(length.value).astype("int64")
    return _HAS_ROOM(value, value <= length.bound)


@_on(Alloc, AllocEmpty)
def alloc(node: Apply, *forms: Form) -> Form | None:
    """Allocate room for the bound of the one length that varies."""
    rank = node.outputs[0].type.ndim
    entries, lengths = forms[: len(forms) - rank], forms[len(forms) - rank :]
    loose = [(axis, n) for axis, n in enumerate(lengths) if isinstance(n, Bounded)]
    if len(loose) != 1:
        return None
    ((axis, length),) = loose
    sizes = [n.bound if isinstance(n, Bounded) else n for n in lengths]
    result = Ragged(pt.zeros(sizes, node.outputs[0].dtype), axis, bounded_length(length))
    if not entries:
        return result
    (x,) = entries
    return elementwise(pt.second(result.padded, result.padded).owner, result, with_rank(x, rank))


@_on(ARange)
def arange(node: Apply, start: Form, stop: Form, step: Form) -> Form | None:
    """Count up to the bound of a stop that varies, and mark the excess as padding."""
    if not (isinstance(stop, Bounded) and isinstance(step, Constant) and step.data > 0):
        return None
    if isinstance(start, Bounded) or np.dtype(stop.value.dtype).kind not in "iu":
        return None
    count = pt.maximum(pt.ceil((bounded_length(stop) - start) / step), 0).astype("int64")
    return Ragged(node.op(start, stop.bound, step), 0, count)
