"""BlackJAX's NUTS and window adaptation, as a `Library` for `ExternalKernel`.

Its `window_adaptation` runs a whole warm-up in one call. The same parts are put together here a
draw at a time, so that a run can show progress and be interrupted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.mass_matrix import mass_matrix_adaptation
from blackjax.adaptation.step_size import dual_averaging_adaptation
from blackjax.adaptation.window_adaptation import build_schedule
from blackjax.mcmc import nuts
from blackjax.mcmc.hmc import HMCState
from jax import Array

from leapjet.inference.arrays import select
from leapjet.inference.draws import SampleStats
from leapjet.inference.integrators import Proposal


class BlackjaxState(NamedTuple):
    """A chain's position, and the states of its step size and mass matrix adaptation."""

    key: Array
    draws: Any
    point: HMCState
    averaging: Any
    mass: Any


class BlackjaxNuts:
    """One chain, with the library's own adaptation."""

    def __init__(
        self, logp: Callable[[Array], Array], tune: int, target_accept: float, max_treedepth: int
    ) -> None:
        self._logp, self._depth, self._tune = logp, max_treedepth, tune
        self._new_mass, self._observe, self._estimate = mass_matrix_adaptation(True)
        self._new_averaging, self._average, self._averaged = dual_averaging_adaptation(
            target_accept
        )

    def begin(self, key: Array, point: Proposal) -> BlackjaxState:
        """Make the first state, with a unit step size and mass matrix."""
        averaging = self._new_averaging(jnp.ones_like(point.logp))
        start = HMCState(point.position, point.logp, point.gradient)
        return BlackjaxState(
            key, np.int32(0), start, averaging, self._new_mass(len(point.position))
        )

    def step(self, state: BlackjaxState) -> tuple[BlackjaxState, Array, SampleStats]:
        """Make one draw, and adapt if it belongs to the warm-up."""
        step_size = jnp.where(
            state.draws < self._tune,
            jnp.exp(state.averaging.log_step_size),
            self._averaged(state.averaging),
        )
        point, info = nuts.build_kernel()(
            jax.random.fold_in(state.key, state.draws),
            state.point,
            self._logp,
            step_size,
            state.mass.inverse_mass_matrix,
            self._depth,
        )
        kinetic = (state.mass.inverse_mass_matrix * info.momentum**2).sum() / 2
        first_energy = kinetic - state.point.logdensity
        stopped = info.is_turning | info.is_divergent
        stats = SampleStats(
            lp=point.logdensity,
            energy=info.energy,
            step_size=step_size,
            acceptance_rate=info.acceptance_rate,
            n_steps=info.num_integration_steps,
            tree_depth=info.num_trajectory_expansions,
            diverging=info.is_divergent,
            reached_max_treedepth=~stopped,
            energy_error=info.energy - first_energy,
        )
        state = state._replace(point=point)
        if self._tune:
            state = select(state.draws < self._tune, self._adapt(state, info), state)
        return state._replace(draws=state.draws + 1), point.position, stats

    def _adapt(self, state: BlackjaxState, info: nuts.NUTSInfo) -> BlackjaxState:
        with jax.ensure_compile_time_eval():
            schedule = jnp.asarray(build_schedule(self._tune), bool)
        slow, window_ends = schedule[jnp.minimum(state.draws, self._tune - 1)]
        averaging = self._average(state.averaging, info.acceptance_rate)
        mass = select(slow, self._observe(state.mass, state.point.position), state.mass)
        afresh = self._new_averaging(self._averaged(averaging)), self._estimate(mass)
        averaging, mass = select(window_ends, afresh, (averaging, mass))
        return state._replace(averaging=averaging, mass=mass)
