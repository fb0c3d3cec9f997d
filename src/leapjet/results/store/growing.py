"""Grow an array of the store along `draw`, and keep the checksums of what it holds."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import xarray as xr

from leapjet.results.storage import BLOCK_BYTES
from leapjet.results.store.folder import Document, Folder
from leapjet.results.store.lazy import CheckedDraws, Chunk, chunk_shape, continued

# Besides NumPy's own NaN, arithmetic gives these: it with a minus sign, and all bits set in a
# float64 or in a float32, with either sign.
_OTHER_NANS = np.array(
    [0xFFF8 << 48, 2**64 - 1, 2**63 - 1, 2**64 - 2**29, 2**63 - 2**29], np.uint64
).view(np.float64)


class Growing:
    """This is one array of the store, to which draws are appended.

    `document` is the array's Zarr metadata, and `checksum` the CRC32 of all its values.

    It starts with no draws. `verify` takes in those that are on disk, and `append` adds more.
    """

    def __init__(self, folder: Folder, path: str, document: Document) -> None:
        self._folder = folder
        self._path = path
        self._axis: int = document["dimension_names"].index("draw")
        self._chunk_sums: dict[Chunk, int] = defaultdict(int)
        self.document = document
        self.document = self._with_length(0)
        self.checksum = 0

    @property
    def length(self) -> int:
        """Return the number of draws taken in so far."""
        return self.document["shape"][self._axis]

    def append(self, block: np.ndarray) -> None:
        """Write a block of draws after the others. Readers see it only after the next commit."""
        stop = self.length + block.shape[self._axis]
        array = self._folder.array(self._path, self._with_length(stop))
        block = np.asarray(block, array.dtype)
        array[self._draws(self.length, stop)] = block
        self._take_in(block)

    def verify(self, length: int) -> None:
        """Read the first `length` draws from disk, so that `checksum` is theirs."""
        for block in self._blocks(length):
            self._take_in(block)

    def lost_only_nan_bits(self, expected: int, example: np.ndarray) -> bool:
        """Say whether the checksum would be `expected` if the array's NaNs had other bits.

        leapjet 0.1.0 let Zarr leave out a chunk that was all NaN, which then reads as NumPy's NaN,
        whatever bits were summed. A chunk of numbers that was lost reads the same, but no choice of
        bits gives its sum. `example` is one draw as it is computed, whose NaNs are tried first.
        """
        if example.dtype != np.float64:
            return False
        own = np.where(np.isnan(example), example, np.nan)
        return any(self._checksum_with(nan) == expected for nan in (own, *_OTHER_NANS))

    def last(self) -> np.ndarray:
        """Read the last draw of each chain, as an array of (chain, 1, ...)."""
        array = self._folder.array(self._path, self.document)
        return np.asarray(array[self._draws(self.length - 1, self.length)])

    def variable(self, blank: xr.Variable) -> xr.Variable:
        """Give the draws so far, unread, with the dims and the dtype of `blank`."""
        root = self._folder.path.resolve()
        draws = CheckedDraws(root, self._path, self.document, blank.dtype, self._chunk_sums)
        return xr.Variable(blank.dims, draws.for_xarray(), blank.attrs)

    def _with_length(self, length: int) -> Document:
        shape = list(self.document["shape"])
        shape[self._axis] = length
        return self.document | {"shape": shape}

    def _draws(self, start: int, stop: int) -> tuple[slice, ...]:
        return (slice(None),) * self._axis + (slice(start, stop),)

    def _blocks(self, length: int) -> Iterator[np.ndarray]:
        array = self._folder.array(self._path, self._with_length(length))
        rows = max(BLOCK_BYTES * length // max(array.nbytes, 1), 1)
        for start in range(0, length, rows):
            yield np.asarray(array[self._draws(start, start + rows)])

    def _checksum_with(self, nan: np.ndarray) -> int:
        checksum = 0
        for block in self._blocks(self.length):
            filled = block.view(np.uint64) == np.float64(np.nan).view(np.uint64)
            checksum = continued(checksum, np.where(filled, nan, block), self._axis)
        return checksum

    def _take_in(self, block: np.ndarray) -> None:
        first = self.length
        self.checksum = continued(self.checksum, block, self._axis)
        self.document = self._with_length(first + block.shape[self._axis])
        if block.ndim == 1:
            return
        height, width, *_ = chunk_shape(self.document)
        for chain in range(0, len(block), height):
            for draw in range(first - first % width, self.length, width):
                part = block[chain : chain + height, max(draw - first, 0) : draw + width - first]
                chunk = (chain // height, draw // width)
                self._chunk_sums[chunk] = continued(self._chunk_sums[chunk], part, 1)
