"""Every rule for the step size: its first value, its adaptation, and the value that is kept.

The adaptation is stochastic approximation (Robbins and Monro 1951) on the log of the step size,
with the rule of Kesten (1958): the gain shrinks only when the acceptance rate crosses its target.
So a step that is far off is corrected geometrically, and one that is near stays near.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from leapjet.inference.arrays import AnyArray, Namespace, median
from leapjet.options.warmup import STEP_SIZE


class StepSize(NamedTuple):
    """A chain's step size, and the state of its adaptation."""

    value: AnyArray
    crossings: AnyArray
    """How often the acceptance rate has crossed its target."""
    was_high: AnyArray
    """Whether the latest acceptance rate was above the target."""


def initial(size: int) -> float:
    """Return a step size that suits a standard normal of `size` dimensions."""
    return 0.5 / max(size, 1) ** 0.25


def adapt(step: StepSize, acceptance: Array, target: Array) -> StepSize:
    """Move the step size towards the `target` acceptance rate, after one draw."""
    high = acceptance > target
    crossings = step.crossings + (high != step.was_high)
    change = (
        STEP_SIZE.gain * (1 + crossings) ** -STEP_SIZE.decay * (acceptance - target) / (1 - target)
    )
    value = step.value * jnp.exp(jnp.maximum(change, -STEP_SIZE.largest_fall))
    return StepSize(
        jnp.clip(value, jnp.finfo(value.dtype).tiny, STEP_SIZE.largest_step), crossings, high
    )


def restart(step: StepSize, value: AnyArray, xp: Namespace) -> StepSize:
    """Restart the adaptation from `value`, after the mass matrix has changed.

    The gain is proportional to `(1 + k) ** -0.7` after `k` crossings. This sets `k` to
    `min(k / 2, 4)`, which raises the gain.
    """
    crossings = xp.asarray(step.crossings)
    raised = xp.minimum(crossings / 2, 4)
    return StepSize(xp.asarray(value, crossings.dtype), raised, step.was_high)


def final(used: AnyArray, length: AnyArray, pooled: AnyArray, xp: Namespace) -> AnyArray:
    """Choose each chain's step size for sampling, from those of the last window.

    It is the geometric mean over the later three quarters of the first `length` columns of `used`.
    Those `pooled` chains that are within a factor of 2 of the median share their mean.
    """
    column = xp.arange(used.shape[1])
    later = (column >= length // 4) & (column < length)
    logs = xp.mean(xp.log(used), axis=1, where=later)
    agreeing = pooled & (xp.abs(logs - median(logs, True, xp)) < float(np.log(2)))
    shared = xp.sum(logs, where=agreeing) / xp.maximum(agreeing.sum(), 1).astype(logs.dtype)
    return xp.exp(xp.where(agreeing, shared, logs))
