"""A vector over rows is read here as a sum of data columns times weights made of the unknowns.

Only arithmetic on floats is taken apart, because integers wrap around. Whatever is not taken apart
is computed as the model says, and then becomes float64.
"""

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables

from leapjet.model.patterns import (
    is_elementwise,
    is_real,
    is_single,
    op_and_inputs,
    operation,
    varying_in,
)


class Term(NamedTuple):
    """This is `(columns * weights[group]).sum(axis=1)`. Without a group, `weights` has one row."""

    columns: Variable
    weights: Variable
    group: Variable | None = None


class NotLinear(Exception):
    """The vector is not a sum of data columns times weights."""


def as_real(variable: Variable) -> Variable:
    """Convert the variable to float64."""
    return variable.astype("float64")


_ONE = pt.constant([[1.0]], dtype="float64")
_ALL = slice(None)


class Reader:
    """Read the vectors behind `output`: `terms(vector)` gives the terms that add up to one."""

    def __init__(self, output: Variable, unknowns: Collection[Variable]) -> None:
        self.varying = varying_in([output], unknowns)
        self.terms = cache(self._terms)

    def _terms(self, vector: Variable) -> list[Term]:
        if vector not in self.varying:
            return [Term(_column(vector), _ONE)]
        if is_single(vector):
            return [Term(_ONE, _column(vector))]
        op, *inputs = op_and_inputs(vector)
        if isinstance(op, SpecifyShape):
            return self.terms(inputs[0])
        if isinstance(op, Subtensor | AdvancedSubtensor):
            table, index = self._gathered(vector)
            return [Term(_ONE, _column(table), index)]
        if not is_real(vector):
            raise NotLinear
        if is_elementwise(vector, ps.Add):
            return [term for part in inputs for term in self.terms(part)]
        if is_elementwise(vector, ps.Neg):
            return _negated(self.terms(inputs[0]))
        if is_elementwise(vector, ps.Sub):
            return self.terms(inputs[0]) + _negated(self.terms(inputs[1]))
        if is_elementwise(vector, ps.Mul):
            return self._product(inputs)
        if is_elementwise(vector, ps.TrueDiv):
            return self._product(inputs[:1], inputs[1])
        if isinstance(op, DimShuffle) and op.input_ndim == 2 and len(op.shuffle) == 1:
            return [self._matrix_product(inputs[0], op.shuffle[0])]
        if isinstance(op, Sum) and op.axis == (1,) and inputs[0].ndim == 2 and is_real(inputs[0]):
            return [self._row_sums(inputs[0])]
        raise NotLinear

    def _product(self, factors: list[Variable], divisor: Variable | None = None) -> list[Term]:
        by_row = [f for f in factors if f in self.varying and not is_single(f)]
        if len(by_row) > 1 or (divisor in self.varying and not is_single(divisor)):
            raise NotLinear
        terms = self.terms(by_row[0]) if by_row else [Term(_ONE, _ONE)]
        steps = [(pt.mul, f) for f in factors if f not in by_row]
        for apply, factor in steps + ([] if divisor is None else [(pt.true_div, divisor)]):
            part = "weights" if factor in self.varying else "columns"
            terms = [t._replace(**{part: apply(getattr(t, part), _column(factor))}) for t in terms]
        return terms

    def _matrix_product(self, product: Variable, row_axis: int) -> Term:
        if not isinstance(operation(product), Dot):
            raise NotLinear
        left, right = product.owner.inputs
        design, weights = (left, right.T) if row_axis == 0 else (right.T, left)
        if product.owner.inputs[row_axis] in self.varying:
            raise NotLinear
        return Term(as_real(design), as_real(weights))

    def _row_sums(self, matrix: Variable) -> Term:
        factors = matrix.owner.inputs if is_elementwise(matrix, ps.Mul) else []
        moving = [factor for factor in factors if factor in self.varying]
        if len(factors) != 2 or len(moving) != 1 or any(f.type.broadcastable[1] for f in factors):
            raise NotLinear
        (design,) = (factor for factor in factors if factor is not moving[0])
        if moving[0].type.broadcastable[0]:
            return Term(as_real(design), as_real(moving[0]))
        table, index = self._gathered(moving[0])
        return Term(as_real(design), as_real(table), index)

    def _gathered(self, rows: Variable) -> tuple[Variable, Variable]:
        """Find `table` and `index`, where `rows` is `table[index]` and the index is data."""
        op = operation(rows)
        if not isinstance(op, Subtensor | AdvancedSubtensor):
            raise NotLinear
        source, *flat = rows.owner.inputs
        first, *rest = unflatten_index_variables(flat, op.idx_list)
        if not self.varying.isdisjoint(flat) or any(getattr(i, "ndim", 0) for i in rest):
            raise NotLinear
        if isinstance(first, slice) and first == _ALL:
            table, index = self._gathered(source)
        elif getattr(first, "ndim", 0) == 1 and first.type.dtype != "bool" and not is_single(first):
            table, index = source, first
        else:
            raise NotLinear
        return table[:, *rest], index


def _column(vector: Variable) -> Variable:
    return as_real(vector)[:, None]


def _negated(terms: list[Term]) -> list[Term]:
    return [term._replace(columns=-term.columns) for term in terms]
