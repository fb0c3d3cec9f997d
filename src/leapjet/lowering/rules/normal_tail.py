"""The log of a tail of the normal distribution, as a scalar Op that PyTensor lacks."""

import math

import jax.numpy as jnp
import numpy as np
import pytensor.scalar as ps
import scipy.special
from jax import Array
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import Elemwise

from leapjet.numerics.special.error import erfcx


class LogHalfErfc(ps.UnaryScalarOp):
    """Compute `log(erfc(x) / 2)`, which is accurate where `erfc(x)` rounds to 0 or to 2."""

    name = "log_half_erfc"
    resolve_dtypes = ps.Erfcx.resolve_dtypes

    def impl(self, x: ArrayLike) -> ArrayLike:
        return on_host(x)

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], slopes: list[Variable]
    ) -> list[Variable]:
        factor = ps.constant(-2 / math.sqrt(math.pi), dtype="float64")
        return [slopes[0] * factor / ps.erfcx(inputs[0])]


log_half_erfc = Elemwise(LogHalfErfc())


def on_host(x: ArrayLike) -> ArrayLike:
    return scipy.special.log_ndtr(np.multiply(x, -math.sqrt(2)))


def on_device(x: Array) -> Array:
    scaled = erfcx(jnp.abs(x)) / 2
    return jnp.where(x > 0, jnp.log(scaled) - x * x, jnp.log1p(-scaled * jnp.exp(-x * x)))
