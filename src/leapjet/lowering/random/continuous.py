"""Draw from the continuous scalar distributions that need no gamma variate."""

import math

import jax.numpy as jnp
from jax import Array
from pymc.distributions import continuous as pm
from pytensor.tensor.random import basic as pt

from leapjet.lowering.random.registry import sampler
from leapjet.lowering.random.rejection import rejection_sample
from leapjet.lowering.random.stream import Shape, Stream
from leapjet.numerics.special.numerics import polynomial

_SCALE = "the scale must be 0 or more"
# Exact to rounding up to a right angle. XLA's own sine keeps a loop from being vectorised.
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)]


@sampler(
    pt.UniformRV,
    "the bounds must be finite and in order",
    lambda low, high: jnp.isfinite(high - low) & (low <= high),
)
def uniform(stream: Stream, shape: Shape, low: Array, high: Array) -> Array:
    return low + (high - low) * stream.uniform(shape)


@sampler(
    pt.TriangularRV,
    "the mode must lie between the bounds, which must differ",
    lambda left, mode, right: ~((left > mode) | (mode > right) | (left == right)),
)
def triangular(stream: Stream, shape: Shape, left: Array, mode: Array, right: Array) -> Array:
    """Draw by inverting the CDF, which is quadratic on either side of the mode."""
    u = stream.uniform(shape)
    width = right - left
    rising = left + width * jnp.sqrt(u * ((mode - left) / width))
    falling = right - width * jnp.sqrt((1 - u) * ((right - mode) / width))
    return jnp.where(u * width <= mode - left, rising, falling)


@sampler(pt.NormalRV, _SCALE, lambda _, scale: ~(scale < 0))
def normal(stream: Stream, shape: Shape, loc: Array, scale: Array) -> Array:
    return loc + scale * stream.normal(shape)


@sampler(pt.HalfNormalRV, _SCALE, lambda _, scale: scale >= 0)
def half_normal(stream: Stream, shape: Shape, loc: Array, scale: Array) -> Array:
    return loc + scale * stream.half_normal(shape)


@sampler(pt.LogNormalRV, _SCALE, lambda _, scale: ~(scale < 0))
def log_normal(stream: Stream, shape: Shape, loc: Array, scale: Array) -> Array:
    return jnp.exp(normal(stream, shape, loc, scale))


@sampler(
    pm.SkewNormalRV,
    f"{_SCALE} and the skew finite",
    lambda _, scale, skew: (scale >= 0) & jnp.isfinite(skew),
)
def skew_normal(stream: Stream, shape: Shape, loc: Array, scale: Array, skew: Array) -> Array:
    """Draw `(skew * |z1| + z2) / sqrt(1 + skew**2)` from standard normals, then scale and shift."""
    mixed = skew * stream.half_normal(shape) + stream.normal(shape)
    return loc + scale * (mixed / jnp.hypot(1, skew))


@sampler(pm.RiceRV, "b and the scale must be 0 or more", lambda b, scale: (b >= 0) & (scale >= 0))
def rice(stream: Stream, shape: Shape, b: Array, scale: Array) -> Array:
    return scale * jnp.hypot(b + stream.normal(shape), stream.normal(shape))


@sampler(
    pt.StudentTRV,
    f"the degrees of freedom must be positive and {_SCALE}",
    lambda df, _, scale: (df > 0) & (scale >= 0),
)
def student_t(stream: Stream, shape: Shape, df: Array, loc: Array, scale: Array) -> Array:
    """Draw one coordinate of a bivariate t, whose radius has a closed quantile (Bailey 1994)."""
    # From here on it is a normal to every digit, and infinity would give NaN.
    df = jnp.minimum(df, 1e20)
    power = stream.exponential(shape) / df
    radius = jnp.exp(power) * jnp.sqrt(-df * jnp.expm1(-2 * power))
    angle = math.pi * (stream.uniform(shape) - 0.5)
    return loc + scale * radius * angle * polynomial(_SINE, angle * angle)


@sampler(pm.MoyalRV, _SCALE, lambda _, scale: scale >= 0)
def moyal(stream: Stream, shape: Shape, loc: Array, scale: Array) -> Array:
    return loc - 2 * scale * jnp.log(stream.half_normal(shape))


@sampler(pt.ExponentialRV, _SCALE, lambda scale: ~(scale < 0))
def exponential(stream: Stream, shape: Shape, scale: Array) -> Array:
    return scale * stream.exponential(shape)


@sampler(
    pt.TruncExponentialRV,
    f"the bound must be positive and {_SCALE}",
    lambda bound, _, scale: (bound > 0) & (scale >= 0),
)
def truncated_exponential(
    stream: Stream, shape: Shape, bound: Array, loc: Array, scale: Array
) -> Array:
    return loc + scale * jnp.minimum(-jnp.log1p(stream.uniform(shape) * jnp.expm1(-bound)), bound)


@sampler(pt.WeibullRV, "the shape must be 0 or more", lambda k: ~(k < 0))
def weibull(stream: Stream, shape: Shape, k: Array) -> Array:
    return jnp.where(k == 0, 0, jnp.exp(jnp.log(stream.exponential(shape)) / k))


@sampler(
    pt.ParetoRV, f"the shape must be positive and {_SCALE}", lambda b, scale: (b > 0) & (scale >= 0)
)
def pareto(stream: Stream, shape: Shape, b: Array, scale: Array) -> Array:
    return scale * jnp.exp(stream.exponential(shape) / b)


@sampler(pt.GumbelRV, _SCALE, lambda _, scale: scale >= 0)
def gumbel(stream: Stream, shape: Shape, loc: Array, scale: Array) -> Array:
    return loc - scale * jnp.log(stream.exponential(shape))


@sampler(pt.LaplaceRV, _SCALE, lambda _, scale: ~(scale < 0))
def laplace(stream: Stream, shape: Shape, loc: Array, scale: Array) -> Array:
    """Draw by inverting the CDF, from the nearer end of the unit interval."""
    u = stream.uniform(shape)
    return loc + scale * jnp.copysign(jnp.log(2 * jnp.minimum(u, 1 - u)), u - 0.5)


@sampler(pt.LogisticRV, _SCALE, lambda _, scale: ~(scale < 0))
def logistic(stream: Stream, shape: Shape, loc: Array, scale: Array) -> Array:
    """Draw `loc + scale * logit(u)` from a uniform `u`."""
    u = stream.uniform(shape)
    return loc + scale * jnp.log(u / (1 - u))


@sampler(pt.CauchyRV, _SCALE, lambda _, scale: scale >= 0)
def cauchy(stream: Stream, shape: Shape, loc: Array, scale: Array) -> Array:
    return loc + scale / jnp.tan(math.pi * stream.uniform(shape))


@sampler(pt.HalfCauchyRV, _SCALE, lambda _, scale: scale >= 0)
def half_cauchy(stream: Stream, shape: Shape, loc: Array, scale: Array) -> Array:
    return loc + scale / jnp.tan(math.pi / 2 * stream.uniform(shape))


_WALD = "the mean and the shape must be positive"


@sampler(pt.WaldRV, _WALD, lambda mean, lam: ~((mean <= 0) | (lam <= 0)))
def wald(stream: Stream, shape: Shape, mean: Array, lam: Array) -> Array:
    """Draw as Michael, Schucany and Haas (1976) do, with two roots in a form that cannot cancel."""
    y = mean / (2 * lam) * stream.half_normal(shape) ** 2
    ratio = 1 + y + jnp.sqrt(y) * jnp.sqrt(y + 2)
    return jnp.where(stream.uniform(shape) * (1 + ratio) < 1, mean * ratio, mean / ratio)


@sampler(pm.WaldRV, _WALD, lambda mean, lam, _: ~((mean <= 0) | (lam <= 0)))
def shifted_wald(stream: Stream, shape: Shape, mean: Array, lam: Array, shift: Array) -> Array:
    return shift + wald(stream, shape, mean, lam)


@sampler(pt.VonMisesRV, "the concentration must be 0 or more", lambda _, kappa: ~(kappa < 0))
def von_mises(stream: Stream, shape: Shape, mu: Array, kappa: Array) -> Array:
    """Draw by rejection (Best and Fisher 1979), and wrap the angle into [-pi, pi]."""
    angle = mu + 2 * jnp.arctan(rejection_sample(_propose_half_angle, stream, shape, kappa))
    return angle - 2 * math.pi * jnp.round(angle / (2 * math.pi))


def _propose_half_angle(u: Array, v: Array, kappa: Array) -> tuple[Array, Array]:
    """Make Best and Fisher's wrapped Cauchy proposal, as the tangent of half the angle.

    Their cosine of the angle would round to 1 when the concentration is large.
    """
    gap = 0.5 + 0.5 / (jnp.hypot(1, 2 * kappa) + 2 * kappa)
    tangent = jnp.sqrt(gap / (gap + 2 * kappa)) * jnp.tan(math.pi * (u - 0.5))
    w = gap + 2 * kappa * tangent**2 / (1 + tangent**2)
    return tangent, v > w * jnp.exp(1 - w)


@sampler(
    pm.TruncatedNormalRV,
    "the scale must be 0 or more and the lower bound below the upper",
    lambda loc, scale, lower, upper: (
        ((scale >= 0) & (lower < upper) & ((lower - loc) / scale < jnp.inf))
        & ((upper - loc) / scale > -jnp.inf)
    ),
)
def truncated_normal(
    stream: Stream, shape: Shape, loc: Array, scale: Array, lower: Array, upper: Array
) -> Array:
    """Draw by rejection from exponential tails on both sides of the density's peak.

    The draw is an offset from that peak, so a far or narrow interval loses no digits. The rate
    is Robert's (1995), and three proposals in five or more are accepted.
    """
    peak = jnp.clip(loc, lower, upper)
    distance = jnp.abs(peak - loc) / scale
    touch = 2 / (distance + jnp.hypot(distance, 2))
    rate = distance + touch
    left, right = (-jnp.expm1(-rate * (width / scale)) for width in (peak - lower, upper - peak))
    offset = rejection_sample(_propose_offset, stream, shape, left, right, rate, touch)
    return jnp.clip(peak + scale * offset, lower, upper)


def _propose_offset(
    u: Array, v: Array, left: Array, right: Array, rate: Array, touch: Array
) -> tuple[Array, Array]:
    mass = u * (left + right) - left
    length = -jnp.log1p(-jnp.abs(mass)) / rate
    return jnp.copysign(length, mass), v > jnp.exp(-0.5 * (length - touch) ** 2)
