"""This is what leapjet relies on in PyMC beyond its public interface."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from pymc.logprob import abstract
from pymc.ode import DifferentialEquation
from pymc.sampling import forward
from pymc.step_methods.compound import BlockedStep
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op

# The classes of these Ops are private, so they are known by their names.
HURDLE = "_HurdleRV"
LKJ_CHOLESKY_COV = "_LKJCholeskyCovRV"

# A check in a density is known only by its message: all of the first, and part of the others.
ZERO_SUM_CHECK = "mean(value, axis=n_zerosum_axes) = 0"
MIXTURE_WEIGHTS_CHECK = "sum(weights)"
PROBABILITIES_CHECK = "sum(p) = 1"


def forward_step(name: str) -> Callable[..., Any]:
    """Look up a step by which `pm.sample_posterior_predictive` decides what to draw again."""
    return getattr(forward, f"_{name}")


def with_density(op: Op, density: Callable[..., Variable]) -> Op:
    """Copy a distribution's Op, so that PyMC takes `density(value, *inputs)` as its log density."""
    marked = copy.copy(op)
    kind: type = type(op)
    marked.__class__ = _subclass(kind, density)
    return marked


@cache
def _subclass(kind: type, density: Callable[..., Variable]) -> type:
    subclass = type(kind)(f"Own{kind.__name__}", (kind,), {"__module__": __name__})
    abstract._logprob.register(subclass, lambda _, values, *inputs, **__: density(*values, *inputs))
    return subclass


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
