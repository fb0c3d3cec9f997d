"""Hold a loop's many small arrays as a few large ones.

On a GPU each array of a loop's state costs a kernel to update it, and often a copy. XLA fuses the
updates of all that is joined, and fuses the slices into whatever reads them.
"""

import math
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Packing[T]:
    """This lays the leaves of trees like `example` end to end, in one vector for each type."""

    def __init__(self, example: T) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._forms = [(np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]
        # A float64 holds every int32 exactly.
        has_doubles = any(dtype == np.float64 for _, dtype in self._forms)
        counts = np.dtype(np.float64 if has_doubles else np.int32)
        self._groups = defaultdict[np.dtype, list[int]](list)
        for number in sorted(range(len(leaves)), key=lambda number: -np.size(leaves[number])):
            dtype = self._forms[number][1]
            self._groups[counts if dtype in (np.bool_, np.int32) else dtype].append(number)

    def pack(self, tree: T) -> list[Array]:
        """Join the leaves."""
        leaves = jax.tree.leaves(tree)
        return [
            jnp.concatenate([jnp.ravel(leaves[number]).astype(dtype) for number in numbers])
            for dtype, numbers in self._groups.items()
        ]

    def unpack(self, vectors: list[Array]) -> T:
        """Invert `pack`."""
        leaves = {}
        for numbers, vector in zip(self._groups.values(), vectors, strict=True):
            end = 0
            for number in numbers:
                shape, dtype = self._forms[number]
                start, end = end, end + math.prod(shape)
                leaves[number] = vector[start:end].reshape(shape).astype(dtype)
        return jax.tree.unflatten(self._structure, [leaves[number] for number in sorted(leaves)])


class NoPacking[T]:
    """This leaves a tree as it is, which a CPU compiles and runs sooner."""

    def pack(self, tree: T) -> Any:
        """Give the tree."""
        return tree

    def unpack(self, tree: Any) -> T:
        """Give the tree."""
        return tree
