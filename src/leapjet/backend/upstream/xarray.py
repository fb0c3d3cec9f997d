"""This is what leapjet relies on in xarray beyond its public interface."""

from abc import abstractmethod

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing


class LazyArray(BackendArray):
    """xarray reads such an array only when it is used. A subclass sets `shape` and `dtype`."""

    shape: tuple[int, ...]

    @abstractmethod
    def select(self, key: tuple[int | slice | np.ndarray, ...]) -> np.ndarray:
        """Read the entries that `key` picks. Each of its parts indexes one axis on its own."""

    def for_xarray(self) -> indexing.MemoryCachedArray:
        """Wrap the array as xarray does one from a file: it is read once, and edited in memory."""
        lazy = indexing.LazilyIndexedArray(self)
        return indexing.MemoryCachedArray(indexing.CopyOnWriteArray(lazy))  # type: ignore[arg-type]

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self.select)
