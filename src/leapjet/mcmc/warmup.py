"""Warm-up: when the chains meet, and what they learn from each other's draws.

Chains meet at draw counts, never at wall times, so a seed repeats a run.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leapjet.mcmc import estimation
from leapjet.mcmc.chain import STATISTICS, Record
from leapjet.mcmc.estimation import Correction

LP, STEP_SIZE = list(STATISTICS).index("lp"), list(STATISTICS).index("step_size")


@dataclass(frozen=True)
class Schedule:
    """Every default of the warm-up. Lengths are draws of each chain."""

    first_window: int = 10
    short_windows: int = 3
    growth: float = 1.5
    longest_window: int = 200
    final_share: float = 0.15
    """Of a warm-up of given length, the part in which only the step size adapts."""
    final_window: int = 40
    """The same for a warm-up that ends by itself."""
    shortest: int = 100
    longest: int = 800
    settled_rhat: float = 1.15
    settled_change: float = 0.15
    """Root mean square change of the log scales between two windows."""
    first_depth: int = 5
    """Long trajectories under a poor metric teach little for their cost. Each window adds one."""


class Window(NamedTuple):
    length: int
    depth_limit: int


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
        schedule: Schedule = Schedule(),
    ) -> None:
        """`gradients` are those at the starts. Without `step_cost`, no direction is too dear."""
        chains, size = gradients.shape
        self._tune, self._depth_limit, self._schedule = tune, depth_limit, schedule
        self._largest_rank, self._step_cost = largest_rank, step_cost
        self._windows, self._previous, self._final = 0, None, False
        self.draws = 0
        with np.errstate(divide="ignore"):
            scale = np.median(np.abs(gradients), axis=0) ** -0.5
        self.scales = np.tile(np.where(np.isfinite(scale), scale, 1.0), (chains, 1))
        self.correction = Correction(np.zeros((0, size)), np.zeros(0))
        self.pooled = np.ones(chains, bool)
        """The chains that share a metric. Any other has a diagonal one of its own."""
        self.step_sizes = np.full(chains, 0.5 / max(size, 1) ** 0.25)
        self.window = self._next_window(settled=False)

    @property
    def expected_draws(self) -> int:
        """The whole length, as far as it can be told yet."""
        if self._tune is not None or self.window is None:
            return self.draws if self._tune is None else self._tune
        end = self.draws + self.window.length
        return (
            end if self._final else max(end, self._schedule.shortest) + self._schedule.final_window
        )

    def learn(self, record: Record, step_sizes: np.ndarray) -> None:
        """Take the window's draws, as (chain, draw, ...), and the step sizes that it ended on."""
        self.draws += record.position.shape[1]
        self._windows += 1
        if self._final:
            used = np.column_stack([record.statistics[..., STEP_SIZE], step_sizes])
            self.step_sizes, self.window = self._final_step_sizes(used), None
            return
        before = self.scales
        recent = self._with_previous(record)
        self._estimate(recent)
        self.step_sizes = step_sizes
        self.window = self._next_window(self._has_settled(recent, before))

    def _next_window(self, settled: bool) -> Window | None:
        schedule = self._schedule
        grown = schedule.growth ** max(self._windows + 1 - schedule.short_windows, 0)
        length = min(round(schedule.first_window * grown), schedule.longest_window)
        if self._tune is None:
            final = schedule.final_window
            self._final = (
                settled and self.draws >= schedule.shortest
            ) or self.draws >= schedule.longest
        else:
            final = max(math.ceil(schedule.final_share * self._tune), schedule.first_window)
            room = self._tune - final - self.draws
            self._final = room < schedule.first_window
            final = self._tune - self.draws
            length = room if room < 2 * length else length
        if self._final:
            return Window(final, self._depth_limit) if final else None
        return Window(length, min(schedule.first_depth + self._windows, self._depth_limit))

    def _with_previous(self, record: Record) -> Record:
        """The window, and the one before it if the chains had arrived by then."""
        previous, self._previous = self._previous, record
        if previous is None:
            return record
        lp = record.statistics[..., LP]
        shift = np.abs(previous.statistics[..., LP] - lp.mean(axis=1, keepdims=True)).max(axis=1)
        if np.median(shift) > _lp_tolerance(lp):
            return record
        position, gradient, statistics = (
            np.concatenate([getattr(previous, part), getattr(record, part)], axis=1)
            for part in ("position", "gradient", "statistics")
        )
        return Record(position, gradient, (), statistics)

    def _estimate(self, record: Record) -> None:
        x = estimation.centred(np.asarray(record.position, float))
        g = estimation.centred(np.asarray(record.gradient, float))
        size = x.shape[-1]
        if size == 0:
            return
        own = estimation.diagonal(x, g, self.scales)
        self.pooled = _alike(record, own)
        self.correction = Correction(np.zeros((0, size)), np.zeros(0))
        if not self.pooled.any():
            self.scales = own
            return
        x, g = (rows[self.pooled].reshape(-1, size) for rows in (x, g))
        scale = estimation.diagonal(x, g, np.median(own[self.pooled], axis=0))
        self.scales = np.where(self.pooled[:, None], scale, own)
        self.correction = estimation.low_rank(x / scale, g * scale, self._largest_rank)
        if self._step_cost is not None:
            self.correction = estimation.worthwhile(self.correction, self._step_cost, size)

    def _has_settled(self, record: Record, before: np.ndarray) -> bool:
        watched = np.concatenate([record.position, record.statistics[..., [LP]]], axis=-1)
        change = np.sqrt(np.mean(np.log(self.scales / before) ** 2)) if before.size else 0
        self.debug = (round(change, 3), round(_split_rhat(watched).max(), 3))
        return bool(
            self.pooled.all()
            and change < self._schedule.settled_change
            and _split_rhat(watched).max() < self._schedule.settled_rhat
        )

    def _final_step_sizes(self, used: np.ndarray) -> np.ndarray:
        """The mean over the window's later part, shared by the chains that roughly agree."""
        logs = np.log(used[:, used.shape[1] // 4 :]).mean(axis=1)
        agreeing = self.pooled & (np.abs(logs - np.median(logs)) < np.log(2))
        if agreeing.any():
            logs[agreeing] = logs[agreeing].mean()
        return np.exp(logs)


def _lp_tolerance(lp: np.ndarray) -> float:
    """How far apart two log densities in the same region of the posterior may plausibly lie."""
    return float(5 + 5 * np.median(lp.std(axis=1)))


def _alike(record: Record, scales: np.ndarray) -> np.ndarray:
    """The chains that move, at the typical log density and with the typical scales."""
    lp = record.statistics[..., LP]
    level = lp.mean(axis=1)
    moving = (record.position[:, 1:] != record.position[:, :-1]).any(axis=-1).sum(axis=1) >= 2
    if not moving.any():
        return moving
    typical = np.sort(level[moving])[moving.sum() // 2]
    near = moving & (np.abs(level - typical) <= _lp_tolerance(lp[moving]))
    logs = np.log(scales)
    return near & (np.sqrt(np.mean((logs - np.median(logs[near], axis=0)) ** 2, axis=1)) < 1)


def _split_rhat(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[1] // 2
    halves = np.concatenate([draws[:, :half], draws[:, -half:]])
    within = halves.var(axis=1, ddof=1).mean(axis=0)
    between = halves.mean(axis=1).var(axis=0, ddof=1)
    with np.errstate(all="ignore"):
        return np.sqrt(np.nan_to_num(between / within) + (half - 1) / half)
