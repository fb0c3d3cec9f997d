"""Sufficient statistics for sums of squared residuals.

Where residuals are `A @ w`, with `A` data and `w` a function of the unknowns, their sum of squares
is that of `R @ w`, for the triangular factor `R` of `A`. The outcome is one of the columns. If the
weights vary by group, each group has its own factor. Unlike the normal equations, this loses no
digits when the residuals are small beside the outcome.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import SpecifyShape

from leapjet.errors import DataError
from leapjet.model.passes.branches import is_elementwise
from leapjet.model.passes.linear import NotLinear, Reader, Term, is_single

type Shapes = Callable[[Sequence[Variable]], list[tuple[int, ...]]]

# The factors must have at most this share of the design's entries, and the design this many rows.
LARGEST_SHARE = 0.5
FEWEST_ROWS = 100


class Factors(Op):
    """From the row count, each row's group, and blocks of columns with the shapes of their
    weights, to a triangular factor for each group."""

    __props__ = ("grouped",)

    def __init__(self, grouped: tuple[bool, ...]) -> None:
        self.grouped = grouped

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [pt.tensor3(dtype="float64")])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False] for _ in node.inputs]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: Any) -> None:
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
            factor = np.linalg.qr(design, mode="r")
            outputs[0][0] = np.pad(factor, ((0, design.shape[1] - len(factor)), (0, 0)))[None]


def _factor_by_group(design: np.ndarray, index: np.ndarray, count: int) -> np.ndarray:
    """Modified Gram-Schmidt in all groups at once. Its factor is as stable as Householder's."""
    columns = np.array(design.T)
    factors = np.zeros((count, len(columns), len(columns)))
    for i, column in enumerate(columns):
        factors[:, i, i] = norms = np.sqrt(np.bincount(index, column * column, count))
        unit = column / np.where(norms > 0, norms, 1)[index]
        for j in range(i + 1, len(columns)):
            factors[:, i, j] = np.bincount(index, unit * columns[j], count)
            columns[j] -= factors[:, i, j][index] * unit
    return factors


def summarised(logp: Variable, unknowns: Collection[Variable], shapes: Shapes) -> Variable | None:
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
    """The sum of a vector, taken inside all that is the same for every row."""

    def __init__(self, reader: Reader, shapes: Shapes) -> None:
        self._reader, self._shapes = reader, shapes
        self.squares = 0

    def of(self, vector: Variable, rows: Variable | None = None) -> Variable:
        if rows is None:
            rows = self._rows(vector)
        if is_single(vector):
            return vector[0] * rows
        if vector not in self._reader.varying:
            return pt.specify_shape(vector, rows).sum()
        if vector.owner is None:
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
            return op(*(self.of(x, rows) if i in by_row else x[0] for i, x in enumerate(inputs)))
        if is_elementwise(vector, ps.Sqr) or (
            is_elementwise(vector, ps.Pow) and _is_two(inputs[1])
        ):
            return self._sum_of_squares(self._reader.terms(inputs[0]), rows)
        raise NotLinear

    def _rows(self, vector: Variable) -> Variable:
        """The length of the first data that spans the rows. `Factors` holds the rest to it."""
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
        groups, width = max(size[0] for size in sizes), sum(size[1] for size in sizes)
        if length < FEWEST_ROWS or groups * width > LARGEST_SHARE * length:
            raise NotLinear
        index = indices.pop() if indices else pt.zeros(0, "int64")
        parts = [part for term in terms for part in (term.columns, term.weights.shape)]
        factors = Factors(tuple(term.group is not None for term in terms))(rows, index, *parts)
        self.squares += 1
        if index.type.shape == (0,):
            weights = pt.concatenate([term.weights[0] for term in terms])
            return pt.sqr(factors[0] @ weights).sum()
        # Groups run along the last axis, where XLA vectorises. One without rows must not count,
        # even if its weights are not finite.
        columns = factors.transpose(2, 1, 0)
        seen = pt.any(pt.neq(columns, 0), axis=(0, 1))
        residuals, start = 0, 0
        for term, (_, count) in zip(terms, sizes, strict=True):
            weights = pt.specify_shape(term.weights, (None, count))
            for i in range(count):
                weight = (
                    pt.switch(seen, weights[:, i], 0) if term.group is not None else weights[0, i]
                )
                residuals = residuals + columns[start + i] * weight
            start += count
        return pt.sqr(residuals).sum()


def _is_two(exponent: Variable) -> bool:
    return isinstance(exponent, Constant) and exponent.data.size == 1 and exponent.data.item() == 2
