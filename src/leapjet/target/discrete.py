"""A model's blocks of discrete unknowns, each given an update, as one sweep for the kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leapjet.backend.precision import Precision
from leapjet.inference import discrete, noise
from leapjet.inference.chain import STEPS_BETWEEN_UPDATES, Latent, Target
from leapjet.inference.discrete import Groups, Sites
from leapjet.lowering.program import Trace
from leapjet.model.discrete.colouring import Folding
from leapjet.model.discrete.plan import Block, plan
from leapjet.model.graphs import Graphs
from leapjet.model.starts import Point
from leapjet.runners.drivers import Problem
from leapjet.target.flat import Layout, rejecting

# A support is enumerated if it is this narrow, or if that takes no more than this much work.
NARROW_SUPPORT = 32
CHEAP_ENUMERATION = 2**19
LARGEST_BATCH = 2**22
ATTEMPTS = 4


class _Move(NamedTuple):
    """All that a block's compiled update depends on, besides the shapes of its arguments."""

    parts: tuple[int, ...]
    trace: Trace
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
    """`partial(sweep, arguments)` is a `Target.update`. Equal sweeps compile to one program."""

    layout: Layout
    moves: tuple[_Move, ...]

    def __call__(
        self, arguments: Any, key: Array, position: Array, latent: Latent, adapting: Array
    ) -> Latent:
        values, (sweeps, *scales) = list(latent.values), latent.tuning
        gain, tuning = discrete.adaptation_gain(sweeps, adapting), []
        for number, (move, (data, sites, groups)) in enumerate(
            zip(self.moves, arguments, strict=True)
        ):
            x = jnp.concatenate([values[i].ravel().astype(sites.lower.dtype) for i in move.parts])
            entries = partial(self._entries, move, data, position, values)
            uniforms = partial(noise.uniforms, key, number, position.dtype)
            units = len(sites.colour)
            if move.width:
                at_once = move.width * move.trace.work <= LARGEST_BATCH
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
        return Latent(tuple(values), (jnp.where(adapting, sweeps + 1, sweeps), *tuning))

    def _entries(
        self, move: _Move, data: Any, position: Array, values: Sequence[Array], x: Array
    ) -> Array:
        unknowns = self.layout.unflatten(position, _replaced(values, move.parts, x))
        pieces, fault = move.trace.call(data, *unknowns)
        if move.folding is None:
            return rejecting(jnp.asarray(pieces[0], position.dtype), fault)[None]
        # Here the fault says nothing that the pieces do not say entry by entry.
        sums = [
            sum(jnp.sum(pieces[i], axes, position.dtype).ravel() for i, axes in group)
            for group in move.folding
        ]
        return jnp.concatenate(sums)


class Updates(NamedTuple):
    sweep: Sweep
    arguments: Any
    """A tree of host arrays, which changes with the data."""
    tuning: tuple[np.ndarray, ...]
    """The first `Latent.tuning`: the count of adapting sweeps, then the walks' log scales."""
    work: int
    """Of one sweep, in the units of `Trace.work`."""

    def added_to(self, problem: Problem) -> Problem:
        def target(arguments: Any) -> Target:
            return problem.target(arguments[0])._replace(update=partial(self.sweep, arguments[1]))

        with problem.precision.scope():
            arguments = problem.arguments, jax.device_put(self.arguments, problem.device)
        return replace(
            problem,
            target=target,
            arguments=arguments,
            programs=problem.programs.setdefault(self.sweep, {}),
            work=problem.work + self.work // STEPS_BETWEEN_UPDATES,
        )


def discrete_updates(graphs: Graphs, layout: Layout, point: Point, precision: Precision) -> Updates:
    moves, arguments, tuning, work = [], [], [np.zeros((), precision.real)], 0
    for block in plan(graphs, point, layout.forms, precision):
        groups = _groups(block)
        sites = _sites(block, layout, groups)
        trace = block.density.trace
        cost = trace.work * len(sites.colour if sites.owner is None else sites.owner)
        width, attempts = max(int(sites.upper[0]) - int(sites.lower[0]) + 1, 1), 0
        if groups or (width > NARROW_SUPPORT and width * (cost + 1) > CHEAP_ENUMERATION):
            width, attempts = 0, ATTEMPTS + (int(groups.size.max()) if groups else 0)
            tuning.append(np.zeros(len(sites.lower), precision.real))
        folding = block.independence.folding if block.independence else None
        moves.append(_Move(block.parts, trace, folding, width, attempts))
        arguments.append(_Arguments(block.density.arguments, sites, groups))
        work += cost * (width or attempts + 1)
    return Updates(Sweep(layout, tuple(moves)), arguments, tuple(tuning), work)


def _sites(block: Block, layout: Layout, groups: Groups | None) -> Sites:
    forms = [layout.forms[layout.n_continuous + i] for i in block.parts]
    dtype = np.int64 if any(form.dtype.itemsize > 4 for form in forms) else np.int32
    limit = discrete.largest_value(dtype)
    bounds = np.clip(np.array(block.bounds, float), -limit, limit).astype(dtype)
    lower, upper = np.repeat(bounds.T, [math.prod(form.shape) for form in forms], axis=1)
    if found := block.independence:
        return Sites(lower, upper, found.colour, found.owner)
    return Sites(
        lower, upper, np.arange(len(groups.size if groups else lower), dtype=np.int32), None
    )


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
