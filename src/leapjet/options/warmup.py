"""The options of the warm-up and of the trajectories of NUTS."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ScheduleOptions:
    """The lengths of the warm-up's windows, and the tests that end it."""

    # A few windows have the first length, and each later one grows, up to the longest.
    first_window: int = 10
    short_windows: int = 3
    growth: float = 1.5
    longest_window: int = 200
    # With very many parameters, windows are cut to hold at most this many numbers.
    window_entries: int = 2**24
    # Long trajectories under a poor mass matrix teach little for their cost. Each window adds one.
    first_depth: int = 5
    # In the final window only the step size adapts. It is this share of a warm-up of given length,
    final_share: float = 0.15
    # and otherwise this long, or longer on a rough posterior.
    final_window: int = 40
    rough_final_window: int = 100
    # This shows whether an earlier fit's mass matrix still serves. If so, it is the whole warm-up.
    trial_window: int = 25
    # The limits of a warm-up that ends by itself, without its final window.
    shortest: int = 100
    longest: int = 800

    # The mass matrix has settled below this split R-hat, and this root mean square change of the
    # log scales between two windows.
    settled_rhat: float = 1.15
    settled_change: float = 0.15
    # An inherited matrix serves while, under it, the scales are this near 1: typically, and at
    # worst.
    typical_misfit: float = math.log(1.4)
    worst_misfit: float = math.log(3.0)
    # In log mass: one part in a thousand, and a margin for the error of each coordinate's estimate.
    negligible: int = 7
    margin_for_each_coordinate: float = 0.25

    # A posterior is rough if this share of the draws after the first few diverge, or a third of it
    # under a low-rank update.
    rough_share: float = 0.02
    rough_after: int = 30


SCHEDULE = ScheduleOptions()


@dataclass(frozen=True)
class MassMatrixOptions:
    """The estimate of the mass matrix, and the price of its low-rank update."""

    # Within this factor of 1, an eigenvalue is mostly noise, and correcting it gains little.
    cutoff: float = 2.0
    # This is added to the covariances, so that they can be inverted.
    regularization: float = 1e-10
    # More rows than this sharpen the directions little, and cost their number cubed.
    most_rows: int = 512
    # A direction is a ridge if its variance is this large, and the ridges are few for the
    # dimension.
    long_ridge: int = 20
    entries_for_each_ridge: int = 8
    # On a rough posterior, the variances along directions that are not normal take this power.
    rough_power: float = 0.5
    # Along a direction in which the posterior is normal, position and gradient correlate by more.
    normal_correlation: float = 0.9

    # The update has at most so many directions, and fewer if they would hold more entries in all.
    largest_rank: int = 128
    largest_matrix_entries: int = 2**22
    # The sampler's own work in one step, on each coordinate and besides, in units of `Target.cost`.
    coordinate_cost: int = 25
    step_cost: int = 1000

    # Beyond this many coordinates, a full matrix in each step costs more than most gradients.
    largest_traced_dense: int = 64


MASS_MATRIX = MassMatrixOptions()


@dataclass(frozen=True)
class StepSizeOptions:
    """The stochastic approximation that adapts the step size."""

    # One minus the acceptance rate grows about as the square of the step, so Newton's gain is 1/2.
    gain: float = 0.7
    decay: float = 0.7
    # One draw lowers the logarithm of the step size by at most this.
    largest_fall: float = 1.5
    # Beyond any posterior in whitened coordinates; an improper one must not overflow the step.
    largest_step: float = 1e3


STEP_SIZE = StepSizeOptions()


@dataclass(frozen=True)
class RefinementOptions:
    """The halving of a leapfrog step whose energy error is large."""

    # On a posterior without narrow parts few steps exceed this, so that refinement costs it little.
    tolerance: float = 3.0
    # A step is halved at most so many times.
    halvings: int = 8
    # Refinement is given up if it multiplies the gradients by more than this, as it does where the
    # density jumps or ends.
    largest_cost: int = 4
    # If this share of the final window's draws are refined, one draw in each period has half the
    # step. A nearly normal posterior seldom has so many, and there half steps only add cost.
    frequent_share: float = 0.08
    period: int = 4


REFINEMENT = RefinementOptions()


@dataclass(frozen=True)
class ShorteningOptions:
    """The shortening of trajectories whose draws are antithetic."""

    # Draws are antithetic if their correlation with the next is below these: on average over the
    # coordinates, and in each.
    mean_correlation: float = -0.25
    largest_correlation: float = 0.0
    # A tree of this depth has 3 steps. Half of it would be a single one.
    least_depth: int = 2
    fewest_draws: int = 80


SHORTENING = ShorteningOptions()
