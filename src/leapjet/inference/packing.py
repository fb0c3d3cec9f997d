"""Hold a loop's many small arrays as a few large ones.

On a GPU each array of a loop's state costs a kernel to update it, and often a copy. XLA fuses the
updates of all that is stacked together, and fuses the slices into whatever reads them.
"""

from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Packing[T]:
    """This stacks the leaves of trees like `example` that have one shape and one type."""

    def __init__(self, example: T) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._dtypes = [jnp.result_type(leaf) for leaf in leaves]
        # A float64 holds every int32 exactly.
        counts = np.dtype(np.float64 if np.float64 in self._dtypes else np.int32)
        self._groups = defaultdict[tuple[tuple[int, ...], np.dtype], list[int]](list)
        for number, (leaf, dtype) in enumerate(zip(leaves, self._dtypes, strict=True)):
            held = counts if dtype in (np.bool_, np.int32) else dtype
            self._groups[np.shape(leaf), held].append(number)

    def pack(self, tree: T) -> list[Array]:
        """Stack the leaves."""
        leaves = jax.tree.leaves(tree)
        return [
            jnp.stack([jnp.asarray(leaves[number]).astype(dtype) for number in numbers])
            for (_, dtype), numbers in self._groups.items()
        ]

    def unpack(self, stacks: list[Array]) -> T:
        """Invert `pack`."""
        leaves = {
            number: leaf.astype(self._dtypes[number])
            for numbers, stack in zip(self._groups.values(), stacks, strict=True)
            for number, leaf in zip(numbers, stack, strict=True)
        }
        return jax.tree.unflatten(self._structure, [leaves[number] for number in sorted(leaves)])
