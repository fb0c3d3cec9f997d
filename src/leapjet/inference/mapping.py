"""Keep loops cheap under a caller's `vmap`.

By default a loop whose test differs between members of a batch copies its whole state at every
turn, to keep that of the members which have finished. Each function here avoids that.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap


@custom_vmap
def anywhere(flags: Array) -> Array:
    """Tell whether a flag is set in any member, for a loop that leaves finished members alone."""
    return flags.any()


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False


def one_by_one[T](function: Callable[[], T]) -> T:
    """Call `function()` so that `vmap` runs it for one member after another, with real branches."""
    closed, forms = jax.make_jaxpr(function, return_shape=True)()

    @custom_vmap
    def call(*captured: Array) -> list[Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, captured)

    @call.def_vmap
    def in_turn(size: int, batched: list[bool], *captured: Array) -> tuple[Any, list[bool]]:
        def member(own: dict[int, Array]) -> list[Array]:
            return call(*(own.get(i, value) for i, value in enumerate(captured)))

        results = lax.map(member, {i: v for i, v in enumerate(captured) if batched[i]})
        return results, [True] * len(results)

    return jax.tree.unflatten(jax.tree.structure(forms), call(*closed.consts))
