"""The options of independence proposals."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ProposalsOptions:
    """When proposals are tried, and what they are taken to gain."""

    # Below this `Target.cost`, a whole run of NUTS takes no longer than the checks and their
    # programs.
    least_cost: int = 150_000
    # With more coordinates, small departures from a normal add up until few proposals are accepted.
    largest_size: int = 256
    # These counts weigh the two transitions. A draw of NUTS gives about this many effective draws,
    # by the lesser of the bulk's and the tails',
    nuts_efficiency: float = 0.65
    # a draw of a round this many, if every proposal is accepted,
    mixed_efficiency: float = 0.85
    # a log density in a batch costs this share of a gradient,
    density_share: float = 1 / 3
    # and a first fit spends as long on graphs and compiling as on this much of `Target.cost`.
    setup_cost: float = 2e10

    # Some proposals are from a Student t. That bounds the weights of every posterior with lighter
    # tails, and so the time for which a chain can be stuck (Mengersen and Tweedie 1996).
    wide_degrees: int = 4


PROPOSALS = ProposalsOptions()


@dataclass(frozen=True)
class CoverageOptions:
    """The checks that the proposals cover the posterior."""

    # Draws of the t cover the space of so few coordinates, which therefore need no rows.
    most_without_rows: int = 6
    # Scaled up to all rows, each part's curvature must be within this factor of the posterior's.
    largest_curvature_ratio: float = 2.0
    # So many proposals estimate the acceptance rate, which must reach the second number.
    trial_draws: int = 160
    least_acceptance: float = 0.7
    # A point is poorly covered if its weight is this many times the mean,
    high_weight: int = 10
    # and such points may hold this share of the mass, and of the variance along any one line.
    most_uncovered: float = 0.01
    # No draw of NUTS may have a weight this many times the mean.
    highest_weight: int = 30
    # A chain has arrived if half its draws lie in the region that holds all but this much of the
    # mass.
    outside: float = 1e-3
    # Further lines are tried at one distance, and those that fall least there are probed in full.
    screening_distance: float = 5.5
    screened_lines: int = 8
    # This share of the mass is a tail, whose effective draws are weighed against those of NUTS.
    tail: float = 0.05


COVERAGE = CoverageOptions()


@dataclass(frozen=True)
class LaplaceOptions:
    """The Laplace approximation from which proposals are drawn."""

    # A climb is cut short here, since measuring the Hessian then costs less than BFGS's learning
    # it.
    most_steps: int = 40
    most_hessians: int = 6
    # A climb has arrived when the density is expected to rise by less than this.
    tolerance: float = 1e-4
    # Searches from this many standard deviations away, in random directions, look for other modes.
    scouts: int = 16
    scouting_distance: float = 5.0
    # The directions that lead away from the normal are sharpened this many times.
    turns: int = 2


LAPLACE = LaplaceOptions()
