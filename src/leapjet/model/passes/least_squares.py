"""Sums of squared residuals are computed here from sufficient statistics.

Where residuals are `A @ w`, with `A` data and `w` a function of the unknowns, their sum of squares
is that of `R @ w`, for the triangular factor `R` of `A`. The outcome is one of the columns. If the
weights vary by group, each group has its own factor. Unlike the normal equations, this loses no
digits when the residuals are small beside the outcome.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import SpecifyShape

from leapjet.errors import DataError
from leapjet.model.passes.linear import NotLinear, Reader, Term, as_real, is_single
from leapjet.model.patterns import is_elementwise, is_real, number

type Shapes = Callable[[Sequence[Variable]], list[tuple[int, ...]]]

# The factors must have at most this share of the design's entries, and the design this many rows.
LARGEST_SHARE = 0.5
FEWEST_ROWS = 100
# A block of grouped columns up to this wide is written out, which XLA runs faster than a reduction.
WIDEST_UNROLLED = 4


class Factors(Op):
    """Compute a triangular factor of the design for each group.

    The inputs are the row count, each row's group, and then each block of columns followed by the
    shape of its weights.
    """

    __props__ = ("grouped",)

    def __init__(self, grouped: tuple[bool, ...]) -> None:
        self.grouped = grouped

    def make_node(self, *inputs: Variable) -> Apply:
        """Declare a stack of square factors, in float64."""
        return Apply(self, list(inputs), [pt.tensor3(dtype="float64")])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Say that the factors have no gradient, since they are made of data."""
        return [[False] for _ in node.inputs]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: Any) -> None:
        """Factorise the design, or raise if its parts do not fit or are not finite."""
        rows, index, *rest = inputs
        blocks, shapes = rest[::2], rest[1::2]
        declared = [variable.type.broadcastable[0] for variable in node.inputs[2::2]]
        lengths = {len(block) for block, single in zip(blocks, declared, strict=True) if not single}
        groups = {int(shape[0]) for shape, by in zip(shapes, self.grouped, strict=True) if by}
        count = max(groups, default=1)
        if (
            lengths | ({len(index)} if groups else set()) != {int(rows)}
            or len(groups) > 1
            or any(block.shape[1] != shape[1] for block, shape in zip(blocks, shapes, strict=True))
            or (groups and not ((-count <= index) & (index < count)).all())
            or not all(np.isfinite(block).all() for block in blocks)
        ):
            raise DataError("These rows have no sufficient statistics.")
        columns = [np.broadcast_to(block, (int(rows), block.shape[1])) for block in blocks]
        design = np.hstack(columns, dtype=np.float64)
        if groups:
            outputs[0][0] = _factor_by_group(design, index.astype(np.int64) % count, count)
        else:
            outputs[0][0] = _square_factors(design[None])


def _square_factors(designs: np.ndarray) -> np.ndarray:
    """Factorise a stack of designs. One with fewer rows than columns gets rows of zeros."""
    factors = np.linalg.qr(designs, mode="r")
    _, rows, width = factors.shape
    return np.pad(factors, ((0, 0), (0, width - rows), (0, 0)))


def _factor_by_group(design: np.ndarray, index: np.ndarray, count: int) -> np.ndarray:
    """Factorise all groups of one size in one call, since there can be very many groups."""
    order = np.argsort(index, kind="stable")
    sizes = np.bincount(index, minlength=count)
    starts = np.cumsum(sizes) - sizes
    factors = np.zeros((count, design.shape[1], design.shape[1]))
    for size in np.unique(sizes[sizes > 0]):
        alike = sizes == size
        rows = order[starts[alike, None] + np.arange(size)]
        factors[alike] = _square_factors(design[rows])
    return factors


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
        self.squares = 0

    def of(self, vector: Variable, rows: Variable | None = None) -> Variable:
        """Sum over the vector's `rows`, or raise `NotLinear` if it cannot be summarised."""
        if rows is None:
            rows = self._rows(vector)
        if is_single(vector):
            return as_real(vector[0]) * rows
        if vector not in self._reader.varying:
            return as_real(pt.specify_shape(vector, rows)).sum()
        if vector.owner is None or not is_real(vector):
            raise NotLinear
        op, inputs = vector.owner.op, vector.owner.inputs
        by_row = [i for i, x in enumerate(inputs) if getattr(x, "ndim", 0) and not is_single(x)]
        if isinstance(op, Alloc | SpecifyShape) and by_row == [0]:
            return self.of(inputs[0], rows)
        if isinstance(op, CheckAndRaise):
            return op(self.of(inputs[0], rows), *inputs[1:])
        if is_elementwise(vector, (ps.Add, ps.Sub, ps.Neg)):
            return op(*(self.of(part, rows) for part in inputs))
        if (is_elementwise(vector, ps.Mul) and len(by_row) == 1) or (
            is_elementwise(vector, ps.TrueDiv) and by_row == [0]
        ):
            return op(*(as_real(x[0]) if is_single(x) else self.of(x, rows) for x in inputs))
        if is_elementwise(vector, ps.Sqr) or (
            is_elementwise(vector, ps.Pow) and number(inputs[1]) == 2
        ):
            return self._sum_of_squares(self._reader.terms(inputs[0]), rows)
        raise NotLinear

    def _rows(self, vector: Variable) -> Variable:
        """Give the length of the first data over the rows. `Factors` holds the rest to it."""
        pending = [vector]
        while pending:
            candidate = pending.pop()
            if candidate not in self._reader.varying:
                return candidate.shape[0]
            if candidate.owner and (
                is_elementwise(candidate, ps.ScalarOp)
                or isinstance(candidate.owner.op, Alloc | SpecifyShape | CheckAndRaise)
            ):
                inputs = candidate.owner.inputs
                pending += [x for x in inputs if getattr(x, "ndim", 0) == 1 and not is_single(x)]
        raise NotLinear

    def _sum_of_squares(self, terms: list[Term], rows: Variable) -> Variable:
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
        factors = Factors(grouped)(rows, index, *parts)
        self.squares += 1
        if any(grouped):
            return pt.sqr(_residuals_by_group(factors, terms, widths)).sum()
        weights = pt.concatenate([term.weights[0] for term in terms])
        return pt.sqr(factors[0] @ weights).sum()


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
