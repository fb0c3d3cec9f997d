"""A model's prior and likelihood apart, as one program that moves many particles at once."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.stages import Lowered

from leapjet.backend import executables
from leapjet.backend.cache import ExecutableKey
from leapjet.backend.upstream.jax import WIDE_VECTORS
from leapjet.inference.smc import trajectory
from leapjet.inference.smc.trajectory import Particles
from leapjet.target.target import BATCH_ENTRIES, Target

# On a CPU, the particles of one call compute about this many array entries, to stay in the cache.
CACHED_ENTRIES = 2**21
# But each call reads all the data, which only this many particles repay.
FEWEST_IN_BATCH = 16


class Tempered:
    """An instance is a `moves.Integrator`. It is made for a population of `count` particles."""

    def __init__(self, prior: Target, likelihood: Target, count: int) -> None:
        self.prior, self.likelihood = prior, likelihood
        cost = max(prior.cost + likelihood.cost, 1)
        room = max(BATCH_ENTRIES // cost, 1)
        if prior.device.platform == "cpu":
            room = min(max(CACHED_ENTRIES // cost, FEWEST_IN_BATCH), room)
        # A call moves half the population.
        half = math.ceil(count / 2)
        self._batch = math.ceil(half / math.ceil(half / room))

    @property
    def calls_back(self) -> bool:
        """Whether the density calls a user's Python function."""
        return bool(self.prior.bound.trace.callbacks or self.likelihood.bound.trace.callbacks)

    def __call__(
        self,
        beta: float,
        factor: np.ndarray,
        steps: int,
        particles: Particles,
        momenta: np.ndarray,
        step_sizes: np.ndarray,
    ) -> tuple[Particles, np.ndarray]:
        precision, count = self.prior.precision, len(momenta)
        real = partial(np.asarray, dtype=precision.real)
        arguments = self.prior.arguments, self.likelihood.arguments
        shared = arguments, real(beta), real(factor), np.int32(steps)
        details = self.prior.code.key, self.likelihood.code.key, self._batch, factor.ndim
        key = ExecutableKey("smc", (self.prior.device,), details)
        found = []
        with precision.scope():
            for start in range(0, count, self._batch):
                rows: Any = slice(start, start + self._batch)
                if rows.stop > count:
                    rows = np.arange(rows.start, rows.stop).clip(max=count - 1)
                own = Particles(*map(real, particles.rows(rows)))
                operands = *shared, own, real(momenta[rows]), real(step_sizes[rows])
                program = self.likelihood.executables.get(
                    key, partial(self.lowered, operands), WIDE_VECTORS
                )
                found.append(program(*operands))
        ends, momenta, (first, second) = jax.tree.map(
            lambda *parts: np.concatenate(parts, dtype=float)[:count], *found
        )
        for logp, lost in ((ends.prior, first), (ends.likelihood, second)):
            logp += np.where(np.isfinite(lost), lost, 0)
        return ends, momenta

    def lowered(self, operands: Any) -> Lowered:
        """Lower the program for one batch."""
        codes = self.prior.code, self.likelihood.code

        def batch(arguments: Any, beta: Array, factor: Array, steps: Array, *rows: Any) -> Any:
            prior, likelihood = (
                partial(_at, code.functions(own).density)
                for code, own in zip(codes, arguments, strict=True)
            )
            one = partial(trajectory.integrate, prior, likelihood, beta, factor, steps)
            return jax.vmap(one)(*rows)

        return executables.lower(batch, operands, self.prior.device)


def _at(density: Any, position: Array) -> Any:
    return density(position, ())
