"""Gibbs and Metropolis updates, each of which moves a vector of integers.

A *unit* is what one move changes: one site, or two sites of a group. Units of one colour share no
entry of the density, so one evaluation judges a move of each, and each is accepted on its own.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.inference.arrays import AnyArray
from leapjet.options.discrete import DISCRETE

type Entries = Callable[[Array], Array]
"""This maps the sites' values to numbers that add up to their log density, up to a constant."""


METROPOLIS_NOISE, EXCHANGE_NOISE = 2, 6
"""The two updates take this many uniform numbers for each attempt and unit."""


class Sites(NamedTuple):
    """This holds the bounds of each site, which is one integer, and the colouring of the units."""

    lower: AnyArray
    upper: AnyArray
    colour: AnyArray
    """Each unit has a colour."""
    owner: AnyArray | None
    """This gives the unit behind each colour and entry, or else the number of units.

    It is None if each unit has a colour of its own, and all entries count for it.
    """


class Groups(NamedTuple):
    """Sites of one group move in pairs. Group `g` has `size[g]` members from `start[g]` on."""

    members: AnyArray
    """These are the sites of all groups, one group after another."""
    start: AnyArray
    size: AnyArray
    of_site: AnyArray
    """This gives each site's group, which is arbitrary for a site that is in none."""
    side: AnyArray


class _Move(NamedTuple):
    change: Array
    possible: Array
    """This says for each unit whether the change keeps it within its bounds."""
    tuned: Array
    """This says for each site whether its scale is the one in use."""


def largest_value(dtype: np.dtype | type[np.integer]) -> int:
    """Return the bound on values and steps under which their sum cannot overflow."""
    return 2 ** (np.iinfo(dtype).bits - 3)


def _colours(sites: Sites) -> int:
    return len(sites.colour if sites.owner is None else sites.owner)


def _local(entries: Array, sites: Sites, colour: Array) -> Array:
    """Sum the log density of each unit of this colour, to shape (1,) if there is only one."""
    if sites.owner is None:
        sums = entries.sum(keepdims=True)
    else:
        sums = jnp.zeros(len(sites.colour) + 1, entries.dtype)
        sums = sums.at[sites.owner[colour]].add(
            entries, mode="promise_in_bounds", wrap_negative_indices=False
        )[:-1]
    return jnp.where(jnp.isfinite(sums), sums, -np.inf)


def gibbs(
    entries: Entries, x: Array, sites: Sites, uniform: Array, width: int, at_once: bool
) -> Array:
    """Draw each site from its conditional distribution on the `width` values from its lower bound.

    Evaluating all values `at_once` is faster, and takes `width` times the memory.
    """

    def visit(colour: Array, x: Array) -> Array:
        due = sites.colour == colour

        def local(offset: Array) -> Array:
            return _local(entries(jnp.where(due, sites.lower + offset, x)), sites, colour)

        offsets = jnp.arange(width, dtype=x.dtype)
        logs = jax.vmap(local)(offsets) if at_once else lax.map(local, offsets)
        weights = jnp.exp(logs - logs.max(axis=0))
        running = jnp.cumsum(weights, axis=0)
        level = running[-1] * (uniform[colour] if sites.owner is None else uniform)
        # Rounding in the running sum must not select a value that has no weight.
        reached = (running >= level) & (weights > 0)
        chosen = jnp.where(reached, offsets[:, None], width).min(axis=0)
        return jnp.where(due & (chosen < width), sites.lower + chosen, x)

    return lax.fori_loop(0, _colours(sites), visit, x)


def metropolis(
    entries: Entries, x: Array, sites: Sites, noise: Array, log_scale: Array, gain: Array
) -> tuple[Array, Array]:
    """Move each site by a random walk with its own scale, and return values and new log scales.

    `noise` holds uniform numbers by attempt, use and site. Each attempt changes a log scale by
    `gain * (acceptance probability - DISCRETE.target_acceptance)`.
    """

    def propose(x: Array, scale: Array, noise: Array) -> _Move:
        change = _step(noise[0], scale, x.dtype)
        return _Move(change, _within(x + change, sites), jnp.ones(x.shape, bool))

    return _attempts(entries, x, sites, noise, log_scale, gain, propose, lambda units: units)


def exchange(
    entries: Entries,
    x: Array,
    sites: Sites,
    groups: Groups,
    noise: Array,
    log_scale: Array,
    gain: Array,
) -> tuple[Array, Array]:
    """Move an amount between two random sites of each group. `noise` is (attempt, use, group)."""

    def pick(uniform: Array, count: Array) -> Array:
        return jnp.minimum((uniform * count.astype(uniform.dtype)).astype(count.dtype), count - 1)

    def propose(x: Array, scale: Array, noise: Array) -> _Move:
        i = pick(noise[0], groups.size)
        j = (i + 1 + pick(noise[1], groups.size - 1)) % groups.size
        first, second = groups.members[groups.start + i], groups.members[groups.start + j]
        narrower = jnp.where(scale[first] <= scale[second], first, second)
        step, unrelated = _step(noise[2:4], scale[narrower], x.dtype)
        opposite = -step * (groups.side[first] * groups.side[second]).astype(x.dtype)
        answer = jnp.where(noise[4] < DISCRETE.uneven_share, unrelated, opposite)

        def at(site: Array, value: Array) -> Array:
            is_site = site[groups.of_site] == jnp.arange(len(x), dtype=site.dtype)
            return jnp.where(is_site, value[groups.of_site], jnp.zeros((), value.dtype))

        change = at(first, step) + at(second, answer)
        within = _within(x + change, sites)
        return _Move(change, within[first] & within[second], at(narrower, step != 0))

    return _attempts(
        entries, x, sites, noise, log_scale, gain, propose, lambda units: units[groups.of_site]
    )


def adaptation_gain(sweeps: Array, adapting: Array) -> Array:
    """Return the gain `1.5 / sqrt(1 + sweeps / 2)` of the log scales, or 0 after the warm-up.

    It is large enough for a scale to grow a thousandfold in the first ten sweeps.
    """
    return jnp.where(adapting, 1.5 * lax.rsqrt(1 + sweeps / 2), 0)


def _step(uniform: Array, scale: Array, dtype: np.dtype) -> Array:
    """Make a symmetric step that is never zero, with Cauchy tails, which reach distant modes."""
    length = jnp.minimum(scale * jnp.abs(jnp.tan(np.pi * (uniform - 0.5))), largest_value(dtype))
    whole = 1 + length.astype(dtype)
    return jnp.where(uniform < 0.5, -whole, whole)


def _within(x: Array, sites: Sites) -> Array:
    return (sites.lower <= x) & (x <= sites.upper)


def _attempts(
    entries: Entries,
    x: Array,
    sites: Sites,
    noise: Array,
    log_scale: Array,
    gain: Array,
    propose: Callable[[Array, Array, Array], _Move],
    by_site: Callable[[Array], Array],
) -> tuple[Array, Array]:
    """Take Metropolis steps with a symmetric proposal, colour by colour."""
    limits = math.log(DISCRETE.smallest_scale), math.log(largest_value(x.dtype))

    def attempt(count: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, current, log_scale = carry
        # Each colour's first turn only evaluates the density where it is, which spares the
        # program a second copy of it.
        colour, turn = jnp.divmod(count, len(noise) + 1)
        row = noise[jnp.maximum(turn - 1, 0)]
        move = propose(x, jnp.exp(log_scale), row[1:])
        due = (sites.colour == colour) & (turn > 0)
        tried = due & move.possible
        moved = jnp.where(by_site(tried), x + move.change, x)
        local = _local(entries(moved), sites, colour)
        chance = jnp.where(tried & (local > -np.inf), jnp.exp(jnp.minimum(local - current, 0)), 0)
        accepted = row[0] < chance
        error = by_site(jnp.where(due, chance - DISCRETE.target_acceptance, 0))
        return (
            jnp.where(by_site(accepted), moved, x),
            jnp.where(accepted | (turn == 0), local, current),
            jnp.clip(jnp.where(move.tuned, log_scale + gain * error, log_scale), *limits),
        )

    start = x, jnp.zeros(len(sites.colour), noise.dtype), log_scale
    x, _, log_scale = lax.fori_loop(0, _colours(sites) * (len(noise) + 1), attempt, start)
    return x, log_scale
