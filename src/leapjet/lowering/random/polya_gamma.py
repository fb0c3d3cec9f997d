"""Draw a Polya-Gamma variate as an inverse Gaussian one plus a finite number of jumps.

PG(h, z) is a sum of gamma variates, and so has the Levy density

    h * exp(-z**2 x / 2) * theta(x) / (2 sqrt(2 pi x**3)),
    theta(x) = sum over all integers n of (-1)**n exp(-n**2 / (2 x)).

With `exp(-pi**2 x / 2)` in place of `theta`, which is never smaller, this is the Levy density of
an inverse Gaussian. The remainder has a finite mass, below `h`: a Poisson number of jumps, drawn
by thinning those of the envelope `theta(x) - exp(-pi**2 x / 2) <= 5 x exp(-pi**2 x / 4)`.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pymc.distributions.continuous import PolyaGammaRV

from leapjet.lowering.random.continuous import wald
from leapjet.lowering.random.registry import sampler
from leapjet.lowering.random.stream import Shape, Stream

# The cost grows with `h`. Above this, an inverse Gaussian of the right mean and variance stands
# in for the whole; its CDF is off by 0.001 at most.
_LARGEST_EXACT = 1000
_ENVELOPE = 5


@sampler(PolyaGammaRV, "h must be positive", lambda h, _: ~(h <= 0))
def polya_gamma(stream: Stream, shape: Shape, h: Array, z: Array) -> Array:
    """Draw from PG(h, z), by the method that this module's docstring derives."""
    exact = h <= _LARGEST_EXACT
    mean, variance = _unit_moments(jnp.abs(z))
    base = wald(
        stream,
        shape,
        h * jnp.where(exact, 0.5 / jnp.hypot(z, math.pi), mean),
        h * h * jnp.where(exact, 0.25, mean**3 / variance),
    )
    tilt = z * z + math.pi**2 / 2
    expected_jumps = jnp.where(exact, h, 0) * (_ENVELOPE / 2) * lax.rsqrt(tilt)

    def jump(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step, time_left, total = state
        numbers = stream.fork(step)
        x = numbers.half_normal(shape) ** 2 / tilt
        kept = (time_left > 0) & (numbers.uniform(shape) < _share_of_envelope(x))
        return step + 1, time_left - numbers.exponential(shape), total + jnp.where(kept, x, 0)

    start = (jnp.zeros((), np.uint32), expected_jumps - stream.exponential(shape), base)
    return lax.while_loop(lambda state: (state[1] > 0).any(), jump, start)[2]


def _share_of_envelope(x: Array) -> Array:
    """Compute the chance that thinning keeps a jump of size `x`.

    Theta's series serves for small `x`, and its Poisson dual for large. Each is good to 1e-13.
    """
    decay = math.pi**2 / 2 * x
    q, r = jnp.exp(-0.5 / x), jnp.exp(-decay)
    small = -jnp.expm1(-decay) - 2 * (q - q**4 + q**9 - q**16)
    large = 2 * jnp.sqrt(2 * math.pi * x) * (r + r**9 + r**25) - r
    return jnp.where(x < 0.25, small, large) / (_ENVELOPE * x * jnp.sqrt(r))


def _unit_moments(z: Array) -> tuple[Array, Array]:
    """Compute the mean and variance of PG(1, z), for `z` of 0 or more."""
    t = jnp.tanh(z / 2)
    mean = jnp.where(z < 1e-8, 0.25, t / (2 * z))
    series = 1 / 24 - z**2 / 120 + 17 * z**4 / 13440
    return mean, jnp.where(z < 0.1, series, (2 * t - z * (1 - t * t)) / (4 * z**3))
