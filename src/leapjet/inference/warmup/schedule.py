"""The lengths of the warm-up's windows, at the end of which chains meet and adapt.

Chains meet at draw counts, never at wall times, so a seed repeats a run. Lengths are draws of each
chain.
"""

import math
from typing import NamedTuple

from leapjet.options.warmup import SCHEDULE


class Window(NamedTuple):
    """Some draws of every chain under one mass matrix."""

    length: int
    depth_limit: int
    final: bool = False


class Progress(NamedTuple):
    """How far a warm-up has come."""

    draws: int = 0
    windows: int = 0
    inherited: bool = False
    """Whether the mass matrix is still that of an earlier fit."""
    rough: bool = False
    """Whether so many draws have diverged that no one mass matrix fits the posterior."""


class Schedule(NamedTuple):
    """A pure function from the progress of a warm-up to its next window."""

    tune: int | None
    """The length of the warm-up, or None if it ends when the mass matrix has settled."""
    depth_limit: int
    entries: int = 0
    """The number of chains times the number of coordinates."""

    def next_window(self, progress: Progress, settled: bool = False) -> Window | None:
        """Return the window that follows one in which the mass matrix adapted."""
        growths = min(max(progress.windows + 1 - SCHEDULE.short_windows, 0), 100)
        length = min(round(SCHEDULE.first_window * SCHEDULE.growth**growths), self._longest_window)
        depth = min(SCHEDULE.first_depth + progress.windows, self.depth_limit)
        if progress.inherited:
            length, depth = max(length, SCHEDULE.trial_window), self.depth_limit
        if self.tune is None:
            if progress.draws >= (SCHEDULE.shortest if settled else SCHEDULE.longest):
                return self._final_window(_final_length(progress))
            return Window(length, depth)
        final = max(math.ceil(SCHEDULE.final_share * self.tune), SCHEDULE.first_window)
        room = self.tune - final - progress.draws
        if room < SCHEDULE.first_window:
            return self.remainder(progress)
        return Window(room if room < 2 * length else length, depth)

    def remainder(self, progress: Progress) -> Window | None:
        """Return the next final window, if the warm-up has a given length and is not over."""
        return None if self.tune is None else self._final_window(self.tune - progress.draws)

    def expected_length(self, progress: Progress, window: Window) -> int:
        """Return the length of the whole warm-up, as far as it can be told before `window`."""
        if self.tune is not None:
            return self.tune
        end = progress.draws + window.length
        if window.final or progress.inherited:
            return end
        return max(end, SCHEDULE.shortest) + _final_length(progress)

    def windows(self) -> list[Window]:
        """List all windows of a warm-up of given length, which do not depend on its draws."""
        found: list[Window] = []
        progress = Progress()
        window = self.next_window(progress)
        while window:
            found.append(window)
            progress = Progress(progress.draws + window.length, progress.windows + 1)
            window = self.remainder(progress) if window.final else self.next_window(progress)
        return found

    @property
    def _longest_window(self) -> int:
        room = max(SCHEDULE.window_entries // max(self.entries, 1), 2 * SCHEDULE.first_window)
        return min(SCHEDULE.longest_window, room)

    def _final_window(self, length: int) -> Window | None:
        if length >= 2 * self._longest_window:
            length = self._longest_window
        return Window(length, self.depth_limit, True) if length else None


def _final_length(progress: Progress) -> int:
    return SCHEDULE.rough_final_window if progress.rough else SCHEDULE.final_window
