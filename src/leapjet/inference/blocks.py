"""What a run hands to its consumer: blocks of draws, and reports of its progress."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np

from leapjet.inference.checkpoint import Checkpoint
from leapjet.inference.draws import Draws


class Status(NamedTuple):
    """How far a run has come. The arrays have an entry for each chain."""

    phase: str
    """One of "compiling", "tuning" and "sampling"."""
    total: int
    """The draws that each chain is expected to make, warm-up included."""
    draws: np.ndarray
    divergences: np.ndarray
    step_sizes: np.ndarray
    seconds: Mapping[str, float] = {}
    """The time spent so far in each phase."""
    tuning_steps: int = 0
    tuning_gradients: int = 0


class DrawBlock(NamedTuple):
    """The next draws of all chains. A block may carry progress alone."""

    status: Status
    first_draw: int = 0
    """The number of its first draw within its phase."""
    draws: Draws | None = None
    checkpoint: Checkpoint | None = None
    """The state after its last draw, if the run can be resumed from there."""

    @property
    def tuning(self) -> bool:
        """Whether the block belongs to the warm-up."""
        return self.status.phase != "sampling"

    def split(self, rows: int) -> Iterator[Self]:
        """Cut the block into blocks of at most `rows` draws."""
        length = self.draws.length if self.draws else 0
        last = max(length - 1, 0) // rows * rows
        for start in range(0, last, rows):
            assert self.draws is not None
            part = self.draws.between(start, start + rows)
            first = self.first_draw + start
            # Within a window of the warm-up the step size changes, so no state follows from a draw.
            resumable = None if self.tuning else self.checkpoint
            checkpoint = resumable and resumable.after(part, first + rows)
            yield self._replace(first_draw=first, draws=part, checkpoint=checkpoint)
        rest = self.draws and self.draws.between(last, length)
        yield self._replace(first_draw=self.first_draw + last, draws=rest)
