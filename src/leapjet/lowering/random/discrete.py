"""Draw by inverting a CDF, which is that of a table or of a simple count."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pymc.distributions.continuous import InterpolatedRV
from pymc.distributions.discrete import DiscreteUniformRV
from pytensor.tensor.random import basic as pt

from leapjet.lowering.random.registry import sampler
from leapjet.lowering.random.stream import Shape, Stream, integer

# Up to this length, comparing with every entry of a table beats a loop.
_SHORT_TABLE = 16
_ROUNDING = 1e-5


def sums_to_one(total: Array) -> Array:
    """Tell whether a sum of probabilities, which may once have been float32, rounds to 1."""
    return jnp.abs(total - 1) < _ROUNDING


@sampler(pt.BernoulliRV, "p must be in [0, 1]", lambda p: (p >= 0) & (p <= 1))
def bernoulli(stream: Stream, shape: Shape, p: Array) -> Array:
    return stream.uniform(shape) < p


@sampler(pt.GeometricRV, "p must be in (0, 1]", lambda p: (p > 0) & (p <= 1))
def geometric(stream: Stream, shape: Shape, p: Array) -> Array:
    """Draw the number of whole blocks of failures, and then the failures in the last block.

    The two are independent, and each fits a float's mantissa where their sum may not. As in
    NumPy, a count too large for the integers becomes the largest of them.
    """
    largest = np.iinfo(integer()).max
    rate = -jnp.log1p(-p)
    block = jnp.ceil(lax.rsqrt(jnp.minimum(rate, 1)))
    blocks = jnp.floor(stream.exponential(shape) / (rate * block))
    within = -jnp.log1p(stream.uniform(shape) * jnp.expm1(-rate * block)) / rate
    within = jnp.minimum(within, block - 1)
    count = blocks.astype(integer()) * block.astype(integer()) + within.astype(integer()) + 1
    return jnp.where((blocks + 1) * block < float(largest), count, largest)


@sampler(
    pt.IntegersRV,
    "the lower bound must be below the upper",
    lambda low, high: low < high,
    counts=(0, 1),
)
def integers(stream: Stream, shape: Shape, low: Array, high: Array) -> Array:
    """Draw `low + floor(span * u)` in integer arithmetic, with a `u` twice as wide as the span."""
    unsigned = np.dtype(f"u{integer().itemsize}")
    span = lax.bitcast_convert_type(high - low, unsigned)
    if unsigned == np.uint32:
        coarse, fine = stream.words(shape)
    else:
        pairs = (stream.words(shape), stream.words(shape))
        coarse, fine = ((a.astype(unsigned) << 32) | b.astype(unsigned) for a, b in pairs)
    fraction = coarse * span
    carry = fraction + _upper_product(fine, span) < fraction
    offset = _upper_product(coarse, span) + carry.astype(unsigned)
    # A span of every integer wraps round to 0.
    return low + lax.bitcast_convert_type(jnp.where(span == 0, coarse, offset), integer())


def _upper_product(a: Array, b: Array) -> Array:
    """Find the upper word of the two-word product, by long multiplication in half words."""
    half = 4 * a.dtype.itemsize
    mask = a.dtype.type((1 << half) - 1)
    a1, a0, b1, b0 = a >> half, a & mask, b >> half, b & mask
    middle = a1 * b0 + (a0 * b0 >> half)
    return a1 * b1 + (middle >> half) + ((a0 * b1 + (middle & mask)) >> half)


@sampler(
    DiscreteUniformRV,
    "the lower bound must not exceed the upper",
    lambda lower, upper: lower <= upper,
    counts=(0, 1),
)
def discrete_uniform(stream: Stream, shape: Shape, lower: Array, upper: Array) -> Array:
    return integers(stream, shape, lower, upper + 1)


def _valid_probabilities(p: Array) -> Array:
    """Check the probabilities, but let through the negative ones of disordered cutpoints.

    Forward draws ignore the `ordered` transform, so those arise in many a sound model's prior.
    """
    cdf = jnp.cumsum(p, axis=-1)
    return (jnp.abs(cdf - 0.5) < 0.5 + _ROUNDING).all(axis=-1) & sums_to_one(cdf[..., -1])


@sampler(
    pt.CategoricalRV,
    "the probabilities must be 0 or more and sum to 1 (if they come from cutpoints, build those as "
    "a cumulative sum of positive steps, since prior draws ignore an `ordered` transform)",
    _valid_probabilities,
)
def categorical(stream: Stream, shape: Shape, p: Array) -> Array:
    """Draw the first category at which the cumulative probability reaches a uniform number."""
    cdf = jnp.cumsum(p, axis=-1)
    # A total that rounds to just below 1 must not yield a category past the last.
    return _count_below(cdf, stream.uniform(shape) * cdf[..., -1])


@sampler(InterpolatedRV)
def interpolated(stream: Stream, shape: Shape, x: Array, pdf: Array, cdf: Array) -> Array:
    """Draw from a piecewise linear density, by inverting its piecewise quadratic CDF."""
    u = stream.uniform(shape) * cdf[..., -1]
    piece = jnp.clip(_count_below(cdf, u) - 1, 0, x.shape[-1] - 2)
    start, end, height = _entry(x, piece), _entry(x, piece + 1), _entry(pdf, piece)
    slope = (_entry(pdf, piece + 1) - height) / (end - start)
    area = u - _entry(cdf, piece)
    # The root of `height * t + slope * t**2 / 2 = area`, in the form that allows a zero slope.
    root = 2 * area / (height + jnp.sqrt(jnp.maximum(height**2 + 2 * slope * area, 0)))
    return jnp.minimum(start + root, end)


def _entry(table: Array, index: Array) -> Array:
    table = lax.broadcast_to_rank(table, index.ndim + 1)
    return jnp.take_along_axis(table, index[..., None], axis=-1, mode="clip")[..., 0]


def _count_below(table: Array, value: Array) -> Array:
    """Count the entries along the last axis of `table` that are below `value`.

    It bisects as `np.searchsorted` does, and so agrees with it also where the table is not sorted.
    """
    length = table.shape[-1]

    def among(low: int, high: int) -> Array:
        if low == high:
            return jnp.full(value.shape, low, np.int32)
        middle = (low + high) // 2
        return jnp.where(table[..., middle] < value, among(middle + 1, high), among(low, middle))

    def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) >> 1
        below = (low < high) & (_entry(table, middle) < value)
        return jnp.where(below, middle + 1, low), jnp.where(below, high, middle)

    if length <= _SHORT_TABLE:
        return among(0, length)
    return lax.fori_loop(0, length.bit_length(), bisect, (among(0, 0), among(length, length)))[0]
