"""Step size adaptation by stochastic approximation (Robbins and Monro, with Kesten's rule).

The gain shrinks only when the acceptance rate crosses its target, so a step that is far off is
corrected geometrically, and one that is near stays near.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

# One minus the acceptance rate grows about as the square of the step, so Newton's gain is 1/2.
GAIN = 0.7
DECAY = 0.7
LARGEST_FALL = 1.5
# Beyond any posterior in whitened coordinates; an improper one must not overflow the step.
LARGEST_STEP = 1e3


class StepSize(NamedTuple):
    value: Any
    crossings: Any
    was_high: Any


def adapt(step: StepSize, acceptance: Array, target: Array) -> StepSize:
    high = acceptance > target
    crossings = step.crossings + (high != step.was_high)
    change = GAIN * (1 + crossings) ** -DECAY * (acceptance - target) / (1 - target)
    value = step.value * jnp.exp(jnp.maximum(change, -LARGEST_FALL))
    return StepSize(jnp.clip(value, jnp.finfo(value.dtype).tiny, LARGEST_STEP), crossings, high)
