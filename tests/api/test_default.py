import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import leapjet as lj
from tests.fitting import QUIET, assert_mean, fit, shared_grouped


def test_pymcs_calls_run_on_leapjet_inside_and_not_after_an_error():
    before = pm.sample, pm.sampling.mcmc.sample, pm.stats.compute_log_likelihood
    with pytest.raises(ZeroDivisionError), lj.as_default(), shared_grouped():
        with lj.as_default():
            pass
        result = pm.sample(200, random_seed=1, nuts_sampler="nutpie", cores=2, **QUIET)
        ours = lj.sample_posterior_predictive(result, random_seed=1, progressbar=False)
        theirs = pm.sample_posterior_predictive(result, random_seed=1, progressbar=False)
        raise ZeroDivisionError
    assert (pm.sample, pm.sampling.mcmc.sample, pm.stats.compute_log_likelihood) == before
    np.testing.assert_array_equal(result.posterior["mean"], fit(shared_grouped()).posterior["mean"])
    np.testing.assert_array_equal(ours.posterior_predictive["y"], theirs.posterior_predictive["y"])


def test_a_function_imported_inside_is_pymcs_own_afterwards():
    with lj.as_default():
        from pymc import sample_prior_predictive
    with pm.Model():
        pm.Normal("x")
        prior = sample_prior_predictive(2, compile_kwargs={"mode": "FAST_COMPILE"}).prior
    assert prior.attrs["inference_library"] == "pymc"


def test_a_bambi_model_fits_and_predicts():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=240), "shop": np.tile(list("abcdef"), 40)})
    # Each shop has the same x, so that the slope is that of least squares.
    data["x"] = np.repeat(data["x"][:40].values, 6)
    data["y"] = 2 * data["x"] + np.tile(rng.normal(size=6), 40) + rng.normal(0, 0.5, 240)
    model = bambi.Model("y ~ x + (1 | shop)", data)
    with lj.as_default():
        result = model.fit(random_seed=1, chains=4, progressbar=False)
        prior = model.prior_predictive(50, random_seed=1)
        model.predict(result, data=data[:6], kind="response", random_seed=1)
    assert result.posterior.attrs["engine"] == "leapjet"
    assert prior.prior_predictive["y"].shape == (1, 50, 240)
    assert_mean(result.posterior["x"], np.polyfit(data["x"], data["y"], 1)[0])
    predicted = result.posterior_predictive["y"]
    assert (abs(predicted.mean(("chain", "draw")) - data["y"][:6].values) < 2).all()
