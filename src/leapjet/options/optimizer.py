"""The options of the optimiser, which serves `find_MAP`, starts and the Laplace approximation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OptimizerOptions:
    """The line search of L-BFGS, and the rescaling between its rounds."""

    # The constants of Wolfe's conditions: the least rise, and the most slope that may be left.
    rise: float = 1e-4
    flattening: float = 0.9
    # A step that leaves too much slope lengthens the next by this factor.
    lengthening: int = 4
    # L-BFGS keeps so many pairs of steps and changes of the gradient.
    memory: int = 30
    # A search is lost when a step has been cut to this share of its length.
    shortest_step: float = 1e-12
    # Rounds double in length from the first to the second.
    first_round: int = 20
    longest_round: int = 1280
    # A curvature that has not settled gets this many rounds to find a way up.
    most_idle_rounds: int = 3
    # A search that cannot leave its start tries once more from this far beside it.
    nudge: float = 1e-10

    # A Hessian stands if it stretches none of the axes along which it was measured by more than
    # this.
    settled_stretch: float = 2.0
    # One measurement stretches an axis by at most this. It retreats where there is no density.
    largest_stretch: float = 1e4
    most_rescalings: int = 20
    most_retreats: int = 8


OPTIMIZER = OptimizerOptions()
