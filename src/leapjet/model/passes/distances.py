"""A Gaussian process's squared distances are taken from the differences of its inputs.

PyMC divides the inputs by the length scale, and expands (a - b)^2 as a^2 - 2 a b + b^2. Every
gradient repeats that work, and for inputs far from zero, such as years, it cancels: in float32 no
digit may be left. The differences depend on the data alone, so the host computes them once.

PyTensor writes the expansion in many ways. So one entry of the matrix is multiplied out, and is
replaced only if its terms make up complete squares.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape

from leapjet.model.patterns import addends, is_data, is_elementwise, number, operation

# Each input has its own matrix of differences. With more, a matrix product is cheaper.
MOST_INPUTS = 4
ROW, COLUMN = "row", "column"
POWERS = {ps.Sqr: (2,), ps.Reciprocal: (-1,), ps.TrueDiv: (1, -1)}

type Index = tuple[int | str, ...]
type Powers = dict[tuple[Variable, Index], int]


class _Term(NamedTuple):
    """A term is a number times powers of entries, each of which is a variable and an index."""

    coefficient: float
    powers: Powers


def with_distances_from_differences(outputs: Sequence[Variable]) -> list[Variable]:
    """Replace each matrix of squared distances between data that PyMC has expanded."""
    if not any(map(_is_clipped_matrix, ancestors(outputs))):
        return list(outputs)
    graph = FunctionGraph(outputs=list(outputs), copy_inputs=False)
    for clipped in [v for n in graph.toposort() for v in n.outputs if _is_clipped_matrix(v)]:
        if (distances := _distances(clipped.owner.inputs[0])) is not None:
            # The clip stays, as nothing is known of the signs of the weights.
            replacement = pt.clip(distances, *clipped.owner.inputs[1:])
            graph.replace(clipped, replacement, import_missing=True)
    return list(graph.outputs)


def _is_clipped_matrix(variable: Variable) -> bool:
    return is_elementwise(variable, ps.Clip) and variable.ndim == 2


def _distances(matrix: Variable) -> Variable | None:
    """Write the matrix as a sum of weighted squares of differences, if that is what it is."""
    if len(parts := addends(matrix)) != 3:
        return None
    terms = [term for part in parts for term in _entry(part, (ROW, COLUMN))]
    crossed = [term for term in terms if _along(term, ROW) and _along(term, COLUMN)]
    completed, squares = [*crossed], []
    for term in crossed:
        left, right = _along(term, ROW), _along(term, COLUMN)
        if left.keys() & right.keys() or not all(is_data(v) for v, _ in (*left, *right)):
            return None
        others = {entry: n for entry, n in term.powers.items() if entry not in left | right}
        weight = _Term(-term.coefficient / 2, others)
        completed += [_product([weight, _raised(_Term(1, side), 2)]) for side in (left, right)]
        squares.append((weight, left, right))
    if _counted(completed) != _counted(terms):
        return None
    value = functools.partial(_value, dtype=matrix.dtype)
    return pt.add(
        *(
            (weight.coefficient * value(weight.powers)).astype(matrix.dtype)
            * pt.sqr(value(left)[:, None] - value(right)[None, :])
            for weight, left, right in squares
        )
    )


def _entry(variable: Variable, index: Index) -> list[_Term]:
    """Multiply out one entry of a variable, whose row and column are left open."""
    index = tuple(0 if n == 1 else at for n, at in zip(variable.type.shape, index, strict=True))
    op, inputs = operation(variable), variable.owner.inputs if variable.owner else []
    if (constant := number(variable)) is not None:
        return [_Term(constant, {})]
    if isinstance(op, SpecifyShape):
        return _entry(inputs[0], index)
    if isinstance(op, DimShuffle):
        places = dict(zip(op.new_order, index, strict=True))
        return _entry(inputs[0], tuple(places.get(axis, 0) for axis in range(inputs[0].ndim)))
    if isinstance(op, Reshape) and inputs[0].ndim == 1 and variable.broadcastable.count(False) == 1:
        return _entry(inputs[0], (index[variable.broadcastable.index(False)],))
    if isinstance(op, Sum) and inputs[0].ndim == 2 and op.axis == (1,) and _inner(inputs[0]):
        return [term for k in _inner(inputs[0]) for term in _entry(inputs[0], (*index, k))]
    if isinstance(op, Dot) and _inner(inputs[0]):
        sides = [
            (_entry(inputs[0], (index[0], k)), _entry(inputs[1], (k, index[1])))
            for k in _inner(inputs[0])
        ]
        return [_product(pair) for each in sides for pair in product(*each)]
    if is_elementwise(variable, ps.Mul):
        factors = [_entry(each, index) for each in inputs]
        if sum(len(each) > 1 for each in factors) <= 1:
            return [*map(_product, product(*factors))]
    elif is_elementwise(variable, tuple(POWERS)):
        factors = [_entry(each, index) for each in inputs]
        if all(len(each) == 1 and each[0].coefficient for each in factors):
            return [_product(map(_raised, (each[0] for each in factors), POWERS[type(op)]))]
    return [_Term(1, {(variable, index): 1})]


def _inner(matrix: Variable) -> range:
    """Count through the columns of a matrix, if they are known to be few."""
    columns = matrix.type.shape[1] or 0
    return range(columns if columns <= MOST_INPUTS else 0)


def _product(terms: Iterable[_Term]) -> _Term:
    coefficient, powers = 1.0, Counter[tuple[Variable, Index]]()
    for term in terms:
        coefficient *= term.coefficient
        powers.update(term.powers)
    return _Term(coefficient, {entry: n for entry, n in powers.items() if n})


def _raised(term: _Term, power: int) -> _Term:
    return _Term(term.coefficient**power, {entry: n * power for entry, n in term.powers.items()})


def _along(term: _Term, axis: str) -> Powers:
    return {(v, index): n for (v, index), n in term.powers.items() if axis in index}


def _counted(terms: Iterable[_Term]) -> Counter:
    """Make terms comparable in any order. Their numbers may differ by rounding."""
    rounded = ((math.frexp(term.coefficient), frozenset(term.powers.items())) for term in terms)
    return Counter((round(digits, 13), scale, powers) for (digits, scale), powers in rounded)


def _value(powers: Powers, dtype: str) -> Variable:
    """Build a product of entries, which is a vector if a row or a column is left open."""
    factors = (
        v[tuple(slice(None) if isinstance(at, str) else at for at in index)].astype(dtype) ** n
        for (v, index), n in powers.items()
    )
    return functools.reduce(operator.mul, factors, pt.ones((), dtype))
