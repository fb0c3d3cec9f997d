"""An associative scan in a few wide steps, as suits a GPU."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

# Each level joins this many spans, which is little work for one kernel.
RADIX = 4


def prefixes[T](join: Callable[[T, T], T], steps: T) -> T:
    """Join each step with all before it along the first axis, as Hillis and Steele (1986) do.

    `join(earlier, later)` must be associative. Before the first step come steps of zeros. This does
    more arithmetic than `lax.associative_scan`, but XLA compiles it several times as fast.
    """
    length, span = len(jax.tree.leaves(steps)[0]), 1
    while span < length:
        lags = reversed(range(0, min(RADIX * span, length), span))
        lagged = [jax.tree.map(functools.partial(_lagged, lag), steps) for lag in lags]
        # Left alone, XLA would fuse a copy of this level into each of the next one's spans.
        steps, span = lax.optimization_barrier(functools.reduce(join, lagged)), RADIX * span
    return steps


def _lagged(lag: int, steps: Array) -> Array:
    padding = [(lag, -lag, 0), *[(0, 0, 0)] * (steps.ndim - 1)]
    return lax.pad(steps, jnp.zeros((), steps.dtype), padding)
