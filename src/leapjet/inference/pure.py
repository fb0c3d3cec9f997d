"""A whole run of NUTS, warm-up included, as one pure JAX function.

The run is a fixed list of stretches: attempts to start, windows of warm-up, and draws. One loop
goes over them, so the kernel, and the density inside it, is compiled once.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.inference import chain as kernel
from leapjet.inference import mapping, pooling
from leapjet.inference.chain import STATISTICS, Chain, Latent, Record, Settings, Target
from leapjet.inference.metric import Metric
from leapjet.inference.trajectory import select
from leapjet.inference.warmup import windows_of

START_ATTEMPTS = 10
# Beyond this many coordinates, a full matrix in each step costs more than most gradients.
LARGEST_DENSE = 64
# Masked steps between two tests of whether all chains have finished.
MASKED_STEPS = 16

_ATTEMPT, _WINDOW, _LAST_WINDOW, _DRAWS = range(4)
_AXES = Settings(Metric(0, None, 0, None), None, None, None, None)


@dataclass(frozen=True)
class Plan:
    draws: int
    tune: int
    chains: int
    target_accept: float
    max_treedepth: int
    vectorised: bool
    """All chains at once under masks, or else one after another with real branches."""
    dense: bool
    """Whether a small model's metric also corrects correlations."""


class _Stretch(NamedTuple):
    kind: Any
    first: Any
    length: Any
    depth_limit: Any
    attempt: Any = 0


class _State(NamedTuple):
    chains: Chain
    metric: Metric
    pooled: Array


def sample(target: Target, keys: Array, positions: Array, latents: Latent, plan: Plan) -> Record:
    """The draws, as (chain, draw, ...). A chain that found no start has an `lp` that is not finite.

    `keys` has two words for each chain. The starts are (`START_ATTEMPTS`, chain, ...).
    """

    def run() -> Record:
        return _Run(target, keys, positions, latents, plan).finish()

    return run() if plan.vectorised else mapping.one_by_one(run)


def _stretches(plan: Plan) -> list[_Stretch]:
    stretches = [_Stretch(_ATTEMPT, 0, 0, 1, number) for number in range(START_ATTEMPTS)]
    first = 0
    for length, depth_limit, _ in windows_of(plan.tune, plan.max_treedepth):
        kind = _WINDOW if first + length < plan.tune else _LAST_WINDOW
        stretches.append(_Stretch(kind, first, length, depth_limit))
        first += length
    end, most = plan.tune + plan.draws, max(100, *(stretch.length for stretch in stretches))
    return stretches + [
        _Stretch(_DRAWS, first, min(most, end - first), plan.max_treedepth)
        for first in range(plan.tune, end, most)
    ]


class _Run:
    def __init__(
        self, target: Target, keys: Array, positions: Array, latents: Latent, plan: Plan
    ) -> None:
        self._target, self._keys, self._plan = target, keys, plan
        self._starts = positions, latents
        self._size, self._real = positions.shape[-1], positions.dtype
        self._stretches = _stretches(plan)
        self._capacity = max(stretch.length for stretch in self._stretches)

    def finish(self) -> Record:
        plan, size = self._plan, self._size
        blocks = int(plan.dense and 2 <= size <= LARGEST_DENSE)
        metric = Metric(
            jnp.ones((plan.chains, size), self._real),
            jnp.zeros((blocks, size * blocks, size), self._real),
            jnp.zeros((plan.chains, blocks, size * blocks), self._real),
            np.int32(blocks),
        )
        state = _State(self._new_chains(0), metric, jnp.ones(plan.chains, bool))
        blank = self._blank(state.chains, plan.draws + self._capacity)._replace(gradient=None)
        table = _Stretch(*np.array(self._stretches, np.int32).T)
        (state, kept), _ = lax.scan(self._follow, (state, blank), table)
        kept = jax.tree.map(lambda rows: rows[:, : plan.draws], kept)
        spoilt = ~_usable(state.chains)[:, None, None] & (np.arange(len(STATISTICS)) == pooling.LP)
        return kept._replace(statistics=jnp.where(spoilt, np.nan, kept.statistics))

    def _follow(self, carry: tuple[_State, Record], stretch: _Stretch) -> tuple[Any, None]:
        state, kept = carry
        settings = Settings(
            state.metric,
            self._real.type(self._plan.target_accept),
            stretch.depth_limit,
            stretch.kind != _DRAWS,
            stretch.first + stretch.length,
        )
        advance = self._together if self._plan.vectorised else self._in_turn
        chains, record = advance(state.chains, settings)
        # The warm-up's rows go to the front, where the first draws replace them.
        at = jnp.maximum(stretch.first - self._plan.tune, 0)
        kept = jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, at, axis=1),
            kept,
            record._replace(gradient=None),
        )
        lessons = [self._retry, self._adapt, self._settle, lambda state, *_: state]
        state = lax.switch(stretch.kind, lessons, state._replace(chains=chains), record, stretch)
        return (state, kept), None

    def _new_chains(self, attempt: Any) -> Chain:
        step, depth = 0.5 / max(self._size, 1) ** 0.25, self._plan.max_treedepth
        starts = jax.tree.map(lambda each: each[attempt], self._starts)
        return jax.vmap(partial(kernel.new_chain, step=step, largest_depth=depth, xp=jnp))(
            self._keys, *starts
        )

    def _blank(self, chains: Chain, rows: int) -> Record:
        position = chains.tree.sample.position
        statistics = jnp.zeros((len(position), len(STATISTICS)), self._real)
        return jax.tree.map(
            lambda row: jnp.zeros((len(row), rows, *row.shape[1:]), row.dtype),
            Record(position, position, chains.latent.values, statistics),
        )

    def _in_turn(self, chains: Chain, settings: Settings) -> tuple[Chain, Record]:
        metric, unlimited = settings.metric, np.int32(np.iinfo(np.int32).max)

        def one(own: tuple[Chain, Array, Array]) -> tuple[Chain, Record]:
            chain, scale, stretch = own
            mine = settings._replace(metric=metric._replace(scale=scale, stretch=stretch))
            return kernel.advance_branching(self._target, chain, mine, unlimited, self._capacity)

        return lax.map(one, (chains, metric.scale, metric.stretch))

    def _together(self, chains: Chain, settings: Settings) -> tuple[Chain, Record]:
        first, lanes = chains.draws, np.arange(self._plan.chains, dtype=np.int32)[:, None]

        def one(chain: Chain, settings: Settings) -> tuple[Chain, Record]:
            return kernel.advance_masked(self._target, chain, settings, MASKED_STEPS, MASKED_STEPS)

        def steps(carry: tuple[Chain, Record]) -> tuple[Chain, Record]:
            before, record = carry
            after, new = jax.vmap(one, (0, _AXES))(before, settings)
            rows = before.draws[:, None] + np.arange(new.position.shape[1], dtype=np.int32)
            rows = jnp.where(rows < after.draws[:, None], rows - first[:, None], self._capacity)
            return after, jax.tree.map(
                lambda whole, part: whole.at[lanes, rows].set(part, mode="clip"), record, new
            )

        # Unfinished draws go to a spare row, since on Apple's GPUs a write is never dropped.
        chains, record = lax.while_loop(
            lambda carry: mapping.anywhere(kernel.has_work(carry[0], settings.until)),
            steps,
            (chains, self._blank(chains, self._capacity + 1)),
        )
        return chains, jax.tree.map(lambda rows: rows[:, :-1], record)

    def _retry(self, state: _State, record: Record, stretch: _Stretch) -> _State:
        chains, following = state.chains, stretch.attempt + 1
        scale = pooling.first_scale(chains.tree.sample.gradient)
        stays = _usable(chains) | (following == START_ATTEMPTS)
        others = self._new_chains(jnp.minimum(following, START_ATTEMPTS - 1))
        return state._replace(
            chains=jax.vmap(select)(stays, chains, others),
            metric=state.metric._replace(scale=jnp.broadcast_to(scale, state.metric.scale.shape)),
        )

    def _adapt(self, state: _State, record: Record, stretch: _Stretch) -> _State:
        """A new metric also restores some of the step size adaptation's gain."""
        step = state.chains.step_size
        step = step._replace(crossings=jnp.minimum(step.crossings / 2, 4))
        metric, pooled = pooling.learn(record, stretch.length, state.metric)
        return _State(state.chains._replace(step_size=step), metric, pooled)

    def _settle(self, state: _State, record: Record, stretch: _Stretch) -> _State:
        value = pooling.final_step_sizes(record, stretch.length, state.pooled)
        step = state.chains.step_size._replace(value=value)
        return state._replace(chains=state.chains._replace(step_size=step))


def _usable(chains: Chain) -> Array:
    point = chains.tree.sample
    parts = point.position, point.gradient, point.logp[:, None]
    return jnp.isfinite(jnp.concatenate(parts, axis=1)).all(axis=1)
