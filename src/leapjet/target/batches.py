"""Evaluate the log density alone, at many positions in each pass over the data."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from leapjet.backend import executables
from leapjet.backend.cache import ExecutableKey
from leapjet.inference.independence import ROUND
from leapjet.target.target import Target, TargetArguments


class LogDensities:
    """Runs `TargetCode.log_densities` from the host, a round's worth of positions at a time."""

    def __init__(self, target: Target, threads: int = 1) -> None:
        self._target, self._threads = target, threads
        self._code = replace(target.code, latents=None)
        self._arguments = TargetArguments(target.arguments.density)

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        """Give the log density of each row. Copies of the first rows fill the last batch."""
        count, size = positions.shape
        batches = np.resize(positions, (-(-count // ROUND), ROUND, size))
        program, precision = self.compiled(), self._target.precision

        def evaluated(batch: np.ndarray) -> np.ndarray:
            with precision.scope():
                return np.asarray(program(self._arguments, batch.astype(precision.real)), float)

        with ThreadPoolExecutor(self._threads, "leapjet-chain") as pool:
            return np.concatenate(list(pool.map(evaluated, batches)))[:count]

    def compiled(self) -> Compiled:
        """Compile the program, unless that has been done."""
        key = ExecutableKey("log densities", (self._target.device,), self._code.key)
        with self._target.precision.scope():
            return self._target.executables.get(key, self.lowered)

    def lowered(self, platform: str | None = None) -> Lowered:
        """Lower the program, for the target's device or for another platform."""
        target = self._target
        batch = jax.ShapeDtypeStruct((ROUND, target.coordinates.size), target.precision.real)
        with target.precision.scope():
            operands = (self._arguments, batch)
            return executables.lower(self._code.log_densities, operands, target.device, platform)
