"""One loop over the rows, as a function that JAX can call."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.lowering.fused import assembly, costs, native, sharing
from leapjet.lowering.fused.nodes import needed
from leapjet.lowering.fused.packing import Layout
from leapjet.lowering.fused.translation import Total
from leapjet.options.fused_loop import FUSED_LOOP


class Loop:
    """A loop computes some totals from the packed data and from tables."""

    def __init__(self, layout: Layout, totals: Sequence[Total], lanes: int) -> None:
        self._layout, self._totals, self._lanes = layout, totals, lanes
        self._starts = [0, *itertools.accumulate(t.size * self._copies(t) for t in totals)]
        self._parts = sharing.count_parts(costs.of_rows(totals), self._starts[-1])
        nodes = needed(root for total in totals for root in total.roots)
        self.tables = list(dict.fromkeys(x.detail[0] for x in nodes if x.op == "entry"))

    def __call__(self, packed: Array, tables: Sequence[Any]) -> list[Array]:
        """Compute the totals, inside a program. They are added up in float64 at any precision."""
        real = jnp.result_type(float)
        with jax.enable_x64(True):
            flat = [jnp.ravel(table).astype(float) for table in tables] or [jnp.zeros(1)]
            name = native.registered(self._text([table.size for table in flat]))
            call = _batched(name, self._parts * self._starts[-1])
            sums = call(packed, jnp.concatenate(flat)[None]).reshape(self._parts, -1).sum(axis=0)
            parts = zip(self._totals, jnp.split(sums, self._starts[1:-1]), strict=True)
            return [_over_lanes(total, part).astype(real) for total, part in parts]

    def _text(self, sizes: Sequence[int]) -> str:
        places = dict(zip(self.tables, itertools.accumulate(sizes, initial=0), strict=False))
        sums = [
            assembly.Sum(term, start, total.size if self._copies(total) > 1 else 0)
            for total, start in zip(self._totals, self._starts, strict=False)
            for term in total.terms
        ]
        layout, n_outputs = self._layout, self._starts[-1]
        stride = self._parts * n_outputs
        rows = assembly.rows_text(layout, self._lanes, places, sum(sizes), sums, stride)
        return rows + sharing.pass_text(layout, n_outputs, self._parts)

    def _copies(self, total: Total) -> int:
        return 1 if _is_indexed(total) and total.size > FUSED_LOOP.largest_copied else self._lanes


def _is_indexed(total: Total) -> bool:
    return total.terms[0].shift is not None


def _over_lanes(total: Total, sums: Array) -> Array:
    if _is_indexed(total):
        return sums.reshape(-1, total.size).sum(axis=0)
    return sums.reshape(total.size, -1).sum(axis=1)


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
