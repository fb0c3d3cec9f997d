"""Carry draws of the model, with their gradients, into learnt coordinates."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from leapjet.backend import executables
from leapjet.backend.cache import ExecutableKey
from leapjet.inference.reparameterization.composition import Transported
from leapjet.inference.reparameterization.latent import GaussianSite
from leapjet.target.target import Target

BATCH_ENTRIES = 2**16
LARGEST_BATCH = 128


class Transport:
    """Runs `Reparameterization.transport` from the host, a batch of draws at a time."""

    def __init__(self, target: Target) -> None:
        assert target.code.latents is not None
        self._target, self._code = target, target.code.latents
        self._rows = int(np.clip(BATCH_ENTRIES // target.coordinates.size, 1, LARGEST_BATCH))

    def __call__(
        self, positions: np.ndarray, gradients: np.ndarray, sites: Sequence[GaussianSite]
    ) -> Transported:
        """Transport draws whose leading axes are (chain, draw). The results are in float64."""
        target, program = self._target, self.compiled()
        real = target.precision.real
        *lead, size = positions.shape
        count = positions.size // size
        padded = np.zeros((2, -(-count // self._rows), self._rows, size), real)
        for whole, rows in zip(padded, (positions, gradients), strict=True):
            whole.reshape(-1, size)[:count] = rows.reshape(count, size)
        given = target.arguments.latents, tuple(each.astype(real) for each in sites)
        with target.precision.scope():
            batches = [
                program(*given, x, g, np.int32(min(count - i * self._rows, self._rows)))
                for i, (x, g) in enumerate(zip(*padded, strict=True))
            ]

        def joined(*parts: Array) -> np.ndarray:
            return np.concatenate(parts, dtype=float)[:count].reshape(*lead, *parts[0].shape[1:])

        return jax.tree.map(joined, *batches)

    def compiled(self) -> Compiled:
        """Compile the program, unless that has been done."""
        key = ExecutableKey("transport", (self._target.device,), self._code.key)
        with self._target.precision.scope():
            return self._code.executables.get(key, self.lowered)

    def lowered(self, platform: str | None = None) -> Lowered:
        """Lower the program, for the target's device or for another platform."""
        target, code, rows = self._target, self._code, self._rows

        def batch(arguments: Any, *operands: Any) -> Transported:
            return code.reparameterization(arguments).transport(*operands)

        real = target.precision.real
        draws = jax.ShapeDtypeStruct((rows, target.coordinates.size), real)
        sites = code.latents.learner.listed({}, real)
        operands = (target.arguments.latents, sites, draws, draws, np.int32(0))
        with target.precision.scope():
            return executables.lower(batch, operands, target.device, platform)
