"""Sample whole arrays by rejection, at a cost close to the mean number of attempts.

Redrawing an array until its last element is accepted costs the *largest* number of attempts for
every element: twelve rounds for a million elements, where the mean is 1.4. So on a CPU the array,
with any `vmap` axes, is cut into lanes, and a lane moves to its next element once one is accepted.

A GPU has arithmetic to spare, but waits for the host at each test of whether all have ended. So it
does redraw the whole array, and makes several attempts between two tests.

An attempt's random numbers depend on the key, the element's position and the attempt's number
alone, so neither lanes nor rounds leave a trace in the result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from leapjet.lowering.random.stream import Shape, Stream, positions, real, threefry, to_uniform

type Proposer = Callable[..., tuple[Array, Array]]
type Candidates = tuple[Array, Array]
"""Each element's latest candidate, and whether it was rejected."""

# Every proposal here is accepted one time in five or more, and 0.8**256 is 2e-25.
MAX_ATTEMPTS = 256
# A counted loop pays for every attempt, and stops at 0.8**96, or 5e-10.
COUNTED_ATTEMPTS = 96
ATTEMPTS_PER_ROUND = 8
_MIN_LANES = 128
_MAX_DEPTH = 511


def rejection_sample(
    propose: Proposer, stream: Stream, shape: Shape, *params: Array, where: ArrayLike = True
) -> Array:
    """Draw for each element the first candidate that `propose(u, v, *params)` does not reject.

    `propose` is an elementwise function, defined at module level, from two uniform numbers to
    `(candidate, rejected)`. Elements outside `where` hold arbitrary values.
    """
    if math.prod(shape) == 0:
        return jnp.zeros(shape, real())
    operands: tuple[Any, ...] = (positions(shape), stream.reserve(), *stream.key, where, *params)
    if stream.counted:
        start = jnp.zeros(shape, real()), jnp.ones(shape, bool)
        return _attempts(propose, operands, np.uint32(0), COUNTED_ATTEMPTS, start)[0]
    aligned = [lax.broadcast_to_rank(lax.stop_gradient(x), len(shape)) for x in operands]
    return _over_all_axes(propose)(*aligned)


def _attempts(
    propose: Proposer, operands: Sequence[Any], made: Any, count: int, found: Candidates
) -> Candidates:
    """Make `count` more attempts at every element, with no test of whether all have ended."""
    position, slot, key0, key1, _, *params = operands

    def attempt(tries: Array, found: Candidates) -> Candidates:
        first = slot + 2 * (made + tries.astype(np.uint32))
        u, v = (to_uniform(threefry((key0, key1), position, first + i)) for i in (0, 1))
        candidate, rejected = propose(u, v, *params)
        result, pending = found
        return jnp.where(pending, candidate, result), pending & rejected

    return lax.fori_loop(np.int32(0), np.int32(count), attempt, found)


@functools.cache
def _over_all_axes(propose: Proposer) -> Callable[..., Array]:
    """Wrap `_run` so that `vmap` adds an axis to its operands, and leaves its loop alone."""
    run = jax.custom_batching.custom_vmap(jax.jit(functools.partial(_run, propose)))

    @run.def_vmap
    def add_axis(_: int, batched: list[bool], *operands: Array) -> tuple[Array, bool]:
        return run(*(x if b else x[None] for x, b in zip(operands, batched, strict=True))), True

    return run


def _run(propose: Proposer, *operands: Array) -> Array:
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    if math.prod(shape) == 0:
        return jnp.zeros(shape, real())
    lanes, rounds = (functools.partial(run, propose, shape) for run in (_run_lanes, _run_rounds))
    return lax.platform_dependent(*operands, cpu=lanes, default=rounds)


def _run_rounds(propose: Proposer, shape: Shape, *operands: Array) -> Array:
    def round_(state: tuple[Array, Candidates]) -> tuple[Array, Candidates]:
        made, found = state
        found = _attempts(propose, operands, made, ATTEMPTS_PER_ROUND, found)
        return made + np.uint32(ATTEMPTS_PER_ROUND), found

    _, _, _, _, where, *_ = operands
    start = jnp.uint32(0), (jnp.zeros(shape, real()), jnp.broadcast_to(where, shape))
    _, (result, _) = lax.while_loop(lambda s: (s[0] < MAX_ATTEMPTS) & s[1][1].any(), round_, start)
    return result


def _run_lanes(propose: Proposer, shape: Shape, *operands: Array) -> Array:
    size = math.prod(shape)
    # An odd depth keeps the lanes from competing for the same cache sets.
    depth = min(size // _MIN_LANES, _MAX_DEPTH) | 1
    starts = lax.iota(np.uint32, -(-size // depth)) * np.uint32(depth)
    ends = jnp.minimum(np.uint32(size) - starts, depth) * MAX_ATTEMPTS

    # A lane's clock is `element * MAX_ATTEMPTS + attempt`, so too many attempts also move it on.
    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        clock, result = state
        element, tries = clock // MAX_ATTEMPTS, clock % MAX_ATTEMPTS
        index = jnp.where(clock < ends, starts + element, np.uint32(size))
        position, slot, key0, key1, wanted, *params = (_take(x, shape, index) for x in operands)
        u, v = (to_uniform(threefry((key0, key1), position, slot + 2 * tries + i)) for i in (0, 1))
        candidate, rejected = propose(u, v, *params)
        clock = jnp.where(rejected & wanted, clock + 1, (element + 1) * MAX_ATTEMPTS)
        return clock, result.at[index].set(candidate, mode="drop")

    _, _, _, _, where, *_ = operands
    start = (jnp.where(where.any(), 0, ends), jnp.zeros(size, real()))
    _, result = lax.while_loop(lambda state: (state[0] < ends).any(), attempt, start)
    return result.reshape(shape)


def _take(x: Array, shape: Shape, index: Array) -> Array:
    """Read elements of `x` by their flat index in `shape`, without building the broadcast array."""
    if x.size == 1:
        return x.reshape(())
    if x.shape != shape:
        flat, index = index, jnp.zeros_like(index)
        for axis, length in enumerate(x.shape):
            if length > 1:
                stride = np.uint32(math.prod(shape[axis + 1 :]))
                index = index * length + lax.rem(lax.div(flat, stride), np.uint32(length))
    return x.ravel().at[index].get(mode="clip")
