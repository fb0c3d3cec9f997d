"""Whether chains, and windows of the warm-up, are sampling the same region."""

from typing import NamedTuple

import numpy as np

from leapjet.inference import estimation
from leapjet.inference.estimation import Correction

# An inherited metric serves while, under it, the scales are this near 1: typically, and at worst.
TYPICAL_MISFIT = np.log(1.4)
WORST_MISFIT = np.log(3.0)

# In log mass: one part in a thousand. Each coordinate adds a margin for its scale's error.
NEGLIGIBLE = 7


class Draws(NamedTuple):
    """(chain, draw, ...)"""

    position: np.ndarray
    gradient: np.ndarray
    lp: np.ndarray


def _lp_tolerance(lp: np.ndarray) -> float:
    """How far apart two log densities in the same region of the posterior may plausibly lie."""
    return float(5 + 5 * np.median(lp.std(axis=1)))


def had_arrived(earlier: np.ndarray, later: np.ndarray) -> bool:
    shift = np.abs(earlier - later.mean(axis=1, keepdims=True)).max(axis=1)
    return bool(np.median(shift) <= _lp_tolerance(later))


def with_previous(draws: Draws, previous: Draws | None) -> Draws:
    """The window, and the one before it if the chains had arrived by then."""
    if previous is None or not had_arrived(previous.lp, draws.lp):
        return draws
    return Draws(*(np.concatenate(pair, axis=1) for pair in zip(previous, draws, strict=True)))


def alike(draws: Draws, scales: np.ndarray) -> np.ndarray:
    """The chains that move, at the typical log density and with the typical scales."""
    level = draws.lp.mean(axis=1)
    moving = (draws.position[:, 1:] != draws.position[:, :-1]).any(axis=-1).sum(axis=1) >= 2
    if not moving.any():
        return moving
    typical = np.sort(level[moving])[moving.sum() // 2]
    near = moving & (np.abs(level - typical) <= _lp_tolerance(draws.lp[moving]))
    logs = np.log(scales)
    return near & (np.sqrt(np.mean((logs - np.median(logs[near], axis=0)) ** 2, axis=1)) < 1)


def negligible(lp: np.ndarray, scales: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """The chains, outside a pooled majority, whose region holds next to none of the posterior.

    A region's log mass is its mean log density plus its entropy, for which the scales stand in.
    """
    if 2 * pooled.sum() <= len(pooled):
        return np.zeros_like(pooled)
    level = lp.mean(axis=1)
    mass = level + np.log(scales).sum(axis=1)
    margin = NEGLIGIBLE + 0.25 * scales.shape[1]
    return (
        ~pooled & (level < level[pooled].min() - NEGLIGIBLE) & (mass < mass[pooled].min() - margin)
    )


def largest_rhat(draws: Draws) -> float:
    """Split R-hat, over the coordinates and the log density."""
    watched = np.concatenate([draws.position, draws.lp[..., None]], axis=-1)
    half = watched.shape[1] // 2
    halves = np.concatenate([watched[:, :half], watched[:, -half:]])
    within = halves.var(axis=1, ddof=1).mean(axis=0)
    between = halves.mean(axis=1).var(axis=0, ddof=1)
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.nan_to_num(between / within).max() + (half - 1) / half))


def still_serves(
    draws: Draws, scales: np.ndarray, correction: Correction, pooled: np.ndarray
) -> bool:
    """Whether the chains have arrived, and the metric that they ran under whitens their draws."""
    half = draws.lp.shape[1] // 2
    if not had_arrived(draws.lp[:, half // 2 : half], draws.lp[:, half:]):
        return False
    if scales.size == 0:
        return True
    if not alike(draws, scales).all():
        return False

    def whitened(rows: np.ndarray, power: float) -> np.ndarray:
        rows = estimation.centred(rows[:, half // 2 :]) * scales[:, None] ** power
        along = rows @ correction.directions.T * (correction.variances ** (power / 2) - 1)
        return np.concatenate(rows + pooled[:, None, None] * along @ correction.directions)

    x, g = whitened(draws.position, -1), whitened(draws.gradient, 1)
    misfit = np.abs(np.log(estimation.diagonal(x, g, np.full(x.shape[1], np.inf))))
    return bool(np.sqrt(np.mean(misfit**2)) < TYPICAL_MISFIT and misfit.max() < WORST_MISFIT)
