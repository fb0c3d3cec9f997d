"""The probabilities of ordered categories are recognised here, and read as intervals.

PyMC simplifies a parameter before it derives a density, so only the outline of its graph can be
relied on.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.traversal import ancestors
from pytensor.scalar.math import Erfcx
from pytensor.tensor.basic import Join, get_underlying_scalar_constant_value
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.subtensor import Subtensor

from leapjet.model.patterns import in_order, op_and_inputs, operation, unpadded
from leapjet.numerics.special import standard_tails
from leapjet.numerics.special.distribution_tails import Family

type Stable = Callable[[Variable], Variable]


class Intervals(NamedTuple):
    """A category is the event `start - shift < X <= end - shift`, for a standard X of `family`.

    The arrays broadcast to the shape of the probabilities. Rows that differ only in their shift
    share their starts and ends, which spares a table of all rows and categories.
    """

    family: Family
    start: Variable
    end: Variable
    shift: Variable | None


def intervals_of(p: Variable, stable: Stable) -> Intervals | None:
    """Give the intervals of `p`, if it belongs to an ordered logistic or probit.

    `stable` gives the rewritten form of a variable.
    """
    shift = None
    if (cuts := _logistic_cutpoints(p)) is not None:
        family = standard_tails.logistic
        match op_and_inputs(cuts):
            case ps.Sub(), shared, eta if eta.type.broadcastable[-1]:
                cuts, shift = shared, stable(eta)
        starts = ends = [stable(cuts)]
    elif (found := _probit_cutpoints(p, stable)) is not None:
        family = standard_tails.normal
        starts, ends = found
    else:
        return None
    far = pt.full_like(ends[0][..., :1], np.inf, dtype=p.dtype)
    start = pt.concatenate([-far, *starts], axis=-1)
    end = pt.concatenate([*ends, far], axis=-1)
    return Intervals(family, start, end, shift)


def probit_columns(p: Variable) -> list[Variable]:
    """Give the logs that make up `p`, if it holds the probabilities of an ordered probit."""
    if not isinstance(operation(p), ps.Exp) or _probit_cutpoints(p, lambda x: x) is None:
        return []
    return _columns(unpadded(p.owner.inputs[0]))


def _logistic_cutpoints(p: Variable) -> Variable | None:
    """Return z if `p` is the differences of [0, sigmoid(z), 1] along its last axis."""
    op, *sides = op_and_inputs(unpadded(p))
    if not isinstance(op, ps.Sub):
        return None
    later, earlier = map(unpadded, sides)
    if not (isinstance(operation(later), Subtensor) and later.ndim > 0):
        return None
    table = later.owner.inputs[0]
    columns = _columns(table)
    if len(columns) != 3:
        return None
    if not equal_computations([later, earlier], [table[..., 1:], table[..., :-1]]):
        return None
    first, middle, last = columns
    if not all(x.type.shape[-1] == 1 and _is(x, n) for x, n in ((first, 0), (last, 1))):
        return None
    return middle.owner.inputs[0] if isinstance(operation(middle), ps.Sigmoid) else None


def _probit_cutpoints(p: Variable, stable: Stable) -> tuple[list[Variable], list[Variable]] | None:
    """Find the finite starts and ends in exp([log tail, log differences of CDFs, log tail])."""
    p = unpadded(p)
    if not isinstance(operation(p), ps.Exp):
        return None
    columns = [x for x in _columns(unpadded(p.owner.inputs[0])) if x.type.shape[-1] != 0]
    if len(columns) not in (2, 3):
        return None
    first, last = (_normal_tail(x, stable) for x in (columns[0], columns[-1]))
    if first is None or last is None:
        return None
    if len(columns) == 2:
        return [last], [-first]
    if (middle := _normal_difference(columns[1])) is None:
        return None
    start, end = (stable(x) * np.array(-math.sqrt(2), x.dtype) for x in middle)
    return [start, last], [-first, end]


def _normal_tail(log: Variable, stable: Stable) -> Variable | None:
    """Return z if this is PyMC's log P(Z > z), which is a switch between two uses of erfcx."""
    match op_and_inputs(log):
        case DimShuffle() as op, inner:
            z = _normal_tail(inner, stable)
            return None if z is None else op(z)
        case ps.Switch(), test, near, far if isinstance(operation(near), ps.Log1p):
            if _reaches(far, (ps.Add | ps.Sub, ps.Add | ps.Sub, ps.Log, ps.Erfcx)):
                z = _compared_with_zero(test, ps.LT)
                return None if z is None else stable(z)
        # PyMC 6.3 switches one standard deviation out, and has a formula for each tail.
        case ps.Switch(), test, far, near if isinstance(operation(near), ps.Log1p):
            sides = in_order(test)
            if sides and any(isinstance(operation(v), Erfcx) for v in ancestors([far], sides[1:])):
                if _is(sides[1], 1):
                    return stable(sides[2])
                return -stable(sides[1]) if _is(sides[2], -1) else None
    return None


def _normal_difference(log: Variable) -> tuple[Variable, Variable] | None:
    """Return x and y if this is PyMC's log((erf(x) - erf(y)) / 2), which has three branches."""
    match op_and_inputs(log):
        case ps.Add(), _, outer if isinstance(operation(outer), ps.Switch):
            above, _, inner = outer.owner.inputs
        case _:
            return None
    match op_and_inputs(inner):
        case ps.Switch(), below, _, central if _reaches(central, (ps.Log, ps.Sub, ps.Erf)):
            x, y = _compared_with_zero(below, ps.LT), _compared_with_zero(above, ps.GT)
            return None if x is None or y is None else (x, y)
    return None


def _reaches(variable: Variable, kinds: tuple) -> bool:
    """Tell whether Ops of these kinds lead, one after the other, down from the variable."""
    if not kinds:
        return True
    op, *inputs = op_and_inputs(variable)
    return isinstance(op, kinds[0]) and any(_reaches(x, kinds[1:]) for x in inputs)


def _compared_with_zero(test: Variable, kind: type) -> Variable | None:
    op, *inputs = op_and_inputs(test)
    return inputs[0] if isinstance(op, kind) and _is(inputs[1], 0) else None


def _columns(table: Variable) -> list[Variable]:
    """Give the arrays that were joined along the last axis, or none if it was made otherwise."""
    op, *inputs = op_and_inputs(table)
    return inputs if isinstance(op, Join) and op.axis == table.ndim - 1 else []


def _is(variable: Variable, entry: int) -> bool:
    value = get_underlying_scalar_constant_value(variable, raise_not_constant=False)
    return not isinstance(value, Variable) and value == entry
