"""`init="map"` and its kin start the chains apart, where the posterior has its mass."""

import numpy as np
import pymc as pm
import pytest

import leapjet as lj
from leapjet.config import SampleConfig
from leapjet.runners.good_starts import with_good_starts
from tests.fitting import assert_normal, exact_means, fit, shared_grouped
from tests.oracle import target_of


def starts(model, name, init="map", **arguments):
    config = SampleConfig.from_arguments(init=init, **arguments)
    target = with_good_starts(target_of(model, init=init, **arguments), config)
    generator = np.random.default_rng(0)
    return np.array([next(own.candidates(generator))[name] for own in target.starts])


@pytest.mark.parametrize("init", ["map", "jitter+map", "advi", "advi+adapt_diag", "advi_map"])
def test_starts_are_spread_like_a_remote_normal_posterior(init):
    mean, sd = np.array([500.0, -40.0, 3.0]), np.array([10.0, 0.01, 1.0])
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("x", shape=3), sd, observed=mean)
    z = (starts(model, "x", init) - mean) / sd
    # These are 12 draws that should be standard normal.
    assert np.abs(z).max() < 4
    assert (z.std(axis=0) > 0.1).all()


def test_starts_avoid_the_degenerate_mode_of_a_centred_hierarchy():
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mean", 0, 5), pm.HalfCauchy("scale", 5), shape=8)
        errors, seen = [15, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]
        pm.Normal("y", effect, errors, observed=seen)
    scales = np.exp(starts(model, "scale_log__", chains=8))
    # The eight schools' posterior has over 97% of its mass between these.
    assert (scales > 0.1).all() and (scales < 30).all()


def test_each_chain_climbs_to_its_own_mode():
    with pm.Model() as model:
        pm.NormalMixture("x", [0.5, 0.5], [-30, 30], 1)
    found = starts(model, "x", initvals=[{"x": -5}, {"x": 5}])
    np.testing.assert_allclose(found, [-30, 30], atol=4)


@pytest.mark.exhaustive
def test_a_hard_bound_and_a_discrete_variable_leave_usable_starts():
    with pm.Model() as model:
        x = pm.Exponential("x", 1, default_transform=None)
        pm.Normal("y", x + pm.Bernoulli("switch", 0.5), observed=-1.0)
    assert (fit(model, init="advi").posterior["x"] > 0).all()


def test_a_fit_from_good_starts_is_right_and_its_store_knows_of_them(tmp_path):
    model = shared_grouped()
    result = fit(model, init="map", store=tmp_path)
    assert_normal(result.posterior["mean"], *exact_means(model))
    np.testing.assert_array_equal(
        result.posterior["mean"], fit(model, init="map").posterior["mean"]
    )
    with pytest.raises(lj.LeapjetError, match="other settings: optimized_starts=True"):
        fit(model, store=tmp_path)
