"""The options of the updates of discrete unknowns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DiscreteOptions:
    """When Gibbs sampling enumerates a support, and how Metropolis steps adapt."""

    # A support is enumerated if it is this narrow, or if that takes no more than this much work.
    narrow_support: int = 32
    cheap_enumeration: int = 2**19
    largest_batch: int = 2**22

    # About the best rate for a Cauchy step in one dimension.
    target_acceptance: float = 0.35
    # A sixth of the steps then still exceed 1, which crosses gaps in the support.
    smallest_scale: float = 0.25
    # The share of exchanges whose two steps are unrelated, for equations such as a + 2 b = n.
    uneven_share: float = 0.125


DISCRETE = DiscreteOptions()
