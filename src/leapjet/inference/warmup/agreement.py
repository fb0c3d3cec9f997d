"""Convergence tests of the warm-up: whether chains, and windows, sample the same region."""

import numpy as np

from leapjet.inference.warmup import mass_matrix
from leapjet.inference.warmup.mass_matrix import LowRankUpdate, WindowDraws
from leapjet.inference.warmup.parameters import AdaptedParameters
from leapjet.options.warmup import SCHEDULE


def had_arrived(earlier: np.ndarray, later: np.ndarray) -> bool:
    """Tell whether most chains' `earlier` log densities were already at the level of the later."""
    shift = np.abs(earlier - later.mean(axis=1, keepdims=True)).max(axis=1)
    return bool(np.median(shift) <= mass_matrix.lp_tolerance(np.median(later.std(axis=1))))


def with_previous(draws: WindowDraws, previous: WindowDraws | None) -> WindowDraws:
    """Join a window to the one before it, if the chains had arrived by then."""
    if previous is None or not had_arrived(previous.lp, draws.lp):
        return draws
    return WindowDraws(*(np.concatenate(two, axis=1) for two in zip(previous, draws, strict=True)))


def has_settled(draws: WindowDraws, before: AdaptedParameters, after: AdaptedParameters) -> bool:
    """Tell whether all chains agree, and the latest window has hardly changed their scales."""
    logs = np.log(after.scales / before.scales)
    change = np.sqrt(np.mean(logs**2)) if logs.size else 0
    return bool(
        after.pooled.all()
        and change < SCHEDULE.settled_change
        and _largest_rhat(draws) < SCHEDULE.settled_rhat
    )


def still_serves(draws: WindowDraws, parameters: AdaptedParameters) -> bool:
    """Tell whether the chains have arrived, and the matrix that they ran under whitens them."""
    length = draws.lp.shape[1]
    half = length // 2
    if not had_arrived(draws.lp[:, half // 2 : half], draws.lp[:, half:]):
        return False
    if parameters.scales.size == 0:
        return True
    if not mass_matrix.alike(draws, length, parameters.scales, np).all():
        return False
    later = WindowDraws(*(rows[:, half // 2 :] for rows in draws))
    x, g = _whitened(later, parameters.scales, parameters.low_rank, parameters.pooled)
    x, g = np.concatenate(x), np.concatenate(g)
    misfit = np.abs(np.log(mass_matrix.diagonal(x, g, len(x), np.inf, np)))
    return bool(
        np.sqrt(np.mean(misfit**2)) < SCHEDULE.typical_misfit
        and misfit.max() < SCHEDULE.worst_misfit
    )


def negligible(draws: WindowDraws, parameters: AdaptedParameters) -> np.ndarray:
    """Find the chains, outside a pooled half or more, whose region holds next to none of the mass.

    A region's log mass is its mean log density plus its entropy. But for a shared constant, the
    entropy is at most the sum of the logs of the positions' standard deviations, and at least
    minus that sum for the gradients (Stam 1959; Hadamard's inequality). Both bounds hold for any
    shape and any correlation. A chain's upper bound must fall short of the pool's lower one.
    """
    scales, low_rank, pooled, *_ = parameters
    if pooled.all() or pooled.sum() < max(len(pooled) / 2, 2):
        return np.zeros_like(pooled)
    # The bounds hold in any linear coordinates, and the pool's own make its bound tight.
    shared = scales[pooled][:1]
    x, g = _whitened(draws, shared, low_rank, np.ones_like(pooled))
    # A chain that hardly moves shows too little of its region, so its own scales count as well.
    widths = np.maximum(x.std(axis=1), scales / shared)
    level = draws.lp.mean(axis=1)
    most = level + np.log(widths).sum(axis=1)
    # Where a gradient is constant the region has an edge, of which the bound knows nothing.
    least = level - np.log(np.maximum(g.std(axis=1), 1)).sum(axis=1)
    margin = SCHEDULE.negligible + SCHEDULE.margin_for_each_coordinate * scales.shape[1]
    is_lower = level < level[pooled].min() - SCHEDULE.negligible
    return ~pooled & is_lower & (most < least[pooled].min() - margin)


def _whitened(
    draws: WindowDraws, scales: np.ndarray, update: LowRankUpdate, updated: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Centre the positions and gradients, and express them in the mass matrix's coordinates."""

    def transformed(rows: np.ndarray, power: int) -> np.ndarray:
        rows = mass_matrix.centred(rows, rows.shape[1], np) * scales[:, None] ** power
        along = rows @ update.directions.T * (update.variances ** (power / 2) - 1)
        return rows + updated[:, None, None] * along @ update.directions

    return transformed(draws.position, -1), transformed(draws.gradient, 1)


def _largest_rhat(draws: WindowDraws) -> float:
    """Compute the largest split R-hat over the coordinates and the log density."""
    watched = np.concatenate([draws.position, draws.lp[..., None]], axis=-1)
    half = watched.shape[1] // 2
    halves = np.concatenate([watched[:, :half], watched[:, -half:]])
    within = halves.var(axis=1, ddof=1).mean(axis=0)
    between = halves.mean(axis=1).var(axis=0, ddof=1)
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.nan_to_num(between / within).max() + (half - 1) / half))
