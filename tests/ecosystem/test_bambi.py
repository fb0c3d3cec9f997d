import bambi
import numpy as np
import pandas as pd
import pytest
from scipy import special

import leapjet as lj
from tests.fitting import assert_mean


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=300), "shop": np.tile(list("abcdef"), 50)})
    data["y"] = 1 + 2 * data["x"] + rng.normal(0, 0.5, 300)
    data["sold"] = rng.binomial(1, special.expit(data["x"] + np.tile(rng.normal(size=6), 50)))
    return data


def test_overrides_give_a_warm_start_and_a_target(data):
    model = bambi.Model("y ~ x", data)
    with lj.as_default(fallback=False, tune=None, draws=None, target_ess=1000):
        fit = model.fit(random_seed=1, progressbar=False)
    with lj.as_default(fallback=False, tune=None, warm_start=fit):
        again = model.fit(random_seed=2, progressbar=False)
    assert fit.posterior.sizes["draw"] < 1000
    assert again.sample_stats.attrs["tuning_steps"] < fit.sample_stats.attrs["tuning_steps"] < 1000
    for result in (fit, again):
        assert_mean(result.posterior["x"], np.polyfit(data["x"], data["y"], 1)[0])


def test_a_hierarchy_is_checked_fitted_and_predicted(data):
    model = bambi.Model("sold ~ x + (1 | shop)", data, family="bernoulli")
    with lj.as_default(fallback=False):
        fit = model.fit(inference_method="nutpie", nuts={"maxdepth": 8}, random_seed=1)
        prior = model.prior_predictive(50, random_seed=1)
        model.predict(fit, kind="response", random_seed=1)
    assert fit.posterior.attrs["engine"] == "leapjet"
    assert prior.prior_predictive["sold"].shape == (1, 50, 300)
    # A logistic regression with a vague intercept reproduces the share of ones.
    assert abs(fit.posterior_predictive["sold"].mean() - data["sold"].mean()) < 0.01
    assert abs(fit.posterior["x"].mean() - 1) < 3 * fit.posterior["x"].std()
