"""The options of sequential Monte Carlo (SMC)."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class TemperingOptions:
    """The stages from the prior to the posterior."""

    # A stage has this many moves for each that the likelihood takes to forget its value.
    moves_per_memory: int = 6
    fewest_moves: int = 6
    most_moves: int = 40
    moves_between_metrics: int = 6
    # In d dimensions a stage raises `beta` by about sqrt(2 / d) of itself. Far less than that, in
    # several stages running, means that the run would never end.
    least_rise: float = 1e-3
    most_stalls: int = 5
    resampling_ess: float = 0.7

    # The prior is drawn from until enough draws have a density, but for no more populations than
    # this.
    most_prior_rounds: int = 200
    # After that, the draws are repeated to fill a population, if they make up this share of it.
    least_prior_share: float = 0.1


TEMPERING = TemperingOptions()


@dataclass(frozen=True)
class MovesOptions:
    """The Hamiltonian moves of the particles."""

    target_accept: float = 0.8
    most_steps: int = 32
    # In a standard normal, a trajectory of duration t has the elasticity t / tan(t / 2). At this
    # one it ends independent of its start, and so does the likelihood, which a longer one would
    # restore.
    quarter_turn: float = math.pi / 2
    # Trajectories shorten if more than this share of them end where there is no density.
    most_lost: float = 0.3
    # This share of the particles takes much shorter steps, so that those in a funnel's neck move
    # too.
    cautious_share: float = 0.05
    most_caution: int = 30
    # With fewer particles than this for each coordinate, a metric has scales alone.
    particles_for_correlations: int = 8


MOVES = MovesOptions()
