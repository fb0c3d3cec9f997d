"""A kernel's squared distances are taken from the differences of its inputs.

PyMC divides the inputs by the length scale, and expands (a - b)^2 as a^2 - 2 a b + b^2. Every
gradient repeats that work, and for inputs far from zero, such as timestamps, it cancels. Where the
differences depend on the data alone, the host computes them once.

The expansion can be written in many ways. So one entry of the matrix is multiplied out, and is
replaced only if its terms make up a complete square.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape

from leapjet.model.passes.gaps import GapSums
from leapjet.model.passes.sweeps import Outputs, replaced
from leapjet.model.patterns import is_elementwise, number, operation, signed

# Up to this many, each input has its own matrix of differences. More are taken in a loop.
MOST_UNROLLED = 4
# An entry's place is left open along the matrix's rows and columns, and along the summed inputs.
ROW, COLUMN, INPUT = "row", "column", "input"
POWERS = {ps.Sqr: (2,), ps.Reciprocal: (-1,), ps.TrueDiv: (1, -1)}

type Index = tuple[int | str, ...]
type Powers = dict[tuple[Variable, Index], int]


class _Term(NamedTuple):
    """A term is a number times powers of entries, each of which is a variable and an index."""

    coefficient: float
    powers: Powers
    sums: int = 0
    """This counts the sums over the inputs that have gone into it."""


def with_distances_from_differences(outputs: Outputs) -> Outputs:
    """Replace each matrix of squared distances that has been expanded."""
    return replaced(outputs, _distances)


def _distances(node: Apply) -> Variable | None:
    """Write a matrix as a sum of weighted squares of differences, if that is what it is."""
    matrix = node.outputs[0]
    if not (is_elementwise(matrix, (ps.Add, ps.Sub)) and matrix.ndim == 2):
        return None
    if len(parts := list(signed(matrix))) != 3:
        return None
    entries = [(sign, _entry(pt.atleast_2d(part), (ROW, COLUMN))) for sign, part in parts]
    terms = [term._replace(coefficient=sign * term.coefficient) for sign, term in entries]
    crossed = [term for term in terms if _along(term, ROW) and _along(term, COLUMN)]
    if len(crossed) != 1 or any(term.sums > 1 for term in terms):
        return None
    (term,) = crossed
    left, right = _along(term, ROW), _along(term, COLUMN)
    others = {entry: n for entry, n in term.powers.items() if entry not in left | right}
    weight = _Term(-term.coefficient / 2, others)
    squares = [_product([weight, _raised(_Term(1, side), 2)]) for side in (left, right)]
    if left.keys() & right.keys() or _counted([term, *squares]) != _counted(terms):
        return None
    own = _along(weight, INPUT)
    shared = _value({entry: n for entry, n in others.items() if entry not in own})
    if not _along(term, INPUT):
        total = pt.sqr(_value(left, ROW)[:, None] - _value(right, COLUMN))
    elif all(term.sums for term in terms) and all(
        _along(_Term(1, s), INPUT) for s in (left, right)
    ):
        total = _summed(_value(left, ROW, INPUT), _value(right, COLUMN, INPUT), own)
    else:
        return None
    return (weight.coefficient * shared * total).astype(matrix.dtype)


def _summed(left: Variable, right: Variable, weights: Powers) -> Variable:
    """Sum the squared differences over the inputs, each with its own weight if there are any."""
    count, factors = left.type.shape[1], [_value(weights, INPUT)] if weights else []
    if count is None or not 0 < count <= MOST_UNROLLED:
        return GapSums(2, ("k",) * len(factors), "ij")(left, right, *factors)
    squares = (pt.sqr(left[:, k, None] - right[:, k]) for k in range(count))
    return pt.add(*(pt.mul(x, *(w[k] for w in factors)) for k, x in enumerate(squares)))


def _entry(variable: Variable, index: Index, is_summed: bool = False) -> _Term:
    """Multiply out one entry of a variable. Inside a sum, a further one is left as it is."""
    index = tuple(0 if n == 1 else at for n, at in zip(variable.type.shape, index, strict=True))
    op, inputs = operation(variable), variable.owner.inputs if variable.owner else []
    entry = functools.partial(_entry, is_summed=is_summed)
    if (constant := number(variable)) is not None:
        return _Term(constant, {})
    if isinstance(op, SpecifyShape):
        return entry(inputs[0], index)
    if isinstance(op, DimShuffle):
        by_axis = dict(zip(op.new_order, index, strict=True))
        return entry(inputs[0], tuple(by_axis.get(axis, 0) for axis in range(inputs[0].ndim)))
    if isinstance(op, Reshape) and inputs[0].ndim == 1 and variable.broadcastable.count(False) <= 1:
        return entry(inputs[0], (next((at for at in index if at != 0), 0),))
    if isinstance(op, Sum) and not is_summed and inputs[0].ndim == 2 and len(op.axis or ()) == 1:
        places = (*index, INPUT) if op.axis == (1,) else (INPUT, *index)
        return _entry(inputs[0], places, True)._replace(sums=1)
    if isinstance(op, Dot) and not is_summed and all(each.ndim == 2 for each in inputs):
        sides = (
            _entry(inputs[0], (index[0], INPUT), True),
            _entry(inputs[1], (INPUT, index[1]), True),
        )
        return _product(sides)._replace(sums=1)
    if is_elementwise(variable, ps.Mul):
        return _product(entry(each, index) for each in inputs)
    if is_elementwise(variable, ps.Pow) and number(inputs[1]) == 2:
        return _raised(entry(inputs[0], index), 2)
    if is_elementwise(variable, tuple(POWERS)):
        factors = [entry(each, index) for each in inputs]
        if all(each.coefficient for each in factors):
            return _product(map(_raised, factors, POWERS[type(op)]))
    return _Term(1, {(variable, index): 1})


def _product(terms: Iterable[_Term]) -> _Term:
    coefficient, powers, sums = 1.0, Counter[tuple[Variable, Index]](), 0
    for term in terms:
        coefficient *= term.coefficient
        powers.update(term.powers)
        sums += term.sums
    return _Term(coefficient, {entry: n for entry, n in powers.items() if n}, sums)


def _raised(term: _Term, power: int) -> _Term:
    """A power of a sum is no sum of powers, so it counts as two sums, which nothing matches."""
    powers = {entry: n * power for entry, n in term.powers.items()}
    coefficient = float(np.float64(term.coefficient) ** power)
    return _Term(coefficient, powers, term.sums * (1 if power == 1 else 2))


def _along(term: _Term, axis: str) -> Powers:
    return {(v, index): n for (v, index), n in term.powers.items() if axis in index}


def _counted(terms: Iterable[_Term]) -> Counter:
    """Make terms comparable in any order. Their numbers may differ by rounding."""
    rounded = ((math.frexp(term.coefficient), frozenset(term.powers.items())) for term in terms)
    return Counter((round(digits, 13), scale, powers) for (digits, scale), powers in rounded)


def _value(powers: Powers, *axes: str) -> Variable:
    """Build a product of entries, with one axis for each of these open places."""
    factors = []
    for (variable, index), power in powers.items():
        picked = variable[tuple(slice(None) if isinstance(at, str) else at for at in index)]
        own = [at for at in index if isinstance(at, str)]
        picked = picked.dimshuffle([own.index(axis) if axis in own else "x" for axis in axes])
        factors.append(
            picked.astype("float64") ** power if power != 1 else picked.astype("float64")
        )
    return functools.reduce(operator.mul, factors) if factors else pt.ones((), "float64")
