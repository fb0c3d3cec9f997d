"""Gathers and scatters in a loop over rows. Every index is clamped, so none leaves its array."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from leapjet.lowering.fused.arrays import Rows, Shape, Unsupported, of_one_row, strides_of
from leapjet.lowering.fused.nodes import Node, where
from leapjet.lowering.fused.translation import MOST_ENTRIES, Term, Translation, shaped_as
from leapjet.options.fused_loop import FUSED_LOOP


class _Access(NamedTuple):
    """How the entries that are read or added correspond to those of the indexed array."""

    shape: Shape
    """The shape of what is read or added."""
    windows: dict[int, int]
    """This maps each axis of it that no index runs along to an axis of the indexed array."""
    indexed: Sequence[int]
    """The axis of the indexed array for each part of an index."""

    @property
    def batch(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.windows]


class _Place(NamedTuple):
    """Where an entry is read or added: along each axis, a fixed offset plus an index."""

    entry: Shape
    offsets: list[int]
    indices: dict[int, Node]


def gather(state: Translation, equation: JaxprEqn) -> None:
    """Read a table, or the row's own entries, at each row's index."""
    array, indices = equation.invars
    result: Any = equation.outvars[0]
    numbers = equation.params["dimension_numbers"]
    if result.aval.dtype.kind not in "fb":
        raise Unsupported
    access = _access(
        equation, result, numbers.offset_dims, numbers.collapsed_slice_dims, numbers.start_index_map
    )
    axes, space, places = _places(state, access, array, indices)
    nodes = np.empty(of_one_row(access.shape, axes), object)
    if state.is_inside(array) and (own := _own_axis(state, array, places, space)) is not None:
        entries = state.nodes(array, (own,), space)
        for place in places:
            (first, _), *others = _matches(state, access, array, place, entries, own)
            nodes[place.entry] = entries[first]
            for entry, is_it in others:
                nodes[place.entry] = where(is_it, entries[entry], nodes[place.entry])
    else:
        base, strides = state.view(array)
        for place in places:
            flat = _flat(access, array, place, strides)
            nodes[place.entry] = state.entry(base, result.aval.dtype, *flat)
    state.define(result, Rows(nodes, axes, space))
    for node in nodes.flat:
        state.spared.setdefault((node, space), ("gather", math.prod(space)))


def scatter_add(state: Translation, equation: JaxprEqn) -> None:
    """Add to a total, or to the row's own entries, at each row's index."""
    array, indices, added = equation.invars
    result: Any = equation.outvars[0]
    numbers = equation.params["dimension_numbers"]
    if result.aval.dtype.kind != "f":
        raise Unsupported
    access = _access(
        equation,
        added,
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
    )
    axes, space, places = _places(state, access, array, indices, added)
    values = state.nodes(added, axes, space)
    if (own := _own_axis(state, array, places, space)) is not None:
        entries = state.nodes(array, (own,), space).copy()
        for place in places:
            for entry, is_it in _matches(state, access, array, place, entries, own):
                entries[entry] += where(is_it, values[place.entry], 0.0)
        state.define(result, Rows(entries, (own,), space))
    else:
        strides = strides_of(result.aval.shape)
        terms = [Term(values[p.entry], *_flat(access, array, p, strides)) for p in places]
        if not all(term.shift and term.shift.columns for term in terms):
            raise Unsupported
        state.bring_out(array)
        total = state.total(space, result.aval.size, terms)
        state.step(lambda x, flat: [x + shaped_as(result, flat)], [array, total], [result])
    state.spared[result] = ("scatter-add", math.prod(access.shape))


def _access(
    equation: JaxprEqn,
    moved: Any,
    windows: Sequence[int],
    collapsed: Sequence[int],
    indexed: Sequence[int],
) -> _Access:
    array: Any = equation.invars[0].aval
    modes = (GatherScatterMode.PROMISE_IN_BOUNDS, GatherScatterMode.CLIP)
    if (
        equation.params["mode"] not in modes
        or equation.params["dimension_numbers"].operand_batching_dims
        or not 0 < array.size < MOST_ENTRIES
    ):
        raise Unsupported
    kept = [axis for axis in range(array.ndim) if axis not in collapsed]
    return _Access(moved.aval.shape, dict(zip(windows, kept, strict=True)), indexed)


def _places(
    state: Translation, access: _Access, array: Any, indices: Any, *added: Any
) -> tuple[Shape, Shape, list[_Place]]:
    """Find the rows of what is read or added, and the place of each entry of a row."""
    batch = access.batch
    forms = [state.form(atom) for atom in added]
    if isinstance(form := state.form(indices), Rows):
        if max(form.axes) == len(batch):
            raise Unsupported
        forms.append(form._replace(axes=tuple(batch[axis] for axis in form.axes)))
    axes, space = state.find_rows(access.shape, forms)
    if not set(axes) <= set(batch):
        raise Unsupported
    starts = state.nodes(indices, tuple(map(batch.index, axes)), space)
    places = []
    for entry in np.ndindex(of_one_row(access.shape, axes)):
        offsets = [0] * array.aval.ndim
        for axis, along in access.windows.items():
            offsets[along] = entry[axis]
        start = starts[tuple(entry[axis] for axis in batch)]
        places.append(_Place(entry, offsets, dict(zip(access.indexed, start, strict=True))))
    return axes, space, places


def _own_axis(state: Translation, array: Any, places: Sequence[_Place], space: Shape) -> int | None:
    """Find an axis of the array along which each row indexes itself, as in `p[arange(n), y]`."""
    form = state.form(array)
    for axis in places[0].indices:
        if (
            (array.aval.shape[axis],) == space
            and (not isinstance(form, Rows) or form.axes == (axis,))
            and array.aval.size // space[0] * len(places) <= FUSED_LOOP.most_comparisons
            and all(state.counts_rows(p.indices[axis]) and not p.offsets[axis] for p in places)
        ):
            return axis
    return None


def _clamped(access: _Access, array: Any, place: _Place, axis: int) -> Node:
    lengths = [access.shape[own] for own, along in access.windows.items() if along == axis]
    index, last = place.indices[axis], float(array.aval.shape[axis] - math.prod(lengths))
    return where(index > 0.0, where(index < last, index, last), 0.0)


def _flat(access: _Access, array: Any, place: _Place, strides: Shape) -> tuple[int, Node | None]:
    """Give a place as an offset and an index in a flat array."""
    steps = [_clamped(access, array, place, axis) * float(strides[axis]) for axis in place.indices]
    offset = sum(map(operator.mul, place.offsets, strides))
    return offset, reduce(operator.add, steps) if steps else None


def _matches(
    state: Translation, access: _Access, array: Any, place: _Place, entries: np.ndarray, own: int
) -> Iterator[tuple[Shape, Node]]:
    """List the entries of a row that a place may be, each with the condition that it is."""
    for entry in np.ndindex(entries.shape):
        is_it = state.graph.constant(True)
        for axis, offset in enumerate(place.offsets):
            if axis not in place.indices:
                is_it &= entry[axis] == offset
            elif axis != own:
                is_it &= _clamped(access, array, place, axis).then("eq", entry[axis] - offset)
        if not is_it.equals(False):
            yield entry, is_it
