"""One loop over the rows, as a function that JAX can call."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.lowering.fused import assembly, native
from leapjet.lowering.fused.nodes import needed
from leapjet.lowering.fused.packing import Layout
from leapjet.lowering.fused.translation import Total

# In a total this small, neighbouring rows often add to one entry, and each would wait for the last.
# So every lane has a copy of it.
LARGEST_COPIED = 512


class Loop:
    """A loop computes some totals from the packed data and from tables."""

    def __init__(self, layout: Layout, totals: Sequence[Total], lanes: int) -> None:
        self.layout, self.totals, self._lanes = layout, totals, lanes
        nodes = needed(root for total in totals for root in total.roots)
        self.tables = list(dict.fromkeys(x.detail[0] for x in nodes if x.op == "entry"))
        self._starts = [0, *itertools.accumulate(t.size * self._copies(t) for t in totals)]

    def __call__(self, packed: Array, tables: Sequence[Any]) -> list[Array]:
        """Compute the totals in float64, inside a program."""
        with jax.enable_x64(True):
            flat = [jnp.ravel(table).astype(float) for table in tables] or [jnp.zeros(1)]
            name = native.registered(self.text([table.size for table in flat]))
            sums = _batched(name, self._starts[-1])(packed, jnp.concatenate(flat)[None])[0]
            results = []
            for total, bounds in zip(self.totals, itertools.pairwise(self._starts), strict=True):
                own = sums[slice(*bounds)]
                copies = (
                    own.reshape(-1, total.size)
                    if _is_indexed(total)
                    else own.reshape(total.size, -1).T
                )
                results.append(copies.sum(axis=0))
            return results

    def text(self, sizes: Sequence[int]) -> str:
        """Write the loop for tables of these sizes."""
        places = dict(zip(self.tables, itertools.accumulate(sizes, initial=0), strict=False))
        sums = [
            assembly.Sum(term, start, total.size if self._copies(total) > 1 else 0)
            for total, start in zip(self.totals, self._starts, strict=False)
            for term in total.terms
        ]
        return assembly.loop_text(
            self.layout, self._lanes, places, sum(sizes), sums, self._starts[-1]
        )

    def _copies(self, total: Total) -> int:
        return 1 if _is_indexed(total) and total.size > LARGEST_COPIED else self._lanes


def _is_indexed(total: Total) -> bool:
    return total.terms[0].shift is not None


def _batched(name: str, n_outputs: int) -> Callable[[Array, Array], Array]:
    """Call a loop on a batch of inputs. `vmap` makes the batch longer, so that it shares a pass."""

    @jax.custom_batching.custom_vmap
    def call(packed: Array, inputs: Array) -> Array:
        with jax.enable_x64(True):
            result = jax.ShapeDtypeStruct((len(inputs), n_outputs), np.float64)
            return jax.ffi.ffi_call(name, result)(packed, inputs)

    @call.def_vmap
    def over_batch(size: int, is_batched: Sequence[bool], packed: Array, inputs: Array) -> Any:
        if is_batched[0]:
            inputs = inputs if is_batched[1] else lax.broadcast(inputs, [size])
            return lax.map(lambda pair: call(*pair), (packed, inputs)), True
        sums = call(packed, inputs.reshape(-1, inputs.shape[-1]))
        return sums.reshape(*inputs.shape[:-1], n_outputs), True

    return call
