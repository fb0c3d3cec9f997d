"""This is what leapjet relies on in PyMC beyond its public interface."""

from pymc.distributions import mixture, multivariate
from pymc.sampling import forward
from pymc.step_methods.compound import BlockedStep
from pytensor.graph.basic import Variable

HurdleRV = mixture._HurdleRV
LKJCholeskyCovRV = multivariate._LKJCholeskyCovRV
DISTRIBUTION_MODULES = (
    "pymc.distributions.continuous",
    "pymc.distributions.discrete",
    "pymc.distributions.multivariate",
)

# A check in a density is known only by its message: all of the first, and part of the others.
ZERO_SUM_CHECK = "mean(value, axis=n_zerosum_axes) = 0"
MIXTURE_WEIGHTS_CHECK = "sum(weights)"
PROBABILITIES_CHECK = "sum(p) = 1"

# The steps by which `pm.sample_posterior_predictive` decides what to draw again.
build_constant_data = forward._build_constant_data
compute_volatile_vars = forward._compute_volatile_vars
warn_of_implicit_freeze = forward._maybe_warn_implicit_freeze


def competence(method: type[BlockedStep], rv: Variable, has_gradient: bool) -> list[int]:
    """Ask how well a step method suits a variable, as `pm.sample` does."""
    return method._competence(rv, has_gradient)
