"""Every other trajectory is short where the draws would be antithetic, and only there."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr

from leapjet.inference.warmup import adaptation
from tests.fitting import assert_normal, fit


@pytest.fixture(scope="module")
def round_model():
    with pm.Model() as model:
        pm.Normal("x", np.arange(40), 2)
    return model


def test_short_trajectories_mix_the_spread_better_for_fewer_gradients(round_model, monkeypatch):
    def spread_ess(result):
        squares = (result.posterior["x"] - np.arange(40)) ** 2
        return float(az.ess(squares.to_dataset(), method="mean")["x"].mean())

    short = fit(round_model, 1000)
    monkeypatch.setattr(adaptation, "short_depth", lambda _: 0)
    long = fit(round_model, 1000)
    assert_normal(short.posterior["x"], np.arange(40), 2)
    # The mean of 40 estimates has an error of about 1.5%.
    assert spread_ess(short) > 1.15 * spread_ess(long)
    assert short.sample_stats["n_steps"].sum() < 0.8 * long.sample_stats["n_steps"].sum()
    assert not short.sample_stats["reached_max_treedepth"].any()


def test_one_slow_coordinate_keeps_all_trajectories_long():
    with pm.Model() as model:
        pm.Normal("x", shape=40)
        pm.Cauchy("wide", 0, 1)
    depths = fit(model).sample_stats["tree_depth"].values
    assert np.median(depths[:, 0::2]) == np.median(depths[:, 1::2])


def test_a_resumed_run_has_the_same_short_trajectories(round_model, tmp_path):
    fit(round_model, 51, store=tmp_path / "run")
    resumed, whole = fit(round_model, 100, store=tmp_path / "run"), fit(round_model, 100)
    depths = whole.sample_stats["tree_depth"].values
    assert np.median(depths[:, 0::2]) != np.median(depths[:, 1::2])
    xr.testing.assert_equal(resumed.posterior["x"], whole.posterior["x"])
