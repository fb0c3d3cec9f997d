"""Number sets of sites, so that an array of sets can be indexed like any other."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import scipy.sparse

from leapjet.model.discrete.facts import Unproven

# Sets this large overlap so much that little could be updated together.
MOST_MEMBERS = 2**22
MEMBERS_PER_ENTRY = 16

type Tags = np.ndarray
"""Tags are an array of numbers of sets. 0 is the empty set, and `1 + i` holds site `i` alone."""


class Sets:
    """This table of sets of sites gains a row for each union that is taken."""

    def __init__(self, sites: int) -> None:
        self._rows = scipy.sparse.eye_array(1 + sites, sites, k=-1, dtype=bool, format="csr")

    def members(self, tags: Tags) -> scipy.sparse.csr_array:
        """Return a boolean matrix with a row for each tag and a column for each site."""
        tags = tags.ravel()
        if np.diff(self._rows.indptr)[tags].sum() > MOST_MEMBERS + MEMBERS_PER_ENTRY * tags.size:
            raise Unproven
        return self._rows[tags]

    def gather(self, tags: Tags, places: np.ndarray, count: int) -> Tags:
        """Unite, at each of `count` places, the sets that are sent there."""
        places, tags = places[tags > 0], tags[tags > 0]
        result = np.zeros(count, np.int64)
        result[places] = tags
        mixed = np.unique(places[result[places] != tags])
        if mixed.size:
            sent = np.isin(places, mixed)
            rows, columns = np.searchsorted(mixed, places[sent]), np.arange(sent.sum())
            choice = scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)))
            result[mixed] = self._rows.shape[0] + np.arange(mixed.size)
            self._rows = scipy.sparse.vstack([self._rows, choice @ self.members(tags[sent])], "csr")
        return result

    def union(self, *arrays: Tags) -> Tags:
        """Unite the sets entry by entry, with broadcasting."""
        return reduce(self._pair, arrays)

    def _pair(self, a: Tags, b: Tags) -> Tags:
        a, b = np.broadcast_arrays(a, b)
        result = np.array(np.maximum(a, b))
        mixed = (a != b) & (a > 0) & (b > 0)
        if mixed.any():
            base = self._rows.shape[0]
            codes, inverse = np.unique(a[mixed] * base + b[mixed], return_inverse=True)
            places = np.tile(np.arange(len(codes)), 2)
            unions = self.gather(np.concatenate(np.divmod(codes, base)), places, len(codes))
            result[mixed] = unions[inverse]
        return result

    def along(self, tags: Tags, axes: Sequence[int] | int | None) -> Tags:
        """Unite the sets along the axes, which are kept with length 1."""
        chosen = range(tags.ndim) if axes is None else [a % tags.ndim for a in np.ravel(axes)]
        shape = [1 if axis in chosen else length for axis, length in enumerate(tags.shape)]
        count = math.prod(shape)
        places = np.broadcast_to(np.arange(count).reshape(shape), tags.shape)
        return self.gather(tags, places, count).reshape(shape)
