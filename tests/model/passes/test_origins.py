"""Sums of squares keep their digits at any origin. The oracle is exact rational arithmetic."""

from fractions import Fraction
from functools import cache

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fitting import assert_normal, fit
from tests.oracle import target_of

ROWS, GROUPS = 3000, 3
GROUP = np.arange(ROWS) % GROUPS
exact = np.vectorize(Fraction, otypes=[object])

# Each gives the mean from the unknowns `b`, an offset near the origin, and a small predictor.
MEANS = {
    "offset": lambda b, offset, x: offset + b[0] + b[1] * x,
    "intercept": lambda b, offset, x: b[0] + b[1] * x,
    "groups": lambda b, offset, x: b[:GROUPS][GROUP] + b[GROUPS] * x,
}


@cache
def model_of(form, is_weighted):
    with pm.Model() as model:
        offset, x, y = (pm.Data(name, np.arange(float(ROWS))) for name in ("offset", "x", "seen"))
        noise = pm.Data("noise", np.ones(ROWS) if is_weighted else 1.0)
        pm.Normal("y", MEANS[form](pm.Flat("b", shape=GROUPS + 1), offset, x), noise, observed=y)
    return model


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("form", MEANS)
@settings(max_examples=4)
@given(st.sampled_from([1.7e9, -3e11, 1e6]), st.integers(0, 2**32))
def test_the_density_is_exact_although_the_noise_is_near_the_rounding(
    form, is_weighted, origin, seed
):
    rng, sd = np.random.default_rng(seed), 100 * np.spacing(abs(origin))
    x = rng.uniform(0, 1, ROWS)
    offset, noise = origin + 1e4 * x, sd * rng.uniform(0.5, 2, ROWS if is_weighted else ())
    b = 30 * sd * rng.normal(size=GROUPS + 1)
    b[: {"offset": 0, "intercept": 1, "groups": GROUPS}[form]] += origin
    y = MEANS[form](b, offset, x) + noise * rng.normal(size=ROWS)
    model = model_of(form, is_weighted)
    pm.set_data({"offset": offset, "x": x, "seen": y, "noise": noise}, model)
    target = target_of(model)
    assert target.optimizations == ("sufficient_statistics",)
    b += 2 * sd / np.sqrt(ROWS) * rng.normal(size=b.shape)
    residuals = (exact(y) - MEANS[form](*map(exact, (b, offset, x)))).astype(float) / noise
    expected = (-(residuals**2) / 2 - np.log(noise * np.sqrt(2 * np.pi))).sum()
    # One rounding at the origin is half a posterior standard deviation here, and would be about 1.
    assert target.logdensity_and_grad(b)[0] == pytest.approx(expected, rel=0, abs=1e-4)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_lag_finer_than_the_timestamps_has_its_posterior(optimize):
    rng = np.random.default_rng(0)
    sent = 1.7e9 + rng.uniform(0, 86400, ROWS)
    arrived = sent + 0.02 + 2e-6 * rng.normal(size=ROWS)
    with pm.Model() as model:
        mean = pm.Data("sent", sent) + pm.Normal("lag")
        pm.Normal("y", mean, 2e-6, observed=pm.Data("arrived", arrived))
    posterior = fit(model, optimize=optimize).posterior
    assert posterior.attrs["optimizations"] == ["sufficient_statistics"] * optimize
    # ArviZ takes draws of so small a spread for constant.
    assert_normal((posterior["lag"] - (arrived - sent).mean()) / 2e-6, 0, ROWS**-0.5)
