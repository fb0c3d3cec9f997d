"""Seeded draws, and their comparison with a CDF."""

import math

import jax
import numpy as np

from leapjet.lowering.random import draw, invalid

DRAWS = 40_000


def dtype_of(op):
    return "float64" if op.dtype == "floatX" else op.dtype


def sample(op, size, *params, x64=True, known=()):
    """Draw with valid parameters, all traced but for those at the positions in `known`."""
    params = [np.asarray(p) for p in params]

    def run(key, traced):
        given = [params[i] if i in known else p for i, p in enumerate(traced)]
        return draw(op, key, size, given, dtype_of(op)), invalid(op, given)

    with jax.enable_x64(x64):
        lowered = jax.jit(run).lower(jax.random.key(1), params)
        assert x64 or "f64" not in lowered.as_text()
        values, refused = lowered.compile()(jax.random.key(1), params)
        assert values.dtype == jax.dtypes.canonicalize_dtype(dtype_of(op))
    assert not refused
    return np.asarray(values)


def tolerance(count):
    """An empirical CDF strays this far with probability 1e-6 (Dvoretzky-Kiefer-Wolfowitz)."""
    return math.sqrt(math.log(2 / 1e-6) / (2 * count))


def assert_follows(values, cdf, label=""):
    """Compare the empirical CDF with `cdf` at 49 of the values' quantiles, and just below them."""
    values = np.sort(values)
    assert not np.isnan(values).any(), label
    points = np.unique(values[np.linspace(0, len(values) - 1, 49).astype(int)])
    if values.dtype.kind == "f":
        points = np.concatenate([points, np.nextafter(points, -np.inf)]).astype(float)
        # What underflows to 0 stands for everything up to the smallest float.
        tiny = 100 * float(np.finfo(values.dtype).tiny)
        points = np.where(np.abs(points) < tiny, tiny, points)
        # The share that rounds to exactly 1 is not the CDF at the float below 1.
        points = points[~((points < 1) & (points > 1 - 4 * np.finfo(values.dtype).eps))]
    else:
        points = np.concatenate([points, points - 1]).astype(np.int64)
    empirical = np.searchsorted(values, points, side="right") / len(values)
    np.testing.assert_allclose(
        empirical, cdf(points), rtol=0, atol=tolerance(len(values)), err_msg=str(label)
    )
