"""PyTensor lacks a scalar Op for the log of a tail of the normal distribution, so it is here.

The Ops take `x` and a `sign` of 1 or -1 apart, so that XLA shares the work on `x` between both
tails and their derivatives.
"""

import math

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import Elemwise

from leapjet.lowering.real_ops import RealOp
from leapjet.numerics.special.error import erfcx

_ROOT_PI = math.sqrt(math.pi)


class LogHalfErfc(RealOp):
    """Compute `log(erfc(sign * x) / 2)`, also where `erfc` rounds to 0."""

    name = "log_half_erfc"
    nin = 2

    def on_device(self, x: Array, sign: Array) -> Array:
        """Compute the log on JAX arrays."""
        smaller, mass = _tail(x, sign)
        return jnp.log(mass) - jnp.where(smaller, x * x, 0)

    def on_host(self, x: np.ndarray, sign: np.ndarray) -> np.ndarray:
        """Compute the log on NumPy arrays."""
        return scipy.special.log_ndtr(-math.sqrt(2) * sign * x)

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], derivatives: list[Variable]
    ) -> list[Variable]:
        """Differentiate in `x`. The sign is a constant."""
        return [
            derivatives[0] * LogHalfErfcDerivative()(*inputs),
            inputs[1].zeros_like(dtype="float64"),
        ]


class LogHalfErfcDerivative(RealOp):
    """Compute the derivative of `LogHalfErfc` by `x`."""

    name = "log_half_erfc_derivative"
    nin = 2

    def on_device(self, x: Array, sign: Array) -> Array:
        """Compute the derivative on JAX arrays."""
        smaller, mass = _tail(x, sign)
        return -sign / _ROOT_PI * jnp.where(smaller, 1, jnp.exp(-x * x)) / mass

    def on_host(self, x: np.ndarray, sign: np.ndarray) -> np.ndarray:
        """Compute the derivative on NumPy arrays."""
        return -2 / _ROOT_PI * sign / scipy.special.erfcx(sign * x)

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], derivatives: list[Variable]
    ) -> list[Variable]:
        """Differentiate once more in `x`. The sign is a constant."""
        (x, sign), (derivative,) = inputs, outputs
        return [
            -derivatives[0] * derivative * (derivative + 2 * x),
            sign.zeros_like(dtype="float64"),
        ]


log_half_erfc = Elemwise(LogHalfErfc())


def _tail(x: Array, sign: Array) -> tuple[Array, Array]:
    """Return whether this is the smaller tail, and its mass, which is then times `exp(x * x)`."""
    smaller = sign * x > 0
    scaled = erfcx(jnp.abs(x)) / 2
    return smaller, jnp.where(smaller, scaled, 1 - scaled * jnp.exp(-x * x))
