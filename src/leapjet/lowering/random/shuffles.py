"""Draw permutations, and choices without replacement."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pytensor.tensor.random.basic import ChoiceWithoutReplacement, PermutationRV
from pytensor.tensor.random.op import RandomVariable

from leapjet.lowering.random.discrete import integers
from leapjet.lowering.random.registry import as_real, sampler
from leapjet.lowering.random.stream import Shape, Stream, integer


@sampler(PermutationRV, raw=True)
def permutation(stream: Stream, shape: Shape, op: PermutationRV, items: Any) -> Array:
    return _pick(op, items, _shuffled(stream, shape, _population(op, items)))


def _valid_choice(op: ChoiceWithoutReplacement, items: Any, *rest: Any) -> Any:
    count = math.prod(_core_shape(rest[-1]))
    if not op.has_p_param:
        return count <= _population(op, items)
    p = as_real(rest[0])
    # NumPy allows the square root of the rounding error of `p`'s type, or of ours if coarser.
    coarse = np.float32 in (rest[0].dtype, p.dtype)
    tolerance = math.sqrt(np.finfo(np.float32 if coarse else np.float64).eps)
    normalized = (p >= 0).all(axis=-1) & (jnp.abs(p.sum(axis=-1) - 1) <= tolerance)
    return normalized & ((p > 0).sum(axis=-1) >= count)


@sampler(
    ChoiceWithoutReplacement,
    "there must be enough items to choose from, and any probabilities 0 or more with a sum of 1",
    _valid_choice,
    raw=True,
)
def choice(
    stream: Stream, shape: Shape, op: ChoiceWithoutReplacement, items: Any, *rest: Any
) -> Array:
    """Choose items without replacement, with weights if the Op has them."""
    core, population = _core_shape(rest[-1]), _population(op, items)
    count = math.prod(core)
    if count > population or count == 0:
        order = jnp.zeros((*shape, count), np.int32)
    elif op.has_p_param:
        # Exponential clocks ring in the order of successive weighted choices.
        times = stream.exponential((*shape, population)) / as_real(rest[0])
        order = _argsort(times)[..., :count]
    elif count**2 <= 100 * population:
        order = _few_distinct(stream, shape, population, count)
    else:
        order = _shuffled(stream, shape, population)[..., :count]
    picked = _pick(op, items, order)
    return picked.reshape(*shape, *core, *picked.shape[len(shape) + 1 :])


def _core_shape(lengths: Any) -> Shape:
    lengths = np.asarray(lengths)
    return tuple(int(n) for n in lengths[(0,) * (lengths.ndim - 1)])


def _population(op: RandomVariable, items: Any) -> int:
    """Count the items. A scalar `n` stands for `arange(n)`."""
    core = op.ndims_params[0]
    return items.shape[-core] if core else max(int(np.asarray(items).flat[0]), 0)


def _pick(op: RandomVariable, items: Any, order: Array) -> Array:
    core = op.ndims_params[0]
    if core == 0:
        return order
    index = order.reshape(*order.shape, *(1,) * (core - 1))
    table = lax.broadcast_to_rank(jnp.asarray(items), index.ndim)
    return jnp.take_along_axis(table, index, axis=-core, mode="clip")


def _argsort(*keys: Array) -> Array:
    index = lax.broadcasted_iota(np.int32, keys[0].shape, keys[0].ndim - 1)
    return lax.sort((*keys, index), num_keys=len(keys), is_stable=False)[-1]


def _shuffled(stream: Stream, shape: Shape, population: int) -> Array:
    # Keys of 64 bits: ties between shorter ones would favour the original order.
    return _argsort(*stream.words((*shape, population)))


def _few_distinct(stream: Stream, shape: Shape, population: int, count: int) -> Array:
    """Draw distinct indices in `count**2` steps, however large the population.

    Entry `i` starts as a rank among the items that the first `i` choices left. Putting those
    choices back, last first, turns ranks into indices: (2, 2, 0), (2, 3, 0).
    """
    place = jnp.arange(count, dtype=integer())
    ranks = integers(stream, (*shape, count), jnp.zeros_like(place), population - place)

    def put_back(step: Array, ranks: Array) -> Array:
        i = count - 1 - step
        taken = lax.dynamic_index_in_dim(ranks, i, axis=ranks.ndim - 1)
        return ranks + ((place > i) & (ranks >= taken)).astype(ranks.dtype)

    return lax.fori_loop(0, count, put_back, ranks)
