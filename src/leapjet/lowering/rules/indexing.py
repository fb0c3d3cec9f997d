"""These rules read and write by index. An index out of range is an error, where JAX would clamp."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)

from leapjet.backend.upstream.pytensor import check_write_broadcast
from leapjet.errors import DataIndexError, quoted
from leapjet.lowering import host
from leapjet.lowering.registry import host_rule, raw_rule
from leapjet.lowering.values import Datum, NeedsValue, Stepwise, Value, is_traced, shape_of
from leapjet.lowering.walk import Walk
from leapjet.numerics import grouping

READS = (Subtensor, AdvancedSubtensor)
WRITES = (IncSubtensor, AdvancedIncSubtensor)
_BASIC = (Subtensor, IncSubtensor)


def indices_of(node: Apply, items: Sequence[Any]) -> tuple[Any, ...]:
    """Arrange `items`, one for each input of an indexing node, as its indices and slices."""
    return unflatten_index_variables(items[1 + isinstance(node.op, WRITES) :], node.op.idx_list)


def checked_index(index: np.ndarray, length: int, holder: str, target: str) -> np.ndarray:
    """Check that the index is in range, and make its negative entries count from the start.

    `holder` and `target` name the index and the indexed array in the error.
    """
    index = np.asarray(index, np.int64)
    outside = (index < -length) | (index >= length)
    if outside.any():
        raise DataIndexError(
            f"{holder} holds index {index[outside].flat[0]}, but {target} has {length} entries "
            f"(0 to {length - 1}).\nIndices start at 0; pandas.factorize gives them in that form."
        )
    return np.asarray(
        np.where(index < 0, index + length, index), np.int32 if length < 2**31 else None
    )


def describe(variable: Variable, value: Value, otherwise: str) -> str:
    """Name a variable for a message by the user's variables behind it, or else as `otherwise`."""
    held = value.series if isinstance(value, Stepwise) else value
    names = sorted(held.names) if isinstance(held, Datum) else []
    if variable.name and variable.owner is None:
        return f"'{variable.name}'"
    names = names or host.source_names([variable])
    if len(names) == 1:
        return quoted(names)
    return f"{otherwise} from {quoted(names)}" if names else otherwise


def _mask_positions(mask: np.ndarray, shape: tuple[int, ...], axis: int, holder: str) -> np.ndarray:
    if mask.shape != shape:
        raise DataIndexError(
            f"{holder} gives a mask of shape {mask.shape} for an array of shape {shape}.\n"
            "Give pm.set_data all the data of one dimension together."
        )
    return np.nonzero(mask)[axis]


def _indices(walk: Walk, node: Apply, x: Value, flat: Sequence[Value]) -> list[Any]:
    """Make one slice or checked integer index for each axis. Masks become integers."""
    variables = node.inputs[len(node.inputs) - len(flat) :]
    shape, indices = shape_of(x), list[Any]()
    target = describe(node.inputs[0], x, "an array") if flat else ""
    given = unflatten_index_variables(flat, node.op.idx_list)
    for place, index in zip(node.op.idx_list, given, strict=True):
        if isinstance(index, slice):
            indices.append(index)
            continue
        holder, axis = describe(variables[place], index, "an array"), len(indices)
        if variables[place].type.dtype == "bool":
            mask = walk.known(index) if is_traced(index) else index
            masked = shape[axis : axis + len(shape_of(mask))]
            if not masked:
                raise ValueError("a single True or False cannot serve as an index")
            indices += [
                walk.derive(_mask_positions, mask, masked, i, holder) for i in range(len(masked))
            ]
        elif isinstance(index, Stepwise) and not walk.conditional:
            series = walk.derive(checked_index, index.series, shape[axis], holder, target)
            indices.append(Stepwise(series, index.step))
        elif is_traced(index):
            signed, length = walk.array(index).astype(int), shape[axis]
            message = f"{holder} gives an index outside {target}, which has {length} entries."
            walk.require((-length <= signed) & (signed < length), DataIndexError(message))
            indices.append(jnp.clip(jnp.where(signed < 0, signed + length, signed), 0, length - 1))
        else:
            indices.append(walk.derive(checked_index, index, shape[axis], holder, target))
    return indices + [slice(None)] * (len(shape) - len(indices))


def _window_table(length: int, start: Any, stop: Any, step: Any) -> np.ndarray:
    """Tabulate the positions that a slice selects, with a row for each step of a scan."""
    spans = [range(length)[slice(*bounds)] for bounds in np.broadcast(start, stop, step)]
    if len(set(map(len, spans))) > 1:
        return np.zeros(0, np.int32)
    return np.array(spans, np.int32).reshape(len(spans), -1)


def _positions(walk: Walk, node: Apply, index: slice, length: int) -> range | Array:
    """Find what a slice selects: a range, or traced positions if it moves with a scan."""
    bounds = (index.start, index.stop, index.step)
    moving = [bound.step for bound in bounds if isinstance(bound, Stepwise)]
    if not moving:
        return range(length)[slice(*(b if b is None else int(walk.known(b)) for b in bounds))]
    on_device = any(isinstance(bound, jax.Array) for bound in bounds)
    if (
        on_device
        or not isinstance(node.op, _BASIC)
        or any(step is not moving[0] for step in moving)
    ):
        raise NeedsValue
    series = [bound.series if isinstance(bound, Stepwise) else bound for bound in bounds]
    table = walk.derive(_window_table, length, *series)
    if len(shape_of(table)) != 2:
        raise NeedsValue
    return walk.array(Stepwise(table, moving[0]))


def _as_slice(span: range) -> slice:
    return (
        slice(span.start, span.stop if span.stop >= 0 else None, span.step) if span else slice(0, 0)
    )


def _resolved(walk: Walk, node: Apply, x: Value, indices: Sequence[Any]) -> list[Any]:
    """Turn each index into a range, a Python integer or an array."""
    resolved = list[Any]()
    for index, length in zip(indices, shape_of(x), strict=True):
        if isinstance(index, slice):
            resolved.append(_positions(walk, node, index, length))
        elif isinstance(index, np.ndarray) and index.ndim == 0:
            resolved.append(int(index))
        else:
            resolved.append(walk.array(index))
    return resolved


def _jax_index(node: Apply, resolved: Sequence[Any]) -> tuple[Any, ...]:
    has_arrays = any(getattr(index, "ndim", 0) for index in resolved)
    if has_arrays and isinstance(node.op, _BASIC):
        # A moving window: every slice becomes an axis of an open grid, which keeps their order.
        spans = [np.array(i, np.int32) if isinstance(i, range) else i for i in resolved]
        grid = iter(jnp.ix_(*(span for span in spans if np.ndim(span))))
        return tuple(next(grid) if np.ndim(span) else span for span in spans)
    return tuple(_as_slice(index) if isinstance(index, range) else index for index in resolved)


@raw_rule(*READS)
def read(walk: Walk, node: Apply, x: Value, *flat: Value) -> Value:
    """Lower `x[indices]`, with every index checked."""
    indices = _indices(walk, node, x, flat)
    if not any(map(is_traced, (x, *flat))):
        return walk.on_host(node, [x, *flat])
    index = _jax_index(node, _resolved(walk, node, x, indices))
    array = jnp.asarray(walk.array(x))
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@raw_rule(*WRITES)
def write(walk: Walk, node: Apply, x: Value, y: Value, *flat: Value) -> Value:
    """Lower setting `x[indices]` to `y`, or adding `y` there, with every index checked."""
    op = node.op
    if _is_whole_traced_mask(node, flat):
        mask, old, new = map(walk.array, (flat[0], x, y))
        mask = mask.reshape(mask.shape + (1,) * (old.ndim - mask.ndim))
        new = new.reshape(new.shape[1:]) if new.ndim > old.ndim - flat[0].ndim else new
        return jnp.where(mask, new if op.set_instead_of_inc else old + new, old)
    indices = _indices(walk, node, x, flat)
    if not any(map(is_traced, (x, y, *flat))):
        return walk.on_host(node, [x, y, *flat])
    resolved = _resolved(walk, node, x, indices)
    array = jnp.asarray(walk.array(x))
    update = jnp.asarray(walk.array(y), array.dtype)
    if isinstance(op, IncSubtensor) and not any(getattr(i, "ndim", 0) for i in resolved):
        return _write_block(array, update, resolved, op.set_instead_of_inc)
    if isinstance(op, AdvancedIncSubtensor) and isinstance(resolved[0], jax.Array | np.ndarray):
        check_write_broadcast(op, node, array, update, resolved[0])
    is_planned = walk.platform != "cpu" and isinstance(op, AdvancedIncSubtensor)
    if is_planned and _has_indices_on_host(indices):
        return _write_by_reading(walk, op, array, update, indices, resolved)
    place = array.at[_jax_index(node, resolved)]
    # On Apple's GPUs a write out of range is undefined, so there even checked indices are clipped.
    mode = "clip" if walk.platform == "mps" else "promise_in_bounds"
    options: dict[str, Any] = {"mode": mode, "wrap_negative_indices": False}
    if op.set_instead_of_inc:
        return place.set(update, **options)
    if getattr(op, "ignore_duplicates", False):
        return place.set(place.get(**options) + update, **options)
    return place.add(update, **options)


def _has_indices_on_host(indices: Sequence[Any]) -> bool:
    arrays = [index for index in indices if not isinstance(index, slice)]
    return bool(arrays) and not any(map(is_traced, arrays))


def _write_by_reading(
    walk: Walk, op: Any, x: Array, y: Array, indices: Sequence[Any], resolved: Sequence[Any]
) -> Array:
    """Write at indices that the host has, without the scatter that a GPU runs in no fixed order."""
    axes = [axis for axis, index in enumerate(indices) if not isinstance(index, slice)]
    spans = [resolved[axis] if axis not in axes else range(n) for axis, n in enumerate(x.shape)]
    lengths = [x.shape[axis] for axis in axes]
    rest = [len(span) for axis, span in enumerate(spans) if axis not in axes]
    selected = np.broadcast_shapes(*(shape_of(indices[axis]) for axis in axes))
    # As in NumPy, the axes of the indices stay where they are if no slice comes between them.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    y = jnp.broadcast_to(y, (*rest[:first], *selected, *rest[first:]))
    if y.size == 0:
        return x
    y = jnp.moveaxis(y, range(first, first + len(selected)), range(len(selected)))
    y = y.reshape(-1, *rest)
    length = math.prod(lengths)
    places = walk.derive(_flat_places, *(indices[axis] for axis in axes), *lengths)
    old = jnp.moveaxis(x[tuple(map(_as_slice, spans))], axes, range(len(axes)))
    old = old.reshape(length, *rest)
    if op.set_instead_of_inc or op.ignore_duplicates:
        writers = walk.array(walk.derive(grouping.last_writers, places, length))
        if op.set_instead_of_inc:
            new = grouping.replace_by_place(old, y, writers)
        else:
            new = old + grouping.replace_by_place(jnp.zeros_like(old), y, writers)
    else:
        plan = walk.derive(grouping.summing_tables, places, length)
        count = len(plan.value if isinstance(plan, Datum) else plan)
        tables = [walk.array(walk.derive(operator.getitem, plan, i)) for i in range(count)]
        new = old + grouping.sum_by_place(y, tables)
    new = jnp.moveaxis(new.reshape(*lengths, *rest), range(len(axes)), axes)
    return _write_block(x, new, spans, replace=True)


def _flat_places(*indices_then_lengths: Any) -> np.ndarray:
    """Turn one index for each of several axes into positions in those axes flattened."""
    count = len(indices_then_lengths) // 2
    return np.ravel(
        np.ravel_multi_index(indices_then_lengths[:count], indices_then_lengths[count:])
    )


def _is_whole_traced_mask(node: Apply, flat: Sequence[Value]) -> bool:
    """Tell whether one value goes everywhere under a traced mask, whose count is then of no use."""
    if node.op.idx_list != (0,) or not isinstance(flat[0], jax.Array) or flat[0].dtype != bool:
        return False
    x, y = node.inputs[:2]
    return y.type.ndim <= x.type.ndim - flat[0].ndim or y.type.shape[0] == 1


def _write_block(x: Array, y: Array, resolved: Sequence[Any], replace: bool) -> Array:
    """Write by slices and scalars, without the scatter that would split XLA's CPU loop."""
    spans = [index if isinstance(index, range) else range(1) for index in resolved]
    kept = [len(index) for index in resolved if isinstance(index, range)]
    y = jnp.broadcast_to(y, kept).reshape([len(span) for span in spans])
    if y.size == 0:
        return x
    if backwards := [axis for axis, span in enumerate(spans) if span.step < 0]:
        y = lax.rev(y, backwards)
    starts = [
        jnp.asarray(min(index[0], index[-1]) if isinstance(index, range) else index, np.int32)
        for index in resolved
    ]
    gaps = [(0, 0, abs(span.step) - 1) for span in spans]
    strided = any(gap for *_, gap in gaps)
    block = lax.pad(y, np.zeros((), y.dtype), gaps) if strided else y
    if strided or not replace:
        old = lax.dynamic_slice(x, starts, block.shape, allow_negative_indices=False)
        if replace:
            block = jnp.where(lax.pad(jnp.ones(y.shape, bool), False, gaps), block, old)
        else:
            block = old + block
    return lax.dynamic_update_slice(x, block, starts, allow_negative_indices=False)


@host_rule(Subtensor)
def slice_on_host(node: Apply, x: np.ndarray, *flat: np.ndarray) -> np.ndarray:
    return x[unflatten_index_variables([int(index) for index in flat], node.op.idx_list)]
