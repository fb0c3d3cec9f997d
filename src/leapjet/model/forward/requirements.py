"""Add checks to distributions that PyMC draws from others, whose checks miss or misname a fault."""

from collections.abc import Callable
from typing import NamedTuple

from pymc.distributions.continuous import AsymmetricLaplaceRV, KumaraswamyRV, WeibullBetaRV
from pymc.distributions.discrete import DiscreteWeibullRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.timeseries import GARCH11RV
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.raise_op import CheckAndRaise

from leapjet.backend.upstream.pymc import HURDLE


class Requirement(NamedTuple):
    """A requirement tells when one parameter is `broken`, and has a phrase for the error."""

    position: int
    """This is the parameter's place among the node's inputs."""
    phrase: str
    broken: Callable[[Variable], Variable]


def _not_negative(**positions: int) -> list[Requirement]:
    # A 0 passes, because a positive prior's draw may round to it.
    return [
        Requirement(position, f"{name} must not be negative", lambda x: x < 0)
        for name, position in positions.items()
    ]


# The slack is for the rounding of float32.
_WEIGHTS = Requirement(
    1,
    "the mixture's weights must be in [0, 1] and sum to 1 (in a zero-inflated or hurdle "
    "distribution, psi must be in [0, 1])",
    lambda w: (w < -1e-5).any(axis=-1) | (abs(w.sum(axis=-1) - 1) > 1e-3),
)

_REQUIREMENTS: dict[type, list[Requirement]] = {
    AsymmetricLaplaceRV: _not_negative(b=2, kappa=3),
    DiscreteWeibullRV: [
        Requirement(2, "q must be in [0, 1]", lambda q: (q < 0) | (q > 1)),
        *_not_negative(beta=3),
    ],
    GARCH11RV: _not_negative(omega=0, alpha_1=1, beta_1=2),
    KumaraswamyRV: _not_negative(a=2, b=3),
    MixtureRV: [_WEIGHTS],
    WeibullBetaRV: _not_negative(alpha=2, beta=3),
}


def checked_inputs(op: Op, inputs: list[Variable], owner: str) -> list[Variable]:
    """Return the inputs of a node of `op`, each behind its check if it has one."""
    inputs = list(inputs)
    kind = MixtureRV if type(op).__name__ == HURDLE else type(op)
    for position, phrase, broken in _REQUIREMENTS.get(kind, ()):
        check = CheckAndRaise(
            ValueError, f"Cannot draw '{owner}': {phrase}. Constrain the parameter."
        )
        inputs[position] = check(inputs[position], ~broken(inputs[position]).any())
    return inputs
