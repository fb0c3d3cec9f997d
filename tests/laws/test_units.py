"""A shift of origin or a change of units moves every result as algebra says."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import leapjet as lj
from tests.laws.law import law, trace_of

POWERS = st.integers(-9, 9).map(lambda power: 10.0**power)
ORIGINS = st.sampled_from([0.0, 2e3, 1e6, 1e9])
SEEDS = st.integers(0, 2**16)
COV = pm.gp.cov
KERNELS = {
    "ExpQuad": lambda count, length: COV.ExpQuad(count, length),
    "Matern52": lambda count, length: COV.Matern52(count, length),
    "RatQuad": lambda count, length: COV.RatQuad(count, 2.0, length),
    "sum": lambda count, length: COV.Matern32(count, length) + 2 * COV.Exponential(count, length),
}


@pytest.mark.filterwarnings("error:The optimizer")
@law(
    4,
    200,
    x_unit=POWERS,
    y_unit=POWERS,
    origin=ORIGINS,
    rows=st.sampled_from([12, 300]),
    seed=SEEDS,
)
def test_the_mode_of_a_regression_follows_its_units(x_unit, y_unit, origin, rows, seed):
    rng = np.random.default_rng(seed)
    time, other = rng.uniform(0, 1000, rows).round(), rng.normal(size=rows)
    y = 3 + time / 500 - other + rng.normal(size=rows)
    with pm.Model():
        mean = pm.Flat("a") + pm.Flat("b") * (origin + time) + pm.Flat("c") * (x_unit * other)
        pm.Normal("y", mean, pm.HalfFlat("noise"), observed=y_unit * y)
        mode = {name: v / y_unit for name, v in lj.find_MAP(progressbar=False).items()}
    design = np.c_[np.ones(rows), time, other]
    right = np.linalg.lstsq(design, y)[0]
    noise = np.std(y - design @ right)
    found = np.array([mode["a"] + mode["b"] * origin, mode["b"], mode["c"] * x_unit])
    # In posterior standard deviations.
    assert np.linalg.norm(design @ (found - right)) / noise < 0.02
    assert abs(np.log(mode["noise"] / noise)) * np.sqrt(2 * rows) < 0.02


@law(
    2,
    100,
    kernel=st.sampled_from(list(KERNELS)),
    count=st.integers(1, 7),
    origin=ORIGINS,
    inputs=st.sampled_from(["array", "data", "unknown"]),
    is_shared=st.booleans(),
    seed=SEEDS,
)
def test_a_process_ignores_the_origin_of_its_inputs(kernel, count, origin, inputs, is_shared, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(40, size=(8, count)).astype(float), rng.normal(size=8)
    point = {"length": rng.uniform(10, 30, () if is_shared else count), "warp": np.array(0.25)}

    def results(origin):
        with pm.Model() as model:
            length, warp = pm.Flat("length", shape=point["length"].shape), pm.Flat("warp")
            at = pm.Data("x", origin + x) if inputs == "data" else origin + x
            at = at + warp * x[::-1] if inputs == "unknown" else at
            matrix = pm.Deterministic("K", KERNELS[kernel](count, length)(at))
            pm.MvNormal("y", 0, matrix + 0.1 * np.eye(8), observed=y)
            kept = lj.compute_deterministics(trace_of(**point), progressbar=False)["K"]
        logp, slopes = lj.compile(model).logp_and_grad(point)
        return np.r_[logp, np.ravel(slopes["length"]), slopes["warp"], kept.values.ravel()]

    # The square root in a Matern kernel turns a rounding of 1e-16 at a distance of 0 into this.
    assert_allclose(results(origin), results(0.0), rtol=1e-6, atol=1e-6)


@law(1, 50, origin=ORIGINS, unit=st.sampled_from([1e-3, 1.0, 1e4]), seed=SEEDS)
def test_the_posterior_of_a_lag_ignores_the_origin_of_the_times(origin, unit, seed):
    rng = np.random.default_rng(seed)
    sent = origin + unit * rng.uniform(0, 1e4, 2000)
    arrived = sent + unit * rng.normal(3, 1, 2000)
    with pm.Model():
        pm.Normal("arrived", sent + pm.Flat("lag"), unit, observed=arrived)
        lag = lj.sample(chains=2, random_seed=seed, quiet=True).posterior["lag"].values
    z = (lag - (arrived - sent).mean()) / unit * np.sqrt(2000)
    # Five Monte Carlo errors at an effective sample size of 500.
    assert abs(z.mean()) < 0.23 and abs(z.std() - 1) < 0.16
