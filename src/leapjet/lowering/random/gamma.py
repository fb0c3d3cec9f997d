"""Draw gamma variates and those built on them, in logarithms so that tiny shapes survive."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pymc.distributions import continuous as pm
from pymc.distributions.multivariate import StickBreakingWeightsRV
from pytensor.tensor.random import basic as pt
from pytensor.tensor.random.op import RandomVariable

from leapjet.lowering.random.registry import as_real, sampler
from leapjet.lowering.random.rejection import rejection_sample
from leapjet.lowering.random.stream import Shape, Stream
from leapjet.numerics.special.numerics import polynomial


def log_gamma_over_mean(stream: Stream, shape: Shape, a: Array) -> Array:
    """Draw `log(G / a)`, where `G` is a gamma variate of shape `a` and scale 1."""
    return jnp.where(a == 0, -jnp.inf, rejection_sample(_propose_log_ratio, stream, shape, a))


def _propose_log_ratio(u: Array, v: Array, a: Array) -> tuple[Array, Array]:
    """Make Cheng's (1977) logistic proposal for the density `exp(-a * (exp(x) - 1 - x))`."""
    x = jnp.log(u / (1 - u)) / jnp.where(a < 1, a, jnp.sqrt(2 * a - 1))
    series = x * x * polynomial([1 / math.factorial(k) for k in range(2, 10)], x)
    excess = jnp.where(jnp.abs(x) < 0.1, series, jnp.exp(x) - 1 - x)
    return x, 4 * u * (1 - u) * v > jnp.exp(-a * excess)


def beta_log_odds(stream: Stream, shape: Shape, a: Array, b: Array) -> Array:
    """Draw `log(B / (1 - B))`, where `B` is a beta variate, as the log ratio of two gammas."""
    shapes = jnp.stack(jnp.broadcast_arrays(a, b), axis=-1)
    logs = log_gamma_over_mean(stream, (*shape, 2), shapes)
    return logs[..., 0] - logs[..., 1] + jnp.log(a / b)


_SHAPE_AND_SCALE = "the shape and the scale must be 0 or more"


@sampler(pt.GammaRV, _SHAPE_AND_SCALE, lambda a, scale: ~((a < 0) | (scale < 0)))
def gamma(stream: Stream, shape: Shape, a: Array, scale: Array) -> Array:
    return a * scale * jnp.exp(log_gamma_over_mean(stream, shape, a))


@sampler(pt.InvGammaRV, _SHAPE_AND_SCALE, lambda a, scale: ~((a < 0) | (scale < 0)))
def inverse_gamma(stream: Stream, shape: Shape, a: Array, scale: Array) -> Array:
    return scale / a * jnp.exp(-log_gamma_over_mean(stream, shape, a))


@sampler(
    pt.GenGammaRV,
    "alpha / p must be positive, p other than 0 and the scale 0 or more",
    lambda alpha, p, scale: (alpha / p > 0) & (p != 0) & (scale >= 0),
)
def generalized_gamma(stream: Stream, shape: Shape, alpha: Array, p: Array, scale: Array) -> Array:
    """Draw `scale * G ** (1 / p)`, where `G` is a gamma variate of shape `alpha / p`."""
    a = alpha / p
    return scale * jnp.exp((jnp.log(a) + log_gamma_over_mean(stream, shape, a)) / p)


_BETA = "alpha and beta must be positive"


@sampler(pt.BetaRV, _BETA, lambda a, b: ~((a <= 0) | (b <= 0)))
def beta(stream: Stream, shape: Shape, a: Array, b: Array) -> Array:
    """Draw the log odds, and turn them into a proportion."""
    log_odds = beta_log_odds(stream, shape, a, b)
    # Subtracting the smaller share reaches every float below 1, which `1 / (1 + x)` does not.
    smaller = jax.nn.sigmoid(-jnp.abs(log_odds))
    return jnp.where(log_odds < 0, smaller, 1 - smaller)


@sampler(pm.BetaClippedRV, _BETA, lambda _, a, b: (a > 0) & (b > 0), raw=True)
def clipped_beta(stream: Stream, shape: Shape, op: RandomVariable, a: Array, b: Array) -> Array:
    """Draw a beta variate that is neither 0 nor 1, even once it is rounded to the Op's type."""
    value = beta(stream, shape, as_real(a), as_real(b))
    limits = np.finfo(np.float32 if op.dtype == "float32" else value.dtype)
    return jnp.clip(value, float(limits.tiny), 1 - float(limits.epsneg))


@sampler(
    pm.SkewStudentTRV,
    "a and b must be positive and the scale 0 or more",
    lambda a, b, _, scale: (a > 0) & (b > 0) & (scale >= 0),
)
def skew_student_t(
    stream: Stream, shape: Shape, a: Array, b: Array, loc: Array, scale: Array
) -> Array:
    return loc + scale * jnp.sqrt(a + b) * jnp.sinh(beta_log_odds(stream, shape, a, b) / 2)


@sampler(pt.DirichletRV, "the concentrations must be 0 or more", lambda a: ~(a < 0))
def dirichlet(stream: Stream, shape: Shape, a: Array) -> Array:
    """Draw gamma variates of the shapes `a`, and divide them by their sum."""
    logs = jnp.log(a) + log_gamma_over_mean(stream, (*shape, a.shape[-1]), a)
    return jnp.where(a == 0, 0, jax.nn.softmax(logs))


@sampler(
    StickBreakingWeightsRV,
    "alpha must be positive and K 0 or more",
    lambda _, alpha, breaks: jnp.all(breaks >= 0) & ~(alpha <= 0),
    raw=True,
)
def stick_breaking_weights(
    stream: Stream, shape: Shape, _: RandomVariable, alpha: Array, breaks: Array
) -> Array:
    """Draw the lengths of the pieces that `breaks` breaks make of a stick of length 1."""
    # Each break keeps a Beta(alpha, 1) share of the stick, and minus its log is exponential.
    count = max(int(np.asarray(breaks).item()), 0)
    log_kept = -stream.exponential((*shape, count)) / as_real(alpha)[..., None]
    ones = jnp.ones((*shape, 1), log_kept.dtype)
    lengths = jnp.concatenate([ones, jnp.exp(jnp.cumsum(log_kept, axis=-1))], axis=-1)
    return lengths * jnp.concatenate([-jnp.expm1(log_kept), ones], axis=-1)
