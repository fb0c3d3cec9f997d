"""Hold a symbolic array whose length varies along one axis at the front of a fixed one."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import pytensor.tensor as pt
from pytensor.gradient import zero_grad
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise

_SAME_LENGTH = CheckAndRaise(
    ValueError, "Lengths do not match: one of them depends on a parameter, by a mask or a slice."
)


class NoFixedForm(Exception):
    """The operands vary in a way that one padded axis cannot express."""


class Ragged(NamedTuple):
    """This stands for `padded`, cut to `length` along `axis`. The padding may hold even NaN."""

    padded: Variable
    axis: int
    length: Variable

    @property
    def capacity(self) -> Variable:
        """Return the length of the ragged axis with its padding."""
        return self.padded.shape[self.axis]

    @property
    def valid(self) -> Variable:
        """Mark the entries that are not padding, in a shape that broadcasts against `padded`."""
        order = [0 if axis == self.axis else "x" for axis in range(self.padded.ndim)]
        return (pt.arange(self.capacity) < self.length).dimshuffle(order)

    def filled(self, value: Any) -> Variable:
        """Return the padded array with `value` throughout its padding."""
        return pt.switch(self.valid, self.padded, pt.constant(value, dtype=self.padded.dtype))

    def guard(self, x: Variable) -> Variable:
        """Return `x` with no gradient from the padding, where it could be 0 times NaN."""
        return pt.switch(self.valid, x, zero_grad(x)) if x.dtype.startswith("float") else x

    def guarded(self) -> "Ragged":
        """Return the same array with no gradient from its padding."""
        return self._replace(padded=self.guard(self.padded))


class Bounded(NamedTuple):
    """This pairs integers computed from varying lengths with their values for full arrays."""

    value: Variable
    bound: Variable


type Form = Variable | Ragged | Bounded


def padded(form: Form) -> Variable:
    """Return the plain variable that holds a form's entries, with any padding."""
    return form[0] if isinstance(form, Ragged | Bounded) else form


def length_of(form: Form, axis: int) -> Variable:
    """Return the true length of an axis, without its padding."""
    varies = isinstance(form, Ragged) and form.axis == axis
    return form[2] if varies else padded(form).shape[axis]  # type: ignore[misc]


def with_rank(form: Form, rank: int) -> Form:
    """Put axes of length 1 in front of a form, until it has `rank` axes."""
    extra = rank - padded(form).ndim
    array = pt.shape_padleft(padded(form), extra)
    return Ragged(array, form.axis + extra, form.length) if isinstance(form, Ragged) else array


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """Make the index that applies `index` to one axis, and leaves the others whole."""
    return (*[slice(None)] * axis, index)


def agreed(lengths: Sequence[Variable]) -> Variable:
    """Return the first length, behind a check that all the others equal it."""
    first, *others = dict.fromkeys(lengths)
    return _SAME_LENGTH(first, *(pt.eq(first, other) for other in others)) if others else first


def fitted(x: Ragged, length: Variable) -> Variable:
    """Remove the padding of an array that must have the given fixed length."""
    positions = pt.minimum(pt.arange(length), agreed([x.length, length]) - 1)
    return x.padded[along(x.axis, positions)]


def aligned(forms: Sequence[Form]) -> tuple[list[Variable], Ragged | None]:
    """Prepare operands of equal rank for broadcasting, and describe any padding that is left.

    An operand of fixed length ends the padding, and the description is then None. Operands that
    vary along different axes raise `NoFixedForm`.
    """
    ragged = [form for form in forms if isinstance(form, Ragged)]
    if not ragged:
        return [*map(padded, forms)], None
    axis = ragged[0].axis
    if any(form.axis != axis for form in ragged):
        raise NoFixedForm
    for form in forms:
        if not isinstance(form, Ragged) and padded(form).type.shape[axis] != 1:
            length = padded(form).shape[axis]
            return [fitted(f, length) if isinstance(f, Ragged) else padded(f) for f in forms], None
    room = along(axis, slice(reduce(pt.minimum, (form.capacity for form in ragged))))
    arrays = [
        form.padded[room] if isinstance(form, Ragged) and len(ragged) > 1 else padded(form)
        for form in forms
    ]
    first = next(a for a, form in zip(arrays, forms, strict=True) if isinstance(form, Ragged))
    layout = Ragged(first, axis, agreed([form.length for form in ragged]))
    return [layout.guard(array) for array in arrays], layout


def true_positions(mask: Variable) -> Ragged:
    """Find the positions at which a vector is true, padded to the vector's length.

    For example, [F, T, F, T] has the ranks [4, 0, 4, 1], which give [1, 3, 0, 0] cut to length 2.
    """
    size, counts = mask.shape[0], mask.astype("int64")
    ranks = pt.switch(mask, counts.cumsum() - 1, size)
    return Ragged(pt.zeros(size + 1, "int64")[ranks].set(pt.arange(size))[:-1], 0, counts.sum())
