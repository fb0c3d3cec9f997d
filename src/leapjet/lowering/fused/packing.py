"""Lay out the data in blocks of rows, so that a loop reads one stream from front to back."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from leapjet.lowering.fused.arrays import DataColumn, Shape
from leapjet.lowering.fused.nodes import ON_HOST, Node, needed
from leapjet.options.fused_loop import FUSED_LOOP

LINE_BYTES = 64
# Blocks are filled this many at a time, so that they stay in the cache meanwhile.
BLOCKS_AT_ONCE = 2**10


class Layout:
    """The place in a block of each column that the loops over `space` read.

    If much work depends on one column alone, as lgamma(y + alpha) does on y, the rows are sorted by
    that `key`, and a block that has the keys of the one before it reuses that work.
    """

    def __init__(
        self, space: Shape, roots: Sequence[Node], dtypes: Sequence[np.dtype], width: int
    ) -> None:
        self.space, self.width = space, width
        self.blocks = math.ceil(math.prod(space) / width)
        nodes = needed(roots)
        alone = Counter(
            key for x in nodes if len(x.columns) == 1 and not x.is_known for key in x.columns
        )
        keys = [key for key, work in alone.most_common() if work >= FUSED_LOOP.least_reused]
        self.key = next((key for key in keys if isinstance(key.detail, DataColumn)), None)
        self.dtypes = {node: _stored_as(node, dtypes) for node in nodes if node.is_data}
        self.offsets: dict[Node, int] = {}
        """The first byte of each column."""
        end = 0
        for node in sorted(self.dtypes, key=lambda node: -self.dtypes[node].itemsize):
            self.offsets[node] = end
            end += width * self.dtypes[node].itemsize
        self.flag = end
        """With a key, this byte tells whether the block's keys are new."""
        self.block_bytes = math.ceil((end + bool(self.key)) / LINE_BYTES) * LINE_BYTES

    def pack(self, data: Sequence[np.ndarray]) -> np.ndarray:
        """Copy the data into blocks, with zeros after the last row."""
        rows = math.prod(self.space)
        packed = np.zeros((self.blocks, self.block_bytes), np.uint8)
        steps = _ancestors(list(self.offsets))
        sources = {node: node.detail(data, self.space) for node in steps if node.op == "column"}
        order = None
        if self.key:
            order, packed[:, self.flag] = self._sorted(self.key.detail(data, self.space))
        for start in range(0, rows, BLOCKS_AT_ONCE * self.width):
            part = slice(start, start + BLOCKS_AT_ONCE * self.width)
            chosen = part if order is None else order[part]
            values = _evaluated(steps, {node: column[chosen] for node, column in sources.items()})
            blocks = packed[start // self.width :][:BLOCKS_AT_ONCE]
            for node, offset in self.offsets.items():
                column = self._in_blocks(values[node].astype(self.dtypes[node], copy=False))
                # A true entry has all its bits set, as a vector instruction wants it.
                stored = (-column if node.is_boolean else column).view(np.uint8)
                blocks[:, offset : offset + stored.shape[1]] = stored
        return packed

    def _in_blocks(self, column: np.ndarray) -> np.ndarray:
        filler = np.zeros(-len(column) % self.width, column.dtype)
        return np.concatenate([column, filler]).reshape(-1, self.width)

    def _sorted(self, keys: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """Give the order of the rows, or None for their own, and the blocks whose keys are new."""
        # Bits tell -0 from 0, and find a NaN equal to itself.
        bits = keys.view(f"u{keys.itemsize}")
        is_new = np.ones(self.blocks, bool)
        if 2 * len(np.unique(bits)) > FUSED_LOOP.largest_share_new * self.blocks:
            return None, is_new
        order = np.argsort(bits, kind="stable")
        blocks = self._in_blocks(bits[order])
        is_new[1:-1] = (blocks[1:-1] != blocks[:-2]).any(axis=1)
        return order, is_new


def _stored_as(node: Node, dtypes: Sequence[np.dtype]) -> np.dtype:
    if node.is_boolean:
        return np.dtype(np.int8)
    if node.op == "index":
        return np.dtype(np.int32)
    is_single = isinstance(node.detail, DataColumn) and dtypes[node.detail.number] == np.float32
    return np.dtype(np.float32 if is_single else np.float64)


def _ancestors(nodes: Sequence[Node]) -> list[Node]:
    found, pending = set(nodes), list(nodes)
    while pending:
        new = set(pending.pop().operands) - found
        found |= new
        pending += new
    return sorted(found, key=lambda node: node.number)


def _evaluated(steps: Sequence[Node], columns: dict[Node, np.ndarray]) -> dict[Node, np.ndarray]:
    values: dict[Node, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for node in steps:
            if node.op in ON_HOST:
                values[node] = ON_HOST[node.op](*(values[x] for x in node.operands))
            else:
                given = node.detail if node.op == "constant" else columns[node]
                values[node] = np.asarray(given, bool if node.is_boolean else float)
    return values
