"""A search for a mode by BFGS (Nocedal and Wright 2006, chapter 6), one evaluation at a time.

The caller evaluates each proposal. Several searches can so share the sampler's own program, where
SciPy's optimisers would need another one compiled.
"""

from typing import NamedTuple, Self

import numpy as np

# The constants of Wolfe's conditions: the least rise, and the most slope that may be left.
RISE = 1e-4
FLATTENING = 0.9
LENGTHENING = 4
# A search has arrived when the density is expected to rise by less than this,
TOLERANCE = 1e-4
# and is lost when a step has been cut to this share of its length.
SHORTEST = 1e-12


class Search(NamedTuple):
    """The highest point so far, and what is known of the curvature."""

    position: np.ndarray
    logp: float
    gradient: np.ndarray
    covariance: np.ndarray | None = None
    """The estimate of minus the inverse Hessian, or None before the first step has given one."""
    length: float = 1.0
    """The next step's share of Newton's step."""

    @property
    def step(self) -> np.ndarray:
        """Newton's step. Without a curvature, it moves no coordinate by more than 1."""
        if self.covariance is None:
            return self.gradient / max(np.abs(self.gradient).max(), 1)
        return self.covariance @ self.gradient

    @property
    def proposal(self) -> np.ndarray:
        """The position to evaluate next."""
        return self.position + self.length * self.step

    @property
    def has_arrived(self) -> bool:
        """Whether the position is a mode, as far as the estimate of the curvature tells."""
        return self.covariance is not None and bool(self.gradient @ self.step < 2 * TOLERANCE)

    @property
    def is_lost(self) -> bool:
        """Whether no step along the present direction leads higher."""
        return self.length < SHORTEST

    def restarted(self, covariance: np.ndarray) -> Self:
        """Go on from the same point with another estimate of the curvature."""
        return self._replace(covariance=covariance, length=1.0)

    @np.errstate(all="ignore")
    def observe(self, logp: float, gradient: np.ndarray) -> Self:
        """Go to the proposal if it is high enough, and otherwise shorten the step."""
        step = self.length * self.step
        promised, rise = self.gradient @ step, logp - self.logp
        if not (np.isfinite(logp) and np.isfinite(gradient).all()):
            return self._replace(length=self.length / 10)
        if not rise > RISE * promised:
            # The top of the parabola through both values with the first slope.
            top = np.nan_to_num(promised / (2 * (promised - rise)))
            return self._replace(length=self.length * float(np.clip(top, 0.1, 0.5)))
        is_short = gradient @ step > FLATTENING * promised
        return self._replace(
            position=self.position + step,
            logp=logp,
            gradient=gradient,
            covariance=self._updated(step, self.gradient - gradient),
            length=self.length * LENGTHENING if is_short else 1.0,
        )

    def _updated(self, step: np.ndarray, fall: np.ndarray) -> np.ndarray | None:
        """Change the estimate least, so that it maps the gradient's `fall` to the `step`."""
        curvature = step @ fall
        if not curvature > 0:
            return self.covariance
        identity = np.eye(len(step))
        old = identity * curvature / (fall @ fall) if self.covariance is None else self.covariance
        image = old @ fall
        # BFGS is slow to widen an estimate that is too narrow, as one from a steep start is.
        # Scaling it up first cures that (Oren and Luenberger 1974; Al-Baali 1998).
        widening = float(np.clip(curvature / (fall @ image), 1, 100))
        old, image = old * widening, image * widening
        cross = np.outer(step, image)
        along = (1 + fall @ image / curvature) * np.outer(step, step)
        new = old + (along - cross - cross.T) / curvature
        return new if np.isfinite(new).all() else None
