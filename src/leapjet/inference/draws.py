"""Draws, and the statistics that describe how each of them was made."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from leapjet.inference.arrays import AnyArray


class SampleStats(NamedTuple):
    """The fields of a result's `sample_stats`, under ArviZ's names."""

    lp: AnyArray
    energy: AnyArray
    step_size: AnyArray
    acceptance_rate: AnyArray
    n_steps: AnyArray
    tree_depth: AnyArray
    diverging: AnyArray
    reached_max_treedepth: AnyArray
    energy_error: AnyArray

    def packed(self) -> jax.Array:
        """Join the statistics of one draw into a row of floats, which a loop writes in one step."""
        # This compiles to one function, and a stack to one for each statistic.
        row, places = jnp.zeros(len(self), self.lp.dtype), jnp.arange(len(self))
        for place, value in enumerate(self):
            row = jnp.where(places == place, jnp.asarray(value).astype(row.dtype), row)
        return row

    def typed(self) -> dict[str, np.ndarray]:
        """Return each statistic by name, in the type that a result holds it in."""
        rows = zip(self._fields, self, STAT_TYPES, strict=True)
        return {name: values.astype(kind) for name, values, kind in rows}


STAT_TYPES = SampleStats(float, float, float, float, int, int, bool, bool, float)


class Draws(NamedTuple):
    """Consecutive draws. The leading axes are (draw,) for one chain, and else (chain, draw)."""

    position: AnyArray
    """In the model's own coordinates, like the gradient."""
    gradient: AnyArray | None
    """Only the warm-up keeps the gradients."""
    discrete: tuple[AnyArray, ...]
    packed_stats: AnyArray
    learnt_position: AnyArray | None = None
    """The sampler's position, if its coordinates may be learnt ones."""

    @property
    def stats(self) -> SampleStats:
        """The statistics by name, as floats."""
        return SampleStats(*(self.packed_stats[..., i] for i in range(len(STAT_TYPES))))

    @property
    def length(self) -> int:
        """The number of draws of each chain."""
        return self.packed_stats.shape[-2]

    def between(self, start: int, stop: int) -> Self:
        """Return a view of some of the draws of all chains."""
        return jax.tree.map(lambda rows: rows[:, start:stop], self)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Join consecutive draws of all chains."""
        if len(parts) == 1:
            return parts[0]
        return jax.tree.map(lambda *rows: np.concatenate(rows, axis=1), *parts)


def blank_draws(example: Draws, rows: int) -> Draws:
    """Make room, inside a program, for `rows` draws of one chain that are shaped like `example`."""
    return jax.tree.map(lambda form: jnp.zeros((rows, *form.shape), form.dtype), example)


type Record = dict[str, jax.Array]
"""Draws whose arrays of each dtype lie end to end, so that a GPU writes them in one kernel."""


def as_record(draw: Draws) -> Record:
    """Join the arrays of one draw."""
    leaves = jax.tree.leaves(draw)
    return {
        name: jnp.concatenate([leaf.ravel() for leaf in leaves if leaf.dtype.name == name])
        for name in dict.fromkeys(leaf.dtype.name for leaf in leaves)
    }


def from_record(record: Record, example: Draws) -> Draws:
    """Cut the rows of a record into draws that are shaped like `example`."""
    rest = dict(record)

    def cut(like: jax.Array) -> jax.Array:
        name, width = like.dtype.name, math.prod(like.shape[1:])
        part, rest[name] = rest[name][:, :width], rest[name][:, width:]
        return part.reshape(like.shape)

    return jax.tree.map(cut, example)


def write_draw[T: (Draws, Record)](draws: T, draw: T, row: jax.Array) -> T:
    """Put one draw into a row of `draws`, inside a program."""

    def write(rows: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(rows, new, row, 0, allow_negative_indices=False)

    return jax.tree.map(write, draws, draw)
