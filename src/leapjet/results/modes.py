"""Multimodality: tell chains that sit in separate modes from chains that are only slow."""

import numpy as np

from leapjet.options.diagnostics import MODES
from leapjet.results.diagnostics import rhat_and_ess

"""The ESS that is enough where valleys part the modes. A random walk of any length has about 2."""
"""The most that a valley's height may be, as a share of the peaks on either side."""
"""The least distance between modes, in standard deviations. A flat density's halves have 3.5."""


def in_separate_modes(draws: np.ndarray, rhat: float, continuous: bool) -> bool:
    """Tell whether an entry's chains disagree although each has explored the place where it is."""
    if rhat > MODES.separate_rhat and _each_mixes(draws, MODES.mixed_ess, MODES.separate_rhat):
        return True
    if not (continuous and np.isfinite(draws).all()):
        return False
    # A chain may change its mode a few times, so each draw is measured from its own mode's centre.
    _, modes = np.unique(np.searchsorted(_valleys(draws), draws), return_inverse=True)
    centres = np.bincount(modes.ravel(), draws.ravel()) / np.bincount(modes.ravel())
    local = draws - centres[modes]
    apart = len(centres) > 1 and np.diff(centres).min() > MODES.apart * local.std()
    return apart and _each_mixes(local, MODES.moving_ess, np.inf)


def _valleys(draws: np.ndarray) -> np.ndarray:
    """Return the middle of each stretch of values that parts two peaks of the histogram."""
    edges = np.linspace(np.quantile(draws, 0.01), np.quantile(draws, 0.99), MODES.bins + 1)
    counts = np.diff(np.searchsorted(np.sort(draws, axis=None), edges))
    peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    # The few draws of a tail make no peak.
    low = (counts < MODES.valley * peaks) & (peaks > max(draws.size / 100, MODES.fewest_in_peak))
    return edges[np.flatnonzero(np.diff(low, prepend=False))].reshape(-1, 2).mean(axis=1)


def _each_mixes(draws: np.ndarray, least_ess: float, largest_rhat: float) -> bool:
    rhat, ess = rhat_and_ess(draws[:, None])
    moves = bool(np.ptp(draws, axis=1).all())
    return moves and rhat.max() < largest_rhat and ess.min() >= least_ess
