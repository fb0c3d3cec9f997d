"""Sums of squared residuals are computed here from sufficient statistics.

Where residuals are `A @ w`, with `A` data and `w` a function of the unknowns, their sum of squares
is that of `R @ w`, for the triangular factor `R` of `A`. The outcome is one of the columns. If the
weights vary by group, each group has its own factor. Unlike the normal equations, this loses no
digits when the residuals are small beside the outcome, and `factors.py` keeps them at any origin.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import compress

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import SpecifyShape

from leapjet.model.passes.factors import Factors, Length
from leapjet.model.passes.linear import NotLinear, Reader, Term, as_real
from leapjet.model.passes.sweeps import Outputs
from leapjet.model.patterns import is_elementwise, is_real, is_single, number

type Shapes = Callable[[Sequence[Variable]], list[tuple[int, ...]]]

# The factors must have at most this share of the design's entries, and the design this many rows.
LARGEST_SHARE = 0.5
FEWEST_ROWS = 100
# A block of grouped columns up to this wide is written out, which XLA runs faster than a reduction.
WIDEST_UNROLLED = 4


def summaries(outputs: Outputs, varying: Collection[Variable], shapes: Shapes | None) -> Outputs:
    """Summarise each log density. The host computes the statistics, so the data must be known."""
    found = [shapes and summarised(logp, varying, shapes) for logp in outputs]
    return [logp if new is None else new for logp, new in zip(outputs, found, strict=True)]


def summarised(logp: Variable, unknowns: Collection[Variable], shapes: Shapes) -> Variable | None:
    """Replace each sum of squares that has sufficient statistics. Return None if none has."""
    reader, replacements = Reader(logp, unknowns), {}
    for node in toposort([logp]):
        if isinstance(node.op, Sum) and node.inputs[0].ndim == 1 and node.outputs[0].ndim == 0:
            totals = _Totals(reader, shapes)
            try:
                total = totals.of(node.inputs[0])
            except NotLinear:
                continue
            if totals.squares:
                replacements[node.outputs[0]] = total.astype(node.outputs[0].type.dtype)
    return graph_replace(logp, replacements) if replacements else None


class _Totals:
    """Sum a vector, taking the sum inside all that is the same for every row."""

    def __init__(self, reader: Reader, shapes: Shapes) -> None:
        self._reader, self._shapes = reader, shapes
        self._kept: Variable | None = None
        """This mask tells which rows count, if not all do."""
        self.squares = 0

    def of(self, vector: Variable, rows: Variable | None = None) -> Variable:
        """Sum over the vector's `rows`, or raise `NotLinear` if it cannot be summarised."""
        if rows is None:
            self._first = self._first_data(vector)
            rows = self._first.shape[0]
        if is_single(vector):
            return as_real(vector[0]) * self._count()
        if vector not in self._reader.varying:
            return self._masked(as_real(pt.specify_shape(vector, rows))).sum()
        if vector.owner is None or not is_real(vector):
            raise NotLinear
        op, inputs = vector.owner.op, vector.owner.inputs
        by_row = [i for i, x in enumerate(inputs) if getattr(x, "ndim", 0) and not is_single(x)]
        if isinstance(op, Alloc | SpecifyShape) and by_row == [0]:
            return self.of(inputs[0], rows)
        if isinstance(op, CheckAndRaise):
            return op(self.of(inputs[0], rows), *inputs[1:])
        if is_elementwise(vector, ps.Switch) and 0 in by_row and number(inputs[2]) == 0:
            return self._where(inputs[0], inputs[1], rows)
        if is_elementwise(vector, (ps.Add, ps.Sub, ps.Neg)):
            return op(*(self.of(part, rows) for part in inputs))
        if (is_elementwise(vector, ps.Mul) and len(by_row) == 1) or (
            is_elementwise(vector, ps.TrueDiv) and by_row == [0]
        ):
            return op(*(as_real(x[0]) if is_single(x) else self.of(x, rows) for x in inputs))
        if is_elementwise(vector, ps.Sqr) or (
            is_elementwise(vector, ps.Pow) and number(inputs[1]) == 2
        ):
            return self._sum_of_squares(inputs[0], rows)
        raise NotLinear

    def _where(self, mask: Variable, vector: Variable, rows: Variable) -> Variable:
        """Sum over those rows alone that a mask of data keeps."""
        if mask in self._reader.varying:
            raise NotLinear
        outer, kept = self._kept, pt.specify_shape(mask.astype("bool"), rows)
        self._kept = kept if outer is None else outer & kept
        total = self.of(vector, rows)
        self._kept = outer
        # Without any row, a factor that is not finite would give NaN in place of 0.
        return pt.switch(kept.any(), total, 0)

    def _count(self) -> Variable:
        return Length()(self._first) if self._kept is None else self._kept.sum()

    def _masked(self, data: Variable) -> Variable:
        return data if self._kept is None else pt.switch(self._kept, data, 0)

    def _first_data(self, vector: Variable) -> Variable:
        """Find the first data over the rows. `Factors` holds the rest to its length."""
        pending = [vector]
        while pending:
            candidate = pending.pop()
            if candidate not in self._reader.varying:
                return candidate
            if candidate.owner and (
                is_elementwise(candidate, ps.ScalarOp)
                or isinstance(candidate.owner.op, Alloc | SpecifyShape | CheckAndRaise)
            ):
                inputs = candidate.owner.inputs
                pending += [x for x in inputs if getattr(x, "ndim", 0) == 1 and not is_single(x)]
        raise NotLinear

    def _sum_of_squares(self, residuals: Variable, rows: Variable) -> Variable:
        residuals, scales, common = self._unscaled(residuals)
        terms = self._reader.terms(residuals)
        indices = {term.group for term in terms if term.group is not None}
        if len(indices) > 1:
            raise NotLinear
        (length,), *sizes = self._shapes([pt.zeros([rows]), *(term.weights for term in terms)])
        heights, widths = zip(*sizes, strict=True)
        grouped = tuple(term.group is not None for term in terms)
        if len(set(compress(heights, grouped))) > 1:
            raise NotLinear
        if length < FEWEST_ROWS or max(heights) * sum(widths) > LARGEST_SHARE * length:
            raise NotLinear
        index = indices.pop() if indices else pt.zeros(0, "int64")
        parts = [part for term in terms for part in (term.columns, term.weights.shape)]
        factors, norms = Factors(grouped)(rows, index, self._masked(scales), *parts)
        self.squares += 1
        if any(grouped):
            reduced = _residuals_by_group(factors, terms, widths)
        else:
            reduced = (factors[0] @ pt.concatenate([term.weights[0] for term in terms]))[:, None]
        first = norms * reduced[0] + reduced[1]
        return pt.sqr(common * first).sum() + pt.sqr(common * reduced[2:]).sum()

    def _unscaled(self, residuals: Variable) -> tuple[Variable, Variable, Variable]:
        """Take off the factors that are data, and those that all rows have in common.

        The outcome and the mean then cancel before anything has rounded them.
        """
        scales = common = pt.ones(1, "float64")
        while is_real(residuals) and is_elementwise(residuals, (ps.Mul, ps.TrueDiv)):
            op, inputs = residuals.owner.op, residuals.owner.inputs
            by_row = [x for x in inputs if x in self._reader.varying and not is_single(x)]
            if len(by_row) != 1 or (op == pt.true_div and by_row[0] is not inputs[0]):
                break
            (residuals,) = by_row
            for factor in (as_real(x) for x in inputs if x is not residuals):
                if is_single(factor):
                    common = op(common, factor)
                else:
                    scales = op(scales, factor)
        return residuals, scales, common


def _residuals_by_group(factors: Variable, terms: list[Term], widths: Sequence[int]) -> Variable:
    """Multiply each group's factor by its weights, with the groups on the last axis for XLA."""
    columns = factors.transpose(2, 1, 0)
    # A group without rows must not count, even if its weights are not finite.
    seen = pt.any(pt.neq(columns, 0), axis=(0, 1))
    residuals, start = 0, 0
    for term, width in zip(terms, widths, strict=True):
        weights = pt.specify_shape(term.weights, (1 if term.group is None else None, width))
        if width > WIDEST_UNROLLED:
            block = factors[:, :, start : start + width]
            weights = weights if term.group is None else pt.switch(seen[:, None], weights, 0)
            residuals += (block * weights[:, None]).sum(axis=2).T
        else:
            for i in range(width):
                weight = weights[0, i] if term.group is None else pt.switch(seen, weights[:, i], 0)
                residuals += columns[start + i] * weight
        start += width
    return residuals
