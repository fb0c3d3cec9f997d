"""A start is found wherever the jitter, the origin or the prior leads to one."""

import numpy as np
import pymc as pm
import pytest
from pymc.distributions.transforms import Interval, ordered
from scipy import stats

import leapjet as lj
from leapjet.audit.agreement import usable_points
from tests.fitting import assert_mean, fit, shared_grouped
from tests.oracle import reference, target_of


def outside_pymcs_default():
    pm.Normal("cuts", 0, 1, shape=3, transform=ordered)
    pm.Normal("far", 0, 1, transform=Interval(2, 3))
    pm.LogitNormal("rate", shape=20)


def wall_that_only_the_prior_crosses():
    pm.Uniform("y", 0, pm.LogNormal("top", 0, 5), observed=[30.0, 150.0])
    pm.Flat("other")


def wall_that_only_the_origin_crosses():
    pm.Potential("wall", pm.math.switch(abs(pm.Normal("x", 1e4, 1, shape=5)) < 0.2, 0, -np.inf))


def bound_far_below_its_prior():
    pm.Pareto("y", 2, pm.HalfNormal("least", 100), observed=[0.01, 0.03])


def count_far_above_its_prior():
    pm.Binomial("y", pm.Poisson("trials", 20), 0.5, observed=50)


@pytest.mark.parametrize("init", ["auto", pytest.param("adapt_diag", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "build",
    [
        outside_pymcs_default,
        wall_that_only_the_prior_crosses,
        wall_that_only_the_origin_crosses,
        bound_far_below_its_prior,
        count_far_above_its_prior,
    ],
)
def test_a_point_with_a_density_is_among_the_candidates(build, init):
    with pm.Model() as model:
        build()
    point = usable_points(target_of(model, init=init))[0]
    assert np.isfinite(reference(model)(point)[0])


@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_model_whose_default_start_is_not_finite_is_fitted(traced):
    with pm.Model() as model:
        outside_pymcs_default()
    draws = lj.compile(model).sample(0, tune=200)[0] if traced else fit(model, 500).posterior
    assert_mean(draws["far"], stats.truncnorm(2, 3).mean())
    assert_mean(draws["cuts"], np.array([-1, 0, 1]) * 1.5 / np.sqrt(np.pi))


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"chain_method": "vectorized"}, marks=pytest.mark.exhaustive),
        pytest.param({"engine": "numpyro"}, marks=pytest.mark.exhaustive),
    ],
)
def test_chains_climb_from_a_start_that_is_finite_but_remote(options):
    days = 4000 * np.random.default_rng(0).weibull(9, 80)
    with pm.Model() as model:
        pm.Weibull("days", 9, pm.math.exp(pm.Flat("log_scale")), observed=days)
    # Under a flat prior on its log, the scale to the power of -9 has a Gamma posterior.
    rate = np.exp(-9 * fit(model, 500, **options).posterior["log_scale"])
    assert_mean(rate * np.sum(days**9), 80)


@pytest.mark.exhaustive
def test_the_traced_sampler_says_so_if_it_never_leaves_a_remote_start():
    with pm.Model() as model:
        pm.Weibull("days", 9, pm.math.exp(pm.Flat("log_scale")), observed=[3000.0, 4000.0])
    with pytest.raises(lj.LeapjetError, match="too low for a chain to leave"):
        lj.compile(model).sample(0, draws=5, tune=20, max_treedepth=4)


def test_valid_initvals_serve_where_any_jitter_would_leave_the_support():
    with pm.Model() as model:
        x = pm.Normal("x", shape=30)
        pm.Potential("wall", pm.math.switch(abs(x - 7) < 1e-7, 0, -np.inf))
    (point,) = usable_points(target_of(model, initvals={"x": 7.0}))[:1]
    np.testing.assert_array_equal(point["x"], 7)


@pytest.mark.parametrize(
    ("outcome", "is_blamed"),
    [
        (lambda x: pm.Gamma("y", 2, x, observed=[1.0, -1.0]), True),
        (lambda x: pm.Gamma("y", 2, x, observed=[1.0, 0.0]), True),
        (lambda x: pm.Uniform("y", 0, x, observed=[1.0, 1e12]), False),
    ],
)
def test_the_data_is_blamed_only_when_no_parameter_could_help(outcome, is_blamed):
    with pm.Model() as model:
        outcome(pm.HalfNormal("x"))
    with pytest.raises(lj.LeapjetError, match=r"no point to start.*\n.*'y'") as caught:
        usable_points(target_of(model))
    assert ("outside the distribution's support" in str(caught.value)) == is_blamed


def test_adapt_diag_turns_off_the_jitter_alone():
    with pm.Model() as model:
        pm.MvNormal("x", np.ones(4), 0.99 + 0.01 * np.eye(4))
    assert fit(model, init="adapt_diag").posterior.attrs["metric_rank"] > 0
    unmoved = fit(shared_grouped(), 0, tune=0, init="adapt_diag")
    np.testing.assert_array_equal(unmoved.sampler["position"][:, :3], 0)
