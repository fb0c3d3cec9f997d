"""A model's blocks of discrete variables, each given an update, as one sweep for the kernel."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from leapjet.backend.precision import Precision
from leapjet.errors import PrecisionError, quoted
from leapjet.inference import discrete, noise
from leapjet.inference.discrete import Groups, Sites
from leapjet.inference.kernel import DiscreteState
from leapjet.lowering.program import TracedFunction
from leapjet.model.data import ModelData
from leapjet.model.discrete.colouring import Folding
from leapjet.model.discrete.plan import Block, plan
from leapjet.model.graphs import ModelGraphs
from leapjet.model.starts import Point
from leapjet.options.discrete import DISCRETE
from leapjet.target.coordinates import Coordinates
from leapjet.target.density import rejecting

ATTEMPTS = 4


class _BlockUpdate(NamedTuple):
    """All that a block's compiled update depends on, besides the shapes of its arguments."""

    parts: tuple[int, ...]
    trace: TracedFunction
    folding: Folding | None
    width: int
    """The number of values to enumerate, or 0."""
    attempts: int
    """The number of Metropolis steps for each unit, or 0."""


class _Arguments(NamedTuple):
    data: Sequence[Any]
    sites: Sites
    groups: Groups | None


@dataclass(frozen=True)
class Sweep:
    """One update of each block in turn. `partial(sweep, arguments)` is a `DiscreteUpdate`."""

    coordinates: Coordinates
    moves: tuple[_BlockUpdate, ...]

    @property
    def key(self) -> Hashable:
        """What tells this sweep from any other. It holds no graph and no data."""
        moves = ((m.parts, m.trace.content, m.folding, m.width, m.attempts) for m in self.moves)
        return self.coordinates, *moves

    def __call__(
        self, arguments: Any, key: Array, position: Array, state: DiscreteState, adapting: Array
    ) -> DiscreteState:
        values = list(state.values)
        sweeps, *scales = state.tuning
        gain = discrete.adaptation_gain(sweeps, adapting)
        tuning = []
        for number, (move, (data, sites, groups)) in enumerate(
            zip(self.moves, arguments, strict=True)
        ):
            x = jnp.concatenate([values[i].ravel().astype(sites.lower.dtype) for i in move.parts])
            entries = partial(self._entries, move, data, position, values)
            uniforms = partial(noise.uniforms, key, number, position.dtype)
            units = len(sites.colour)
            if move.width:
                at_once = move.width * move.trace.cost <= DISCRETE.largest_batch
                x = discrete.gibbs(entries, x, sites, uniforms((units,)), move.width, at_once)
            elif groups is None:
                chance = uniforms((move.attempts, discrete.METROPOLIS_NOISE, units))
                x, scale = discrete.metropolis(entries, x, sites, chance, scales.pop(0), gain)
                tuning.append(scale)
            else:
                chance = uniforms((move.attempts, discrete.EXCHANGE_NOISE, units))
                x, scale = discrete.exchange(entries, x, sites, groups, chance, scales.pop(0), gain)
                tuning.append(scale)
            values = _replaced(values, move.parts, x)
        return DiscreteState(tuple(values), (jnp.where(adapting, sweeps + 1, sweeps), *tuning))

    def _entries(
        self, move: _BlockUpdate, data: Any, position: Array, values: Sequence[Array], x: Array
    ) -> Array:
        inputs = self.coordinates.to_model(position, _replaced(values, move.parts, x))
        pieces, fault = move.trace.call(data, *inputs)
        if move.folding is None:
            return rejecting(jnp.asarray(pieces[0], position.dtype), fault)[None]
        # Here the fault says nothing that the pieces do not say entry by entry.
        sums = [
            sum(jnp.sum(pieces[i], axes, position.dtype).ravel() for i, axes in group)
            for group in move.folding
        ]
        return jnp.concatenate(sums)


class DiscreteUpdates(NamedTuple):
    """The updates of all discrete variables, for one data set."""

    sweep: Sweep
    arguments: list[_Arguments]
    """Arrays on the host, which change with the data."""
    tuning: tuple[np.ndarray, ...]
    """The first `DiscreteState.tuning`: the count of adapting sweeps, then log step scales."""
    cost: int
    """The array entries that one sweep computes."""


def discrete_updates(
    graphs: ModelGraphs,
    data: ModelData,
    coordinates: Coordinates,
    point: Point,
    precision: Precision,
) -> DiscreteUpdates:
    """Give each block a Gibbs update if that is cheap enough, or else Metropolis steps."""
    moves, arguments = [], []
    tuning = [np.zeros((), precision.real)]
    total_cost = 0
    for block in plan(graphs, data, point, coordinates.forms, precision):
        groups = _groups(block)
        sites = _sites(block, coordinates, groups, precision.dtype(np.int64))
        trace = block.density.trace
        cost = trace.cost * len(sites.colour if sites.owner is None else sites.owner)
        width = max(int(sites.upper[0]) - int(sites.lower[0]) + 1, 1)
        attempts = 0
        if groups or (
            width > DISCRETE.narrow_support and width * (cost + 1) > DISCRETE.cheap_enumeration
        ):
            width = 0
            attempts = ATTEMPTS + (int(groups.size.max()) if groups else 0)
            tuning.append(np.zeros(len(sites.lower), precision.real))
        folding = block.independence.folding if block.independence else None
        moves.append(_BlockUpdate(block.parts, trace, folding, width, attempts))
        arguments.append(_Arguments(block.density.arguments, sites, groups))
        total_cost += cost * (width or attempts + 1)
    return DiscreteUpdates(Sweep(coordinates, tuple(moves)), arguments, tuple(tuning), total_cost)


def refuse_wide_integers(coordinates: Coordinates, values: Sequence[np.ndarray]) -> None:
    """Raise for 32-bit discrete values that come near the limit at which their updates stop."""
    limit = discrete.largest_value(np.int32)
    names = coordinates.names[coordinates.n_continuous :]
    wide = [
        name
        for name, value in zip(names, values, strict=True)
        if np.abs(value, dtype=float).max(initial=0) > limit / 4
    ]
    if wide:
        raise PrecisionError(
            f"{quoted(wide)} takes values of the order of {limit:.0e}, where the integers of "
            "precision='float32' end.\nCount in larger units, or use precision='float64', which on "
            "a Mac needs device='cpu'."
        )


def _sites(block: Block, coordinates: Coordinates, groups: Groups | None, dtype: np.dtype) -> Sites:
    forms = [coordinates.discrete_forms[i] for i in block.parts]
    limit = discrete.largest_value(dtype)
    bounds = np.clip(np.array(block.bounds, float), -limit, limit).astype(dtype)
    lower, upper = np.repeat(bounds.T, [math.prod(form.shape) for form in forms], axis=1)
    if found := block.independence:
        return Sites(lower, upper, found.colour, found.owner)
    colours = np.arange(len(groups.size if groups else lower), dtype=np.int32)
    return Sites(lower, upper, colours, None)


def _groups(block: Block) -> Groups | None:
    if block.ties is None:
        return None
    group, side = block.ties
    size = np.bincount(group[group >= 0])
    members = np.argsort(group, stable=True)[np.count_nonzero(group < 0) :]
    parts = members, np.cumsum(size) - size, size, np.maximum(group, 0), side
    return Groups(*(part.astype(np.int32) for part in parts))


def _replaced(values: Sequence[Array], parts: Sequence[int], x: Array) -> list[Array]:
    values, start = list(values), 0
    for i in parts:
        old = values[i]
        values[i] = x[start : start + old.size].reshape(old.shape).astype(old.dtype)
        start += old.size
    return values
