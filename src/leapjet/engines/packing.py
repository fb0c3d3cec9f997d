"""The small arrays of a tree as one array of each dtype.

A call into XLA costs about 20 µs for each array that goes in or out. A chain has fifty, most of
them scalars, which on a small model cost more than a window of warm-up does.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

# Beyond this many entries, a copy costs more than an array of its own.
LARGEST_PACKED = 2048


class Packing[T]:
    def __init__(self, example: T) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._shapes = [leaf.shape for leaf in leaves]
        self._sizes = [leaf.size for leaf in leaves]
        groups = defaultdict(list)
        for number, leaf in enumerate(leaves):
            groups[leaf.dtype.name if leaf.size <= LARGEST_PACKED else number].append(number)
        self._groups = list(groups.values())

    def pack(self, tree: T, xp: Any = np) -> list[Any]:
        leaves = jax.tree.leaves(tree)
        return [
            xp.concatenate([leaves[i].ravel() for i in group]) if group[1:] else leaves[group[0]]
            for group in self._groups
        ]

    def unpack(self, arrays: Sequence[Any]) -> T:
        leaves = {}
        for group, array in zip(self._groups, arrays, strict=True):
            end = 0
            for number in group:
                start, end = end, end + self._sizes[number]
                leaves[number] = (
                    array[start:end].reshape(self._shapes[number]) if group[1:] else array
                )
        return jax.tree.unflatten(self._structure, [leaves[i] for i in range(len(leaves))])
