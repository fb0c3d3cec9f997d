"""Leave draws on disk until they are used, and check them when they are.

Zarr reads a missing chunk as NaN or 0, and cannot tell one run's chunk from another's. So a result
remembers a checksum of its own part of each chunk. Later draws in the same chunk do not count.
"""

import itertools
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import zarr
from zarr.storage import LocalStore, StorePath

from leapjet.backend.upstream.xarray import LazyArray
from leapjet.errors import StoreError
from leapjet.results.store.folder import READ_ERRORS, Document

type Chunk = tuple[int, int]
"""A chunk is numbered along the chains and along the draws. It spans all other axes."""


def continued(checksum: int, block: np.ndarray, axis: int) -> int:
    """Add a block to a CRC32 draw by draw, so that the sum does not depend on where blocks end."""
    rows = np.ascontiguousarray(np.moveaxis(block, axis, 0), block.dtype.newbyteorder("<"))
    return zlib.crc32(rows.ravel().view(np.uint8).data, checksum)


def chunk_shape(document: Document) -> list[int]:
    """Read the shape of an array's chunks from its Zarr metadata."""
    return document["chunk_grid"]["configuration"]["chunk_shape"]


class CheckedDraws(LazyArray):
    """This reads a store's array of (chain, draw, ...). It holds no open file, so it pickles."""

    def __init__(
        self, root: Path, path: str, document: Document, dtype: np.dtype, sums: Mapping[Chunk, int]
    ) -> None:
        self.shape = tuple(document["shape"])
        self.dtype = dtype
        self._root = root
        self._path = path
        self._document = document
        self._sums = dict(sums)

    def select(self, key: tuple[int | slice | np.ndarray, ...]) -> np.ndarray:
        """Read and check the chunks that hold the entries which `key` picks."""
        picked = [np.arange(length)[part] for length, part in zip(self.shape, key, strict=True)]
        shape = [length for numbers in picked for length in np.shape(numbers)]
        chains, draws, *others = map(np.atleast_1d, picked)
        result = np.empty([np.size(numbers) for numbers in picked], self.dtype)
        if not result.size:
            return result.reshape(shape)
        height, width, *_ = chunk_shape(self._document)
        for row, column in itertools.product(set(chains // height), set(draws // width)):
            rows = np.flatnonzero(chains // height == row)
            columns = np.flatnonzero(draws // width == column)
            values = self._read((int(row), int(column)))
            for axis, numbers in enumerate(others, start=2):
                values = values.take(numbers, axis)
            within = np.ix_(chains[rows] % height, draws[columns] % width)
            result[np.ix_(rows, columns)] = values[within]
        return result.reshape(shape)

    def _read(self, chunk: Chunk) -> np.ndarray:
        store = LocalStore(self._root, read_only=True)
        array = zarr.Array.from_dict(StorePath(store, self._path), dict(self._document))
        try:
            values = np.asarray(array.blocks[chunk])
        except READ_ERRORS as error:
            raise self._lost(f" ({error})") from None
        if continued(0, values, 1) != self._sums[chunk]:
            raise self._lost()
        return values

    def _lost(self, detail: str = "") -> StoreError:
        return StoreError(
            f"This result reads '{self._path}' from the store '{self._root}', which no longer "
            f"holds its draws{detail}: the folder was removed, moved, damaged or used for another "
            "run. Put the folder back, or sample again. A result needs no store after its load()."
        )
