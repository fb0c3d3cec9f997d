"""An array that is linear in the effects is a sparse matrix, whose values are a graph.

The last column stands for the number 1, and so holds what is added to the effects.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from leapjet.errors import UnsupportedError

ONE = -1
# An array's matrix may have this many entries, or if that is more, the second number in each row.
MOST_ENTRIES, SPARSE_ROW = 2**19, 16


class Matrix(NamedTuple):
    """Entry `i` of the flattened array is the sum of `values` times `columns` where `rows == i`."""

    rows: np.ndarray
    columns: np.ndarray
    values: Variable
    shape: tuple[int, ...]

    @classmethod
    def of_columns(cls, first: int, shape: tuple[int, ...]) -> Self:
        """Make the array whose entries are the columns from `first` on."""
        rows = np.arange(math.prod(shape))
        return cls(rows, first + rows, pt.ones(len(rows), "float64"), shape)

    @classmethod
    def of_values(cls, array: Variable, shape: tuple[int, ...]) -> Self:
        """Make an array that does not depend on the effects."""
        rows = np.arange(math.prod(shape))
        return cls(rows, np.full_like(rows, ONE), flat(array, len(rows)), shape)

    @classmethod
    def added(cls, parts: list[Self]) -> Self:
        """Add arrays of one shape."""
        rows, columns, values, shapes = zip(*parts, strict=True)
        return cls(np.concatenate(rows), np.concatenate(columns), pt.concatenate(values), shapes[0])

    @classmethod
    def stacked(cls, parts: list[Self]) -> Self:
        """Flatten arrays, and put one after the other."""
        *starts, size = np.cumsum([0, *(part.size for part in parts)]).tolist()
        pairs = zip(parts, starts, strict=True)
        return cls.added([part._replace(rows=part.rows + at, shape=(size,)) for part, at in pairs])

    @property
    def size(self) -> int:
        """The number of entries of the array."""
        return math.prod(self.shape)

    @property
    def places(self) -> np.ndarray:
        """The array of its own row numbers."""
        return np.arange(self.size).reshape(self.shape)

    def taken(self, sources: np.ndarray) -> Self:
        """Make the array whose entries are the rows with these numbers."""
        counts = np.bincount(self.rows, minlength=self.size)
        own = counts[sources.ravel()]
        refuse_beyond(int(own.sum()), sources.size)
        rows = np.repeat(np.arange(sources.size), own)
        offsets = (counts.cumsum() - counts)[sources.ravel()] - (own.cumsum() - own)
        chosen = np.argsort(self.rows, kind="stable")[offsets[rows] + np.arange(len(rows))]
        return self.among(chosen)._replace(rows=rows, shape=sources.shape)

    def among(self, chosen: np.ndarray) -> Self:
        """Keep some of the values."""
        is_all = np.array_equal(chosen, np.arange(len(self.rows)))
        values = self.values if is_all else self.values[chosen]
        return self._replace(rows=self.rows[chosen], columns=self.columns[chosen], values=values)

    def broadcast(self, shape: tuple[int, ...]) -> Self:
        """Repeat the array as NumPy would."""
        return self if shape == self.shape else self.taken(np.broadcast_to(self.places, shape))

    def times(self, factors: Variable, places: np.ndarray) -> Self:
        """Multiply by an array, whose entry for each of our own is at these flat `places`."""
        if not places.any():
            return self._replace(values=self.values * factors[0])
        return self._replace(values=self.values * factors[places.ravel()[self.rows]])

    def gathered(self, targets: np.ndarray, shape: tuple[int, ...]) -> Self:
        """Add each entry to its target in an array of another shape."""
        return self._replace(rows=targets.ravel()[self.rows], shape=shape)

    def negated(self) -> Self:
        """Change the sign."""
        return self._replace(values=-self.values)


def flat(array: Variable, size: int) -> Variable:
    """Give an array as a vector of reals."""
    return array.astype("float64").reshape((size,))


def refuse_beyond(entries: int, rows: int) -> None:
    """Raise an error if a matrix would have more entries than are worth factorising."""
    if entries > max(MOST_ENTRIES, SPARSE_ROW * rows):
        raise UnsupportedError("the effects enter the density in too many places")
