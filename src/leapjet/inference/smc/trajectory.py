"""A Hamiltonian trajectory under the prior times a power of the likelihood."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from leapjet.inference.arrays import AnyArray
from leapjet.inference.integrators import Evaluation

type Density = Callable[[Array], Evaluation]


class Particles(NamedTuple):
    """One particle, or a row for each of many. The densities are logarithms."""

    position: AnyArray
    prior: AnyArray
    likelihood: AnyArray
    prior_gradient: AnyArray
    likelihood_gradient: AnyArray

    def rows(self, chosen: np.ndarray | slice) -> Self:
        """Select particles."""
        return type(self)(*(part[chosen] for part in self))

    def gradient(self, beta: AnyArray | float) -> AnyArray:
        """Give the gradient of the tempered log density."""
        return self.prior_gradient + beta * self.likelihood_gradient


class Trajectory(NamedTuple):
    """Where a trajectory has got to."""

    particle: Particles
    momentum: Array
    """In the coordinates that the metric whitens."""
    compensation: tuple[Array, Array]
    """What the sums of the prior and the likelihood have lost to rounding."""


def integrate(
    prior: Density,
    likelihood: Density,
    beta: Array,
    factor: Array,
    steps: Array,
    particle: Particles,
    momentum: Array,
    step_size: Array,
) -> Trajectory:
    """Take leapfrog steps. `factor` maps a momentum to a velocity, and may be a diagonal alone.

    A gradient that is not finite counts as 0. That keeps the map reversible, so a trajectory may
    cross a region without density, and only its end decides whether it is accepted.
    """
    zero = jnp.zeros((), momentum.dtype)

    def kicked(momentum: Array, particle: Particles) -> Array:
        gradient = particle.gradient(beta)
        force = gradient @ factor if factor.ndim == 2 else gradient * factor
        return momentum + step_size / 2 * force

    def step(_: Array, state: Trajectory) -> Trajectory:
        momentum = kicked(state.momentum, state.particle)
        velocity = factor @ momentum if factor.ndim == 2 else factor * momentum
        position = state.particle.position + step_size * velocity
        parts = prior(position), likelihood(position)
        logps = [part.logp.astype(zero.dtype) for part in parts]
        gradients = [jnp.where(jnp.isfinite(part.gradient), part.gradient, 0) for part in parts]
        first, second = (zero if part.compensation is None else part.compensation for part in parts)
        particle = Particles(position, *logps, *gradients)
        return Trajectory(particle, kicked(momentum, particle), (first, second))

    return lax.fori_loop(0, steps, step, Trajectory(particle, momentum, (zero, zero)))
