"""A model's density and gradient beside those of a formula in mpmath."""

import jax
import mpmath as mp
import numpy as np

import leapjet as lj


def assert_density(model, point, log_density, digits=60, single=False):
    """Compare the value and each slope. If `single`, ask too that they be finite in float32.

    A formula that subtracts a CDF from 1 needs more `digits` than the far tail has zeros.
    """
    with mp.workdps(digits):
        at, step = {name: mp.mpf(value) for name, value in point.items()}, mp.mpf("1e-25")
        right = [log_density(*at.values())]
        for name in at:
            right.append((log_density(*(at | {name: at[name] + step}).values()) - right[0]) / step)
    assert all(map(mp.isfinite, right))
    arrays = {name: np.float64(value) for name, value in point.items()}
    logp, slopes = lj.compile(model).logp_and_grad(arrays)
    # Truncation subtracts logs of several hundred, each good to about 1e-13 of itself.
    np.testing.assert_allclose([logp, *map(slopes.get, point)], np.array(right, float), 1e-8, 1e-8)
    if single:
        found = lj.compile(model, precision="float32").logp_and_grad(arrays)
        assert np.isfinite(jax.tree.leaves(found)).all()


def normal_mass(start, end):
    """P(start < Z <= end), from the side on which it does not cancel."""
    return mp.ncdf(-start) - mp.ncdf(-end) if start > 0 else mp.ncdf(end) - mp.ncdf(start)


def logistic_mass(start, end):
    return mp.sigmoid(end) * mp.sigmoid(-start) * -mp.expm1(start - end)
