"""Compute the normal quantile by one formula without branches.

XLA's `erf_inv` takes twice as long to run and, as it splits into many kernels, to compile.
"""

import jax
import jax.numpy as jnp
from jax import Array

from leapjet.numerics.special.numerics import polynomial

# A least-squares fit for 1 - x**2 down to exp(-45), which is below what 64 random bits reach. Its
# relative error is under 3e-11, and all terms are positive, so float32 loses no digits to it.
_NUMERATOR = (
    1.2533141373035785,
    2.0130894747570416,
    2.760711719236937,
    2.706556215170086,
    2.102246720299982,
    1.2961699512554379,
    0.6638038691018208,
    0.30384063665582767,
    0.12945039415503257,
    0.018457078385676548,
)
_DENOMINATOR = (
    1.0,
    0.03541668168375091,
    1.4161442892276102,
    0.3219043564768859,
    0.6099913763576598,
    0.20468753693999428,
    0.12313233452792686,
    0.05325392947857442,
    0.013032813173843567,
)


@jax.jit
def normal_quantile(x: Array, gap: Array) -> Array:
    """Compute `sqrt(2) * erfinv(x)`. The caller gives `gap = 1 - x**2`, free of cancellation."""
    t = jnp.sqrt(9 - jnp.log(gap)) - 3
    return x * polynomial(_NUMERATOR, t) / polynomial(_DENOMINATOR, t)
