"""What leapjet relies on in PyMC beyond its public interface."""

from pymc.step_methods.compound import BlockedStep
from pytensor.graph.basic import Variable


def competence(method: type[BlockedStep], rv: Variable, has_gradient: bool) -> list[int]:
    """Ask how well a step method suits a variable, as `pm.sample` does."""
    return method._competence(rv, has_gradient)
