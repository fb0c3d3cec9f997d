"""Compensated summation of the log density, which keeps its digits when rows are in float32.

Near 1e6, float32 counts in steps of 0.06, and a term that every row shares, such as the log of a
scale, repeats its rounding error a million times. So the density is taken apart into arrays with
weights that the host knows, and these are added without rounding.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from jax import Array, lax
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum

from leapjet.lowering.registry import raw_rule
from leapjet.lowering.rules.reductions import summed
from leapjet.lowering.values import Value, is_traced
from leapjet.lowering.walk import Walk
from leapjet.model.patterns import is_elementwise, is_real, is_single, varying_in

_LEADING_BITS = np.uint32(0xFFFFF000)
"""This mask keeps 12 significant bits. The product of two such numbers is exact."""
_EXPONENT_BITS = np.uint32(0x7F800000)


class Total(Op):
    """Take weights and arrays in turn, and give their weighted sum and what rounding lost of it."""

    __props__ = ()

    def make_node(self, *inputs: Variable) -> Apply:
        """Declare the sum and its compensation, both in float64."""
        return Apply(self, list(inputs), [pt.dscalar(), pt.dscalar()])

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: Any) -> None:
        """Add in float64, which needs no compensation."""
        outputs[0][0] = np.asarray(sum(map(_weighted, inputs[::2], inputs[1::2])))
        outputs[1][0] = np.zeros(())


def with_compensation(logp: Variable, unknowns: Collection[Variable]) -> list[Variable]:
    """Give the log density, and what its sum has lost to rounding."""
    parts = _parts(logp, pt.constant(1.0, dtype="float64"), varying_in([logp], unknowns))
    return Total()(*(variable for part in parts for variable in part))


def _parts(x: Variable, weight: Variable, varying: set[Variable]) -> Iterator[tuple[Any, Any]]:
    """Yield weights and arrays whose total is that of `x`, wherever that is finite."""

    def spread(part: Variable, weight: Variable = weight) -> Iterator[tuple[Any, Any]]:
        """Take apart an input of `x`, which counts once for each time that it is broadcast."""
        for axis, own in enumerate(pt.atleast_Nd(part, n=x.ndim).type.broadcastable):
            if own and not x.type.broadcastable[axis]:
                weight = weight * x.shape[axis]
        return _parts(part, weight, varying)

    op, inputs = (x.owner.op, x.owner.inputs) if x.owner and x in varying else (None, [])
    moving = [part for part in inputs if part in varying or not _is_number(part)]
    nothing = pt.constant(0.0, dtype="float64")
    if op is None or not is_real(x):
        yield weight, x
    elif isinstance(op, Sum | DimShuffle | MakeVector | Join) or is_elementwise(x, ps.Cast):
        for part in inputs:
            yield from _parts(part, weight, varying)
    elif isinstance(op, Alloc):
        yield from spread(inputs[0])
    elif isinstance(op, CheckParameterValue):
        yield from _parts(inputs[0], weight, varying)
        yield nothing + 1, op(nothing, *inputs[1:])
    elif is_elementwise(x, (ps.Add, ps.Sub, ps.Neg)):
        for part in inputs[:-1]:
            yield from spread(part)
        yield from spread(inputs[-1], weight if is_elementwise(x, ps.Add) else -weight)
    elif is_elementwise(x, ps.Mul) and len(moving) == 1:
        numbers = [part.sum() for part in inputs if part is not moving[0]]
        yield from spread(moving[0], pt.mul(weight, *numbers))
    elif is_elementwise(x, ps.Switch) and sum(map(_is_minus_infinity, inputs[1:])) == 1:
        (kept,) = (part for part in inputs[1:] if not _is_minus_infinity(part))
        yield from spread(kept)
        guard = op(inputs[0], *(pt.zeros([1] * x.ndim) if v is kept else v for v in inputs[1:]))
        yield weight, guard
    else:
        yield weight, x


def _is_number(variable: Variable) -> bool:
    return isinstance(variable.type, pt.TensorType) and is_single(variable)


def _is_minus_infinity(variable: Variable) -> bool:
    return isinstance(variable, Constant) and bool(np.all(variable.data == -np.inf))


def _weighted(weight: np.ndarray, array: np.ndarray) -> np.ndarray:
    return np.asarray(weight * np.sum(array, dtype=float))


def _in_two(number: np.ndarray) -> np.ndarray:
    """Split a number into its leading bits and the rest."""
    with np.errstate(all="ignore"):
        high = (np.float32(number).view(np.uint32) & _LEADING_BITS).view(np.float32)
        return np.array([high, number - float(high)])


def _masked(x: Array, bits: np.uint32) -> Array:
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint32) & bits, np.float32)


@raw_rule(Total)
def total(walk: Walk, node: Apply, *values: Value) -> list[Value]:
    """Add on the device. In float32 each product is first split, so that it is not rounded."""
    pairs = list(zip(values[::2], values[1::2], strict=True))
    fixed = [walk.derive(_weighted, *pair) for pair in pairs if not is_traced(pair[1])]
    constant = walk.derive(_added, *fixed)
    real = walk.precision.real
    moving = [(w, walk.array(x).astype(real)) for w, x in pairs if is_traced(x)]
    if real == np.float64:
        sums = (walk.array(weight) * x.sum() for weight, x in moving)
        return [sum(sums, jnp.asarray(walk.array(constant))), jnp.zeros(())]
    pieces = [jnp.asarray(walk.array(walk.derive(_in_two, constant)))]
    for weight, x in moving:
        if isinstance(weight, np.ndarray) and abs(np.frexp(weight)[0]) == 0.5:
            pieces.append(float(weight) * x.ravel())
        else:
            high, low = walk.array(walk.derive(_in_two, weight))
            leading = _masked(x, _LEADING_BITS)
            pieces += [(high * leading).ravel(), (high * (x - leading) + low * x).ravel()]
    rounded, compensation = exact_sum(jnp.concatenate(pieces))
    # Taken apart, a density of zero is no longer -inf, but NaN.
    return [jnp.where(jnp.isnan(rounded), -np.inf, rounded), compensation]


def _added(*numbers: np.ndarray) -> np.ndarray:
    return np.asarray(sum(numbers, 0.0))


def exact_sum(x: Array) -> list[Array]:
    """Give the rounded sum of a float32 vector, and what the rounding lost.

    On a grid so coarse that no partial sum needs more than 24 bits, addition is exact in any order.
    What lies between the grid's points is small, and so are its rounding errors.
    """
    grid = _masked(jnp.abs(x).sum() + 1, _EXPONENT_BITS) * 2.0**-21
    coarse = lax.round(x * (1 / grid), lax.RoundingMethod.TO_NEAREST_EVEN) * grid
    level, rest = coarse.sum(), summed(x - coarse, (0,))
    rounded = level + rest
    return [rounded, (level - rounded) + rest]
