"""This is what leapjet relies on in PyMC beyond its public interface."""

from typing import Any

import numpy as np
from pymc.distributions import mixture, multivariate
from pymc.ode import DifferentialEquation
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


def ode_system(op: DifferentialEquation) -> Any:
    """Return the PyTensor function that PyMC compiled from the Op's `func` when the Op was made."""
    return op._augmented_func


def ode_times(op: DifferentialEquation) -> np.ndarray:
    """Return the initial time and then those of the outputs, as PyMC has rounded them."""
    return np.asarray(op._augmented_times, float)


def has_default_solver(op: DifferentialEquation) -> bool:
    """Tell whether the Op solves as PyMC's does. Users replace these methods to set tolerances."""
    return all(
        getattr(getattr(op, name), "__func__", None) is getattr(DifferentialEquation, name)
        for name in ("_simulate", "_system")
    )
