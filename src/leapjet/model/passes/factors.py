"""Compute the triangular factors that stand for a design in a sum of squares, on the host.

Rounding in a factorisation is relative to the size of a column, so a column of timestamps would
lose the digits that matter. Each group's rows are therefore taken relative to one of them, its
origin `o`: `A @ w = (o @ w) + (A - o) @ w`. That subtraction is exact for values that are close.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from leapjet.errors import DataError

# Rounding grows with the length of a sum, so a tall design is factorised in blocks of at least
# this many rows, and then their factors are.
BLOCK_ROWS = 256


class Length(Op):
    """Count the entries of a vector of data. Unlike a shape, that count is not compiled in."""

    __props__ = ()

    def make_node(self, vector: Variable) -> Apply:
        """Declare a real number."""
        return Apply(self, [vector], [pt.dscalar()])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Say that the count has no gradient."""
        return [[False]]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: Any) -> None:
        """Count them."""
        outputs[0][0] = np.asarray(len(inputs[0]), float)


class Factors(Op):
    """Reduce a design of `k` columns, whose rows have `scales`, to `k + 2` rows for each group.

    The inputs are the row count, each row's group, the scales, and then each block of columns
    followed by the shape of its weights. The outputs are the reduced rows and a `norm` for each
    group. If the reduced rows times the weights are `r`, the group's sum of squares is that of
    `norm * r[0] + r[1]` and of `r[2:]`.
    """

    __props__ = ("grouped",)

    def __init__(self, grouped: tuple[bool, ...]) -> None:
        self.grouped = grouped

    def make_node(self, *inputs: Variable) -> Apply:
        """Declare a stack of reduced designs and their norms, in float64."""
        return Apply(self, list(inputs), [pt.tensor3(dtype="float64"), pt.dvector()])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Say that the factors have no gradient, since they are made of data."""
        return [[False, False] for _ in node.inputs]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: Any) -> None:
        """Factorise the design, or raise if its parts do not fit or are not finite."""
        rows, index, scales, *rest = inputs
        blocks, shapes = rest[::2], rest[1::2]
        parts = zip([scales, *blocks], [node.inputs[2], *node.inputs[3::2]], strict=True)
        lengths = {len(part) for part, variable in parts if not variable.type.broadcastable[0]}
        groups = {int(shape[0]) for shape, by in zip(shapes, self.grouped, strict=True) if by}
        count = max(groups, default=1)
        if (
            lengths | ({len(index)} if groups else set()) != {int(rows)}
            or len(groups) > 1
            or any(block.shape[1] != shape[1] for block, shape in zip(blocks, shapes, strict=True))
            or (groups and not ((-count <= index) & (index < count)).all())
            or not all(np.isfinite(part).all() for part in (scales, *blocks))
        ):
            raise DataError("Their parts differ in length, or are not finite.")
        columns = [np.broadcast_to(b, (int(rows), b.shape[1])) for b in (scales[:, None], *blocks)]
        design = np.hstack(columns, dtype=np.float64)
        if groups:
            reduced = _reduced_by_group(design, index.astype(np.int64) % count, count)
        else:
            reduced = _reduced(design[None])
        outputs[0][0], outputs[1][0] = reduced[:, :, 1:].copy(), reduced[:, 1, 0].copy()


def _reduced(designs: np.ndarray) -> np.ndarray:
    """Give each design's origin, above its factor. The first column of a design is its scales.

    The origin is the row of the largest scale, since one of scale 0 may hold any filler. The
    designs are overwritten.
    """
    scales, values = designs[:, :, :1], designs[:, :, 1:]
    if not designs.shape[1]:
        return np.zeros((len(designs), designs.shape[2] + 1, designs.shape[2]))
    origins = np.take_along_axis(designs, np.abs(scales).argmax(axis=1, keepdims=True), axis=1)
    values -= origins[:, :, 1:]
    values *= scales
    return np.concatenate([origins, _square_factors(designs)], axis=1)


def _square_factors(designs: np.ndarray) -> np.ndarray:
    """Factorise a stack of designs. One with fewer rows than columns gets rows of zeros."""
    count, rows, width = designs.shape
    block = max(BLOCK_ROWS, 8 * width)
    if rows >= 2 * block:
        whole = rows - rows % block
        tops = np.linalg.qr(designs[:, :whole].reshape(count, -1, block, width), mode="r")
        stacked = np.concatenate([tops.reshape(count, -1, width), designs[:, whole:]], axis=1)
        return _square_factors(stacked)
    factors = np.linalg.qr(designs, mode="r")
    return np.pad(factors, ((0, 0), (0, width - factors.shape[1]), (0, 0)))


def _reduced_by_group(design: np.ndarray, index: np.ndarray, count: int) -> np.ndarray:
    """Factorise all groups of one size in one call, since there can be very many groups."""
    order = np.argsort(index, kind="stable")
    sizes = np.bincount(index, minlength=count)
    starts = np.cumsum(sizes) - sizes
    reduced = np.zeros((count, design.shape[1] + 1, design.shape[1]))
    for size in np.unique(sizes[sizes > 0]):
        alike = sizes == size
        rows = order[starts[alike, None] + np.arange(size)]
        reduced[alike] = _reduced(design[rows])
    return reduced
