"""Draw Poisson, binomial and hypergeometric counts and their mixtures, exactly at any size."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pytensor.tensor.random import basic as pt
from pytensor.tensor.random.op import RandomVariable

from leapjet.lowering.random.discrete import sums_to_one
from leapjet.lowering.random.gamma import beta_log_odds, gamma
from leapjet.lowering.random.log_concave import (
    SMALL_MEAN,
    invert,
    log_factorial_excess,
    propose_offset,
)
from leapjet.lowering.random.registry import sampler
from leapjet.lowering.random.rejection import rejection_sample
from leapjet.lowering.random.stream import Shape, Stream, integer, real


def _largest_rate() -> float:
    """Return the rate ten standard deviations below the largest integer, as NumPy allows."""
    largest = float(np.iinfo(integer()).max)
    return largest - 10 * largest**0.5


@sampler(
    pt.PoissonRV,
    "the rate must be 0 or more, and below 9e18 (2e9 in float32 precision)",
    lambda rate: (rate >= 0) & (rate <= _largest_rate()),
)
def poisson(stream: Stream, shape: Shape, rate: Array) -> Array:
    """Draw by inversion where the rate is small, and elsewhere by the ratio of uniforms."""
    rate = jnp.minimum(rate, _largest_rate())
    large = rate >= SMALL_MEAN
    small = invert(stream.uniform(shape), jnp.exp(-rate), lambda k: rate * (1 / k))
    slope = jnp.log1p((rate - jnp.floor(rate) - 1) / (jnp.floor(rate) + 1))
    offset = rejection_sample(_propose_poisson, stream, shape, rate, slope, where=large)
    return jnp.where(large, _add(jnp.floor(rate), offset), small.astype(integer()))


def _propose_poisson(u: Array, v: Array, rate: Array, slope: Array) -> tuple[Array, Array]:
    mode = jnp.floor(rate)
    offset = propose_offset(u, v, rate - mode, rate)
    return offset, u * u > jnp.exp(offset * slope - log_factorial_excess(mode, offset))


def _add(mode: Array, offset: Array) -> Array:
    return mode.astype(integer()) + offset.astype(integer())


_NEGATIVE_BINOMIAL = (
    "n must be positive, p in (0, 1], and the counts below 9e18 (2e9 in float32 precision)"
)


@sampler(
    pt.NegBinomialRV,
    _NEGATIVE_BINOMIAL,
    lambda n, p: (
        (n > 0) & (p > 0) & (p <= 1) & ~((1 - p) / p * (n + 10 * jnp.sqrt(n)) > _largest_rate())
    ),
)
def negative_binomial(stream: Stream, shape: Shape, n: Array, p: Array) -> Array:
    return poisson(stream, shape, gamma(stream, shape, n, (1 - p) / p))


class NegBinomialByLogitRV(RandomVariable):
    """This is the negative binomial, with the logit of its probability as the second parameter."""

    name, signature = "negative_binomial", "(),()->()"

    @classmethod
    def rng_fn(cls, rng: np.random.Generator, n: Any, logit: Any, size: Any) -> np.ndarray:
        """Draw on the host, as a Poisson count whose rate is a gamma variate."""
        return rng.poisson(rng.gamma(n, np.exp(-logit), size))


@sampler(
    NegBinomialByLogitRV,
    _NEGATIVE_BINOMIAL,
    lambda n, logit: (n > 0) & (jnp.exp(-logit) * (n + 10 * jnp.sqrt(n)) <= _largest_rate()),
)
def negative_binomial_by_logit(stream: Stream, shape: Shape, n: Array, logit: Array) -> Array:
    return poisson(stream, shape, gamma(stream, shape, n, jnp.exp(-logit)))


@sampler(
    pt.BinomialRV,
    "n must be 0 or more and p in [0, 1]",
    lambda n, p: (n >= 0) & (p >= 0) & (p <= 1),
    counts=(0,),
)
def binomial(stream: Stream, shape: Shape, n: Array, p: Array) -> Array:
    return _binomial(stream, shape, n, p, 1 - p)


def _binomial(stream: Stream, shape: Shape, n: Array, success: Array, failure: Array) -> Array:
    """Count the rarer outcome. Both probabilities are given, as `1 - p` may round it away."""
    trials, p = n.astype(real()), jnp.minimum(success, failure)
    odds = p / (1 - p)
    large = trials * p >= SMALL_MEAN
    none = jnp.exp(trials * jnp.log1p(-p))
    small = invert(stream.uniform(shape), none, lambda k: (trials - (k - 1)) * odds * (1 / k))
    mode = jnp.floor((trials + 1) * p)
    slope = jnp.log(odds * (trials - mode + 1) / (mode + 1))
    offset = rejection_sample(_propose_binomial, stream, shape, trials, p, mode, slope, where=large)
    rarer = jnp.where(large, _add(mode, offset), small.astype(integer()))
    return jnp.where(success > failure, n - rarer, rarer)


def _propose_binomial(
    u: Array, v: Array, trials: Array, p: Array, mode: Array, slope: Array
) -> tuple[Array, Array]:
    offset = propose_offset(u, v, trials * p - mode, trials * p * (1 - p))
    excess = log_factorial_excess(mode, offset) + log_factorial_excess(trials - mode, -offset)
    return offset, u * u > jnp.exp(offset * slope - excess)


@sampler(
    pt.BetaBinomialRV,
    "n must be 0 or more, and alpha and beta positive",
    lambda n, a, b: (n >= 0) & (a > 0) & (b > 0),
    counts=(0,),
)
def beta_binomial(stream: Stream, shape: Shape, n: Array, a: Array, b: Array) -> Array:
    """Draw a binomial count whose probability is itself drawn from a beta distribution."""
    log_odds = beta_log_odds(stream, shape, a, b)
    return _binomial(stream, shape, n, jax.nn.sigmoid(log_odds), jax.nn.sigmoid(-log_odds))


def _valid_multinomial(n: Array, p: Array) -> Array:
    leading = p[..., :-1].sum(axis=-1)
    in_range = ((p >= 0) & (p <= 1)).all(axis=-1)
    return (n >= 0) & in_range & ((leading <= 1) | sums_to_one(leading))


@sampler(
    pt.MultinomialRV,
    "n must be 0 or more, and the probabilities in [0, 1] with a sum of 1",
    _valid_multinomial,
    counts=(0,),
)
def multinomial(stream: Stream, shape: Shape, n: Array, p: Array) -> Array:
    """Draw one binomial for each category, out of the trials that the earlier ones left."""
    p = jnp.moveaxis(p, -1, 0)
    # As in NumPy, the last category takes whatever probability the others leave.
    last = jnp.where(sums_to_one(p.sum(axis=0)), p[-1], jnp.maximum(1 - p[:-1].sum(axis=0), 0))
    later = lax.cumsum(jnp.concatenate([p[:-1], last[None]])[1:], axis=0, reverse=True)

    def category(left: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        step, this, rest = inputs
        total = jnp.where(this + rest > 0, this + rest, 1)
        count = _binomial(stream.fork(step), shape, left, this / total, rest / total)
        return left - count, count

    steps = jnp.arange(len(later))
    left, counts = lax.scan(category, jnp.broadcast_to(n, shape), (steps, p[:-1], later))
    return jnp.moveaxis(jnp.concatenate([counts, left[None]]), 0, -1)


@sampler(
    pt.HyperGeometricRV,
    "the counts must be 0 or more, and the sample no larger than the population",
    lambda good, bad, n: (good >= 0) & (bad >= 0) & (n >= 0) & (n <= good + bad),
    counts=(0, 1, 2),
)
def hypergeometric(stream: Stream, shape: Shape, good: Array, bad: Array, n: Array) -> Array:
    """Count the rarer kind in the smaller of the sample and its complement."""
    total = good + bad
    rare, few = jnp.minimum(good, bad), jnp.minimum(n, total - n)
    sizes = [x.astype(real()) for x in (rare, few, total)]
    mode = _hypergeometric_mode(*sizes)
    count = _add(mode, rejection_sample(_propose_hypergeometric, stream, shape, mode, *sizes))
    count = jnp.where(good > bad, few - count, count)
    return jnp.where(few < n, good - count, count)


def _hypergeometric_mode(rare: Array, few: Array, total: Array) -> Array:
    return jnp.floor((rare + 1) * (few + 1) / (total + 2))


def _propose_hypergeometric(
    u: Array, v: Array, mode: Array, rare: Array, few: Array, total: Array
) -> tuple[Array, Array]:
    share = rare / jnp.maximum(total, 1)
    variance = few * share * (1 - share) * (total - few) / jnp.maximum(total - 1, 1)
    offset = propose_offset(u, v, few * share - mode, variance)
    # The cells of the two-by-two table at the mode: `a` and `d` grow with the count.
    a, b, c, d = mode, rare - mode, few - mode, total - rare - few + mode
    slope = jnp.log((b + 1) / (a + 1) * ((c + 1) / (d + 1)))
    growing = log_factorial_excess(a, offset) + log_factorial_excess(d, offset)
    shrinking = log_factorial_excess(b, -offset) + log_factorial_excess(c, -offset)
    return offset, u * u > jnp.exp(offset * slope - growing - shrinking)
