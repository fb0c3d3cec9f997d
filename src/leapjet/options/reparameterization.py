"""The options of the reparameterization that the warm-up learns."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ReparameterizationOptions:
    """Which variables get a map, and how their Gaussian sites are fitted."""

    # A block is factorised in every step, which beyond this size costs more than most funnels do.
    largest_block: int = 128
    # Each map adds to the time of compiling.
    most_latents: int = 24
    most_intercepts: int = 3
    most_siblings: int = 3
    # More groups than this tell their scale so well that their intercept's funnel is not worth a
    # map.
    most_groups: int = 6
    largest_intercept: int = 16

    # Each entry's dependence on each companion is estimated, and the errors of all of them add up.
    most_companion_entries: int = 16
    most_accompanied: int = 512

    # A map is taken up if it shrinks the gradients of its scales by this much, as a sum of logs.
    # More is asked of one that adds more work to each step.
    least_gains: Mapping[str, float] = field(
        default_factory=lambda: {
            "intercept": 0.05,
            "independent": 0.15,
            "cholesky": 0.15,
            "series": 0.5,
            "rows": 0.5,
            "dense": 1.0,
        }
    )
    # The factor of a hierarchy's covariance keeps its map unless that loses this much. Its funnel
    # is where a group-level scale nears zero, which a short window often does not visit.
    largest_loss_of_a_factor: float = 0.5

    # The downstream terms count for nothing in an entry over whose spread they change by less.
    least_influence: float = 0.03
    # This is added to variances before they are inverted.
    regularization: float = 1e-6
    # An entry that only ever moves with the others must keep a little of that, to have a slope at
    # all.
    removed_share: float = 0.99
    # An intercept's weights are fitted in so many rounds.
    intercept_rounds: int = 40


REPARAMETERIZATION = ReparameterizationOptions()
