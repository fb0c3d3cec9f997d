"""Scalar Ops for the passes' formulas, which PyTensor would regroup if it could see into them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import pytensor.scalar as ps
import scipy.special
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Variable
from pytensor.scalar.math import psi, tri_gamma
from pytensor.tensor.elemwise import Elemwise

from leapjet.lowering.real_ops import RealOp
from leapjet.numerics.special import differences, gamma

type Variables = Sequence[Variable]


def log_rising_on_host(x: Any, h: Any) -> np.ndarray:
    """Compute `LogRising` on whole arrays, also when PyTensor folds constants."""
    with np.errstate(all="ignore"):
        return differences.log_rising(np, scipy.special.gammaln, x, h)


class LogRising(RealOp):
    """Compute `gammaln(x + h) - gammaln(x)`, also where `x` is so large that the two cancel."""

    name, nin = "log_rising", 2
    nfunc_spec = (f"{__name__}.log_rising_on_host", 2, 1)

    def on_device(self, x: Any, h: Any) -> Any:
        """Compute on JAX arrays."""
        return differences.log_rising(jnp, gamma.gammaln, jnp.asarray(x), jnp.asarray(h))

    def on_host(self, x: Any, h: Any) -> Any:
        """Compute on NumPy arrays."""
        return log_rising_on_host(x, h)

    def pullback(self, inputs: Variables, outputs: Variables, changes: Variables) -> Variables:
        """Differentiate in both arguments."""
        (x, h), (change,) = inputs, changes
        return [change * DigammaRise()(x, h), change * psi(x + h)]


class DigammaRise(RealOp):
    """Compute the derivative of `LogRising` in `x`."""

    name, nin = "digamma_rise", 2

    def on_device(self, x: Any, h: Any) -> Any:
        """Compute on JAX arrays."""
        return differences.digamma_rise(jnp, gamma.digamma, jnp.asarray(x), jnp.asarray(h))

    def on_host(self, x: Any, h: Any) -> Any:
        """Compute on NumPy arrays."""
        return differences.digamma_rise(np, scipy.special.psi, x, h)

    def pullback(self, inputs: Variables, outputs: Variables, changes: Variables) -> Variables:
        """Differentiate once more. Far out, the difference is that of the series' first terms."""
        (x, h), (change,) = inputs, changes
        end = x + h
        series = -h / x / end * (1 + 0.5 / x + 0.5 / end)
        in_x = ps.switch((x > 1e5) & (end > 1e5), series, tri_gamma(end) - tri_gamma(x))
        return [change * in_x, change * tri_gamma(end)]


class Log1pExcess(RealOp):
    """Compute `log1p(u) - u` for a `u` of at most 0.01 in size."""

    name, nin = "log1p_excess", 1

    def on_device(self, u: Any) -> Any:
        """Compute on arrays of either kind."""
        return differences.log1p_excess(u)

    on_host = on_device

    def pullback(self, inputs: Variables, outputs: Variables, changes: Variables) -> Variables:
        """Differentiate without the cancellation of `1 / (1 + u) - 1`."""
        return [-changes[0] * inputs[0] / (1 + inputs[0])]


class LogOfBoth(RealOp):
    """Compute `log(y)`, where `y = 1 + x`, from whichever of the two holds more of its digits."""

    name, nin = "log_of_both", 2

    def on_device(self, x: Any, y: Any) -> Any:
        """Compute on JAX arrays, with one logarithm and a correction for the rounding of `y`."""
        return jnp.log(y) + jnp.where(abs(x) < 0.01, (x - (y - 1)) * (1 - x), 0)

    def on_host(self, x: Any, y: Any) -> Any:
        """Compute on NumPy arrays."""
        return np.where(abs(x) < 0.01, np.log1p(x), np.log(y))

    def pullback(self, inputs: Variables, outputs: Variables, changes: Variables) -> Variables:
        """An entry that a switch passes over adds nothing, even where `y` is 0."""
        (x, y), (change,) = inputs, changes
        slope, is_small = ps.switch(ps.eq(change, 0), 0, change / y), abs(x) < 0.01
        return [ps.switch(is_small, slope, 0), ps.switch(is_small, 0, slope)]


class Gated(RealOp):
    """Give `x` as it is, with a gradient only where `is_open`. Elsewhere that may be NaN."""

    name, nin = "gated", 2

    def on_device(self, x: Any, is_open: Any) -> Any:
        """Pass the array on. The lowering gives it the shape of both."""
        return x

    def on_host(self, x: Any, is_open: Any) -> Any:
        """Give the array the shape of both."""
        return np.broadcast_arrays(x, is_open)[0]

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        """Say that the result does not depend on the gate."""
        return [[True], [False]]

    def pullback(self, inputs: Variables, outputs: Variables, changes: Variables) -> Variables:
        """Stop the gradient where the gate is shut."""
        return [ps.switch(inputs[1], changes[0], 0), disconnected_type()]


class Halfway(RealOp):
    """Give the float that has as many floats between it and `low` as between it and `high`."""

    name, nin = "halfway", 2

    def on_device(self, low: Any, high: Any) -> Any:
        """Compute on JAX arrays."""
        return _halfway(jnp, jnp.asarray(low), jnp.asarray(high))

    def on_host(self, low: Any, high: Any) -> Any:
        """Compute on NumPy arrays."""
        return _halfway(np, np.asarray(low, float), np.asarray(high, float))


def _halfway(xp: Any, low: Any, high: Any) -> Any:
    """Read as integers, the bits of positive floats count them in order."""
    whole = np.dtype(f"int{8 * low.dtype.itemsize}")
    a, b = (xp.abs(x).view(whole) * xp.where(x < 0, -1, 1).astype(whole) for x in (low, high))
    middle = (a >> 1) + (b >> 1) + (a & b & 1)
    size = xp.asarray(xp.abs(middle)).view(low.dtype)
    return xp.where(middle < 0, -size, size)


log_rising = Elemwise(LogRising())
log1p_excess = Elemwise(Log1pExcess())
log_of_both = Elemwise(LogOfBoth())
gated = Elemwise(Gated())
halfway = Elemwise(Halfway())
