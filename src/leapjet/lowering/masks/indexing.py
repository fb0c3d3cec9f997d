"""Read and write where a mask, a slice's bound or the array's own length varies."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise

from leapjet.lowering.masks.ragged import (
    Form,
    NoFixedForm,
    Ragged,
    aligned,
    along,
    length_of,
    padded,
    true_positions,
    with_rank,
)

_IN_RANGE = CheckAndRaise(
    IndexError, "An index lies outside an array whose length depends on a parameter."
)
_MASK_FITS = CheckAndRaise(IndexError, "A mask does not have the shape of the array it indexes.")


def nonzero(x: Form) -> list[Ragged]:
    """Find the positions of the nonzero entries, as one padded vector for each axis."""
    mask = pt.neq(x.filled(0) if isinstance(x, Ragged) else padded(x), 0)
    found = true_positions(mask.ravel())
    rest, positions = found.padded, []
    for axis in range(mask.ndim - 1, 0, -1):
        positions.append(rest % mask.shape[axis])
        rest = rest // mask.shape[axis]
    return [found._replace(padded=position) for position in reversed([*positions, rest])]


def _from_start(index: Variable, length: Variable) -> Variable:
    index = pt.as_tensor(index).astype("int64")
    return pt.switch(index < 0, index + length, index)


def _checked(index: Variable, length: Variable) -> Variable:
    index = _from_start(index, length)
    return _IN_RANGE(index, pt.all((index >= 0) & (index < length)))


def _sliced(x: Variable, axis: int, length: Variable, span: slice) -> Ragged:
    """Apply Python's rules for a slice to the first `length` entries."""
    if not (span.step is None or isinstance(span.step, Constant)):
        raise NoFixedForm
    step = 1 if span.step is None else int(span.step.data)
    low, high = (0, length) if step > 0 else (-1, length - 1)
    first, last = (low, high) if step > 0 else (high, low)
    start = first if span.start is None else pt.clip(_from_start(span.start, length), low, high)
    stop = last if span.stop is None else pt.clip(_from_start(span.stop, length), low, high)
    count = pt.maximum(-((start - stop) // step), 0)
    if step > 0 and (span.start is None or _is_natural(span.start)):
        end = span.stop if _is_natural(span.stop) else None
        return Ragged(x[along(axis, slice(span.start, end, span.step))], axis, count)
    positions = pt.clip(start + step * pt.arange(x.shape[axis]), 0, x.shape[axis] - 1)
    return Ragged(x[along(axis, positions)], axis, count).guarded()


def _is_natural(bound: Variable | None) -> bool:
    return isinstance(bound, Constant) and bound.data >= 0


def read(x: Form, indices: Sequence[Any], moving: Sequence[bool]) -> Form:
    """Build `x[indices]`. `moving` marks the masks and slices whose count of entries varies."""
    expanded, loose = list[Any](), set[int]()
    for index, moves in zip(indices, moving, strict=True):
        axis = len(expanded)
        if isinstance(index, slice) or padded(index).dtype != "bool":
            loose |= {axis} if moves and isinstance(index, slice) else set()
            expanded.append(index)
            continue
        mask = padded(index)
        fits = [pt.eq(length_of(index, i), length_of(x, axis + i)) for i in range(mask.ndim)]
        if moves:
            expanded += [p._replace(length=_MASK_FITS(p.length, *fits)) for p in nonzero(index)]
        else:
            expanded += [_MASK_FITS(positions, *fits) for positions in mask.nonzero()]
    expanded += [slice(None)] * (padded(x).ndim - len(expanded))
    loose |= {x.axis} if isinstance(x, Ragged) else set()
    return _gathered(x, expanded, loose)


def _gathered(x: Form, indices: list[Any], loose: set[int]) -> Form:
    picked = [axis for axis, index in enumerate(indices) if not isinstance(index, slice)]
    ragged = [axis for axis in picked if isinstance(indices[axis], Ragged)]
    sliced = sorted(loose.difference(picked))
    rank = max((padded(indices[axis]).ndim for axis in picked), default=0)
    if len(sliced) + bool(ragged) > 1 or (ragged and rank > 1):
        raise NoFixedForm
    # NumPy puts the axes of array indices first unless those indices are adjacent.
    group = picked[0] if picked and picked[-1] - picked[0] < len(picked) else 0
    array, layout = padded(x), None
    if ragged:
        positions, layout = aligned(
            [indices[axis] if axis in ragged else pt.atleast_1d(indices[axis]) for axis in picked]
        )
        for axis, position in zip(picked, positions, strict=True):
            indices[axis] = pt.switch(layout.valid, position, 0) if layout else position
    for axis in loose.intersection(picked):
        length = length_of(x, axis)
        # Padding reads entry 0, which an empty array has only in its own padding.
        indices[axis] = _checked(indices[axis], pt.maximum(length, 1) if layout else length)
    if sliced:
        (axis,) = sliced
        part = _sliced(array, axis, length_of(x, axis), indices[axis])
        indices[axis] = slice(None)
        place = axis - sum(other < axis for other in picked)
        return Ragged(part.padded[*indices], place + (rank if group <= place else 0), part.length)
    if layout is None:
        return array[*indices]
    return Ragged(array[*indices], group, layout.length).guarded()


def write(op: Op, x: Form, y: Form, indices: Sequence[Any], moving: Sequence[bool]) -> Form:
    """Build the array that `op` makes by setting `x[indices]` to `y`, or by adding `y` there.

    The same indices first read the flat positions of `x`, and the padding goes to a spare slot.
    """
    array = padded(x)
    labels = pt.arange(array.size).reshape(array.shape, ndim=array.ndim)
    targets = read(x._replace(padded=labels) if isinstance(x, Ragged) else labels, indices, moving)
    (positions, update), layout = aligned([targets, with_rank(y, padded(targets).ndim)])
    if layout:
        positions = pt.switch(layout.valid, positions, array.size)
    flat = pt.concatenate([array.ravel(), pt.zeros(1, array.dtype)])
    changed = pt.inc_subtensor(
        flat[positions],
        update,
        set_instead_of_inc=op.set_instead_of_inc,
        ignore_duplicates=getattr(op, "ignore_duplicates", False),
    )
    result = changed[:-1].reshape(array.shape, ndim=array.ndim)
    return x._replace(padded=result) if isinstance(x, Ragged) else result
