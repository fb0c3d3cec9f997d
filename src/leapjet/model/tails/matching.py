"""This recognises the graph that a function builds, and recovers the arguments it was given.

The pattern is made by calling the function itself, so it follows PyMC's formulas as they change.
"""

import inspect
from collections.abc import Callable
from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import ARange
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All

from leapjet.model.patterns import operation

type Builder = Callable[..., Variable]


def arguments_of(
    builder: Builder, variable: Variable, ndims: tuple[int, ...] = ()
) -> list[Variable] | None:
    """Return the arguments from which `builder` gives `variable`, if there are any.

    An elementwise builder is recognised at any rank. Another needs the `ndims` of its arguments.
    """
    holes, pattern = _pattern(builder, ndims, pytensor.config.floatX)
    found: dict[Variable, Variable] = {}
    if not _matches(pattern, variable, found):
        return None
    return [found[hole] for hole in holes]


@cache
def _pattern(
    builder: Builder, ndims: tuple[int, ...], dtype: str
) -> tuple[list[Variable], Variable]:
    ndims = ndims or (0,) * len(inspect.signature(builder).parameters)
    holes = [pt.tensor(dtype=dtype, shape=(None,) * ndim) for ndim in ndims]
    return holes, builder(*holes)


def _matches(pattern: Variable, variable: Variable, found: dict[Variable, Variable]) -> bool:
    """Compare two graphs but for broadcasting, and note what each part of the pattern is."""
    pattern, variable = unpadded(pattern), unpadded(variable)
    if isinstance(pattern, Constant):
        return _same(pattern, variable)
    if pattern in found:
        return _same(found[pattern], variable)
    found[pattern] = variable
    ours, theirs = pattern.owner, variable.owner
    if ours is None:
        return True
    if theirs is None or len(ours.inputs) != len(theirs.inputs):
        return False
    pairs = zip(ours.inputs, theirs.inputs, strict=True)
    return _same_step(ours, theirs) and all(_matches(a, b, found) for a, b in pairs)


def _same_step(ours: Apply, theirs: Apply) -> bool:
    if isinstance(ours.op, All):
        # A check reduces its condition over however many axes that has.
        return isinstance(theirs.op, All) and theirs.outputs[0].type.ndim == 0
    if isinstance(ours.op, ARange):
        # Its dtype follows that of the arguments.
        return isinstance(theirs.op, ARange)
    if ours.op != theirs.op:
        return False
    # Other Ops count their axes from the left.
    is_elementwise = isinstance(ours.op, Elemwise | CheckAndRaise)
    return is_elementwise or _rank(ours.outputs[0]) == _rank(theirs.outputs[0])


def _same(one: Variable, other: Variable) -> bool:
    if isinstance(one, Constant) and isinstance(other, Constant):
        return np.array_equal(one.data, other.data)
    return one is other


def _rank(variable: Variable) -> int:
    return getattr(variable.type, "ndim", 0)


def unpadded(variable: Variable) -> Variable:
    """Drop the leading axes of length 1 that broadcasting has added."""
    while isinstance(op := operation(variable), DimShuffle) and op.is_left_expand_dims:
        variable = variable.owner.inputs[0]
    return variable
