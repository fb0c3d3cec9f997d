"""NumPyro's NUTS and warm-up, as a `Library` for `ExternalKernel`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import ParamInfo

from leapjet.inference.draws import SampleStats
from leapjet.inference.integrators import Proposal


class NumpyroNuts:
    """One chain, with the library's own adaptation."""

    def __init__(
        self, logp: Callable[[Array], Array], tune: int, target_accept: float, max_treedepth: int
    ) -> None:
        self._tune, self._target_accept, self._depth = tune, target_accept, max_treedepth
        self._init, self._sample = hmc(lambda position: -logp(position), algo="NUTS")

    def begin(self, key: Array, point: Proposal) -> HMCState:
        """Make the first state, from a point whose density is known."""
        return self._init(
            ParamInfo(point.position, -point.logp, -point.gradient),
            self._tune,
            target_accept_prob=self._target_accept,
            max_tree_depth=self._depth,
            trajectory_length=None,
            rng_key=key,
        )

    def step(self, state: HMCState) -> tuple[HMCState, Array, SampleStats]:
        """Make one draw. During its warm-up, NumPyro adapts within the same call."""
        # NumPyro's kernel takes its settings from the latest initialisation.
        point = Proposal(state.z, state.z_grad, *[state.potential_energy] * 3)
        jax.eval_shape(self.begin, state.rng_key, point)
        new = self._sample(state)
        steps = new.num_steps
        # NumPyro does not tell whether a full tree would have turned anyway.
        full = (steps == 2**self._depth - 1) & ~new.diverging
        stats = SampleStats(
            lp=-new.potential_energy,
            energy=new.energy,
            step_size=state.adapt_state.step_size,
            acceptance_rate=new.accept_prob,
            n_steps=steps,
            tree_depth=jnp.iinfo(steps.dtype).bits - lax.clz(steps),
            diverging=new.diverging,
            reached_max_treedepth=full,
            energy_error=np.nan,
        )
        return new, new.z, stats
