"""The traced sampler: a whole run of NUTS, warm-up included, as one pure JAX function.

The run is a fixed list of stages: attempts to start, windows of warm-up, and draws. One loop goes
over them, so the kernel, and the density inside it, is compiled once. The kernel, the schedule and
the estimators are those of the host's run.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.config import SampleConfig
from leapjet.inference import mapping, refinement
from leapjet.inference.arrays import AnyArray, select
from leapjet.inference.chain import ChainState, NutsKernel
from leapjet.inference.draws import Draws, SampleStats
from leapjet.inference.kernel import SETTINGS_AXES, DiscreteState, KernelSettings, TargetFunctions
from leapjet.inference.metrics import InverseMassMatrix
from leapjet.inference.reparameterization.composition import Transported
from leapjet.inference.warmup import mass_matrix, step_size
from leapjet.inference.warmup.mass_matrix import WindowDraws
from leapjet.inference.warmup.schedule import Schedule
from leapjet.inference.warmup.sites import Evidence, Learner, Sites
from leapjet.options.warmup import MASS_MATRIX

# Masked steps between two tests of whether all chains have finished.
MASKED_STEPS = 16
# A chain that ends below this log density has never left a remote start: rounding held it there.
HOPELESS = -1e15

_ATTEMPT, _WINDOW, _LAST_WINDOW, _DRAWS = range(4)


class _Stage(NamedTuple):
    kind: AnyArray
    first: AnyArray
    length: AnyArray
    depth_limit: AnyArray
    attempt: AnyArray = 0
    is_final: AnyArray = False
    """Whether the mass matrix is final, so that steps may be refined."""


class _Carry(NamedTuple):
    chains: ChainState
    matrix: InverseMassMatrix
    pooled: Array
    sites: Sites
    halvings: AnyArray
    alternates: AnyArray = np.False_


def sample(
    target: TargetFunctions,
    learner: Learner | None,
    keys: Array,
    starts: Array,
    config: SampleConfig,
) -> tuple[Draws, Array]:
    """Return the draws as (chain, draw, ...), and whether each chain has found a usable start.

    `keys` has two words for each chain. The candidate `starts` are (attempt, chain, coordinate).
    """
    run = _TracedRun(target, learner, keys, starts, config).finish
    return run() if config.vectorised else mapping.one_by_one(run)


def _stages(config: SampleConfig, attempts: int) -> list[_Stage]:
    assert config.tune is not None
    stages = [_Stage(_ATTEMPT, 0, 0, 1, number) for number in range(attempts)]
    first = 0
    for length, depth_limit, is_final in Schedule(config.tune, config.max_treedepth).windows():
        kind = _WINDOW if first + length < config.tune else _LAST_WINDOW
        stages.append(_Stage(kind, first, length, depth_limit, is_final=is_final))
        first += length
    end = config.tune + config.draws
    most = max(100, *(stage.length for stage in stages))
    return stages + [
        _Stage(_DRAWS, first, min(most, end - first), config.max_treedepth, is_final=True)
        for first in range(config.tune, end, most)
    ]


class _TracedRun:
    def __init__(
        self,
        target: TargetFunctions,
        learner: Learner | None,
        keys: Array,
        starts: Array,
        config: SampleConfig,
    ) -> None:
        self._target, self._keys, self._starts, self._config = target, keys, starts, config
        self._learner = learner
        self._kernel = NutsKernel(
            config.max_treedepth,
            is_reparameterized=learner is not None,
            packs=not config.precision.on_cpu,
        )
        self._stages = _stages(config, len(starts))
        self._capacity = max(stage.length for stage in self._stages)

    def finish(self) -> tuple[Draws, Array]:
        _, chains, size = self._starts.shape
        real, draws = self._starts.dtype, self._config.draws
        blocks = int(
            self._config.metric == "auto" and 2 <= size <= MASS_MATRIX.largest_traced_dense
        )
        matrix = InverseMassMatrix(
            scale=jnp.ones((chains, size), real),
            directions=jnp.zeros((blocks, size * blocks, size), real),
            stretch=jnp.zeros((chains, blocks, size * blocks), real),
            used_blocks=np.int32(blocks),
        )
        sites = self._learner.listed({}, real) if self._learner else ()
        halvings = np.int32(refinement.most_halvings(self._config.max_treedepth))
        carry = _Carry(self._new_chains(0), matrix, jnp.ones(chains, bool), sites, halvings)
        blank = self._blank(draws + self._capacity)._replace(gradient=None)
        table = _Stage(*np.array(self._stages, np.int32).T)
        (carry, kept), _ = lax.scan(self._follow, (carry, blank), table)
        arrived = _usable(carry.chains) & (carry.chains.point.logp > HOPELESS)
        return kept.between(0, draws), arrived

    def _follow(
        self, state: tuple[_Carry, Draws], stage: _Stage
    ) -> tuple[tuple[_Carry, Draws], None]:
        carry, kept = state
        settings = KernelSettings(
            inverse_mass_matrix=carry.matrix,
            target_accept=self._starts.dtype.type(self._config.target_accept),
            depth_limit=stage.depth_limit,
            odd_depth_limit=stage.depth_limit,
            adapting=stage.kind != _DRAWS,
            until=stage.first + stage.length,
            halvings=carry.halvings * stage.is_final,
            alternates=carry.alternates,
            sites=carry.sites,
        )
        advance = self._together if self._config.vectorised else self._in_turn
        # The metric may have changed since the last stage.
        stale = jnp.ones_like(carry.chains.stale)
        chains, draws = advance(carry.chains._replace(stale=stale), settings)
        # The warm-up's rows go to the front, where the first draws replace them.
        at = jnp.maximum(stage.first - self._config.tune, 0)
        kept = jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, at, axis=1),
            kept,
            draws._replace(gradient=None),
        )
        lessons = [self._retry, self._learn, _settle, lambda carry, *_: carry]
        carry = lax.switch(stage.kind, lessons, carry._replace(chains=chains), draws, stage)
        return (carry, kept), None

    def _new_chains(self, attempt: AnyArray) -> ChainState:
        new_chain = partial(self._kernel.new_chain, discrete=DiscreteState(), xp=jnp)
        return jax.vmap(new_chain)(self._keys, self._starts[attempt])

    def _blank(self, rows: int) -> Draws:
        _, chains, size = self._starts.shape
        position = jnp.zeros((chains, rows, size), self._starts.dtype)
        stats = jnp.zeros((chains, rows, len(SampleStats._fields)), self._starts.dtype)
        return Draws(position, position, (), stats)

    def _advance(self, *operands: Any) -> tuple[ChainState, Draws]:
        chain, draws = self._kernel.advance(self._target, *operands)
        return chain, draws._replace(learnt_position=None)

    def _in_turn(self, chains: ChainState, settings: KernelSettings) -> tuple[ChainState, Draws]:
        matrix = settings.inverse_mass_matrix
        unlimited = np.int32(np.iinfo(np.int32).max)

        def one(own: tuple[ChainState, Array, Array]) -> tuple[ChainState, Draws]:
            chain, scale, stretch = own
            mine = settings._replace(
                inverse_mass_matrix=matrix._replace(scale=scale, stretch=stretch)
            )
            return self._advance(chain, mine, unlimited, self._capacity, False)

        return lax.map(one, (chains, matrix.scale, matrix.stretch))

    def _together(self, chains: ChainState, settings: KernelSettings) -> tuple[ChainState, Draws]:
        first = chains.draws
        lanes = np.arange(self._config.chains, dtype=np.int32)[:, None]

        def one(chain: ChainState, own: KernelSettings) -> tuple[ChainState, Draws]:
            return self._advance(chain, own, MASKED_STEPS, MASKED_STEPS, True)

        def steps(state: tuple[ChainState, Draws]) -> tuple[ChainState, Draws]:
            before, draws = state
            after, new = jax.vmap(one, (0, SETTINGS_AXES))(before, settings)
            rows = before.draws[:, None] + np.arange(new.length, dtype=np.int32)
            # Unfinished draws go to a spare row, since on Apple's GPUs a write is never dropped.
            rows = jnp.where(rows < after.draws[:, None], rows - first[:, None], self._capacity)
            return after, jax.tree.map(
                lambda whole, part: whole.at[lanes, rows].set(part, mode="clip"), draws, new
            )

        chains, draws = lax.while_loop(
            lambda state: mapping.anywhere(state[0].has_work(settings.until)),
            steps,
            (chains, self._blank(self._capacity + 1)),
        )
        return chains, draws.between(0, self._capacity)

    def _retry(self, carry: _Carry, draws: Draws, stage: _Stage) -> _Carry:
        following = stage.attempt + 1
        stays = _usable(carry.chains) | (following == len(self._starts))
        others = self._new_chains(jnp.minimum(following, len(self._starts) - 1))
        scale = mass_matrix.initial_scale(carry.chains.point.gradient, jnp)
        return carry._replace(
            chains=jax.vmap(select)(stays, carry.chains, others),
            matrix=carry.matrix._replace(scale=jnp.broadcast_to(scale, carry.matrix.scale.shape)),
        )

    def _learn(self, carry: _Carry, draws: Draws, stage: _Stage) -> _Carry:
        """Learn the coordinates, carry the chains over, and adapt the mass matrix there."""
        window = WindowDraws(draws.position, draws.gradient, draws.stats.lp)
        if not (self._learner and (reparameterization := self._target.reparameterization)):
            return _adapt(carry, window, stage)
        chains, rows, size = draws.position.shape
        # Draw by draw, so that the rows which have been made come first.
        x, g = (part.swapaxes(0, 1).reshape(-1, size) for part in window[:2])

        def transport(sites: Sites) -> Transported:
            found = reparameterization.transport(sites, x, g, stage.length * chains)
            return jax.tree.map(
                lambda part: part.reshape(rows, chains, *part.shape[1:]).swapaxes(0, 1), found
            )

        alike = mass_matrix.alike(window, stage.length, jnp.ones((chains, 1), x.dtype), jnp)
        evidence = Evidence(transport, stage.length, alike)
        sites = self._learner.learn(carry.sites, evidence, jnp)
        found = transport(sites)
        moved = jax.vmap(partial(ChainState.moved_to, xp=jnp))(
            carry.chains, found.position[:, stage.length - 1]
        )
        window = WindowDraws(found.position, found.gradient, window.lp + found.log_jacobian)
        return _adapt(carry._replace(chains=moved, sites=sites), window, stage)


def _adapt(carry: _Carry, window: WindowDraws, stage: _Stage) -> _Carry:
    found = mass_matrix.pooled_diagonal(window, stage.length, carry.matrix.scale, jnp)
    matrix = carry.matrix._replace(scale=found.scales)
    if len(matrix.directions):
        size = found.scales.shape[1]
        x, g = found.position.reshape(-1, size), found.gradient.reshape(-1, size)
        variances, vectors = mass_matrix.solve_covariance(x, g, jnp)
        # The full matrix is used once there are enough rows to determine it.
        known = stage.length * found.pooled.sum() >= 3 * size
        known &= jnp.isfinite(vectors).all() & jnp.isfinite(variances).all()
        kept = known & mass_matrix.matters(variances, jnp) & found.pooled[:, None]
        matrix = matrix._replace(
            directions=jnp.where(known, vectors.T, 0)[None],
            stretch=jnp.where(kept, jnp.sqrt(variances) - 1, 0)[:, None],
        )
    step = carry.chains.step_size
    chains = carry.chains._replace(step_size=step_size.restart(step, step.value, jnp))
    return carry._replace(chains=chains, matrix=matrix, pooled=found.pooled)


def _settle(carry: _Carry, draws: Draws, stage: _Stage) -> _Carry:
    value = step_size.final(draws.stats.step_size, stage.length, carry.pooled, jnp)
    step = step_size.restart(carry.chains.step_size, value, jnp)
    halvings = carry.halvings * refinement.is_affordable(draws.stats, stage.length, jnp)
    alternates = (halvings > 0) & refinement.is_frequent(draws.stats, stage.length, jnp)
    chains = carry.chains._replace(step_size=step)
    return carry._replace(chains=chains, halvings=halvings, alternates=alternates)


def _usable(chains: ChainState) -> Array:
    point = chains.point
    parts = point.position, point.gradient, point.logp[:, None]
    return jnp.isfinite(jnp.concatenate(parts, axis=1)).all(axis=1)
