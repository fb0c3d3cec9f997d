"""What a fit does whichever driver runs it.

Other files run these on both too: known moments and tails under each metric, and chunks
(test_drivers.py), learnt coordinates (test_reparameterization.py), other engines
(test_external.py), discrete variables (target/test_discrete.py), Ctrl-C (api/test_interrupts.py),
stores (results/store/test_storage.py), many fits (many/test_many.py), remote starts
(model/test_starts.py) and ODEs (lowering/rules/test_ode.py).
"""

import logging
from functools import cache, partial

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import leapjet as lj
from tests import fitting
from tests.fitting import assert_mean, assert_normal, exact_means, shared_grouped
from tests.runners.test_modes import trap


@pytest.fixture(params=["parallel", "vectorized"])
def fit(request):
    return partial(fitting.fit, chain_method=request.param)


@cache
def funnel():
    with pm.Model() as model:
        pm.Normal("x", 0, pm.math.exp(pm.Normal("height", 0, 3) / 2), shape=3)
    return model


def test_learnt_coordinates_survive_a_resume_and_a_warm_start(fit, tmp_path):
    whole = fit(funnel(), 500)
    assert whole.posterior.attrs["reparameterized"] == ["x"]
    assert_normal(whole.posterior["height"], 0, 3)
    for draws in (30, 500):
        resumed = fit(funnel(), draws, store=tmp_path)
    xr.testing.assert_equal(resumed, whole)
    again = fit(funnel(), 500, tune=0, warm_start=whole, random_seed=2).posterior
    assert again.attrs["reparameterized"] == ["x"]
    assert_normal(again["height"], 0, 3)


@pytest.mark.exhaustive
def test_refined_steps_reach_into_a_funnel(fit):
    result = fit(funnel(), 4000, reparameterize=False)
    statistics = result.sample_stats
    assert (statistics["n_steps"] >= 2 ** statistics["tree_depth"]).any()
    assert_mean(result.posterior["height"] < -3, stats.norm.cdf(-1))


def test_where_steps_are_often_refined_every_fourth_draw_has_half_the_step(fit, tmp_path):
    whole = fit(funnel(), 40, reparameterize=False, tune=1000)
    steps = whole.sample_stats["step_size"].values
    np.testing.assert_array_equal(steps, steps[:, [1]] * np.tile([0.5, 1, 1, 1], 10))
    for draws in (7, 40):
        resumed = fit(funnel(), draws, reparameterize=False, tune=1000, store=tmp_path)
    xr.testing.assert_equal(resumed.posterior["x"], whole.posterior["x"])


def test_the_warm_up_is_kept_and_its_gradients_are_counted(fit):
    result = fit(shared_grouped(), 50, tune=73, discard_tuned_samples=False)
    assert result.warmup_posterior.sizes["draw"] == result.posterior.attrs["tuning_steps"] == 73
    assert result.warmup_sample_stats["n_steps"].sum() == result.posterior.attrs["tuning_gradients"]
    np.testing.assert_array_equal(
        result.posterior["mean"], fit(shared_grouped(), 50, tune=73).posterior["mean"]
    )


def test_the_depth_limit_and_the_acceptance_rate_are_honoured(fit):
    result = fit(shared_grouped(), 500, max_treedepth=2, target_accept=0.95)
    statistics = result.sample_stats
    assert statistics["tree_depth"].max() == 2 and statistics["reached_max_treedepth"].any()
    assert statistics["acceptance_rate"].mean() > 0.9
    assert_normal(result.posterior["mean"], *exact_means(shared_grouped()))


def test_a_chain_without_mass_is_moved_unless_the_user_has_placed_it(fit, caplog):
    with pytest.warns(UserWarning, match="caught in a region"):
        result = fit(trap(), chains=8)
    assert result.posterior.attrs["moved_chains"]
    assert_normal(result.posterior["x"], -4.5, 0.01)
    starts = [{"x": -4.5}] * 7 + [{"x": 5.5}]
    with caplog.at_level(logging.INFO, "pymc"):
        result = fit(trap(), chains=8, initvals=starts, compute_convergence_checks=True)
    np.testing.assert_allclose(result.posterior["x"][-1].mean(), 5.5, atol=0.01)
    assert "separate modes of 'x'" in caplog.text


@cache
def walled():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("wall", pm.math.switch(x > pm.Data("edge", 0.0), 0, -np.inf))
    return model


def test_a_start_is_found_behind_a_wall_and_its_divergences_are_recorded(fit):
    result = fit(walled(), 1000)
    assert result.sample_stats["diverging"].any()
    assert_mean(result.posterior["x"], np.sqrt(2 / np.pi))


def test_a_model_without_a_start_is_refused_by_name(fit, request):
    request.addfinalizer(lambda: pm.set_data({"edge": 0.0}, walled()))
    pm.set_data({"edge": 1e300}, walled())
    with pytest.raises(lj.LeapjetError, match="'wall'"):
        fit(walled())
