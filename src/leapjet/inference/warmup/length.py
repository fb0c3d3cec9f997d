"""Trajectory length: every other one is halved where the draws of NUTS would be antithetic.

On a posterior that the mass matrix has made round, NUTS goes on until it turns, and so picks a
point about half a period away. Such antithetic draws tell the mean very well. But each is as far
from the centre as the last, so they tell the spread and the tails poorly, and R-hat rises. Half as
long a trajectory ends a quarter of a period away, where the distance is new.
"""

import numpy as np

from leapjet.inference.draws import Draws
from leapjet.options.warmup import SHORTENING


def short_depth(draws: Draws) -> int:
    """Choose the depth limit of every other draw from a final window, or give 0 for none."""
    stats, position = draws.stats, np.asarray(draws.position, float)
    depth = int(np.median(stats.tree_depth)) - 1
    is_plain = position.size and not (draws.discrete or stats.diverging.any())
    if not is_plain or depth < SHORTENING.least_depth or stats.lp.size < SHORTENING.fewest_draws:
        return 0
    centred = position - position.mean(axis=(0, 1))
    products = (centred[:, 1:] * centred[:, :-1]).mean(axis=(0, 1))
    correlations = products / (centred**2).mean(axis=(0, 1))
    is_antithetic = correlations.mean() < SHORTENING.mean_correlation
    return depth if is_antithetic and correlations.max() < SHORTENING.largest_correlation else 0
