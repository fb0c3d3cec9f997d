"""A model with `pm.Minibatch` gives the posterior of its whole data."""

import numpy as np
import pymc as pm
import pytest

import leapjet as lj
from tests.fitting import assert_normal, fit

X = np.linspace(-1, 2, 60)
Y = 3 + X + np.random.default_rng(0).normal(size=60)
LIKELIHOODS = {
    "normal": lambda mean, **given: pm.Normal("y", mean, 1, **given),
    "mixture": lambda mean, **given: pm.Mixture(
        "y", [0.3, 0.7], [pm.Normal.dist(mean), pm.Laplace.dist(mean, 2)], **given
    ),
    "truncated": lambda mean, **given: pm.Truncated("y", pm.Logistic.dist(mean), -9, **given),
    "censored": lambda mean, **given: pm.Censored("y", pm.Normal.dist(mean), -9, 9, **given),
    "custom": lambda mean, **given: pm.CustomDist(
        "y", mean, dist=lambda mean, size: pm.Normal.dist(mean, 2, size=size), **given
    ),
    "by its density": lambda mean, **given: pm.CustomDist(
        "y", mean, logp=lambda y, mean: -abs(y - mean), **given
    ),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_density_is_that_of_the_model_without_batches(name):
    def logp(x, y, **options):
        with pm.Model() as model:
            LIKELIHOODS[name](pm.Normal("level") + x, observed=y, **options)
        return lj.compile(model).logp({"level": 2.5})

    batched = logp(*pm.Minibatch(X, Y, batch_size=7), total_size=60)
    np.testing.assert_allclose(batched, logp(X, Y), rtol=1e-12)


@pytest.mark.parametrize("total_size", [60, None])
def test_a_fit_and_what_follows_it_have_every_row_of_the_present_data(total_size):
    with pm.Model():
        x, y = pm.Minibatch(X, pm.Data("seen", 0 * Y), batch_size=7)
        mean = pm.Deterministic("mean", pm.Flat("level") + x)
        pm.Normal("y", mean, 1, observed=y, total_size=total_size)
        pm.set_data({"seen": Y})
        result = fit(None, 1000, idata_kwargs={"log_likelihood": True})
        lj.sample_posterior_predictive(result, extend_inferencedata=True, progressbar=False)
    assert_normal(result.posterior["level"], (Y - X).mean(), 60**-0.5)
    np.testing.assert_array_equal(result.observed_data["y"], Y)
    kept = result.posterior["mean"], result.log_likelihood["y"], result.posterior_predictive["y"]
    assert {each.shape[2:] for each in kept} == {(60,)}


def test_a_potential_of_a_batch_is_refused_by_name():
    with pm.Model() as model:
        y = pm.Minibatch(Y, batch_size=6)
        pm.Potential("scaled", -10 * ((y - pm.Normal("level")) ** 2).sum())
    with pytest.raises(lj.LeapjetError, match="'scaled' may be scaled"):
        fit(model)


@pytest.mark.parametrize("options", [{}, {"shape": 6, "total_size": 60}])
def test_an_unknown_for_each_row_of_a_batch_is_refused_by_name(options):
    with pm.Model() as model:
        x, y = pm.Minibatch(X, Y, batch_size=6)
        pm.Normal("y", pm.Normal("own", x, shape=options.get("shape")), observed=y)
    with pytest.raises(lj.LeapjetError, match="Minibatch on its whole data, but 'own'"):
        fit(model)
