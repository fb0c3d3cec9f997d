"""Warm-up: when the chains meet, and what they learn from each other's draws.

Chains meet at draw counts, never at wall times, so a seed repeats a run.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from leapjet.inference import agreement, estimation
from leapjet.inference.agreement import Draws
from leapjet.inference.chain import STATISTICS, Record
from leapjet.inference.estimation import Correction

LP, STEP_SIZE, N_STEPS, DIVERGING = map(
    list(STATISTICS).index, ("lp", "step_size", "n_steps", "diverging")
)


@dataclass(frozen=True)
class Schedule:
    """Every default of the warm-up. Lengths are draws of each chain."""

    first_window: int = 10
    short_windows: int = 3
    growth: float = 1.5
    longest_window: int = 200
    window_entries: int = 2**24
    """With very many parameters, windows are cut to hold at most this many numbers."""
    final_share: float = 0.15
    """Of a warm-up of given length, the part in which only the step size adapts."""
    final_window: int = 40
    """The same for a warm-up that ends by itself."""
    trial_window: int = 25
    """Shows whether an earlier fit's metric still serves. If so, it is the whole warm-up."""
    shortest: int = 100
    longest: int = 800
    settled_rhat: float = 1.15
    settled_change: float = 0.15
    """Root mean square change of the log scales between two windows."""
    first_depth: int = 5
    """Long trajectories under a poor metric teach little for their cost. Each window adds one."""
    rough_share: float = 0.02
    """With this share of divergences a posterior is rough; under a correction, with a third."""
    rough_after: int = 30
    rough_power: float = 0.5
    """No one matrix fits a rough posterior. Under a full correction its trajectories turn before
    they reach the narrow parts, so `metric="auto"` applies only this power of it."""
    rough_window: int = 100
    rough_step: float = 0.5
    """Likewise, a step that suits its wide parts is too long for the narrow ones."""


SCHEDULE = Schedule()


class Window(NamedTuple):
    length: int
    depth_limit: int
    final: bool = False


class Estimate(NamedTuple):
    """A metric and a step size for each chain."""

    scales: np.ndarray
    correction: Correction
    pooled: np.ndarray
    """The chains that share a metric. Any other has a diagonal one of its own."""
    step_sizes: np.ndarray

    @classmethod
    def unit(cls, chains: int, size: int) -> "Estimate":
        steps = np.full(chains, 0.5 / max(size, 1) ** 0.25)
        return cls(np.ones((chains, size)), Correction.none(size), np.ones(chains, bool), steps)

    def arrays(self) -> dict[str, np.ndarray]:
        own = {name: getattr(self, name) for name in ("scales", "pooled", "step_sizes")}
        return own | self.correction._asdict()

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Estimate":
        correction = Correction(arrays["directions"], arrays["variances"])
        return cls(arrays["scales"], correction, arrays["pooled"], arrays["step_sizes"])


def windows_of(tune: int, depth_limit: int) -> list[Window]:
    """All windows of a warm-up of given length, which does not depend on its draws."""
    options: dict[str, Any] = {"depth_limit": depth_limit, "largest_rank": 0, "step_cost": None}
    warmup, windows = Warmup(np.ones((1, 0)), tune=tune, **options), []
    while window := warmup.window:
        windows.append(window)
        blank = np.zeros((1, window.length, 0))
        warmup.learn(
            Record(blank, blank, (), np.ones((1, window.length, len(STATISTICS)))), np.ones(1)
        )
    return windows


class Warmup:
    """Gives each window's length, then learns from its draws, until `window` is None."""

    def __init__(
        self,
        gradients: np.ndarray,
        *,
        tune: int | None,
        depth_limit: int,
        largest_rank: int,
        step_cost: float | None,
        cautious: bool = False,
        earlier: Estimate | None = None,
        schedule: Schedule = SCHEDULE,
    ) -> None:
        """`gradients` are those at the starts. Without `step_cost`, no direction is too dear."""
        chains, size = gradients.shape
        self._tune, self._depth_limit, self._schedule = tune, depth_limit, schedule
        self._largest_rank, self._step_cost = largest_rank, step_cost
        room = max(schedule.window_entries // max(chains * size, 1), 2 * schedule.first_window)
        self._longest_window = min(schedule.longest_window, room)
        self._previous: Draws | None = None
        self._inherited = earlier is not None
        self._cautious, self._rough = cautious, False
        self.moves: dict[int, int] = {}
        """Chains that are to go on from where another is, since the latest window."""
        self._windows = self.draws = self.gradients = self._divergences = 0
        if earlier is None:
            with np.errstate(divide="ignore"):
                scale = np.median(np.abs(gradients), axis=0) ** -0.5
            scales = np.tile(np.where(np.isfinite(scale), scale, 1.0), (chains, 1))
            self.estimate = Estimate.unit(chains, size)._replace(scales=scales)
        else:
            rows = np.arange(chains) % len(earlier.scales)
            correction = Correction(*(part[:largest_rank] for part in earlier.correction))
            self.estimate = Estimate(
                earlier.scales[rows], correction, earlier.pooled[rows], earlier.step_sizes[rows]
            )
        self.window = self._next_window(settled=False)

    def arrays(self) -> dict[str, np.ndarray]:
        """The state between two windows."""
        counts = [self.draws, self.gradients, self._windows, self._divergences]
        previous = self._previous._asdict() if self._previous else {}
        return {
            **self.estimate.arrays(),
            "counts": np.array(counts, np.int64),
            "flags": np.array([self._inherited, self._rough]),
            "window": np.array(self.window or (), np.int64),
            **{f"previous_{name}": values for name, values in previous.items()},
        }

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.estimate = Estimate.from_arrays(arrays)
        self.draws, self.gradients, self._windows, self._divergences = arrays["counts"].tolist()
        self._inherited, self._rough = arrays["flags"].tolist()
        self.window = Window(*arrays["window"].tolist()) if arrays["window"].size else None
        if "previous_lp" in arrays:
            self._previous = Draws(*(arrays[f"previous_{name}"] for name in Draws._fields))

    @property
    def expected_draws(self) -> int:
        """The whole length, as far as it can be told yet."""
        if self._tune is not None or self.window is None:
            return self.draws if self._tune is None else self._tune
        end = self.draws + self.window.length
        if self.window.final or self._inherited:
            return end
        return max(end, self._schedule.shortest) + self._final_length

    @property
    def _final_length(self) -> int:
        return self._schedule.rough_window if self._rough else self._schedule.final_window

    def learn(self, record: Record, step_sizes: np.ndarray) -> None:
        """Take the window's draws, as (chain, draw, ...), and the step sizes that it ended on."""
        assert self.window is not None
        parts = (record.position, record.gradient, record.statistics[..., LP])
        draws, final = Draws(*(np.asarray(part, float) for part in parts)), self.window.final
        self.draws += draws.lp.shape[1]
        self.gradients += int(record.statistics[..., N_STEPS].sum())
        self._windows += 1
        self.moves = {}
        if self._turns_out_rough(record.statistics[..., DIVERGING], draws.lp):
            self._rough = True
            # The metric is to change, so the step size must settle again.
            final = final and self._tune is not None
            self._inherited = False
        if self._inherited and not final:
            self._inherited = agreement.still_serves(draws, *self.estimate[:3])
            final = self._inherited and self._tune is None
        if final:
            used = np.column_stack([record.statistics[..., STEP_SIZE], step_sizes])
            self.estimate = self.estimate._replace(step_sizes=self._final_step_sizes(used))
            self._previous = None
            more = self._tune is not None and self.draws < self._tune
            self.window = self._final_window(self._tune - self.draws) if more else None
            return
        before, settled = self.estimate.scales, False
        self.estimate = self.estimate._replace(step_sizes=step_sizes)
        if not self._inherited:
            recent = agreement.with_previous(draws, self._previous)
            self._previous = draws
            self._estimate(recent)
            if self.draws >= self._schedule.shortest and not record.latent:
                self._abandon_minor_modes(recent)
            settled = not self.moves and self._has_settled(recent, before)
        self.window = self._next_window(settled)

    def _turns_out_rough(self, diverging: np.ndarray, lp: np.ndarray) -> bool:
        """Count the window's divergences.

        Any posterior has some in the first windows, and under a metric from chains that were
        still on their way to it. So the verdict waits for a later window that has them too.
        """
        schedule, (_, length) = self._schedule, diverging.shape
        if self._rough or self.draws - length < schedule.rough_after:
            return False
        latest, previous = int(diverging[self.estimate.pooled].sum()), self._previous
        self._divergences += latest
        if latest < 2 or (
            previous and not agreement.had_arrived(previous.lp, lp[:, length // 2 :])
        ):
            return False
        corrected = len(self.estimate.correction.variances) > 0
        share = schedule.rough_share / (3 if corrected else 1)
        watched = len(diverging) * (self.draws - schedule.rough_after)
        return self._divergences >= max(share * watched, 4 if corrected else 6)

    def _abandon_minor_modes(self, draws: Draws) -> None:
        scales, correction, pooled, step_sizes = self.estimate
        lost = np.flatnonzero(agreement.negligible(draws.lp, scales, pooled))
        self.moves = dict(zip(lost.tolist(), np.flatnonzero(pooled).tolist(), strict=False))
        if self.moves:
            rows = [self.moves.get(chain, chain) for chain in range(len(scales))]
            self.estimate = Estimate(scales[rows], correction, pooled[rows], step_sizes[rows])
            self._previous = None

    def _final_window(self, length: int) -> Window | None:
        length = length if length < 2 * self._longest_window else self._longest_window
        return Window(length, self._depth_limit, True) if length else None

    def _next_window(self, settled: bool) -> Window | None:
        schedule = self._schedule
        growths = min(max(self._windows + 1 - schedule.short_windows, 0), 100)
        length = min(round(schedule.first_window * schedule.growth**growths), self._longest_window)
        depth = min(schedule.first_depth + self._windows, self._depth_limit)
        if self._inherited:
            length, depth = max(length, schedule.trial_window), self._depth_limit
        if self._tune is None:
            if self.draws >= (schedule.shortest if settled else schedule.longest):
                return self._final_window(self._final_length)
            return Window(length, depth)
        final = max(math.ceil(schedule.final_share * self._tune), schedule.first_window)
        room = self._tune - final - self.draws
        if room < schedule.first_window:
            return self._final_window(self._tune - self.draws)
        return Window(room if room < 2 * length else length, depth)

    def _estimate(self, draws: Draws) -> None:
        x, g = estimation.centred(draws.position), estimation.centred(draws.gradient)
        size = x.shape[-1]
        if size == 0:
            return
        scales = estimation.diagonal(x, g, self.estimate.scales)
        pooled, correction = agreement.alike(draws, scales), Correction.none(size)
        if pooled.any():
            x, g = (rows[pooled].reshape(-1, size) for rows in (x, g))
            scale = estimation.diagonal(x, g, np.median(scales[pooled], axis=0))
            scales = np.where(pooled[:, None], scale, scales)
            correction = estimation.low_rank(x / scale, g * scale, self._largest_rank)
            if self._rough and self._cautious:
                tempered = correction.variances**self._schedule.rough_power
                correction = correction._replace(variances=tempered)
            if self._step_cost is not None:
                correction = estimation.worthwhile(correction, self._step_cost, size)
        self.estimate = self.estimate._replace(scales=scales, correction=correction, pooled=pooled)

    def _has_settled(self, draws: Draws, before: np.ndarray) -> bool:
        scales = self.estimate.scales
        change = np.sqrt(np.mean(np.log(scales / before) ** 2)) if before.size else 0
        return bool(
            self.estimate.pooled.all()
            and change < self._schedule.settled_change
            and agreement.largest_rhat(draws) < self._schedule.settled_rhat
        )

    def _final_step_sizes(self, used: np.ndarray) -> np.ndarray:
        """The mean over the window's later part, shared by the chains that roughly agree."""
        logs = np.log(used[:, used.shape[1] // 4 :]).mean(axis=1)
        agreeing = self.estimate.pooled & (np.abs(logs - np.median(logs)) < np.log(2))
        if agreeing.any():
            logs[agreeing] = logs[agreeing].mean()
        return np.exp(logs) * (self._schedule.rough_step if self._rough else 1)
