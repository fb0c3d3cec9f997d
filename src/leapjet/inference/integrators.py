"""The integrator of Hamilton's equations, which moves a trajectory on by one step."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from leapjet.inference import metrics
from leapjet.inference.metrics import InverseMassMatrix


class ModelPoint(NamedTuple):
    """A position and the density's gradient in the model's own coordinates."""

    position: Array
    gradient: Array


class Evaluation(NamedTuple):
    """The log density and its gradient at one position."""

    logp: Array
    gradient: Array
    compensation: Array | None = None
    """The rest of the log density: the log Jacobian of learnt coordinates, and what the model's
    `logp` has lost to rounding, which in float32 can be as much as a step's error."""
    model: ModelPoint | None = None
    """It is given if the coordinates may be learnt ones."""


class IntegratorState(NamedTuple):
    """A point in phase space. The momentum is in whitened coordinates."""

    position: Array
    momentum: Array
    whitened_gradient: Array
    logp: Array
    rest: Array
    """The energy is `rest - logp`. Kept apart, the large logp cancels before it can round."""


class Proposal(NamedTuple):
    """What a chain keeps of a point in phase space, should that become its next draw."""

    position: Array
    gradient: Array
    logp: Array
    compensation: Array
    kinetic_energy: Array
    model: ModelPoint | None = None
    whitened_gradient: Array | None = None
    """The next trajectory begins with this, so it must be evaluated anew if the metric changes."""

    @property
    def in_model(self) -> ModelPoint:
        """The position and the gradient in the model's own coordinates."""
        return self.model or ModelPoint(self.position, self.gradient)

    @property
    def rest(self) -> Array:
        """The energy plus `logp`."""
        return self.kinetic_energy - self.compensation


type Integrator = Callable[
    [Callable[[Array], Evaluation], InverseMassMatrix, IntegratorState, Array],
    tuple[IntegratorState, Proposal],
]
"""A reversible step that keeps volume. With a step size of 0 it must only evaluate the density."""


def kinetic_energy(momentum: Array) -> Array:
    """Compute `p' p / 2` for a whitened momentum `p`."""
    return 0.5 * jnp.sum(momentum * momentum)


def energy_change(first: IntegratorState, second: IntegratorState) -> Array:
    """Compute how much the energy has risen from the first state to the second."""
    return (first.logp - second.logp) + (second.rest - first.rest)


def leapfrog(
    density: Callable[[Array], Evaluation],
    matrix: InverseMassMatrix,
    state: IntegratorState,
    step_size: Array,
) -> tuple[IntegratorState, Proposal]:
    """Take half a step of the momentum, a step of the position, and the momentum's other half.

    This is the velocity Verlet integrator (Neal 2011, section 5.2.3). It costs one gradient.
    """
    halfway = state.momentum + 0.5 * step_size * state.whitened_gradient
    position = state.position + step_size * metrics.velocity(matrix, halfway)
    logp, gradient, compensation, model = density(position)
    whitened_gradient = metrics.whiten_gradient(matrix, gradient)
    momentum = halfway + 0.5 * step_size * whitened_gradient
    if compensation is None:
        compensation = jnp.zeros_like(logp)
    energy = kinetic_energy(momentum)
    proposal = Proposal(position, gradient, logp, compensation, energy, model, whitened_gradient)
    return IntegratorState(position, momentum, whitened_gradient, logp, proposal.rest), proposal
