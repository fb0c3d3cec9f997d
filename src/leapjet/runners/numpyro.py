"""NumPyro's NUTS and warm-up, as a `hosted.Kernel`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import ParamInfo

from leapjet.runners.interface import Options


class Nuts:
    def __init__(self, logp: Callable[[Array], Array], options: Options, tune: int) -> None:
        self._options, self._tune = options, tune
        self._init, self._sample = hmc(lambda position: -logp(position), algo="NUTS")

    def begin(self, key: Array, position: Array, logp: Array, gradient: Array) -> HMCState:
        return self._init(
            ParamInfo(position, -logp, -gradient),
            self._tune,
            target_accept_prob=self._options.target_accept,
            max_tree_depth=self._options.max_treedepth,
            trajectory_length=None,
            rng_key=key,
        )

    def step(self, state: HMCState) -> tuple[HMCState, Array, dict[str, Any]]:
        # NumPyro's kernel takes its settings from the latest initialisation.
        jax.eval_shape(self.begin, state.rng_key, state.z, state.potential_energy, state.z_grad)
        new = self._sample(state)
        steps = new.num_steps
        # NumPyro does not tell whether a full tree would have turned anyway.
        full = (steps == 2**self._options.max_treedepth - 1) & ~new.diverging
        statistics = {
            "lp": -new.potential_energy,
            "energy": new.energy,
            "step_size": state.adapt_state.step_size,
            "acceptance_rate": new.accept_prob,
            "n_steps": steps,
            "tree_depth": jnp.iinfo(steps.dtype).bits - lax.clz(steps),
            "diverging": new.diverging,
            "reached_max_treedepth": full,
        }
        return new, new.z, statistics
