"""This package makes log CDFs, log survivals and the masses of intervals right in the far tails.

PyMC derives a density as ever. Its formulas for these are then recognised in the graph, wherever
they came from, and stable ones take their place in a copy.
"""

from leapjet.model.passes.sweeps import Outputs
from leapjet.model.passes.tails.rewrite import Rewrite


def with_stable_tails(outputs: Outputs) -> Outputs:
    """Rewrite every such formula behind the outputs."""
    return [*map(Rewrite(outputs).stable, outputs)]
