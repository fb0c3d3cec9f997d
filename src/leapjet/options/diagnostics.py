"""The thresholds of the convergence warnings, and of `target_ess`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ConvergenceOptions:
    """The limits on R-hat, effective sample size, tree depth and BFMI."""

    # These are the limits of Vehtari and others (2021), and the fewest draws that can be judged.
    largest_rhat: float = 1.01
    least_ess_per_chain: int = 100
    fewest_draws: int = 100
    # A chain may reach the maximum tree depth in this share of its draws.
    most_at_maximum_depth: float = 0.05

    # An entry is named as the cause of a low E-BFMI if it correlates so much with the energy.
    least_bfmi: float = 0.3
    least_energy_correlation: float = 0.5


CONVERGENCE = ConvergenceOptions()


@dataclass(frozen=True)
class DivergencesOptions:
    """The search for the place where divergences gather."""

    # A region is named if so many divergences would fall into one by chance this seldom.
    false_alarms: float = 0.01
    # The regions that are tried hold these shares of the divergences.
    shares: tuple[float, ...] = (0.5, 0.75, 0.9, 1.0)
    most_named: int = 3
    # Fewer divergences than this are not placed.
    fewest_to_place: int = 5
    # The outermost 1% of the draws span a third as much as the next 3% at a hard edge, and over
    # twice as much in a normal tail.
    abrupt: float = 0.55
    fewest_at_edge: int = 20


DIVERGENCES = DivergencesOptions()


@dataclass(frozen=True)
class ModesOptions:
    """The signs of separate modes."""

    # Modes may overlap in an entry if the chains disagree this much, though each has this ESS.
    separate_rhat: float = 1.1
    mixed_ess: int = 30
    # Within its modes, measured from their centres, each chain must have this ESS.
    moving_ess: int = 10
    # Two peaks of a histogram are modes if a valley between them is under this share of both,
    # and their centres are so many standard deviations apart.
    bins: int = 40
    fewest_in_peak: int = 25
    valley: float = 0.1
    apart: int = 5


MODES = ModesOptions()


@dataclass(frozen=True)
class RidgesOptions:
    """The signs of a ridge, along which the data do not identify the unknowns."""

    # A ridge is at most this wide for its length.
    narrow: float = 0.2
    # A product is tried for entries whose logarithm spreads by more than this.
    curved: float = 0.2
    # The chains must agree across the ridge to this R-hat.
    settled_rhat: float = 1.05
    # These bound the search: its first entries, their partners, the size of a variable that is
    # read whole, and all the entries that are read.
    most_starts: int = 6
    most_partners: int = 3
    short: int = 16
    most_terms: int = 256


RIDGES = RidgesOptions()


@dataclass(frozen=True)
class StoppingOptions:
    """How a run to a target ESS grows, and when it ends."""

    # From one judgement to the next, the chains grow by the factor that should reach the target,
    # times a margin, but within these limits.
    margin: float = 1.05
    least_growth: float = 1.1
    most_growth: float = 2.0
    # The tails are judged at the 5% and 95% quantiles, as in the literature, and at these, as in
    # ArviZ.
    arviz_tails: tuple[float, ...] = (0.11, 0.89)
    # A short run knows a variance if its relative error is at most this many times that of
    # `target_ess` independent draws of a normal.
    spread_error: float = 1.5


STOPPING = StoppingOptions()
