"""A climb out of a region so remote that NUTS could not leave it.

A start can be finite and still useless. For lifetimes in days under a scale of one day, the log
density is -1e30, whose rounding error alone makes every step diverge. The climb uses only the signs
of the gradient (Rprop, Riedmiller and Braun 1993), so no steepness troubles it.
"""

from typing import NamedTuple, Self

import numpy as np

# A chain climbs if its log density is below the first, for its number of bits, and stops at the
# second. The mode is not the aim: in a hierarchy it lies where no draw goes.
REMOTE = {64: -1e13, 32: -1e9}
NEAR = -1e4
MOST_STEPS = 200
FIRST_STEP = 0.1
GROWTH = 1.3


class Ascent(NamedTuple):
    """The highest point so far, and the length of the next step along each coordinate."""

    position: np.ndarray
    logp: float
    direction: np.ndarray
    steps: np.ndarray

    @classmethod
    def at(cls, position: np.ndarray, logp: float, gradient: np.ndarray) -> Self:
        """Begin at a point whose density and gradient are finite."""
        return cls(position, logp, np.sign(gradient), np.full_like(position, FIRST_STEP))

    @property
    def proposal(self) -> np.ndarray:
        """The position to evaluate next."""
        return self.position + self.steps * self.direction

    def observe(self, logp: float, gradient: np.ndarray) -> Self:
        """Go to the proposal if it is higher. Steps grow along coordinates that keep their sign."""
        if not (self.logp < logp < np.inf and np.isfinite(gradient).all()):
            return self._replace(steps=self.steps / 2)
        direction = np.sign(gradient)
        steps = np.where(direction == self.direction, self.steps * GROWTH, self.steps / 2)
        return self._replace(position=self.proposal, logp=logp, direction=direction, steps=steps)
