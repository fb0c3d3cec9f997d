"""Adaptive step-size refinement: a leapfrog step is halved where its energy error is large.

A step is taken as 1, 2, 4 ... shorter ones, the fewest that keep its change of energy within a
tolerance. It counts only if the same rule picks the same number from its far end, which the
coarser trials in reverse show. That keeps the trajectory reversible, and so the sampler exact.
This is the rule of WALNUTS (Bou-Rabee, Carpenter, Kleppe and Liu 2025).

Where the step is only a little too long, the two ends often pick different numbers, which ends
the trajectory, so a chain can linger there. If the warm-up refines often, every fourth draw is
therefore made with half the step. That choice ignores the position, and so it is exact too.

Like the chain, the refinement is a state machine that stops after every gradient.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from leapjet.config import MAX_TREEDEPTH
from leapjet.inference.arrays import AnyArray, Namespace, once, select
from leapjet.inference.draws import SampleStats
from leapjet.inference.integrators import IntegratorState, energy_change
from leapjet.inference.nuts import LARGEST_ENERGY_ERROR
from leapjet.options.warmup import REFINEMENT

# The first trial of a step, the finer ones, those in reverse, and the return to the far end.
_WHOLE, _FORWARD, _BACKWARD, _CLOSING = map(np.int32, range(4))


class Trial(NamedTuple):
    """One attempt to cover a step in `2 ** level` parts."""

    stage: AnyArray
    level: AnyArray
    taken: AnyArray
    is_calm: AnyArray
    """Whether the energy was within the tolerance after the latest part."""
    chosen: AnyArray
    """The level that the forward trials have picked."""
    irreversible: AnyArray

    @classmethod
    def whole(cls, xp: Namespace) -> Self:
        """Return the trial with which every step begins."""
        none, no = xp.zeros((), np.int32), xp.zeros((), bool)
        return cls(none + _WHOLE, none, none, no, none, no)

    @property
    def is_whole(self) -> Array:
        """Whether the step has not been refined."""
        return self.stage == _WHOLE

    def length(self, step: Array) -> Array:
        """Give the length of the next part. That of the last is zero, to evaluate the far end."""
        part = step / (1 << self.level).astype(step.dtype)
        return jnp.where(self.stage == _CLOSING, 0, jnp.where(self.stage == _BACKWARD, -part, part))


class Refinement(NamedTuple):
    """The two ends of the step that is being taken, and the present trial."""

    origin: IntegratorState
    end: IntegratorState
    trial: Trial

    def is_complete(self, front: IntegratorState, halvings: Array) -> Array:
        """Tell whether `front`, which the integrator has just reached, ends the step."""
        suffices = (halvings == 0) | (
            jnp.abs(energy_change(self.origin, front)) <= REFINEMENT.tolerance
        )
        return (self.trial.is_whole & suffices) | (self.trial.stage == _CLOSING)

    def advanced(self, front: IntegratorState, halvings: Array) -> tuple[Self, IntegratorState]:
        """Take in a part that does not end the step, and say from where the next one starts."""
        trial = self.trial
        checking = trial.stage == _BACKWARD
        changes = energy_change(self.end, front), energy_change(self.origin, front)
        error = once(jnp.abs(jnp.where(checking, *changes)))
        is_calm, is_finite = error <= REFINEMENT.tolerance, jnp.isfinite(error)
        is_over = (trial.taken + 1 == 1 << trial.level) | ~is_finite
        # A path that is smooth until the density ends has met a wall, which no finer one avoids.
        is_picked = is_calm | (~is_finite & trial.is_calm & (trial.taken >= 2))
        arrives = once(~checking & is_over & (is_picked | (trial.level == halvings)))
        fails = jnp.where(checking, is_picked, arrives & ~(error <= LARGEST_ENERGY_ERROR))
        closes = fails | (checking & (trial.level + 1 == trial.chosen))
        following = Trial(
            stage=jnp.where(closes, _CLOSING, jnp.where(checking | arrives, _BACKWARD, _FORWARD)),
            level=jnp.where(arrives, 0, trial.level + 1),
            taken=jnp.zeros_like(trial.taken),
            is_calm=is_calm,
            chosen=jnp.where(arrives, trial.level, trial.chosen),
            irreversible=fails,
        )
        ongoing = trial._replace(taken=trial.taken + 1, is_calm=is_calm)
        end = select(arrives, front, self.end)
        start = select(is_over, select(checking | arrives, end, self.origin), front)
        return self._replace(end=end, trial=select(is_over, following, ongoing)), start


def most_halvings(depth_limit: int) -> int:
    """Say how often a step may be halved. A lowered depth limit is meant to bound the work."""
    return REFINEMENT.halvings if depth_limit >= MAX_TREEDEPTH else 0


def is_affordable(stats: SampleStats, length: AnyArray, xp: Namespace) -> AnyArray:
    """Judge the cost of refinement from each chain's first `length` draws."""
    made = xp.arange(stats.n_steps.shape[1]) < length
    unrefined = xp.minimum(stats.n_steps, 2**stats.tree_depth)
    return xp.sum(stats.n_steps, where=made) <= REFINEMENT.largest_cost * xp.sum(
        unrefined, where=made
    )


def is_frequent(stats: SampleStats, length: AnyArray, xp: Namespace) -> AnyArray:
    """Tell whether many of each chain's first `length` draws have had a step refined."""
    made = xp.arange(stats.n_steps.shape[1]) < length
    refined = xp.sum(stats.n_steps >= 2**stats.tree_depth, where=made)
    return refined >= REFINEMENT.frequent_share * length * len(stats.n_steps)


def step_of_draw(step: AnyArray, draw: AnyArray, alternates: AnyArray) -> Array:
    """Give the step size of the draw with this number."""
    return jnp.where(alternates & (draw % REFINEMENT.period == 0), step / 2, step)
